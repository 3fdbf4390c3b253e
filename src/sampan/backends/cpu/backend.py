"""The CPU backend."""

from __future__ import annotations

import functools
import gc
import operator
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sampan.backends.cpu import processors
from sampan.backends.cpu.executable import CpuExecutable, functions_of
from sampan.backends.cpu.launches import Launch, plan_launch
from sampan.backends.cpu.runtime import RUNTIME_UNIT, Runtime
from sampan.backends.cpu.toolchain import Toolchain, find_toolchain
from sampan.backends.interface import Executable
from sampan.backends.reference import NumpyExecutable
from sampan.compiler import cache
from sampan.compiler.pipeline import compile_graph
from sampan.compiler.program import Repeat, Start, Step, Wait, walk
from sampan.ir.dtypes import DType
from sampan.ir.graph import Graph
from sampan.ir.node import mode

_NO_COMPILER = (
    "no C compiler was found, so programs run on NumPy, many times slower; "
    "install GCC or Clang, or run: pip install ziglang"
)


@contextmanager
def _without_collections() -> Iterator[None]:
    """The compiler makes many objects that last, which the collector would scan again and again."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


class CpuBackend:
    def __init__(self) -> None:
        self._threads = processors.default_threads()
        self._runtime: Runtime | None = None
        self._has_warned = False

    @functools.cached_property
    def toolchain(self) -> Toolchain | None:
        return find_toolchain()

    @property
    def threads(self) -> int:
        return self._threads

    @threads.setter
    def threads(self, threads: int) -> None:
        if not 1 <= operator.index(threads) <= processors.MAX_THREADS:
            raise ValueError(f"threads must be from 1 to {processors.MAX_THREADS}, not {threads}")
        self._threads = threads

    def describe(self) -> dict[str, str]:
        facts = {"processor": processors.processor_name(), "threads": str(self.threads)}
        if self.toolchain is None:
            return facts | {"compiler": _NO_COMPILER}
        return facts | {
            "vector instructions": self.toolchain.target.instructions,
            "compiler": f"{self.toolchain.command[0]} ({self.toolchain.version})",
            "kernel cache": str(cache.directory()),
        }

    def synchronize(self) -> None:
        """A call on the CPU returns when its work is done."""

    def peak_memory(self) -> int:
        raise ValueError("peak_memory: only an accelerator's memory is counted, not the CPU's")

    def load(
        self, graph: Graph, captured: Sequence[Any], written: Sequence[int], mixed: DType | None
    ) -> Executable:
        if self.toolchain is None:
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(_NO_COMPILER, RuntimeWarning, stacklevel=5)
            return NumpyExecutable(graph, captured, written, mixed)
        target = self.toolchain.target._replace(uses_dots=not mode.batch_invariant)
        with _without_collections():
            program = compile_graph(graph, written, target.for_compiler(), mixed)
            launches: dict[Step, Launch] = {
                step: plan_launch(step, target)
                for step in walk(program.steps)
                if not isinstance(step, Repeat | Start | Wait)
            }
        units = [function.unit for launch in launches.values() for function in functions_of(launch)]
        libraries = self.toolchain.load([RUNTIME_UNIT, *units], jobs=self.threads)
        self._runtime = self._runtime or Runtime(libraries[RUNTIME_UNIT])
        return CpuExecutable(
            program, captured, launches, libraries, self._runtime, lambda: self.threads
        )
