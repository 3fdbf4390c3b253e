"""Runs a graph on NumPy, for machines without a C compiler."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence

from sampan.backends.interface import Timing
from sampan.compiler.passes.loops import merge_scans
from sampan.compiler.pipeline import optimise
from sampan.interrupts import held, interruptible
from sampan.ir.dtypes import DType
from sampan.ir.graph import Graph
from sampan.ir.node import Array, mode
from sampan.ir.scan import SCAN
from sampan.ir.sizes import Bindings


class NumpyExecutable:
    def __init__(
        self, graph: Graph, captured: Sequence[Array], written: Sequence[int], mixed: DType | None
    ) -> None:
        if mixed:
            graph = optimise(graph, mixed, half_products=())
        elif any(x.op is SCAN for x in graph.nodes):
            # Or a cell's external calls would be made again for its gradient.
            with mode.using(symbolic=True, grad_enabled=False, in_backward=False):
                graph = merge_scans(graph)
        self._graph = graph
        self._captured = captured
        self._written = written
        self._bound = functools.lru_cache(8)(
            lambda sizes: graph.bound(dict(sizes)) if sizes or graph.is_symbolic() else graph
        )

    def run(
        self, inputs: Sequence[Array], sizes: Bindings, timings: list[Timing] | None = None
    ) -> list[Array]:
        start = time.perf_counter()
        inputs = [*inputs, *self._captured]
        with interruptible():
            outputs = [x.copy() for x in self._bound(tuple(sizes.items())).evaluate(inputs)]
        results = len(outputs) - len(self._written)
        with held():
            for position, value in zip(self._written, outputs[results:], strict=True):
                inputs[position][...] = value
        if timings is not None:
            timings.append(Timing("the whole graph, on NumPy", 1, time.perf_counter() - start, 0))
        return outputs[:results]

    def describe(self, kernels: bool) -> str:
        return str(self._graph)
