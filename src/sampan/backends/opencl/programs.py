"""Builds kernels, and keeps their binaries in the disk cache.

Starting the compiler costs more than a small kernel does (0.15 s against 0.06 s on PoCL), so all
the new kernels of one library are built together. Each gets a cache entry that names the binary.
"""

from __future__ import annotations

import hashlib
import math
import warnings
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

import pyopencl as cl

from sampan.backends.gpu.kernel import Kernel, read_source
from sampan.backends.interface import DeviceError
from sampan.compiler import cache


class Programs:
    def __init__(self, queue: cl.CommandQueue, has_float64: bool) -> None:
        self._context, self._device = queue.context, queue.device
        device = self._device
        self._prelude = f"#define HAS_FLOAT64 {int(has_float64)}\n" + "".join(
            map(read_source, ("opencl/kernels/prelude.cl", "gpu/kernels/common.cl"))
        )
        self._options = ["-cl-std=CL1.2", "-cl-denorms-are-zero", "-w"]
        if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self._options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        if not has_float64:
            self._options.append("-cl-single-precision-constant")
        self._compiler = device.platform.version, device.name, device.driver_version
        self._binaries: dict[Path, cl.Program] = {}
        self._kernels: dict[Kernel, cl.Kernel] = {}

    def __getitem__(self, kernel: Kernel) -> cl.Kernel:
        return self._kernels[kernel]

    def build(self, kernels: Collection[Kernel]) -> None:
        missing: dict[str, list[Kernel]] = defaultdict(list)
        for kernel in kernels:
            if kernel not in self._kernels and not self._load(kernel):
                missing[kernel.library].append(kernel)
        for library, batch in missing.items():
            self._compile(library, batch)

    def fits(self, kernel: Kernel) -> bool:
        """A kernel that needs many registers may allow a smaller group than its device does."""
        info = cl.kernel_work_group_info.WORK_GROUP_SIZE
        allowed: int = self._kernels[kernel].get_work_group_info(info, self._device)
        return math.prod(kernel.group) <= allowed

    def _path(self, source: str, suffix: str) -> Path:
        return cache.path_for(*self._compiler, *self._options, self._prelude, source, suffix=suffix)

    def _entry(self, kernel: Kernel) -> Path:
        return self._path(kernel.library + kernel.text, ".entry")

    def _load(self, kernel: Kernel) -> bool:
        try:
            path = cache.directory() / self._entry(kernel).read_text(encoding="utf-8")
            if path not in self._binaries:
                binary = path.read_bytes()
                if path != _path_of(binary):  # a driver may crash on a damaged one
                    return False
                program = cl.Program(self._context, [self._device], [binary])
                self._binaries[path] = program.build(self._options)
            self._adopt(kernel, self._binaries[path])
        except (OSError, ValueError, cl.Error):  # never built, or damaged, or refused
            return False
        return True

    def _compile(self, library: str, kernels: Sequence[Kernel]) -> None:
        source = library + "".join(kernel.text for kernel in kernels)
        program = cl.Program(self._context, self._prelude + source)
        try:
            with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
                program.build(self._options, cache_dir=False)
        except cl.RuntimeError as error:
            kept = self._path(source, ".cl")
            _keep(kept, (self._prelude + source).encode())
            raise DeviceError(
                f"the OpenCL compiler of {self._device.name.strip()} could not build {kept}; "
                f"please report this, with that file\n{error}"
            ) from None
        binary = program.get_info(cl.program_info.BINARIES)[0]
        path = _path_of(binary)
        _keep(path, binary)
        self._binaries[path] = program
        for kernel in kernels:
            _keep(self._entry(kernel), path.name.encode())
            self._adopt(kernel, program)

    def _adopt(self, kernel: Kernel, program: cl.Program) -> None:
        self._kernels[kernel] = cl.Kernel(program, kernel.name)


def _path_of(binary: bytes) -> Path:
    return cache.path_for(hashlib.sha256(binary).hexdigest(), suffix=".bin")


def _keep(path: Path, contents: bytes) -> None:
    cache.publish(path, lambda draft: draft.write_bytes(contents))
