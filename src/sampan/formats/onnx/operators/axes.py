"""Naming a tensor's axes, and laying values along them."""

from __future__ import annotations

from collections.abc import Sequence

from sampan.core.tensor import Tensor
from sampan.untrusted import quoted


def axes_of(axes: Sequence[int], rank: int) -> list[int]:
    """Distinct axes, counted from the front."""
    found = [int(axis) % rank for axis in axes if -rank <= axis < rank]
    if len(set(found)) < len(axes):
        raise ValueError(f"{quoted(list(axes))} must be distinct axes of a value that has {rank}")
    return found


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """`vector`, ready to broadcast along `axis` of a tensor with `rank` axes."""
    return vector.reshape(*vector.shape, *[1] * (rank - axis - 1))


def resized(x: Tensor, axis: int, size: int) -> tuple[int, ...]:
    """The shape of `x` with another size for one axis."""
    return (*x.shape[:axis], size, *x.shape[axis + 1 :])
