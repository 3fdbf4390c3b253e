"""The `inplace` option of activations and dropout."""

from __future__ import annotations

from collections.abc import Callable

from sampan.core.tensor import Tensor
from sampan.core.tensor.halves import in_float32


def applied(function: Callable[[Tensor], Tensor], input: Tensor, inplace: bool) -> Tensor:
    """`function(input)`, perhaps written over `input`. A copy keeps what the gradient reads."""
    return input.copy_(_call(function, input.clone())) if inplace else _call(function, input)


@in_float32
def _call(function: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    return function(input)
