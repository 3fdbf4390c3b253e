"""What a CUDA device adds to any GPU: graphs, cuDNN and DLPack."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from sampan.backends.cuda.driver import CudaDriver
from sampan.backends.cuda.graphs import GraphRunner
from sampan.backends.cuda.libraries import load_cudnn
from sampan.backends.cuda.queued import CudaCalls
from sampan.backends.cuda.status import PinnedStatus
from sampan.backends.gpu.array import GpuArray
from sampan.backends.gpu.backend import GpuBackend
from sampan.backends.gpu.kernel import Hardware
from sampan.backends.gpu.plan import Plan
from sampan.backends.gpu.runner import Runner
from sampan.backends.gpu.status import Status
from sampan.backends.gpu.steps import Planner
from sampan.backends.interface import DeviceError
from sampan.compiler.listing import summarise
from sampan.compiler.precision import ALL_HALF_PRODUCTS
from sampan.compiler.program import Program, Slide, Step
from sampan.extras import install_advice
from sampan.ir.node import DLPACK_CUDA
from sampan.ir.primitives.convolution import CONVOLVE_BACK, POOL, UNPOOL

if TYPE_CHECKING:
    from sampan.backends.cuda.convolution import Convolver

_HAS_BFLOAT16 = 80  # the first compute capability whose tensor cores take it


class CudaBackend(GpuBackend):
    """cuDNN and cuda-core load on first use, which spares most programs their time and memory."""

    driver: CudaDriver

    def __init__(self, name: str, driver: CudaDriver) -> None:
        super().__init__(name, driver)
        self.calls = CudaCalls(driver)
        if driver.capability >= _HAS_BFLOAT16:
            self.target = self.target._replace(half_products=ALL_HALF_PRODUCTS)

    @functools.cached_property
    def status(self) -> Status:
        return PinnedStatus(self.driver, self.pool)

    @functools.cached_property
    def _convolver(self) -> Convolver | None:
        try:
            load_cudnn()
            from sampan.backends.cuda.convolution import Convolver

            return Convolver(self.driver)
        except (ImportError, OSError, RuntimeError) as error:
            warnings.warn(
                f"cuDNN cannot be used ({error}), so convolutions will be slower; "
                + install_advice("cuda"),
                RuntimeWarning,
                stacklevel=1,
            )
            return None

    def runner_for(self, program: Program, fixed: Sequence[GpuArray]) -> Runner:
        return GraphRunner(self, program, fixed)

    def planner_for(self, step: Step, hardware: Hardware, is_general: bool) -> Planner:
        shared = super().planner_for(step, hardware, is_general)
        if not isinstance(step, Slide) or step.op in (POOL, UNPOOL):
            return shared

        def plan_convolution(plan: Plan) -> None:
            if self._convolver and self._convolver.plan(plan, step):
                return
            dtype = step.out.buffer.dtype
            if step.op is CONVOLVE_BACK and dtype.is_half:  # folding patches cannot add those
                raise DeviceError(
                    f"cuDNN has no engine for {summarise(step)} in {dtype.name}; "
                    "run this convolution in float32"
                )
            shared(plan)

        return plan_convolution

    def dlpack_device(self) -> tuple[int, int]:
        return DLPACK_CUDA, self.driver.index

    def to_dlpack(self, array: GpuArray, **options: Any) -> Any:
        from sampan.backends.cuda import dlpack

        return dlpack.export(self, array, **options)

    def from_dlpack(self, source: Any) -> GpuArray:
        from sampan.backends.cuda import dlpack

        return dlpack.adopt(self, source)
