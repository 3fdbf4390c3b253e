"""Multi-head and additive attention."""

from __future__ import annotations

import math
from typing import Unpack

from sampan.core.functions import where
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import node_of
from sampan.core.tensor.decorators import widened
from sampan.ir import dtypes
from sampan.ir.sizes import describe
from sampan.nn import functional as F
from sampan.nn import init
from sampan.nn.dense import Linear
from sampan.nn.functional.activations import check_probability
from sampan.nn.functional.attention import dot_product_weights, masked_softmax
from sampan.nn.functional.pooling import Lengths, steps_and_ends
from sampan.nn.module import Module, Placement, is_overridden
from sampan.nn.parameter import Parameter, blank_parameter


class MultiheadAttention(Module):
    """Scaled dot-product attention in several heads, with PyTorch's weights and masks."""

    _fixed_settings = ("add_zero_attn", "bias_k", "bias_v")
    _absent_methods = ("merge_masks",)
    add_zero_attn = False
    bias_k = bias_v = None
    in_proj_weight: Parameter
    q_proj_weight: Parameter
    k_proj_weight: Parameter
    v_proj_weight: Parameter
    in_proj_bias: Parameter | None

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        **placement: Unpack[Placement],
    ) -> None:
        if min(embed_dim, num_heads) < 1 or embed_dim % num_heads:
            raise ValueError(
                f"MultiheadAttention: embed_dim {embed_dim} must be a positive multiple "
                f"of num_heads {num_heads}"
            )
        check_probability("MultiheadAttention", dropout, "the dropout probability")
        self.embed_dim = embed_dim
        self.num_heads = num_heads
        self.head_dim = embed_dim // num_heads
        self.dropout = dropout
        self.kdim = embed_dim if kdim is None else kdim
        self.vdim = embed_dim if vdim is None else vdim
        self.batch_first = batch_first

        self._qkv_same_embed_dim = is_packed = self.kdim == self.vdim == embed_dim
        packed = blank_parameter(3 * embed_dim, embed_dim) if is_packed else None
        self.register_parameter("in_proj_weight", packed)
        for letter, width in zip("qkv", (embed_dim, self.kdim, self.vdim), strict=True):
            weight = None if is_packed else blank_parameter(embed_dim, width)
            self.register_parameter(f"{letter}_proj_weight", weight)
        self.register_parameter("in_proj_bias", blank_parameter(3 * embed_dim) if bias else None)
        self._draw_in_projections()
        self.out_proj = Linear(embed_dim, embed_dim, bias)
        self._zero_biases()
        # The built-in one would only draw the projections a second time.
        reset = self._reset_parameters
        self._place(placement, reset if is_overridden(reset) else None)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The output, in the query's shape, and the weights, (batch, [heads,] queries, keys).

        Inputs are (time, batch, features), or (batch, time, features) with `batch_first`, or
        (time, features). `key_padding_mask` is (batch, keys), and `attn_mask` is (queries, keys) or
        (batch * heads, queries, keys). A boolean mask is true where a key is hidden, and any other
        is added to the scores. `is_causal` hides later keys, with or without a mask.
        """
        self._check_inputs(query, key, value)
        is_time_first = query.ndim == 3 and not self.batch_first
        q, k, v = (  # each ([batch,] heads, time, head_dim)
            self._split_heads(x.transpose(0, 1) if is_time_first else x)
            for x in self._project(query, key, value)
        )
        masks = self._masks(key_padding_mask, attn_mask, q, k)
        weights = dot_product_weights(widened(q), k, masks, is_causal)
        weights = F.dropout(weights, self.dropout, self.training)
        mixed = (weights @ v).to(v.dtype).transpose(-3, -2)  # ([batch,] queries, heads, head_dim)
        output = self.out_proj((mixed.transpose(0, 1) if is_time_first else mixed).flatten(-2))
        if not need_weights:
            return output, None
        return output, (weights.mean(-3) if average_attn_weights else weights).to(v.dtype)

    def extra_repr(self) -> str:
        return f"{self.embed_dim}, num_heads={self.num_heads}"

    def _reset_parameters(self) -> None:
        self._draw_in_projections()
        self._zero_biases()

    def _draw_in_projections(self) -> None:
        for name in ["in"] if self._qkv_same_embed_dim else "qkv":
            init.xavier_uniform_(getattr(self, f"{name}_proj_weight"))

    def _zero_biases(self) -> None:
        for bias in () if self.in_proj_bias is None else (self.in_proj_bias, self.out_proj.bias):
            if bias is not None:
                init.zeros_(bias)

    def _check_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        if is_overridden(type(self.out_proj).forward):
            raise NotImplementedError(
                f"MultiheadAttention: PyTorch takes the weight and the bias of out_proj and never "
                f"calls it, so it would skip {type(self.out_proj).__name__}.forward; keep a plain "
                "nn.Linear there, and do the rest to the attention's output"
            )
        batch_axis = 0 if self.batch_first else 1
        if not (
            node_of(query).ndim == node_of(key).ndim == node_of(value).ndim
            and query.ndim in (2, 3)
            and (query.ndim == 2 or query.shape[batch_axis] == key.shape[batch_axis])
            and (query.shape[-1], key.shape[-1]) == (self.embed_dim, self.kdim)
            and value.shape == (*key.shape[:-1], self.vdim)
        ):
            axes = "batch, {}" if self.batch_first else "{}, batch"
            queries, keys = axes.format("queries"), axes.format("keys")
            raise ValueError(
                f"MultiheadAttention: query {describe(query.shape)}, key {describe(key.shape)} "
                f"and value {describe(value.shape)} must have the shapes ({queries}, "
                f"{self.embed_dim}), ({keys}, {self.kdim}) and ({keys}, {self.vdim})"
            )

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        packed, bias = self.in_proj_weight, self.in_proj_bias
        if not self._qkv_same_embed_dim:
            weights: tuple[Tensor, ...] = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        elif query is key and key is value:  # one wide product
            return F.linear(query, packed, bias).chunk(3, dim=-1)
        else:
            weights = packed.chunk(3)
        biases = (None,) * 3 if bias is None else bias.chunk(3)
        return tuple(map(F.linear, (query, key, value), weights, biases))

    def _split_heads(self, x: Tensor) -> Tensor:
        heads = self.num_heads
        return x.reshape(*x.shape[:-1], heads, x.shape[-1] // heads).transpose(-3, -2)

    def _masks(
        self, padding: Tensor | None, pairs: Tensor | None, q: Tensor, k: Tensor
    ) -> list[Tensor]:
        """The masks, shaped to broadcast to the scores. Boolean ones turn true where visible."""
        *batch, heads, queries, _ = q.shape
        keys = k.shape[-2]
        masks = []
        if padding is not None:
            if node_of(padding).shape != (*batch, keys):
                raise ValueError(
                    f"MultiheadAttention: key_padding_mask {describe(padding.shape)} must have "
                    f"the shape {describe((*batch, keys))}, one entry for each key of each row"
                )
            masks.append(padding.reshape(*batch, 1, 1, keys))
        if pairs is not None:
            shared, each = (queries, keys), (math.prod(batch) * heads, queries, keys)
            if node_of(pairs).shape != (shared if pairs.ndim == 2 else each):
                raise ValueError(
                    f"MultiheadAttention: attn_mask {describe(pairs.shape)} must have the shape "
                    f"{describe(shared)}, or {describe(each)} with one for each row and head"
                )
            masks.append(pairs if pairs.ndim == 2 else pairs.reshape(*batch, heads, *shared))
        return [~mask if mask.dtype is dtypes.bool_ else mask for mask in masks]


class AdditiveAttention(Module):
    """Bahdanau's attention: a key's score is `v . tanh(W query + U key + b)`."""

    def __init__(
        self,
        query_size: int,
        key_size: int,
        hidden_size: int,
        batch_first: bool = False,
        **placement: Unpack[Placement],
    ) -> None:
        if min(query_size, key_size, hidden_size) < 1:
            raise ValueError(
                "AdditiveAttention: query_size, key_size and hidden_size must be positive"
            )
        self.batch_first = batch_first
        self.query_proj = Linear(query_size, hidden_size, bias=False)
        self.key_proj = Linear(key_size, hidden_size)
        self.score_weight = blank_parameter(hidden_size)
        self._place(placement, self.reset_parameters)

    def reset_parameters(self) -> None:
        """Draw `score_weight` afresh. The two projections are layers with a reset of their own."""
        bound = 1 / math.sqrt(len(self.score_weight))
        init.uniform_(self.score_weight, -bound, bound)

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, lengths: Lengths | None = None
    ) -> tuple[Tensor, Tensor]:
        """The weighted sum of the values, and the weights, (batch, [queries,] keys).

        Inputs are (time, batch, features), or (batch, time, features) with `batch_first`. The query
        may also be one step, (batch, features), as in a decoder's cell. `lengths` counts each row's
        keys; the padding may hold anything, and an empty row gives zeros.
        """
        self._check_inputs(query, key, value)
        is_step = query.ndim == 2
        masks = []
        if lengths is not None:
            _, steps, ends = steps_and_ends("AdditiveAttention", key, lengths, self.batch_first)
            is_real = steps < ends
            key, value = where(is_real, key, 0.0), where(is_real, value, 0.0)
            masks.append(self._swapped(is_real).transpose(1, 2))  # (batch, 1, keys)
        queries = self.query_proj(query)
        queries = queries[:, None] if is_step else self._swapped(queries)
        keys = self._swapped(self.key_proj(key))
        hidden = (queries[:, :, None] + keys[:, None]).tanh()  # (batch, queries, keys, hidden)
        weights = masked_softmax((hidden * self.score_weight).sum(-1), masks)
        context = weights @ self._swapped(value)
        return (context[:, 0], weights[:, 0]) if is_step else (self._swapped(context), weights)

    def _swapped(self, sequences: Tensor) -> Tensor:
        """From the caller's order of axes to the batch first, or back."""
        return sequences if self.batch_first else sequences.transpose(0, 1)

    def _check_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        batch_axis = 0 if self.batch_first else 1
        widths = self.query_proj.in_features, self.key_proj.in_features
        if not (
            node_of(query).ndim in (2, 3)
            and node_of(key).ndim == node_of(value).ndim == 3
            and query.shape[batch_axis if query.ndim == 3 else 0] == key.shape[batch_axis]
            and (query.shape[-1], key.shape[-1]) == widths
            and key.shape[:2] == value.shape[:2]
        ):
            keys = "batch, keys" if self.batch_first else "keys, batch"
            queries = "batch, [queries,]" if self.batch_first else "[queries,] batch,"
            raise ValueError(
                f"AdditiveAttention: query {describe(query.shape)}, key {describe(key.shape)} and "
                f"value {describe(value.shape)} must have the shapes ({queries} {widths[0]}), "
                f"({keys}, {widths[1]}) and ({keys}, any)"
            )
