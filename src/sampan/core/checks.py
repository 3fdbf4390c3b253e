"""Checks on values that also work in a compiled step, which then stops before it writes state."""

from __future__ import annotations

from sampan.core.tensor import Tensor
from sampan.core.tensor.base import node_of, wrap
from sampan.ir.primitives.elementwise import CHECK_INDEX, Failure

_NOT_FINITE = Failure(FloatingPointError, "the value is not finite")


def require_finite(x: Tensor) -> Tensor:
    """`x`, or FloatingPointError."""
    return require(x.detach().isfinite(), _NOT_FINITE, x)


def require(condition: Tensor, failure: Failure, result: Tensor) -> Tensor:
    """`result`, if `condition` holds everywhere. A compiled step checks only if it uses that."""
    faults = node_of((~condition).sum())
    return result + wrap(CHECK_INDEX(faults, bound=1, wrap=False, failure=failure))
