"""The zoo's translator as a PyTorch user would write it, on `nn.LSTM` and fused attention."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from sampan.zoo.recurrent import AttentionTranslator


class TorchTranslator(nn.Module):
    """With the weights of a `model` of one layer."""

    def __init__(self, model: AttentionTranslator, dropout: float) -> None:
        super().__init__()
        width = self.width = model.width
        self.source_embed = nn.Embedding(*model.source_embed.weight.shape)
        self.encoder = nn.LSTM(width, width // 2, batch_first=True, bidirectional=True)
        self.memory_norm = nn.LayerNorm(width)
        self.key = nn.Linear(width, width, bias=False)
        self.bridge = nn.Linear(width, width)
        self.target_embed = nn.Embedding(*model.target_embed.weight.shape)
        self.decoder = nn.LSTM(width, width, batch_first=True)
        self.combine = nn.Linear(2 * width, width)
        self.out = nn.Linear(width, self.target_embed.num_embeddings)
        self.out.weight = self.target_embed.weight
        self.drop = nn.Dropout(dropout)
        self.load_state_dict(
            {_renamed(name): torch.tensor(x.numpy()) for name, x in model.state_dict().items()}
        )

    def forward(self, source: Tensor, lengths: Tensor, previous: Tensor) -> Tensor:
        embedded = self.drop(self.source_embed(source) * self.width**0.5)
        packed = pack_padded_sequence(embedded, lengths, batch_first=True, enforce_sorted=False)
        packed, (last, _) = self.encoder(packed)
        encoded, _ = pad_packed_sequence(packed, batch_first=True, total_length=source.shape[1])
        values = self.memory_norm(encoded + embedded)
        first = self.bridge(torch.cat([last[0], last[1]], 1)).tanh()[None]
        inputs = self.drop(self.target_embed(previous) * self.width**0.5)
        hidden, _ = self.decoder(inputs, (first, torch.zeros_like(first)))
        is_real = torch.arange(source.shape[1]) < lengths[:, None]
        context = F.scaled_dot_product_attention(hidden, self.key(values), values, is_real[:, None])
        return self.out(self.drop(self.combine(torch.cat([hidden, context], 2)).tanh()))


def _renamed(name: str) -> str:
    """The decoder is a cell in Sampan, and a layer here."""
    return name.replace(".0.", ".") + "_l0" if name.startswith("decoder.") else name
