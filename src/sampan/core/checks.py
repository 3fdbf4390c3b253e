"""Checks on values that also work in a compiled step, which then stops before it writes state."""

from __future__ import annotations

from collections.abc import Iterable

from sampan.core.creation import zeros
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import node_of, wrap
from sampan.ir.primitives.elementwise import CHECK_INDEX, Failure


def require_finite(x: Tensor, result: Tensor, what: str) -> Tensor:
    """`result`, or a FloatingPointError whose message is `what`."""
    return require(x.detach().isfinite(), Failure(FloatingPointError, what), result)


def faults_in(tensors: Iterable[Tensor]) -> Tensor:
    """NaN if any element is not finite, and otherwise 0. A maximum is faster than a sum."""
    largest = (x.detach().abs().max().float() for x in tensors if x.numel())
    return sum((x - x for x in largest), zeros(()))


def require(condition: Tensor, failure: Failure, result: Tensor) -> Tensor:
    """`result`, if `condition` holds everywhere. A compiled step checks only if it uses that."""
    faults = node_of((~condition).sum())
    return result + wrap(CHECK_INDEX(faults, bound=1, wrap=False, failure=failure))
