"""What convolution and pooling share: their arguments, and the one image form that they work on."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TypeAlias

from sampan.core.tensor import Tensor
from sampan.core.tensor.base import node_of, wrap
from sampan.ir.node import Node
from sampan.ir.primitives.convolution import Window
from sampan.ir.primitives.views import reshape
from sampan.ir.sizes import Dim, describe

Ints: TypeAlias = int | Sequence[int]


def per_axis(operation: str, name: str, value: Ints, axes: int, least: int) -> tuple[int, ...]:
    values = tuple(map(operator.index, value if isinstance(value, Sequence) else [value] * axes))
    if len(values) != axes or min(values) < least:
        count = "an integer" if axes == 1 else f"one integer or {axes}, each"
        raise ValueError(f"{operation}: {name} must be {count} of at least {least}, not {value}")
    return values


class Images:
    """An input with one or two spatial axes, and perhaps no batch axis, as (N, C, H, W)."""

    def __init__(self, operation: str, input: Tensor, axes: int) -> None:
        x = node_of(input)
        if x.ndim - axes not in (1, 2):
            spatial = "length" if axes == 1 else "height, width"
            raise ValueError(
                f"{operation}: input {describe(x.shape)} must be (batch, channels, {spatial})"
            )
        if not x.dtype.is_floating_point:
            raise TypeError(f"{operation}: needs floating-point input, not {x.dtype.name}")
        self.operation = operation
        self.axes = axes
        self.shape = x.shape
        self.size = x.shape[-axes:]
        self._batch = x.shape[: -axes - 1]
        self.channels = x.shape[-axes - 1]
        self.node = reshape(x, (*(self._batch or (1,)), self.channels, *planar(self.size)))

    def count_windows(self, axis: int, window: Window, after: int, ceil: bool = False) -> Dim:
        """How many windows fit along a spatial axis that has `after` more elements of padding."""
        length = self.size[axis]
        if ceil:  # a last window may hang over the padding, but must start inside the image
            after = min(after + window.stride - 1, window.span - 1)
        room = length + window.padding + after - window.span
        if room < 0 or length == 0:
            raise ValueError(
                f"{self.operation}: input {describe(self.shape)} is too small for a window that "
                f"spans {window.span}; pad it, or use a smaller kernel"
            )
        return room // window.stride + 1

    def restore(self, result: Node) -> Tensor:
        """An (N, C, H, W) result with the axes of the input."""
        return wrap(reshape(result, (*self._batch, result.shape[1], *result.shape[-self.axes :])))


def planar(size: Sequence[Dim]) -> tuple[Dim, ...]:
    return (1, *size)[-2:]


def planar_windows(windows: Sequence[Window]) -> tuple[Window, ...]:
    return (Window(1), *windows)[-2:]
