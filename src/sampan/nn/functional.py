"""Layers and losses as plain functions. All are compositions, which the compiler fuses."""

from __future__ import annotations

import math
from collections.abc import Sequence

from sampan.core.creation import arange, rand
from sampan.core.functions import where
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import node_of, wrap
from sampan.ir import dtypes
from sampan.ir.primitives.indexed import GATHER, check_index
from sampan.ir.sizes import describe, example

__all__ = [
    "cross_entropy",
    "dropout",
    "embedding",
    "gelu",
    "layer_norm",
    "linear",
    "log_softmax",
    "relu",
    "sigmoid",
    "softmax",
    "tanh",
]

relu = Tensor.relu
sigmoid = Tensor.sigmoid
tanh = Tensor.tanh
softmax = Tensor.softmax
log_softmax = Tensor.log_softmax


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "none":
        gate = (input * math.sqrt(0.5)).erf()
    elif approximate == "tanh":
        gate = (math.sqrt(2 / math.pi) * (input + 0.044715 * input**3)).tanh()
    else:
        raise ValueError(f"gelu: approximate must be 'none' or 'tanh', not {approximate!r}")
    return 0.5 * input * (1 + gate)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`, for a weight of shape (out, in)."""
    if node_of(input).shape[-1:] != weight.shape[-1:]:
        raise ValueError(
            f"linear: input {describe(input.shape)} must end in the {example(weight.shape[-1])} "
            f"features of weight {describe(weight.shape)}; reshape it or change in_features"
        )
    product = input @ weight.T
    return product if bias is None else product + bias


def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """The rows of `weight` that `input` names. Row `padding_idx` gets no gradient."""
    indices = check_index(node_of(input), weight.shape[0], "embedding: index")
    rows = wrap(GATHER(node_of(weight), indices))
    if padding_idx is None:
        return rows
    return where((input == padding_idx % weight.shape[0]).unsqueeze(-1), rows.detach(), rows)


def dropout(input: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    if not 0 <= p <= 1:
        raise ValueError(f"dropout: the probability {p} is not between 0 and 1")
    if not training or p == 0:
        return input
    return where(rand(input.shape) >= p, input * (1 / (1 - p) if p < 1 else 0.0), 0.0)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    dims = range(-len(normalized_shape), 0)
    if input.shape[dims.start :] != tuple(normalized_shape):
        raise ValueError(
            f"layer_norm: input {describe(input.shape)} must end in {describe(normalized_shape)}"
        )
    deviation = input - input.mean(dims, keepdim=True)  # two passes, so nothing cancels
    output = deviation * (deviation.square().mean(dims, keepdim=True) + eps).rsqrt()
    if weight is not None:
        output = output * weight
    return output if bias is None else output + bias


def cross_entropy(
    input: Tensor, target: Tensor, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """The loss of logits (N, C, ...) or (C,) against class numbers (N, ...) or ().

    The mean is over the targets that are not ignored, and is zero if there are none.
    """
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"cross_entropy: reduction must be mean, sum or none, not {reduction!r}")
    axis = min(node_of(input).ndim - 1, 1)
    if axis < 0 or node_of(target).shape != input.shape[:axis] + input.shape[axis + 1 :]:
        raise ValueError(
            f"cross_entropy: target {describe(target.shape)} must have the shape of input "
            f"{describe(input.shape)} without its classes, which are dimension 1"
        )
    classes = input.shape[axis]
    counted = target != ignore_index
    labels = wrap(check_index(node_of(where(counted, target, 0)), classes, "cross_entropy: target"))

    # Selecting by comparison keeps the label's logit, and its gradient, in the softmax's kernels.
    numbers = arange(classes, dtype=dtypes.int32).reshape(classes, *[1] * (input.ndim - axis - 1))
    is_label = numbers == labels.int().unsqueeze(axis)
    shifted = input - input.detach().amax(axis, keepdim=True)
    losses = shifted.exp().sum(axis).log() - where(is_label, shifted, 0.0).sum(axis)
    losses = where(counted, losses, 0.0)
    if reduction == "none":
        return losses
    return losses.sum() / counted.sum().clamp(min=1) if reduction == "mean" else losses.sum()
