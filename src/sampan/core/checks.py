"""Checks on values that also work in a compiled step, which then stops before it writes state."""

from __future__ import annotations

from sampan.core.tensor import Tensor
from sampan.core.tensor.base import node_of, wrap
from sampan.ir.primitives.elementwise import CHECK_INDEX, Failure

_NOT_FINITE = Failure(FloatingPointError, "the value is not finite")


def require_finite(x: Tensor) -> Tensor:
    """`x`, or FloatingPointError. A compiled step makes the check only if it uses the result."""
    faults = node_of((~x.detach().isfinite()).sum())
    zero = wrap(CHECK_INDEX(faults, bound=1, wrap=False, failure=_NOT_FINITE))
    return x + zero
