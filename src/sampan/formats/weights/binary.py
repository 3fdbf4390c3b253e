"""What the readers share: reads, views and allocations that a file's own sizes cannot inflate.

Their errors give only the cause, and `read_weights` adds the file's name.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from sampan.data.archives import Archive
from sampan.ir.node import Array
from sampan.untrusted import quoted

Arrays: TypeAlias = dict[str, Array]

MAX_EXPANSION = 32  # bytes that may be unpacked for each byte of the file,
MAX_FREE_BYTES = 64 << 20  # beyond these
MAX_TENSORS = 100_000
MAX_AXES = 32
MAX_NAME = 1000  # characters


class Allowance:
    """The memory that reading a file of `size` bytes may still take."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._left = MAX_EXPANSION * size + MAX_FREE_BYTES

    def spend(self, count: int) -> None:
        self._left -= count
        if self._left < 0:
            raise ValueError(
                f"its {self._size:,} bytes claim to unpack to over {MAX_EXPANSION} times as many; "
                "if you trust it, save it again uncompressed and with contiguous tensors"
            )


class Cursor:
    """Little-endian fields, one after another."""

    def __init__(self, data: bytes, position: int = 0) -> None:
        self._data, self._position = memoryview(data), position

    @property
    def left(self) -> int:
        return len(self._data) - self._position

    def take(self, count: int, what: str) -> memoryview:
        if not 0 <= count <= self.left:
            raise ValueError(
                f"it is truncated or corrupt: {what} needs {count:,} bytes, "
                f"and {self.left:,} are left"
            )
        self._position += count
        return self._data[self._position - count : self._position]

    def numbers(self, layout: str, what: str) -> tuple[int, ...]:
        return struct.unpack(f"<{layout}", self.take(struct.calcsize(f"<{layout}"), what))

    def sized(self, what: str) -> memoryview:
        """The bytes that follow a 64-bit count of them."""
        return self.take(self.numbers("Q", f"the length of {what}")[0], what)

    def array(self, dtype: str, count: int, what: str) -> Array:
        return np.frombuffer(self.take(count * np.dtype(dtype).itemsize, what), dtype)


def read_npz(archive: Archive) -> Arrays:
    """Arrays of text, such as class names, are left out."""
    arrays: Arrays = {}
    for name in archive.array_names:
        array, what = archive.array(name), quoted(name)
        if array.dtype.kind in "SU":
            continue
        if array.dtype.kind not in "biuf":
            kind = array.dtype.name
            raise ValueError(f"{what} holds {kind} values; save only arrays of real numbers")
        sizes(array.shape, what)
        add(arrays, name, array)
    return arrays


def add(arrays: Arrays, name: str, array: Array) -> None:
    check_name(name)
    if name in arrays:
        raise ValueError(f"it holds two tensors named {name!r}")
    if len(arrays) >= MAX_TENSORS:
        raise ValueError(f"it holds more than {MAX_TENSORS:,} tensors")
    arrays[name] = array


def check_name(name: str) -> None:
    if len(name) > MAX_NAME:
        raise ValueError(f"the name {quoted(name)} has more than {MAX_NAME:,} characters")


def sizes(values: Any, what: str) -> tuple[int, ...]:
    """A shape or strides, from a value that could be anything."""
    if not (
        isinstance(values, list | tuple)
        and len(values) <= MAX_AXES
        and all(type(x) is int and 0 <= x < 2**48 for x in values)
    ):
        raise ValueError(f"the sizes of {what} are corrupt")
    return tuple(values)


def elements_of(data: bytes | bytearray, dtype: DTypeLike) -> Array:
    """A view of all the whole elements in `data`."""
    return np.frombuffer(data, dtype, len(data) // np.dtype(dtype).itemsize)


def shaped(flat: Array, shape: Any, what: str, is_transposed: bool = False) -> Array:
    """All of `flat` in a shape. If it `is_transposed`, the first axis varies fastest."""
    shape = sizes(shape, what)
    if math.prod(shape) != flat.size:
        raise ValueError(f"{what} has the shape {shape}, but {flat.size:,} values")
    return flat.reshape(shape, order="F" if is_transposed else "C")


def strided(flat: Array, shape: Any, strides: Any, offset: Any, what: str) -> Array:
    """A view that lies inside `flat`. `strides` and `offset` count elements."""
    shape, strides, (offset,) = (sizes(x, what) for x in (shape, strides, [offset]))
    if len(strides) != len(shape):
        raise ValueError(f"{what} has the shape {shape}, but the strides {strides}")
    if 0 in shape:
        return flat[:0].reshape(shape)
    if (needed := offset + _span(shape, strides)) > flat.size:
        raise ValueError(
            f"{what}, with the shape {shape}, strides {strides} and offset {offset}, "
            f"needs {needed:,} values of a storage that has {flat.size:,}"
        )
    return np.lib.stride_tricks.as_strided(
        flat[offset:], shape, [stride * flat.itemsize for stride in strides]
    )


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
