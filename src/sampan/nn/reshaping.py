"""Layers that pass their input's values on unchanged."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sampan.core.promotion import axis_of
from sampan.core.tensor import Tensor
from sampan.nn.module import Module


class Identity(Module):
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

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        self.dim = dim
        self.unflattened_size = tuple(unflattened_size)

    def forward(self, input: Tensor) -> Tensor:
        axis = axis_of("Unflatten", self.dim, input.ndim)
        return input.reshape(*input.shape[:axis], *self.unflattened_size, *input.shape[axis + 1 :])

    def extra_repr(self) -> str:
        return f"dim={self.dim}, unflattened_size={self.unflattened_size}"
