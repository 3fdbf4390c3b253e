"""The Transformer, with PyTorch's weights and masks."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias, Unpack

from sampan.core.creation import full
from sampan.core.tensor import Tensor
from sampan.nn import functional as F
from sampan.nn import init
from sampan.nn.attention import MultiheadAttention
from sampan.nn.containers import ModuleList
from sampan.nn.dense import Linear
from sampan.nn.module import Module, Placement
from sampan.nn.noise import Dropout
from sampan.nn.normalization import LayerNorm

Function: TypeAlias = Callable[[Tensor], Tensor]

_ACTIVATIONS: dict[str, Function] = {"relu": F.relu, "gelu": F.gelu}


class _Layer(Module):
    """Attentions and a perceptron in turn. The nth has a `norm{n}` and a `dropout{n}`."""

    _attentions: ClassVar[tuple[str, ...]]
    self_attn: MultiheadAttention

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Function = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        **placement: Unpack[Placement],
    ) -> None:
        if not callable(activation) and activation not in _ACTIVATIONS:
            raise ValueError(
                f"{type(self).__name__}: activation must be 'relu', 'gelu' or a function, "
                f"not {activation!r}"
            )
        for name in self._attentions:
            attention = MultiheadAttention(d_model, nhead, dropout, bias, batch_first=batch_first)
            self.add_module(name, attention)
        self.linear1 = Linear(d_model, dim_feedforward, bias)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, bias)
        self.norm_first = norm_first
        numbers = range(1, len(self._attentions) + 2)
        for number in numbers:
            self.add_module(f"norm{number}", LayerNorm(d_model, layer_norm_eps, bias=bias))
        for number in numbers:
            self.add_module(f"dropout{number}", Dropout(dropout))
        self.activation = activation if callable(activation) else _ACTIVATIONS[activation]
        self._place(placement)

    def _run(self, x: Tensor, *attentions: Function) -> Tensor:
        for number, branch in enumerate([*attentions, self._perceptron], 1):
            norm, dropout = getattr(self, f"norm{number}"), getattr(self, f"dropout{number}")
            x = x + dropout(branch(norm(x))) if self.norm_first else norm(x + dropout(branch(x)))
        return x

    def _perceptron(self, x: Tensor) -> Any:
        return self.linear2(self.dropout(self.activation(self.linear1(x))))


class TransformerEncoderLayer(_Layer):
    """Self-attention and then a two-layer perceptron, each added to its own input.

    Layer normalisation follows each sum, or with `norm_first` precedes each branch.
    """

    _attentions = ("self_attn",)

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        """The shapes and masks are those of `MultiheadAttention`."""
        return self._run(
            src, _attending(self.self_attn, None, src_mask, src_key_padding_mask, is_causal)
        )


class TransformerDecoderLayer(_Layer):
    """`TransformerEncoderLayer`, with attention to a `memory` before the perceptron."""

    _attentions = ("self_attn", "multihead_attn")
    multihead_attn: MultiheadAttention

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        return self._run(
            tgt,
            _attending(self.self_attn, None, tgt_mask, tgt_key_padding_mask, tgt_is_causal),
            _attending(
                self.multihead_attn, memory, memory_mask, memory_key_padding_mask, memory_is_causal
            ),
        )


class _Stack(Module):
    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        if num_layers < 1:
            raise ValueError(
                f"{type(self).__name__}: num_layers must be positive, not {num_layers}"
            )
        self.layers = ModuleList(copy.deepcopy(layer) for _ in range(num_layers))
        self.num_layers = num_layers
        self.norm = norm

    def _run(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        for layer in self.layers:
            x = layer(x, *args, **kwargs)
        return x if self.norm is None else self.norm(x)


class TransformerEncoder(_Stack):
    """Copies of one layer in turn, and then `norm`. They start from that layer's weights.

    There are no nested tensors for `enable_nested_tensor` to allow.
    """

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm)

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        return self._run(src, mask, src_key_padding_mask, is_causal=bool(is_causal))


class TransformerDecoder(_Stack):
    """As `TransformerEncoder`, for copies of a `TransformerDecoderLayer`."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        masks = tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask
        return self._run(tgt, memory, *masks, bool(tgt_is_causal), memory_is_causal)


class Transformer(Module):
    """An encoder and a decoder, each of which ends in a layer normalisation."""

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Function = "relu",
        *,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        **placement: Unpack[Placement],
    ) -> None:
        shapes = d_model, nhead, dim_feedforward
        settings = *shapes, dropout, activation, layer_norm_eps, batch_first, norm_first, bias
        first, second = (LayerNorm(d_model, layer_norm_eps, bias=bias) for _ in range(2))
        self.encoder = TransformerEncoder(
            TransformerEncoderLayer(*settings), num_encoder_layers, first
        )
        self.decoder = TransformerDecoder(
            TransformerDecoderLayer(*settings), num_decoder_layers, second
        )
        for parameter in self.parameters():
            if parameter.ndim > 1:
                init.xavier_uniform_(parameter)
        self._place(placement)

    def forward(
        self,
        src: Tensor,
        tgt: Tensor,
        src_mask: Tensor | None = None,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Any:
        memory = self.encoder(src, src_mask, src_key_padding_mask, src_is_causal)
        masks = tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask
        return self.decoder(tgt, memory, *masks, tgt_is_causal, memory_is_causal)

    @staticmethod
    def generate_square_subsequent_mask(sz: int, **placement: Unpack[Placement]) -> Tensor:
        """The (sz, sz) mask that hides later keys: -inf above the diagonal, and zeros elsewhere."""
        return full((sz, sz), -math.inf, **placement).triu(1)


def _attending(
    attention: Module,
    memory: Tensor | None,
    mask: Tensor | None,
    padding: Tensor | None,
    is_causal: bool,
) -> Function:
    """A branch that attends to `memory`, or else to its own input."""

    def attend(x: Tensor) -> Any:
        keys = x if memory is None else memory
        return attention(
            x, keys, keys, padding, need_weights=False, attn_mask=mask, is_causal=is_causal
        )[0]

    return attend
