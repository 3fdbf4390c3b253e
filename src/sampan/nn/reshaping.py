"""Layers that pass their input's values on unchanged."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sampan.core.operations import axis_of
from sampan.core.tensor import Tensor
from sampan.ir.sizes import describe
from sampan.nn.module import Module


class Identity(Module):
    """Returns its input. It takes any settings, so that it can stand in for any layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def forward(self, input: Any) -> Any:
        return input


class Flatten(Module):
    """Merges a run of dimensions: by default, all but the batch."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim = start_dim
        self.end_dim = end_dim

    def forward(self, input: Tensor) -> Tensor:
        return input.flatten(self.start_dim, self.end_dim)

    def extra_repr(self) -> str:
        return f"start_dim={self.start_dim}, end_dim={self.end_dim}"


class Unflatten(Module):
    """Splits one dimension into several, of which one may have the size -1."""

    _absent_methods = ("_require_tuple_int",)

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        self.dim = dim
        self.unflattened_size = tuple(unflattened_size)

    def forward(self, input: Tensor) -> Tensor:
        return input.unflatten(self.dim, self.unflattened_size)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, unflattened_size={self.unflattened_size}"


class Reshape(Module):
    """Gives the dimensions `start:stop` a new shape. In it, 0 keeps a size, and one may be -1."""

    def __init__(self, shape: Sequence[int], start: int = 0, stop: int | None = None) -> None:
        self.shape = tuple(shape)
        self.start = start
        self.stop = stop

    def forward(self, input: Tensor) -> Tensor:
        start, stop, _ = slice(self.start, self.stop).indices(input.ndim)
        if 0 in self.shape[input.ndim - start :]:
            raise ValueError(
                f"Reshape: a 0 in {self.shape} has no size to keep in {describe(input.shape)}"
            )
        sizes = [size or input.shape[axis] for axis, size in enumerate(self.shape, start)]
        return input.reshape((*input.shape[:start], *sizes, *input.shape[stop:]))

    def extra_repr(self) -> str:
        return f"{self.shape}, start={self.start}, stop={self.stop}"


class Repeat(Module):
    """`count` copies of its input, joined along `dim`."""

    def __init__(self, count: int, dim: int = 1) -> None:
        self.count = count
        self.dim = dim

    def forward(self, input: Tensor) -> Tensor:
        axis = axis_of("Repeat", self.dim, input.ndim)
        return input.repeat([self.count if each == axis else 1 for each in range(input.ndim)])

    def extra_repr(self) -> str:
        return f"{self.count}, dim={self.dim}"
