"""Helpers over the bindings of CUDA's driver: checked calls, events, streams and uploads."""

from __future__ import annotations

import ctypes
import itertools
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from sampan.backends.interface import DeviceError
from sampan.ir.node import Array

_SUCCESS = cu.CUresult.CUDA_SUCCESS
_OUT_OF_MEMORY = cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY
_NOT_READY = cu.CUresult.CUDA_ERROR_NOT_READY

SMALL_BYTES = 1 << 16  # these cross the bus in less time than two streams take to meet
PIECE_BYTES = 1 << 26  # the most that one large slot holds
_SMALL_SLOTS = 16
_LARGE_SLOTS = 3


class CudaError(DeviceError):
    """The driver or one of NVIDIA's libraries has refused a call."""


def check(returned: tuple[Any, ...]) -> Any:
    """The bindings return a code and then the result, if there is one."""
    code = returned[0]
    if code == _SUCCESS:
        return returned[-1]
    if code == _OUT_OF_MEMORY:
        raise MemoryError("CUDA is out of memory; use a smaller batch or model")
    explanation = cu.cuGetErrorString(code)[1] or b"unknown error"
    raise CudaError(f"{code.name}: {explanation.decode()}")


def is_done(returned: tuple[Any, ...]) -> bool:
    """The answer of a stream's or an event's query."""
    if returned[0] == _NOT_READY:
        return False
    check(returned)
    return True


def new_event() -> Any:
    return check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))


def new_independent_stream() -> Any:
    """One that does not take turns with the default stream."""
    return check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))


def pinned(size: int) -> Array:
    """Bytes that the device can reach at the same address. Only `cuMemFreeHost` frees them."""
    address = int(check(cu.cuMemHostAlloc(size, cu.CU_MEMHOSTALLOC_DEVICEMAP)))
    return np.asarray((ctypes.c_uint8 * size).from_address(address))


class Uploader:
    """Copies to the device through pinned memory, so that the host goes on while they wait.

    A destination may still be in use by work in the queue, so only the compute stream writes to it.
    A large copy crosses the bus on a second stream, beside that work, and lands in its own memory.
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._bus = new_independent_stream()
        self._landed = new_event()
        self._small = itertools.cycle([_Slot() for _ in range(_SMALL_SLOTS)])
        self._large = itertools.cycle([_Slot() for _ in range(_LARGE_SLOTS)])

    def upload(self, destination: int, source: Array) -> None:
        data = source.reshape(-1).view(np.uint8)
        for start in range(0, data.size, PIECE_BYTES):
            self._send(destination + start, data[start : start + PIECE_BYTES])

    def _send(self, destination: int, data: Array) -> None:
        slot = next(self._large if data.size > SMALL_BYTES else self._small)
        slot.fill(data)
        if slot.landing:
            check(cu.cuMemcpyHtoDAsync(slot.landing, slot.address, data.size, self._bus))
            check(cu.cuEventRecord(self._landed, self._bus))
            check(cu.cuStreamWaitEvent(self._stream, self._landed, 0))
            check(cu.cuMemcpyDtoDAsync(destination, slot.landing, data.size, self._stream))
        else:
            check(cu.cuMemcpyHtoDAsync(destination, slot.address, data.size, self._stream))
        check(cu.cuEventRecord(slot.emptied, self._stream))


class _Slot:
    def __init__(self) -> None:
        self.host = np.empty(0, np.uint8)
        self.address = 0
        self.landing = 0  # on the device, for a large slot
        self.emptied = new_event()

    def fill(self, source: Array) -> None:
        check(cu.cuEventSynchronize(self.emptied))
        if source.size > self.host.size:
            self._grow(max(1 << (source.size - 1).bit_length(), SMALL_BYTES))
        self.host[: source.size] = source

    def _grow(self, size: int) -> None:
        self.host = np.empty(0, np.uint8)  # it stays empty if memory runs out
        if self.address:
            check(cu.cuMemFreeHost(self.address))
        if self.landing:
            check(cu.cuMemFree(self.landing))
        self.address = self.landing = 0
        if size > SMALL_BYTES:
            self.landing = int(check(cu.cuMemAlloc(size)))
        self.host = pinned(size)
        self.address = self.host.ctypes.data
