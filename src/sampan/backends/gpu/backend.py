"""One GPU, as the rest of Sampan sees it: a backend, and a place for eager values."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sampan.activity import Activity, doing
from sampan.backends.gpu.array import GpuArray
from sampan.backends.gpu.calls import Calls
from sampan.backends.gpu.driver import Driver
from sampan.backends.gpu.eager import Eager
from sampan.backends.gpu.executable import GpuExecutable
from sampan.backends.gpu.kernel import Hardware
from sampan.backends.gpu.memory import Pool
from sampan.backends.gpu.runner import Runner
from sampan.backends.gpu.status import Status
from sampan.backends.gpu.steps import GPU_TARGET, Planner, planner_for
from sampan.backends.gpu.transfers import Transfers
from sampan.backends.interface import Executable
from sampan.compiler.program import Program, Start, Step, Wait
from sampan.ir.dtypes import DType
from sampan.ir.graph import Graph
from sampan.ir.node import Contents, Node


class GpuBackend:
    def __init__(self, name: str, driver: Driver) -> None:
        self._name = name
        self.driver = driver
        self.target = GPU_TARGET
        self.lock = threading.RLock()  # held while work is put in the queue
        self.pool = Pool(driver, name)
        self.arrays = Transfers(self)
        self.calls = Calls(driver)
        self.eager = Eager(self)

    def __str__(self) -> str:
        return self._name

    @functools.cached_property
    def status(self) -> Status:
        return Status(self.driver, self.pool)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """The calling thread has the driver to itself."""
        with doing(Activity.ON_DEVICE), self.lock, self.driver.active():
            yield

    def evaluate(self, node: Node) -> Contents:
        return self.eager.evaluate(node)

    def describe(self) -> dict[str, str]:
        return self.driver.describe()

    def synchronize(self) -> None:
        with self.in_use():
            self.driver.synchronize()

    def peak_memory(self) -> int:
        return self.pool.peak

    def load(
        self, graph: Graph, captured: Sequence[Any], written: Sequence[int], mixed: DType | None
    ) -> Executable:
        return GpuExecutable(self, graph, captured, written, mixed)

    def runner_for(self, program: Program, fixed: Sequence[GpuArray]) -> Runner:
        """What runs a compiled function's program."""
        return Runner(self, program, fixed)

    def planner_for(self, step: Step, hardware: Hardware, is_general: bool) -> Planner:
        if isinstance(step, Start):
            return functools.partial(self.calls.plan_start, step=step)
        if isinstance(step, Wait):
            return functools.partial(self.calls.plan_wait, step=step)
        return planner_for(step, self.driver.multiply, hardware, is_general)

    def dlpack_device(self) -> tuple[int, int]:
        raise self._cannot_share()

    def to_dlpack(self, array: GpuArray, **options: Any) -> Any:
        raise self._cannot_share()

    def _cannot_share(self) -> BufferError:
        return BufferError(f"the memory of {self} cannot be shared; copy it with cpu()")
