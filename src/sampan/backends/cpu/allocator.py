"""Memory for programs. Large blocks are kept, since fresh pages fault one by one on first use."""

from __future__ import annotations

import ctypes
import math
import weakref
from typing import Any

import numpy as np

from sampan.compiler.memory import ALIGNMENT
from sampan.ir.dtypes import DType
from sampan.ir.node import Array

_KEEP_FROM = 1 << 15  # bytes; the C library recycles smaller blocks well enough


def address_of(array: Array) -> int:
    return array.ctypes.data


def aligned_bytes(count: int) -> Array:
    block = np.empty(count + ALIGNMENT, np.uint8)
    start = -address_of(block) % ALIGNMENT
    return block[start : start + count]


class Allocator:
    def __init__(self) -> None:
        self._arena = aligned_bytes(0)
        self._blocks: dict[int, list[tuple[Any, weakref.ref[Array]]]] = {}  # by size, with users

    def arena(self, size: int) -> int:
        """The address of the one arena, which all programs share because they run in turn."""
        if size > self._arena.size:
            self._arena = aligned_bytes(0)  # release it first
            self._arena = aligned_bytes(size)
        return address_of(self._arena)

    def result(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """An array whose memory returns here when it and all views of it are gone."""
        size = math.prod(shape) * dtype.itemsize
        if size < _KEEP_FROM:
            return np.empty(shape, dtype.numpy)
        blocks = self._blocks.get(size, [])
        free = next((n for n, (_, user) in enumerate(blocks) if user() is None), None)
        if free is None:
            self._release_unused()
            # Views of an array keep it alive only if its own base is not an array too.
            block: Any = (ctypes.c_char * size).from_buffer(aligned_bytes(size).data)
        else:
            block = blocks.pop(free)[0]
        array: Array = np.ndarray(shape, dtype.numpy, block)
        self._blocks.setdefault(size, []).append((block, weakref.ref(array)))
        return array

    def _release_unused(self) -> None:
        in_use = {
            size: [(block, user) for block, user in blocks if user() is not None]
            for size, blocks in self._blocks.items()
        }
        self._blocks = {size: blocks for size, blocks in in_use.items() if blocks}
