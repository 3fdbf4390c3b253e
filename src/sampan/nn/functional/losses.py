"""Losses."""

from __future__ import annotations

from sampan.core.creation import arange
from sampan.core.functions import where
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import node_of, wrap
from sampan.ir import dtypes
from sampan.ir.primitives.indexed import check_index
from sampan.ir.sizes import describe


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
