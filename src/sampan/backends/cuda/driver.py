"""One CUDA device: its stream, memory, compiler and launches. A handle is a device address."""

from __future__ import annotations

import ctypes
import functools
import os
import struct
from collections import deque
from collections.abc import Callable, Collection, Iterable
from typing import Any

from cuda.bindings import driver as cu
from cuda.bindings import nvrtc

from sampan.backends.cuda.bindings import (
    CudaError,
    Uploader,
    check,
    is_done,
    new_event,
    new_independent_stream,
)
from sampan.backends.cuda.cublas import Cublas
from sampan.backends.gpu.driver import (
    BuildError,
    CachedPrograms,
    Hardware,
    Kernel,
    Launch,
    Multiplication,
    Plan,
    read_source,
)
from sampan.backends.interface import DeviceError, UnusableError
from sampan.compiler import cache
from sampan.compiler.program import Pointer
from sampan.ir.node import Array

_GROUP_SIZE = 256  # so few threads fit at any number of registers
_MOST_PARAMETERS = 512  # of eight bytes each

# A value that two kernels compute must be the same in both, so nothing is contracted. Subnormals
# are flushed, as on every device. A minimal build leaves out textures and the device runtime.
_OPTIONS = ("--fmad=false", "--ftz=true", "--minimal", "--std=c++17")


