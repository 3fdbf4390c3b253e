"""One GPU, as the rest of Sampan sees it: a backend, and a place for eager values."""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence

from sampan.backends.gpu.driver import Driver
from sampan.backends.gpu.eager import Eager
from sampan.backends.gpu.executable import GpuExecutable
from sampan.backends.gpu.memory import Pool
from sampan.backends.gpu.status import Status
from sampan.backends.gpu.transfers import Transfers
from sampan.backends.interface import Executable
from sampan.ir.dtypes import DType
from sampan.ir.graph import Graph
from sampan.ir.node import Node
from sampan.ir.placement import Contents


class GpuBackend:
    def __init__(self, name: str, driver: Driver) -> None:
        self._name = name
        self.driver = driver
        self.lock = threading.RLock()  # held while work is put in the queue
        self.pool = Pool(driver, name)
        self.arrays = Transfers(self)
        self.eager = Eager(self)

    def __str__(self) -> str:
        return self._name

    @functools.cached_property
    def status(self) -> Status:
        return Status(self.driver, self.pool)

    def evaluate(self, node: Node) -> Contents:
        return self.eager.evaluate(node)

    def describe(self) -> dict[str, str]:
        return self.driver.describe()

    def synchronize(self) -> None:
        with self.driver.active():
            self.driver.synchronize()

    def peak_memory(self) -> int:
        return self.pool.peak

    def load(self, graph: Graph, written: Sequence[int], mixed: DType | None) -> Executable:
        return GpuExecutable(self, graph, written, mixed)
