"""Dense products."""

from __future__ import annotations

from sampan.core.tensor import Tensor
from sampan.core.tensor.base import node_of
from sampan.ir.sizes import describe, example


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`, for a weight of shape (out, in)."""
    if node_of(input).shape[-1:] != weight.shape[-1:]:
        raise ValueError(
            f"linear: input {describe(input.shape)} must end in the {example(weight.shape[-1])} "
            f"features of weight {describe(weight.shape)}; reshape it or change in_features"
        )
    product = input @ weight.T
    return product if bias is None else product + bias