class CudaDriver:
    """It shares the primary context with other libraries, and makes it only on first use."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.device = check(cu.cuDeviceGet(index))
        self.returned: list[object] = []  # owners of borrowed memory that no tensor needs any more
        self._process = os.getpid()
        self._retiring: deque[tuple[Any, list[object]]] = deque()
        self.capability = 10 * self._attribute("COMPUTE_CAPABILITY_MAJOR")
        self.capability += self._attribute("COMPUTE_CAPABILITY_MINOR")
        self.hardware = Hardware(
            group_size=_GROUP_SIZE,
            compute_units=self._attribute("MULTIPROCESSOR_COUNT"),
            local_bytes=self._attribute("MAX_SHARED_MEMORY_PER_BLOCK"),
            has_float64=True,
            is_cpu=False,
        )
        self.memory_bytes: int = check(cu.cuDeviceTotalMem(self.device))
        self.allocation_bytes = self.memory_bytes
        # A launch copies its parameters at once, so all launches pass them in the same words.
        self._words = (ctypes.c_int64 * _MOST_PARAMETERS)()
        first = ctypes.addressof(self._words)
        self._pointers = (ctypes.c_void_p * _MOST_PARAMETERS)(
            *range(first, first + ctypes.sizeof(self._words), 8)
        )

    @functools.cached_property
    def _context(self) -> Any:
        return check(cu.cuDevicePrimaryCtxRetain(self.device))

    @functools.cached_property
    def stream(self) -> Any:
        """It takes turns with the default stream, where other libraries use shared tensors."""
        return check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_DEFAULT))

    @functools.cached_property
    def _capturing_stream(self) -> Any:
        """A capture of `stream` would make the default stream unusable, for every thread."""
        return new_independent_stream()

    @functools.cached_property
    def _programs(self) -> Programs:
        return Programs(self.capability)

    @functools.cached_property
    def _uploader(self) -> Uploader:
        return Uploader(self.stream)

    @functools.cached_property
    def _cublas(self) -> Cublas:
        return Cublas(lambda: int(self.stream))

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._process

    @property
    def uuid(self) -> str:
        """The same in every process that uses this GPU, whatever number it has there."""
        return bytes(check(cu.cuDeviceGetUuid(self.device)).bytes).hex()

    def describe(self) -> dict[str, str]:
        version = check(cu.cuDriverGetVersion())
        return {
            "name": check(cu.cuDeviceGetName(256, self.device)).partition(b"\0")[0].decode(),
            "platform": f"CUDA {version // 1000}.{version % 1000 // 10} ({compiler_name()})",
            "compute capability": str(self.capability / 10),
            "compute units": str(self.hardware.compute_units),
            "memory": f"{self.memory_bytes / 2**30:.1f} GiB",
            "kernel cache": str(cache.directory()),
        }

    def active(self) -> CudaDriver:
        return self

    def __enter__(self) -> None:
        if self.is_forked:
            raise DeviceError(
                "CUDA cannot be used in a process that was forked after it started; "
                "use multiprocessing's 'spawn' method"
            )
        check(cu.cuCtxPushCurrent(self._context))

    def __exit__(self, *_: object) -> None:
        cu.cuCtxPopCurrent()

    def allocate(self, size: int) -> int:
        return int(check(cu.cuMemAlloc(size)))

    def free(self, handle: int) -> None:
        with self:
            self.synchronize()
            check(cu.cuMemFree(handle))

    def upload(self, handle: int, source: Array, offset: int = 0) -> None:
        self._uploader.upload(handle + offset, source)

    def download(self, destination: Array, handle: int, offset: int) -> Callable[[], object]:
        address, size = destination.ctypes.data, destination.nbytes
        check(cu.cuMemcpyDtoHAsync(address, handle + offset, size, self.stream))
        return self._finish

    def copy(self, destination: int, source: int, size: int) -> None:
        if size:
            check(cu.cuMemcpyDtoDAsync(destination, source, size, self.stream))

    def build(self, kernels: Collection[Kernel]) -> set[Kernel]:
        self._programs.build(kernels)
        return set()

    def launcher(self, kernel: Kernel, launch: Launch) -> Callable[..., object]:
        count = sum(1 + isinstance(argument, Pointer) for argument in launch.arguments)
        pack, words = struct.Struct(f"{count}q").pack_into, self._words
        head = self._programs[kernel], *launch.groups, *kernel.group, 1, 0
        pointers = ctypes.addressof(self._pointers)

        def start(*arguments: int) -> None:
            pack(words, 0, *arguments)
            check(cu.cuLaunchKernel(*head, self.stream, pointers, 0))

        return start

    def capture(self, launches: Iterable[Callable[[], object]]) -> Any:
        """An executable graph of the work that `launches` would put in the stream."""
        # Relaxed, because the garbage collector may run any library's clean-up meanwhile.
        mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        usual, graph = self.stream, None
        check(cu.cuStreamBeginCapture(self._capturing_stream, mode))
        try:
            try:
                self.stream = self._capturing_stream
                for launch in launches:
                    launch()
            finally:
                self.stream = usual
                code, graph = cu.cuStreamEndCapture(self._capturing_stream)
            return check(cu.cuGraphInstantiate(check((code, graph)), 0))
        finally:
            if graph is not None:
                cu.cuGraphDestroy(graph)

    def multiply(self, plan: Plan, product: Multiplication) -> None:
        self._cublas.multiply(plan, product)

    def flush(self) -> None:
        """Work is sent as it is started. This lets go of borrowed memory once that work is done."""
        if self.returned:
            owners = [self.returned.pop() for _ in range(len(self.returned))]
            self._retiring.append((new_event(), owners))
            check(cu.cuEventRecord(self._retiring[-1][0], self.stream))
        while self._retiring and is_done(cu.cuEventQuery(self._retiring[0][0])):
            check(cu.cuEventDestroy(self._retiring.popleft()[0]))

    def synchronize(self) -> None:
        self.flush()
        self._finish()
        self.flush()

    def _finish(self) -> None:
        check(cu.cuStreamSynchronize(self.stream))

    def _attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(cu.cuDeviceGetAttribute(attribute, self.device)))


class Programs(CachedPrograms):
    """Builds kernels with NVRTC, straight to the machine code of one architecture."""

    def __init__(self, capability: int) -> None:
        """`capability` is 90 for 9.0."""
        self._architecture = architecture_for(capability)
        prelude = read_source("cuda/kernels/prelude.cuh") + read_source("gpu/kernels/common.cl")
        settings = compiler_name(), f"sm_{self._architecture}", *_OPTIONS
        super().__init__(compiler_name(), settings, prelude, ".cu")

    def _compile(self, source: str) -> tuple[Any, bytes]:
        cubin, _ = compile_cubin(source, self._architecture)
        return check(cu.cuModuleLoadData(cubin)), cubin

    def _load(self, binary: bytes) -> Any | None:
        try:
            return check(cu.cuModuleLoadData(binary))
        except CudaError:
            return None

    def _find(self, program: Any, name: str) -> Any:
        return check(cu.cuModuleGetFunction(program, name.encode()))


def compiler_name() -> str:
    _, major, minor = nvrtc.nvrtcVersion()
    return f"NVRTC {major}.{minor}"


def architectures() -> list[int]:
    return list(nvrtc.nvrtcGetSupportedArchs()[1])


def compile_cubin(source: str, architecture: int) -> tuple[bytes, str]:
    """The machine code, and the compiler's warnings. This needs no device."""
    options = [x.encode() for x in (f"--gpu-architecture=sm_{architecture}", *_OPTIONS)]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])
    try:
        (code,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        remarks = log.rstrip(b"\0").decode(errors="replace")
        if code != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise BuildError(f"{code.name}\n{remarks}")
        return _read(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), remarks
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def architecture_for(capability: int) -> int:
    """Machine code also runs on the later chips of its major version."""
    known = architectures()
    fitting = [x for x in known if x // 10 == capability // 10 and x <= capability]
    if not fitting:
        raise UnusableError(
            f"the GPU has compute capability {capability / 10}, and {compiler_name()} builds for "
            f"{min(known) / 10} to {max(known) / 10}; use the device 'opencl' instead, or "
            "choose another GPU with CUDA_VISIBLE_DEVICES"
        )
    return max(fitting)


def _read(program: Any, measure: Any, fill: Any) -> bytes:
    contents = bytearray(measure(program)[1])
    fill(program, contents)
    return bytes(contents)
