"""Turns the codes that CUDA's driver returns into exceptions."""

from __future__ import annotations

from typing import Any

from cuda.bindings import driver as cu

from sampan.backends.interface import DeviceError

_SUCCESS = cu.CUresult.CUDA_SUCCESS
_OUT_OF_MEMORY = cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY
_NOT_READY = cu.CUresult.CUDA_ERROR_NOT_READY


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
