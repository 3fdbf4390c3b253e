"""A compiled graph on a GPU, some of whose inputs and results may be on the host."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from sampan.backends.interface import Timing
from sampan.backends.reference import NumpyExecutable
from sampan.compiler.pipeline import compile_graph
from sampan.interrupts import held
from sampan.ir.dtypes import DType
from sampan.ir.graph import Graph, ancestors
from sampan.ir.node import Contents, Fusion, Node
from sampan.ir.sizes import Bindings

if TYPE_CHECKING:
    from sampan.backends.gpu.backend import GpuBackend


class GpuExecutable:
    def __init__(
        self,
        backend: GpuBackend,
        graph: Graph,
        captured: Sequence[Any],
        written: Sequence[int],
        mixed: DType | None,
    ) -> None:
        for node in _nodes_within(graph):
            backend.arrays.require_supported(node.shape, node.dtype)
        # State on the device keeps its address, so a call deals only with the other inputs.
        arguments = len(graph.inputs) - len(captured)
        held = dict(zip(graph.inputs[arguments:], captured, strict=True))
        fixed = {node: array for node, array in held.items() if node.place}
        passed = [node for node in graph.inputs if node not in fixed]
        position = {node: n for n, node in enumerate([*passed, *fixed])}
        results = graph.outputs[: len(graph.outputs) - len(written)]
        values = zip(written, graph.outputs[len(results) :], strict=True)
        updates = {graph.inputs[n]: value for n, value in values}

        # The host advances its own counters, that of random draws above all, and waits for nothing.
        counters = [x for x, value in updates.items() if not x.place and _is_host_arithmetic(value)]
        self._counters = None
        if counters:
            advance = Graph(passed, map(updates.pop, counters))
            self._counters = NumpyExecutable(advance, (), [position[x] for x in counters], None)

        self._backend = backend
        self._on_host = [array for node, array in held.items() if not node.place]
        self._stays = [node.place is not None for node in results]
        self._fetched = [position[node] for node in updates if not node.place]
        if self._fetched:
            warnings.warn(
                f"a function compiled for {backend} writes to {len(self._fetched)} tensors on the "
                "CPU, which each call must copy there and back; move them with to()",
                RuntimeWarning,
                stacklevel=6,
            )
        on_device = Graph(position, [*results, *updates.values()])
        program = compile_graph(on_device, [position[x] for x in updates], backend.target, mixed)
        self._runner = backend.runner_for(program, list(fixed.values()))
        self._runner.build()

    def run(
        self, inputs: Sequence[Any], sizes: Bindings, timings: list[Timing] | None = None
    ) -> list[Contents]:
        inputs = [*inputs, *self._on_host]
        with self._backend.lock, held():
            resident = self._backend.arrays.resident(inputs, for_one_run=True)
            results = self._runner.run(resident, sizes, timings)
            if self._counters:
                self._counters.run(inputs, sizes)
            for position in self._fetched:
                inputs[position][...] = resident[position]
        return [
            x if stays else np.asarray(x) for x, stays in zip(results, self._stays, strict=True)
        ]

    def describe(self, kernels: bool) -> str:
        return self._runner.describe(kernels)


def _nodes_within(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        if "body" in node.attrs:
            yield from _nodes_within(node.attrs["body"])


def _is_host_arithmetic(value: Node) -> bool:
    """Whether a value comes from single values on the host, by cheap work that cannot fail."""
    kinds = Fusion.SOURCE, Fusion.VIEW, Fusion.CHEAP
    return not value.place and all(
        not node.place and not node.shape and node.op.fusion in kinds for node in ancestors([value])
    )
