"""Builds kernels with NVRTC, straight to the machine code of one architecture."""

from __future__ import annotations

from typing import Any

from cuda.bindings import driver as cu
from cuda.bindings import nvrtc

from sampan.backends.cuda.calls import CudaError, check
from sampan.backends.gpu.kernel import read_source
from sampan.backends.gpu.programs import BuildError, CachedPrograms
from sampan.backends.interface import UnusableError

# A value that two kernels compute must be the same in both, so nothing is contracted. Subnormals
# are flushed, as on every device. A minimal build leaves out textures and the device runtime.
_OPTIONS = ("--fmad=false", "--ftz=true", "--minimal", "--std=c++17")


class Programs(CachedPrograms):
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


def _read(program: Any, measure: Any, fill: Any) -> bytes:
    contents = bytearray(measure(program)[1])
    fill(program, contents)
    return bytes(contents)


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
