"""The Transformer, with PyTorch's weights and masks."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from types import NoneType
from typing import Any, ClassVar, TypeAlias, Unpack

from sampan.core.context import TraceError, context
from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import full, zeros_like
from sampan.ir import dtypes
from sampan.nn import functional as F
from sampan.nn import init
from sampan.nn.activations import ReLU
from sampan.nn.attention import MultiheadAttention
from sampan.nn.containers import ModuleList
from sampan.nn.dense import Linear
from sampan.nn.module import Module, Placement, is_overridden
from sampan.nn.noise import Dropout
from sampan.nn.normalization import LayerNorm

Function: TypeAlias = Callable[[Tensor], Tensor]

_ACTIVATIONS: dict[str, Function] = {"relu": F.relu, "gelu": F.gelu}


class _Layer(Module):
    """Attentions and a perceptron in turn. The nth has a `norm{n}` and a `dropout{n}`."""

    _attentions: ClassVar[tuple[str, ...]]
    self_attn: MultiheadAttention
    dropout1: Dropout
    dropout2: Dropout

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

    def _sa_block(
        self,
        x: Tensor,
        attn_mask: Tensor | None,
        key_padding_mask: Tensor | None,
        is_causal: bool = False,
    ) -> Any:
        return self.dropout1(_attend(self.self_attn, x, x, attn_mask, key_padding_mask, is_causal))

    def _ff_block(self, x: Tensor) -> Any:
        last_dropout = getattr(self, f"dropout{len(self._attentions) + 1}")
        return last_dropout(self.linear2(self.dropout(self.activation(self.linear1(x)))))

    def _add_in_turn(self, x: Tensor, *blocks: Function) -> Tensor:
        for number, block in enumerate(blocks, 1):
            norm = getattr(self, f"norm{number}")
            x = x + block(norm(x)) if self.norm_first else norm(x + block(x))
        return x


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
        mask, padding = src_mask, src_key_padding_mask
        if _has_custom_attention(self):
            mask, padding = _additive(mask, src), _additive(padding, src)
        return self._add_in_turn(
            src, lambda x: self._sa_block(x, mask, padding, is_causal=is_causal), self._ff_block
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
        memory_masks = memory_mask, memory_key_padding_mask, memory_is_causal
        return self._add_in_turn(
            tgt,
            lambda x: self._sa_block(x, tgt_mask, tgt_key_padding_mask, tgt_is_causal),
            lambda x: self._mha_block(x, memory, *memory_masks),
            self._ff_block,
        )

    def _mha_block(
        self,
        x: Tensor,
        mem: Tensor,
        attn_mask: Tensor | None,
        key_padding_mask: Tensor | None,
        is_causal: bool = False,
    ) -> Any:
        masks = attn_mask, key_padding_mask, is_causal
        return self.dropout2(_attend(self.multihead_attn, x, mem, *masks))


class _Stack(Module):
    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        if num_layers < 1:
            raise ValueError(
                f"{type(self).__name__}: num_layers must be positive, not {num_layers}"
            )
        self.layers = ModuleList(copy.deepcopy(layer) for _ in range(num_layers))
        self.num_layers = num_layers
        self.norm = norm

    def _is_custom(self) -> bool:
        """Whether users' code sees the masks. It gets them in PyTorch's form, which costs more."""
        return any(_has_custom_attention(x) or is_overridden(type(x).forward) for x in self.layers)

    def _through_layers(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        for layer in self.layers:
            x = layer(x, *args, **kwargs)
        return x if self.norm is None else self.norm(x)


class TransformerEncoder(_Stack):
    """Copies of one layer in turn, and then `norm`. They start from that layer's weights.

    There are no nested tensors for `enable_nested_tensor` to allow, so padded steps always hold
    what they do in training.
    """

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm)
        self.enable_nested_tensor = enable_nested_tensor

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        padding = src_key_padding_mask
        if (mask is not None or padding is not None) and self._is_custom():
            mask, padding = _additive(mask, src), _additive(padding, src)
            is_causal = _is_causal(mask, "is_causal") if is_causal is None else is_causal
        return self._through_layers(
            src, src_mask=mask, is_causal=bool(is_causal), src_key_padding_mask=padding
        )


class TransformerDecoder(_Stack):
    """As `TransformerEncoder`, for copies of a `TransformerDecoderLayer`."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        activation = decoder_layer._modules.get("activation")
        if isinstance(decoder_layer, _Layer) and type(activation) not in (NoneType, ReLU):
            raise NotImplementedError(
                "TransformerDecoder: PyTorch's copies of the layer would use ReLU in place of the "
                f"module {type(activation).__name__}; give a function such as F.gelu, or assign "
                "the module to each layer's activation afterwards"
            )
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
        if tgt_is_causal is None and tgt_mask is not None and self._is_custom():
            tgt_is_causal = _is_causal(_additive(tgt_mask, tgt), "tgt_is_causal")
        return self._through_layers(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=bool(tgt_is_causal),
            memory_is_causal=memory_is_causal,
        )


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
        self.d_model = d_model
        self.nhead = nhead
        self.batch_first = batch_first
        self._place(placement, self._reset_parameters)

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
        memory = self.encoder(
            src, mask=src_mask, src_key_padding_mask=src_key_padding_mask, is_causal=src_is_causal
        )
        return self.decoder(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=tgt_is_causal,
            memory_is_causal=memory_is_causal,
        )

    @staticmethod
    def generate_square_subsequent_mask(sz: int, **placement: Unpack[Placement]) -> Tensor:
        """The (sz, sz) mask that hides later keys: -inf above the diagonal, and zeros elsewhere."""
        return full((sz, sz), -math.inf, **placement).triu(1)

    def _reset_parameters(self) -> None:
        for parameter in self.parameters():
            if parameter.ndim > 1:
                init.xavier_uniform_(parameter)


def _attend(
    attention: Module,
    x: Tensor,
    keys: Tensor,
    mask: Tensor | None,
    padding: Tensor | None,
    is_causal: bool,
) -> Any:
    masks = {"attn_mask": mask, "key_padding_mask": padding, "is_causal": is_causal}
    return attention(x, keys, keys, need_weights=False, **masks)[0]


def _has_custom_attention(layer: Any) -> bool:
    return not isinstance(layer, _Layer) or any(
        map(is_overridden, (layer._sa_block, type(layer.self_attn).forward))
    )


def _additive(mask: Tensor | None, like: Tensor) -> Tensor | None:
    """A boolean mask as what it adds to the scores."""
    if mask is None or mask.dtype is not dtypes.bool_:
        return mask
    return zeros_like(mask, dtype=like.dtype).masked_fill(mask, -math.inf)


def _is_causal(mask: Tensor | None, argument: str) -> bool:
    """Whether an additive mask hides just the later keys."""
    if mask is None or mask.ndim != 2:
        return False
    if context.trace:
        raise TraceError(
            "PyTorch tells a subclassed Transformer layer whether its mask is causal, but the "
            f"mask's values are unknown while compiling; pass {argument}=True or {argument}=False"
        )
    return bool((mask == full(mask.shape, -math.inf).triu(1)).all())
