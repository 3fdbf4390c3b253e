"""The CPU backend."""

from __future__ import annotations

import platform
from collections.abc import Sequence

from sampan.backends.interface import Executable
from sampan.backends.reference import NumpyExecutable
from sampan.ir.graph import Graph


class CpuBackend:
    threads = 1

    def describe(self) -> dict[str, str]:
        return {"processor": platform.machine(), "compiler": "none: programs run on NumPy"}

    def load(self, graph: Graph, written: Sequence[int]) -> Executable:
        return NumpyExecutable(graph, written)
