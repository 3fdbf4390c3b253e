"""BERT (Devlin et al. 2019), and its weights as the `transformers` library publishes them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from sampan import nn
from sampan.core.functions import cat
from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import arange
from sampan.nn import functional as F

# The keys of a published config.json that are arguments of `Bert`
_ARGUMENTS = (
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "intermediate_size",
    "max_position_embeddings",
    "type_vocab_size",
    "layer_norm_eps",
)
# Any other value of these keys means a network that is not this one.
_REQUIRED = {
    "model_type": "bert",
    "hidden_act": "gelu",
    "position_embedding_type": "absolute",
    "is_decoder": False,
}

_PUBLISHED_EMBEDDINGS = {
    "words": "word_embeddings",
    "positions": "position_embeddings",
    "segments": "token_type_embeddings",
    "norm": "LayerNorm",
}
_PUBLISHED_LAYER = {
    "self_attn.out_proj": "attention.output.dense",
    "norm1": "attention.output.LayerNorm",
    "linear1": "intermediate.dense",
    "linear2": "output.dense",
    "norm2": "output.LayerNorm",
}


class Bert(nn.Module):
    """The encoder, without a head. The defaults are BERT-base's sizes.

    With `sparse`, a step updates only the embeddings of the tokens that it saw.
    """

    def __init__(
        self,
        vocab_size: int = 30522,
        hidden_size: int = 768,
        num_hidden_layers: int = 12,
        num_attention_heads: int = 12,
        intermediate_size: int = 3072,
        max_position_embeddings: int = 512,
        type_vocab_size: int = 2,
        layer_norm_eps: float = 1e-12,
        *,
        dropout: float = 0.1,
        sparse: bool = False,
    ) -> None:
        self.hidden_size = hidden_size
        self.words = nn.Embedding(vocab_size, hidden_size, sparse=sparse)
        self.positions = nn.Embedding(max_position_embeddings, hidden_size)
        self.segments = nn.Embedding(type_vocab_size, hidden_size)
        self.norm = nn.LayerNorm(hidden_size, layer_norm_eps)
        self.drop = nn.Dropout(dropout)
        self.layers = nn.ModuleList()
        sizes = hidden_size, num_attention_heads, intermediate_size
        for _ in range(num_hidden_layers):
            layer = nn.TransformerEncoderLayer(
                *sizes, dropout, "gelu", layer_norm_eps, batch_first=True
            )
            layer.dropout.p = 0.0  # BERT has none between its two dense layers
            self.layers.append(layer)

    @classmethod
    def from_config(cls, config: Mapping[str, Any], **options: Any) -> Bert:
        """An untrained encoder with the sizes of a published config.json."""
        for key, value in _REQUIRED.items():
            if config.get(key, value) != value:
                raise ValueError(f"its {key} is {config[key]!r}, and only {value!r} is supported")
        sizes = {key: config[key] for key in _ARGUMENTS if key in config}
        for key, value in sizes.items():
            if type(value) is not (float if key == "layer_norm_eps" else int) or not value > 0:
                raise ValueError(f"its {key} cannot be {value!r}")
        return cls(**sizes, **options)

    def load_published(self, weights: Mapping[str, Tensor]) -> None:
        """Copy in the weights of a `BertModel`, or of a model with one inside; heads are left."""
        published = {_modern_name(name): x for name, x in weights.items()}
        if any(name.startswith(f"encoder.layer.{len(self.layers)}.") for name in published):
            raise ValueError(f"its weights have more layers than {len(self.layers)}")
        state = {}
        for name in self.state_dict():
            sources = _published_names(name)
            if missing := [source for source in sources if source not in published]:
                raise ValueError(f"its weights lack {missing[0]}")
            state[name] = cat([published[source] for source in sources])
        self.load_state_dict(state)

    def forward(self, tokens: Tensor, segments: Tensor, lengths: Tensor) -> Tensor:
        """Hidden states (batch, time, hidden) for tokens and their segments (batch, time)."""
        steps = arange(tokens.shape[1], device=tokens.device)
        x = self.words(tokens) + self.segments(segments) + self.positions(steps)
        hidden: Tensor = self.drop(self.norm(x))
        is_padding = steps >= lengths[:, None]
        for layer in self.layers:
            hidden = layer(hidden, src_key_padding_mask=is_padding)
        return hidden


class BertClassifier(nn.Module):
    """A linear layer on the mean of the hidden states.

    The mean suits every encoder, whereas the first token sums a text up only in some.
    """

    def __init__(self, encoder: Bert, classes: int, dropout: float = 0.1) -> None:
        self.encoder = encoder
        self.drop = nn.Dropout(dropout)
        self.out = nn.Linear(encoder.hidden_size, classes)

    def forward(self, tokens: Tensor, segments: Tensor, lengths: Tensor) -> Tensor:
        hidden = self.encoder(tokens, segments, lengths)
        mean = F.sequence_pool(hidden, lengths, "mean", batch_first=True)
        logits: Tensor = self.out(self.drop(mean))
        return logits


def _modern_name(name: str) -> str:
    """Models with a head have a prefix, and the first ones named a norm's weights in Greek."""
    name = name.removeprefix("bert.")
    return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


def _published_names(name: str) -> list[str]:
    """The published tensors that, joined, make our tensor `name`."""
    if not name.startswith("layers."):
        part, kind = name.split(".")
        return [f"embeddings.{_PUBLISHED_EMBEDDINGS[part]}.{kind}"]
    _, number, rest = name.split(".", 2)
    part, kind = rest.rsplit(".", 1)
    if kind.startswith("in_proj_"):
        parts = [f"attention.self.{x}" for x in ("query", "key", "value")]
    else:
        parts = [_PUBLISHED_LAYER[part]]
    return [f"encoder.layer.{number}.{x}.{kind.removeprefix('in_proj_')}" for x in parts]
