"""Builds kernels with the OpenCL driver's compiler."""

from __future__ import annotations

import math
import os
import warnings

import pyopencl as cl

from sampan.backends.gpu.kernel import Kernel, read_source
from sampan.backends.gpu.programs import BuildError, CachedPrograms


class Programs(CachedPrograms):
    def __init__(self, queue: cl.CommandQueue, has_float64: bool) -> None:
        self._context, self._device = queue.context, queue.device
        device = self._device
        prelude = f"#define HAS_FLOAT64 {int(has_float64)}\n" + "".join(
            map(read_source, ("opencl/kernels/prelude.cl", "gpu/kernels/common.cl"))
        )
        self._options = ["-cl-std=CL1.2", "-cl-denorms-are-zero", "-w"]
        if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self._options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        if not has_float64:
            self._options.append("-cl-single-precision-constant")
        settings = [device.platform.version, device.name, device.driver_version, *self._options]
        settings += os.environ.get("PYOPENCL_BUILD_OPTIONS", "").split()  # which it adds to ours
        super().__init__(f"the OpenCL compiler of {device.name.strip()}", settings, prelude, ".cl")

    def fits(self, kernel: Kernel) -> bool:
        """A kernel that needs many registers may allow a smaller group than its device does."""
        info = cl.kernel_work_group_info.WORK_GROUP_SIZE
        allowed: int = self._kernels[kernel].get_work_group_info(info, self._device)
        return math.prod(kernel.group) <= allowed

    def _compile(self, source: str) -> tuple[cl.Program, bytes]:
        program = cl.Program(self._context, source)
        try:
            self._build(program)
        except cl.RuntimeError as error:
            raise BuildError(error) from None
        return program, program.get_info(cl.program_info.BINARIES)[0]

    def _load(self, binary: bytes) -> cl.Program | None:
        try:
            return self._build(cl.Program(self._context, [self._device], [binary]))
        except cl.Error:
            return None

    def _build(self, program: cl.Program) -> cl.Program:
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            return program.build(self._options, cache_dir=False)

    def _find(self, program: cl.Program, name: str) -> cl.Kernel:
        return cl.Kernel(program, name)
