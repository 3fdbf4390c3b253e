"""Memory for programs. Large blocks are kept, since fresh pages fault one by one on first use."""

from __future__ import annotations

import ctypes
import math
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from sampan.compiler.memory import ALIGNMENT
from sampan.ir.dtypes import DType
from sampan.ir.node import Array

_KEEP_FROM = 1 << 15  # bytes; the C library recycles smaller blocks well enough
_NO_BYTES = ctypes.c_char * 0


def address_of(array: Array) -> int:
    """Of a writable array in C order. This takes a quarter of the time of `array.ctypes.data`."""
    if array.dtype.kind == "V":  # Python's buffers have no code for bfloat16
        array = array.view(np.uint16)
    return ctypes.addressof(_NO_BYTES.from_buffer(array))  # type: ignore[arg-type]


def aligned_bytes(count: int) -> Array:
    block = np.empty(count + ALIGNMENT, np.uint8)
    start = -address_of(block) % ALIGNMENT
    return block[start : start + count]


class Allocator:
    def __init__(self) -> None:
        self._arena = aligned_bytes(0)
        self._spare: dict[int, list[Any]] = {}  # by size
        self._demand: Counter[int] = Counter()  # the most blocks of each size that one run took

    def arena(self, size: int) -> int:
        """The address of the one arena, which all programs share because they run in turn."""
        if size > self._arena.size:
            self._arena = aligned_bytes(0)  # release it first
            self._arena = aligned_bytes(size)
        return address_of(self._arena)

    def results(self, wanted: Sequence[tuple[tuple[int, ...], DType]]) -> list[Array]:
        """Arrays whose memory comes back here when they and all views of them are gone."""
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in wanted]
        demand = Counter(size for size in sizes if size >= _KEEP_FROM)
        if any(len(self._spare.get(size, ())) < count for size, count in demand.items()):
            # Before taking more from the system, give back what this run has no use for.
            self._spare = {size: self._spare.get(size, []) for size in demand}
            self._demand = Counter({size: self._demand[size] for size in demand})
        self._demand |= demand
        return [
            self._recycled(size, shape, dtype) if size in demand else np.empty(shape, dtype.numpy)
            for size, (shape, dtype) in zip(sizes, wanted, strict=True)
        ]

    def _recycled(self, size: int, shape: tuple[int, ...], dtype: DType) -> Array:
        spare = self._spare[size]
        # Views of an array keep it alive only if its own base is not an array too.
        block: Any = (
            spare.pop() if spare else (ctypes.c_char * size).from_buffer(aligned_bytes(size).data)
        )
        array: Array = np.ndarray(shape, dtype.numpy, block)
        weakref.finalize(array, self._take_back, block).atexit = False
        return array

    def _take_back(self, block: Any) -> None:
        spare = self._spare.get(len(block))
        if spare is not None and len(spare) < self._demand[len(block)]:
            spare.append(block)
