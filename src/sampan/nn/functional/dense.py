"""Dense products."""

from __future__ import annotations

from sampan.core.deferred.calls import recorded
from sampan.core.device import Device
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import node_of
from sampan.core.tensor.halves import in_float32
from sampan.ir.dtypes import float16
from sampan.ir.node import Node
from sampan.ir.sizes import describe, example


@recorded
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`, for a weight of shape (out, in)."""
    if node_of(input).shape[-1:] != weight.shape[-1:]:
        raise ValueError(
            f"linear: input {describe(input.shape)} must end in the {example(weight.shape[-1])} "
            f"features of weight {describe(weight.shape)}; reshape it or change in_features"
        )
    needs_room = bias is not None and may_overflow_before_bias(node_of(input))
    return (_affine_in_float32 if needs_room else _affine)(input, weight, bias)


def may_overflow_before_bias(x: Node) -> bool:
    """Whether a product with `x` should stay in float32 until its bias is added.

    Bfloat16 has the range of float32, and CUDA's float16 kernels are too fast to give up.
    """
    return x.dtype is float16 and Device._at(x.place).type != "cuda"


def _affine(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = input @ weight.T
    return product if bias is None else product + bias


_affine_in_float32 = in_float32(_affine)
