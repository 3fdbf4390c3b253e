"""One OpenCL device: its queue, memory and launches."""

from __future__ import annotations

import functools
import os
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

import numpy as np
import pyopencl as cl

from sampan.backends.gpu.kernel import Hardware, Kernel
from sampan.backends.gpu.plan import Launch, Multiplication, Multiply, Plan
from sampan.backends.interface import DeviceError
from sampan.backends.opencl import clblast
from sampan.backends.opencl.matmul import multiply_tiled
from sampan.backends.opencl.programs import Programs
from sampan.compiler import cache
from sampan.compiler.render import Pointer
from sampan.ir.node import Array

_GROUP_SIZE = 256  # enough to hide latency on every GPU, and the most that AMD's allow
MAX_ALLOCATION_BYTES = 1 << 33  # at most, since CLBlast reaches only 2**31 floats into a buffer
# How far the host may run ahead, in uploads and in the bytes that those keep alive
_PENDING_UPLOADS, _PENDING_BYTES = 256, 1 << 28
_OUT_OF_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)


class OpenClDriver:
    """It makes a context only when the device is first used."""

    def __init__(self, device: cl.Device) -> None:
        self._device = device
        self._process = os.getpid()
        self._uploads: deque[tuple[cl.Event, int]] = deque()
        self._pending_bytes = 0
        self._typed: set[Kernel] = set()
        items = min(_GROUP_SIZE, device.max_work_group_size, *device.max_work_item_sizes[:2])
        self.hardware = Hardware(
            group_size=1 << items.bit_length() - 1,
            compute_units=device.max_compute_units,
            local_bytes=device.local_mem_size,
            has_float64="cl_khr_fp64" in device.extensions.split(),
            is_cpu=bool(device.type & cl.device_type.CPU),
        )
        self.memory_bytes = device.global_mem_size
        self.allocation_bytes = min(device.max_mem_alloc_size, MAX_ALLOCATION_BYTES)

    @functools.cached_property
    def _queue(self) -> cl.CommandQueue:
        return cl.CommandQueue(cl.Context([self._device]))

    @functools.cached_property
    def _programs(self) -> Programs:
        return Programs(self._queue, self.hardware.has_float64)

    @functools.cached_property
    def _library(self) -> Multiply | None:
        return clblast.multiplier(self._queue)

    def describe(self) -> dict[str, str]:
        device = self._device
        return {
            "name": device.name.strip(),
            "platform": f"{device.platform.name.strip()} (driver {device.driver_version})",
            "compute units": str(device.max_compute_units),
            "memory": f"{self.memory_bytes / 2**30:.1f} GiB, "
            f"at most {self.allocation_bytes / 2**30:.1f} GiB in one tensor",
            "float64": "yes" if self.hardware.has_float64 else "no",
            "matrix products": "CLBlast" if clblast.path_for(device) else "tiled kernel",
            "kernel cache": str(cache.directory()),
        }

    @contextmanager
    def active(self) -> Iterator[None]:
        if os.getpid() != self._process:  # the driver's threads are gone, so a call would hang
            raise DeviceError(
                "OpenCL cannot be used in a process that was forked after it started; "
                "use multiprocessing's 'spawn' method"
            )
        try:
            yield
        except cl.Error as error:
            name = self._device.name.strip()
            if error.code in _OUT_OF_MEMORY:
                raise MemoryError(f"{name} is out of memory ({error})") from None
            raise DeviceError(f"the OpenCL driver of {name} failed: {error}") from error

    def allocate(self, size: int) -> cl.Buffer:
        """A driver may find the memory only when it is first used, so it is used at once."""
        buffer = cl.Buffer(self._queue.context, cl.mem_flags.READ_WRITE, size)
        cl.enqueue_copy(self._queue, buffer, bytes(1), is_blocking=True)
        return buffer

    def free(self, handle: cl.Buffer) -> None:
        handle.release()

    def upload(self, handle: cl.Buffer, source: Array, offset: int = 0) -> None:
        uploads = self._uploads  # each event keeps its array alive
        while uploads and (
            len(uploads) >= _PENDING_UPLOADS
            or self._pending_bytes > _PENDING_BYTES
            or uploads[0][0].command_execution_status == cl.command_execution_status.COMPLETE
        ):
            event, size = uploads.popleft()
            self._pending_bytes -= size
            event.wait()
        source = source.reshape(-1).view(np.uint8).copy()
        event = cl.enqueue_copy(self._queue, handle, source, dst_offset=offset, is_blocking=False)
        uploads.append((event, source.nbytes))
        self._pending_bytes += source.nbytes

    def download(self, destination: Array, handle: cl.Buffer, offset: int) -> Callable[[], object]:
        event = cl.enqueue_copy(
            self._queue, destination, handle, src_offset=offset, is_blocking=False
        )
        return lambda: event.wait()

    def build(self, kernels: Collection[Kernel]) -> set[Kernel]:
        self._programs.build(kernels)
        return {kernel for kernel in kernels if not self._programs.fits(kernel)}

    def launcher(self, kernel: Kernel, launch: Launch) -> Callable[..., object]:
        group = (*kernel.group, 1)
        items = tuple(count * size for count, size in zip(launch.groups, group, strict=True))
        function = self._programs[kernel]
        if kernel not in self._typed:  # which lets PyOpenCL take plain integers, and quickly
            self._typed.add(kernel)
            kinds: list[type | None] = []
            for argument in launch.arguments:
                kinds += [None, np.int64] if isinstance(argument, Pointer) else [np.int64]
            function.set_scalar_arg_dtypes(kinds)
        return functools.partial(function, self._queue, items, group)

    def multiply(self, plan: Plan, product: Multiplication) -> None:
        (self._library or multiply_tiled)(plan, product)

    def flush(self) -> None:
        self._queue.flush()

    def synchronize(self) -> None:
        self._queue.finish()
