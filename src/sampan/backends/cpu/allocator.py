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
_PROGRAMS_KEPT = 8  # that take turns, such as two networks' passes and their optimizers' steps


def aligned_bytes(count: int) -> Array:
    block = np.empty(count + ALIGNMENT, np.uint8)
    start = -ctypes.addressof((ctypes.c_char * 0).from_buffer(block.data)) % ALIGNMENT
    return block[start : start + count]


class Order:
    """The results that a run needs."""

    def __init__(self, results: Iterable[tuple[tuple[int, ...], DType]]) -> None:
        self.arrays = [(x, dtype.numpy, math.prod(x) * dtype.itemsize) for x, dtype in results]
        self.blocks = Counter(size for _, _, size in self.arrays if size >= _KEEP_FROM)


class _Loan(weakref.ref[Array]):
    __slots__ = ("block",)
    block: Any


class Allocator:
    """Keeps spare blocks for the latest run of each program that has lately run more than once."""

    def __init__(self) -> None:
        self._arena = aligned_bytes(0)
        self._spare: dict[int, list[Any]] = {}  # by size
        self._demand: Counter[int] = Counter()  # the most spare blocks to keep of each size
        # Each program's latest order, and whether it had one before. The most recent is last.
        self._orders: dict[int, tuple[Order, bool]] = {}
        self._loans: dict[int, _Loan] = {}  # by id

    def arena(self, size: int) -> Array:
        """The one arena, which all programs share because they run in turn."""
        if size > len(self._arena):
            self.leave_arena()  # release it first
            self._arena = aligned_bytes(size)
        return self._arena

    def leave_arena(self) -> None:
        """Its memory stays with the arrays on it, and the next run gets another."""
        self._arena = aligned_bytes(0)

    def results(self, order: Order, program: int) -> list[Array]:
        """Arrays whose memory comes back here when they and all views of them are gone."""
        if order.blocks:
            has_run = self._orders.pop(program, None) is not None
            self._orders[program] = order, has_run
            if len(self._orders) > _PROGRAMS_KEPT:
                del self._orders[next(iter(self._orders))]
            for size, count in order.blocks.items():
                if len(self._spare.get(size, ())) < count:
                    self._release_unwanted(order)  # before taking more from the system
                    break
        return [
            np.empty(shape, dtype) if size < _KEEP_FROM else self._lend(shape, dtype, size)
            for shape, dtype, size in order.arrays
        ]

    def _release_unwanted(self, current: Order) -> None:
        wanted = [x.blocks for x, has_run in self._orders.values() if has_run or x is current]
        self._demand = sum(wanted, Counter())
        self._spare = {size: self._spare.get(size, [])[:n] for size, n in self._demand.items()}

    def _lend(self, shape: tuple[int, ...], dtype: np.dtype[Any], size: int) -> Array:
        spare = self._spare[size]
        block = spare.pop() if spare else _new_block(size)
        array: Array = np.ndarray(shape, dtype, block)
        loan = _Loan(array, self._take_back)
        loan.block = block
        self._loans[id(loan)] = loan
        return array

    def _take_back(self, reference: weakref.ref[Array]) -> None:
        block = self._loans.pop(id(reference)).block
        size = len(block)
        spare = self._spare.get(size)
        if spare is not None and len(spare) < self._demand[size]:
            spare.append(block)


def _new_block(size: int) -> Any:
    """Not an array, because views keep an array alive only if its own base is not one too."""
    return (ctypes.c_char * size).from_buffer(aligned_bytes(size).data)
