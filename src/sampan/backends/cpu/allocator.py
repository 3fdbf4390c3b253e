"""Memory for programs. Large blocks are kept, since fresh pages fault one by one on first use."""

from __future__ import annotations

import ctypes
import math
import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from sampan.compiler.memory import ALIGNMENT
from sampan.ir.dtypes import DType
from sampan.ir.node import Array

_KEEP_FROM = 1 << 15  # bytes; the C library recycles smaller blocks well enough
_share: Any = (ctypes.c_char * 0).from_buffer


def address_of(array: Array) -> int:
    """Of a writable array in C order. This takes a quarter of the time of `array.ctypes.data`."""
    try:
        return ctypes.addressof(_share(array))
    except ValueError:  # Python's buffers have no code for bfloat16
        return ctypes.addressof(_share(array.view(np.uint16)))


def aligned_bytes(count: int) -> Array:
    block = np.empty(count + ALIGNMENT, np.uint8)
    start = -address_of(block) % ALIGNMENT
    return block[start : start + count]


class Order:
    """The results that a run needs."""

    def __init__(self, results: Iterable[tuple[tuple[int, ...], DType]]) -> None:
        self.arrays = [(x, dtype.numpy, math.prod(x) * dtype.itemsize) for x, dtype in results]
        self.blocks = Counter(size for _, _, size in self.arrays if size >= _KEEP_FROM)


class Allocator:
    def __init__(self) -> None:
        self._arena = _new_block(0)
        self._spare: dict[int, list[Any]] = {}  # by size
        self._demand: dict[int, int] = {}  # the most blocks of each size that one run took
        self._lent: dict[int, tuple[weakref.ref[Array], Any]] = {}  # blocks, by the reference's id

    def arena(self, size: int) -> int:
        """The address of the one arena, which all programs share because they run in turn."""
        if size > len(self._arena):
            self._arena = _new_block(0)  # release it first
            self._arena = _new_block(size)
        return ctypes.addressof(self._arena)

    def in_arena(self, offset: int, shape: tuple[int, ...], dtype: DType) -> Array:
        return np.ndarray(shape, dtype.numpy, self._arena, offset)

    def leave_arena(self) -> None:
        """Its memory stays with the arrays on it, and the next run gets another."""
        self._arena = _new_block(0)

    def results(self, order: Order) -> list[Array]:
        """Arrays whose memory comes back here when they and all views of them are gone."""
        for size, count in order.blocks.items():
            if len(self._spare.get(size, ())) < count:
                self._keep_only(order.blocks)  # before taking more from the system
                break
        return [
            np.empty(shape, dtype) if size < _KEEP_FROM else self._lend(shape, dtype, size)
            for shape, dtype, size in order.arrays
        ]

    def _keep_only(self, blocks: Counter[int]) -> None:
        self._demand = {size: max(n, self._demand.get(size, 0)) for size, n in blocks.items()}
        self._spare = {size: self._spare.get(size, []) for size in blocks}

    def _lend(self, shape: tuple[int, ...], dtype: np.dtype[Any], size: int) -> Array:
        spare = self._spare[size]
        block = spare.pop() if spare else _new_block(size)
        array: Array = np.ndarray(shape, dtype, block)
        reference = weakref.ref(array, self._take_back)
        self._lent[id(reference)] = reference, block
        return array

    def _take_back(self, reference: weakref.ref[Array]) -> None:
        _, block = self._lent.pop(id(reference))
        spare = self._spare.get(len(block))
        if spare is not None and len(spare) < self._demand.get(len(block), 0):
            spare.append(block)


def _new_block(size: int) -> Any:
    """Not an array, because views keep an array alive only if its own base is not one too."""
    return (ctypes.c_char * size).from_buffer(aligned_bytes(size).data)
