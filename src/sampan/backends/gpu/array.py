"""The arrays of tensors on a GPU."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from sampan.backends.gpu.memory import Block
from sampan.ir.dtypes import DType
from sampan.ir.layout import Layout
from sampan.ir.node import Array, Contents, DeviceArray, Primitive

if TYPE_CHECKING:
    from sampan.backends.gpu.backend import GpuBackend


class GpuArray(DeviceArray):
    __slots__ = ("block", "dtype", "element", "layout", "offset", "place", "shape")

    place: GpuBackend

    def __init__(self, place: GpuBackend, block: Block, layout: Layout, element: DType) -> None:
        self.place = place
        self.block = block
        self.layout = layout
        self.element = element
        self.dtype = element.numpy
        self.shape = layout.shape  # type: ignore[assignment]
        self.offset: int = layout.offset  # type: ignore[assignment]

    @property
    def is_contiguous(self) -> bool:
        return self.layout.is_contiguous

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.element.itemsize

    def may_overlap(self, other: object) -> bool:
        if not (isinstance(other, GpuArray) and other.place is self.place):
            return False
        return self.block.overlaps(other.block) or other.block.overlaps(self.block)

    def viewed(self, op: Primitive, attrs: dict[str, Any]) -> GpuArray:
        layout = self.layout.viewed(op, attrs)
        if layout is None:
            return self.copy().viewed(op, attrs)
        return GpuArray(self.place, self.block, layout, self.element)

    def copy(self) -> GpuArray:
        result = self.place.arrays.empty(self.shape, self.element)
        result[...] = self
        return result

    def __setitem__(self, everything: Any, value: Contents) -> None:
        self.place.eager.assign(self, value)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        array = self.place.arrays.download(self if self.is_contiguous else self.copy())
        return array.astype(dtype or self.dtype, copy=False)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.place.dlpack_device()

    def __dlpack__(self, **options: Any) -> Any:
        return self.place.to_dlpack(self, **options)
