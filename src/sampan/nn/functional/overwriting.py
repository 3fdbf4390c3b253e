"""The `inplace` option of activations and dropout."""

from __future__ import annotations

from collections.abc import Callable

from sampan.core.tensor import Tensor


def applied(function: Callable[[Tensor], Tensor], input: Tensor, inplace: bool) -> Tensor:
    """`function(input)`, perhaps written over `input`. A copy keeps what the gradient reads."""
    return input.copy_(function(input.clone())) if inplace else function(input)
