"""Runs a graph's operations on tensors, eagerly or in a trace."""

from __future__ import annotations

import functools
import math
from collections import ChainMap
from collections.abc import Collection, Mapping, MutableMapping, Sequence
from typing import NamedTuple

from sampan.core.context import TraceError, context
from sampan.formats.onnx import registry
from sampan.formats.onnx.folding import folded
from sampan.formats.onnx.graph import Operation, OperatorGraph, bodies, label, reads
from sampan.formats.onnx.known import Value
from sampan.formats.onnx.refusals import (
    MAX_ITERATIONS,
    OutOfRangeError,
    UnsupportedError,
    require_room,
    require_total,
)
from sampan.formats.onnx.stabilising import stabilised
from sampan.ir.sizes import example
from sampan.untrusted import placed

# What tensors raise when a graph gives them operands that do not fit
_FAULTS = (ValueError, TypeError, LookupError, ArithmeticError, MemoryError)


class Plan(NamedTuple):
    """The operations that some outputs need, each with the values that nothing later reads."""

    steps: list[tuple[Operation, list[str]]]
    needed: set[str]

    @staticmethod
    def of(graph: OperatorGraph, outputs: Collection[str]) -> Plan:
        needed, steps = set(outputs), []
        for operation in reversed(stabilised(graph.operations)):
            if not needed.isdisjoint(operation.outputs):
                steps.append((operation, list(set(reads(operation)) - needed)))
                needed.update(steps[-1][1])
        return Plan(steps[::-1], needed)


class Run:
    """One call of a network."""

    def __init__(self, opset: int, wanted: set[str], training: bool) -> None:
        self._opset, self._wanted, self._training = opset, wanted, training
        self._iterations = 0
        self._plans: dict[int, Plan] = {}  # of nested graphs, by id

    def follow(self, plan: Plan, values: MutableMapping[str, Value]) -> None:
        held: dict[str, int] = {}  # elements
        total = 0
        for operation, finished in plan.steps:
            try:
                pairs = zip(operation.outputs, self._apply(operation, values), strict=False)
                for name, result in (pair for pair in pairs if pair[0]):
                    require_room(result.shape)
                    values[name], held[name] = result, math.prod(map(example, result.shape))
                    total += held[name]
                require_total(total)
            except _FAULTS as error:
                fault = OutOfRangeError(error) if isinstance(error, IndexError) else error
                raise placed(label(operation), fault) from error
            for name in finished:
                values.pop(name, None)
                total -= held.pop(name, 0)

    def _apply(self, operation: Operation, values: Mapping[str, Value]) -> list[Value]:
        declared = registry.find(operation.type, self._opset)
        if declared.is_eager and context.trace:
            raise TraceError(f"{label(operation)} runs only eagerly")
        nested = {key: self._body(operation, x, values) for key, x in bodies(operation).items()}
        run = functools.partial(
            declared,
            attributes=operation.attributes | nested,
            opset=self._opset,
            training=self._training,
            output_count=len(operation.outputs),
        )
        inputs = [values[name] if name else None for name in operation.inputs]
        is_wanted = not self._wanted.isdisjoint(operation.outputs)
        results = (None if nested else folded(operation, inputs, run, is_wanted)) or run(inputs)
        if any(operation.outputs[len(results) :]):
            raise UnsupportedError(f"more than {len(results)} outputs are not supported")
        return results

    def _body(
        self, owner: Operation, graph: OperatorGraph, outer: Mapping[str, Value]
    ) -> registry.Body:
        if id(graph) not in self._plans:
            self._plans[id(graph)] = Plan.of(graph, [port.name for port in graph.outputs])

        def run(arguments: Sequence[Value]) -> list[Value]:
            if len(arguments) != len(graph.inputs):
                raise ValueError(
                    f"its graph takes {len(graph.inputs)} inputs, not {len(arguments)}"
                )
            self._iterations += owner.type == "Loop"
            if self._iterations > MAX_ITERATIONS:
                raise ValueError(f"loops have run for more than {MAX_ITERATIONS:,} iterations")
            own = {port.name: x for port, x in zip(graph.inputs, arguments, strict=True)}
            values = ChainMap(own, outer)  # type: ignore[arg-type]
            self.follow(self._plans[id(graph)], values)
            return [values[port.name] for port in graph.outputs]

        return registry.Body(graph, run)
