"""An LSTM encoder and decoder, joined by attention."""

from __future__ import annotations

import math
from typing import NamedTuple, TypeAlias

from sampan import nn
from sampan.core.creation import arange, zeros
from sampan.core.functions import cat, where
from sampan.core.scan import scan
from sampan.core.tensor import Tensor

DecoderState: TypeAlias = list[tuple[Tensor, Tensor]]  # each layer's (h, c), both (batch, width)


class Memory(NamedTuple):
    """Encoded sentences, which the decoder attends to."""

    keys: Tensor  # (batch, source time, width)
    values: Tensor  # the same
    is_real: Tensor  # (batch, source time); false for padding


class AttentionTranslator(nn.Module):
    """A bidirectional encoder, and a decoder with Luong's attention and a tied output layer.

    What the decoder attends to is not fed back into its state, so in training only the recurrent
    product and the attention itself stay in the compiled loop.
    """

    def __init__(
        self,
        source_size: int,
        target_size: int,
        width: int,
        num_layers: int = 1,
        dropout: float = 0.0,
    ) -> None:
        if width % 2:
            raise ValueError(f"the width must be even, half for each direction, not {width}")
        self.width = width
        self.source_embed = nn.Embedding(source_size, width)
        self.encoder = nn.LSTM(
            width, width // 2, num_layers, batch_first=True, dropout=dropout, bidirectional=True
        )
        self.memory_norm = nn.LayerNorm(width)
        self.key = nn.Linear(width, width, bias=False)
        self.bridge = nn.Linear(width, width)
        self.target_embed = nn.Embedding(target_size, width)
        self.decoder = nn.ModuleList([nn.LSTMCell(width, width) for _ in range(num_layers)])
        self.combine = nn.Linear(2 * width, width)
        self.out = nn.Linear(width, target_size)
        self.drop = nn.Dropout(dropout)
        for embed in (self.source_embed, self.target_embed):
            nn.init.normal_(embed.weight, std=1 / math.sqrt(width))
        self.out.weight = self.target_embed.weight

    def forward(self, source: Tensor, lengths: Tensor, previous: Tensor) -> Tensor:
        """Logits (batch, time, target vocabulary) for the tokens that follow `previous`.

        `source` and `previous` are (batch, time), each with a time of its own. No source is empty.
        """
        memory, state = self.encode(source, lengths)

        def cell(state: DecoderState, token: Tensor) -> tuple[DecoderState, Tensor]:
            state, features, _ = self.decode(memory, state, token)
            return state, features

        _, features = scan(cell, state, previous.transpose(0, 1))
        logits: Tensor = self.out(self.drop(features.transpose(0, 1)))
        return logits

    def encode(self, source: Tensor, lengths: Tensor) -> tuple[Memory, DecoderState]:
        """The memory of each sentence, and the decoder's first state."""
        embedded = self._embedded(self.source_embed, source)
        encoded, (last, _) = self.encoder(embedded, lengths=lengths)
        # With the embedding added, a word can be translated before the encoder has learnt anything.
        values = self.memory_norm(encoded + embedded)
        is_real = arange(source.shape[1]) < lengths[:, None]
        memory = Memory(self.key(values) / math.sqrt(self.width), values, is_real)
        hidden = self.bridge(cat([last[-2], last[-1]], dim=1)).tanh()
        return memory, [(hidden, zeros(hidden.shape)) for _ in self.decoder]

    def decode(
        self, memory: Memory, state: DecoderState, token: Tensor
    ) -> tuple[DecoderState, Tensor, Tensor]:
        """One step: the next state, the features for `out`, and the attention (batch, source)."""
        x = self._embedded(self.target_embed, token)
        advanced: DecoderState = []
        for layer, before in zip(self.decoder, state, strict=True):
            advanced.append(layer(self.drop(x) if advanced else x, before))
            x = advanced[-1][0]
        scores = (memory.keys * x[:, None]).sum(2)
        attention = where(memory.is_real, scores, -math.inf).softmax(1)
        context = (attention[:, :, None] * memory.values).sum(1)
        return advanced, self.combine(cat([x, context], dim=1)).tanh(), attention

    def _embedded(self, embed: nn.Embedding, tokens: Tensor) -> Tensor:
        """Rows are small enough to serve the output layer, so here they are scaled to unit size."""
        embedded: Tensor = self.drop(embed(tokens) * math.sqrt(self.width))
        return embedded
