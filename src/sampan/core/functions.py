"""Functions of several tensors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sampan.core import operations
from sampan.core.promotion import axis_of
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import node_of, operand, wrap
from sampan.ir.primitives.views import concat
from sampan.ir.sizes import describe


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors along an existing dimension."""
    parts = [node_of(tensor) for tensor in tensors]
    if not parts or not parts[0].ndim:
        raise ValueError("cat: needs at least one tensor, with at least one dimension")
    return wrap(concat(operations.promoted(parts), axis_of("cat", dim, parts[0].ndim)))


def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors of one shape along a new dimension."""
    for tensor in tensors:
        if node_of(tensor).shape != tensors[0].shape:
            raise ValueError(
                f"stack: shapes {describe(tensors[0].shape)} and {describe(tensor.shape)} differ"
            )
    return cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


def where(condition: Tensor, input: Tensor | float, other: Tensor | float) -> Tensor:
    """`input` where `condition` holds, and `other` elsewhere."""
    return wrap(operations.select(node_of(condition), operand(input), operand(other)))


def equal(input: Tensor, other: Tensor) -> bool:
    """Whether two tensors have the same shape and elements."""
    return np.array_equal(input._array("equal()"), other._array("equal()"))


def allclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8) -> bool:
    return np.allclose(input._array("allclose()"), other._array("allclose()"), rtol, atol)
