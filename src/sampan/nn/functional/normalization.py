"""Normalisation."""

from __future__ import annotations

from collections.abc import Sequence

from sampan.core.tensor import Tensor
from sampan.ir.sizes import describe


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
