"""Attention, and the rotary embedding of positions."""

from __future__ import annotations

import math
from typing import Literal

from sampan.core.functions import cat, stack
from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import arange
from sampan.formats.onnx.graph import dtype_numbered
from sampan.formats.onnx.limits import require_room
from sampan.formats.onnx.operators.arithmetic import matmul
from sampan.formats.onnx.registry import operator
from sampan.ir import dtypes
from sampan.ir.sizes import describe
from sampan.nn import functional as F
from sampan.nn.functional.attention import masked, masked_softmax


@operator("Attention", since=23)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    key_counts: Tensor | None = None,
    *,
    is_causal: bool = False,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    output_count: int,
) -> list[Tensor]:
    """The result, the keys and the values with their past, and one of the stages of the scores."""
    q = _split_heads(query, q_num_heads)
    k, v = (_split_heads(x, kv_num_heads) for x in (key, value))
    offset: Tensor | int = 0  # how many keys come before the first query
    if past_key is not None and past_value is not None and key_counts is None:
        k, v, offset = cat([past_key, k], 2), cat([past_value, v], 2), past_key.shape[2]
    elif past_key is not None or past_value is not None:
        raise ValueError("past_key and past_value go together, and not with nonpad_kv_seqlen")
    require_room((*q.shape[:3], k.shape[2]))
    keys = arange(k.shape[2])
    masks = [] if attn_mask is None else [_padded(attn_mask, k.shape[2])]
    if key_counts is not None:
        key_counts = key_counts.reshape(-1, 1, 1, 1)
        masks.append(keys < key_counts)
        offset = key_counts - q.shape[2]
    lead = keys - (arange(q.shape[2])[:, None] + offset)  # of each key over each query
    if is_causal or right_window_size >= 0:
        masks.append(lead <= (0 if is_causal else right_window_size))
    if left_window_size >= 0:
        masks.append(lead >= -left_window_size)

    # No step is rounded to 16 bits, so only a precision of float64 changes anything.
    asked = query.dtype if softmax_precision is None else dtype_numbered(softmax_precision)
    wide = dtypes.float64 if dtypes.float64 in (asked, query.dtype) else dtypes.float32
    shared_k, shared_v = (_shared(x.to(wide), q.shape[1]) for x in (k, v))
    scale = 1 / math.sqrt(q.shape[3]) if scale is None else scale
    scores = matmul(q.to(wide), shared_k.transpose(2, 3)) * scale
    capped = (scores / softcap).tanh() * softcap if softcap > 0 else scores
    weights = masked_softmax(capped, masks)
    y = matmul(weights, shared_v).to(q.dtype)
    results = [_merge_heads(y) if query.ndim == 3 else y, k, v]
    if output_count > 3:
        stages = [scores, capped, masked(capped, masks), weights]
        results.append(stages[qk_matmul_output_mode].to(q.dtype))
    return results


@operator("RotaryEmbedding", since=23)
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    *,
    interleaved: bool = False,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = _split_heads(x, num_heads)
    width = rotary_embedding_dim or heads.shape[3]
    if position_ids is not None:
        cos, sin = F.embedding(position_ids, cos), F.embedding(position_ids, sin)
    if cos.ndim != 3 or cos.shape != sin.shape or 2 * cos.shape[2] != width:
        raise ValueError(
            f"the cosines {describe(cos.shape)} and sines {describe(sin.shape)} must be "
            f"(batch, time, half of the {width} elements that turn)"
        )
    turning = heads.narrow(3, 0, width)
    first, second = (turning[..., ::2], turning[..., 1::2]) if interleaved else turning.chunk(2, 3)
    cos, sin = (table[:, None].expand(first.shape) for table in (cos, sin))
    turned = [cos * first - sin * second, sin * first + cos * second]
    y = cat([*([stack(turned, 4).flatten(3)] if interleaved else turned), heads[..., width:]], 3)
    return _merge_heads(y) if x.ndim == 3 else y


def _split_heads(x: Tensor, heads: int | None) -> Tensor:
    """(batch, heads, time, width), from that or from (batch, time, heads * width)."""
    if x.ndim == 4:
        return x
    if x.ndim != 3 or heads is None or heads < 1 or x.shape[2] % heads:
        raise ValueError(
            f"{describe(x.shape)} must have four axes, or three and a number of heads that "
            "divides the last"
        )
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).transpose(1, 2)


def _merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def _shared(x: Tensor, heads: int) -> Tensor:
    """Each head of keys or values, repeated for the neighbouring heads of queries that share it."""
    if heads % x.shape[1]:
        raise ValueError(f"{heads} heads of queries cannot share those of {describe(x.shape)}")
    return x.repeat_interleave(heads // x.shape[1], 1)


def _padded(mask: Tensor, keys: int) -> Tensor:
    """A mask that is too short hides the remaining keys."""
    if mask.size(-1) >= keys:
        return mask
    hidden = False if mask.dtype is dtypes.bool_ else -math.inf
    return F.pad(mask, (0, keys - mask.size(-1)), value=hidden)
