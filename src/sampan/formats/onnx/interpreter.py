"""Checks a graph's operations, and runs them on tensors, eagerly or in a trace."""

from __future__ import annotations

import functools
import math
from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from sampan.core.context import TraceError, context
from sampan.formats.onnx import operators, registry  # noqa: F401 (the first fills the second)
from sampan.formats.onnx.folding import FORM_ONLY, Value, folded
from sampan.formats.onnx.graph import Operation, OperatorGraph, bodies, label, reads
from sampan.formats.onnx.limits import (
    MAX_CONSTANT,
    MAX_ITERATIONS,
    NEWEST_OPSET,
    OutOfRangeError,
    UnsupportedError,
    require_room,
    require_total,
)
from sampan.ir.sizes import example
from sampan.untrusted import placed, within

_RECURRENT = ("Loop", "Scan")
_PASSING = ("Identity", "Cast")

# What tensors raise when a graph gives them operands that do not fit
_FAULTS = (ValueError, TypeError, LookupError, ArithmeticError, MemoryError)


class Analysis:
    """Checks each operation against its operator, and sorts the values.

    A value is *dynamic* if it depends on the elements of an input or of a large tensor. The others
    can be computed while tracing, and are *wanted* so if some operator needs their elements.
    """

    def __init__(self, graph: OperatorGraph) -> None:
        if not 1 <= graph.opset <= NEWEST_OPSET:
            raise UnsupportedError(
                f"opset {graph.opset} is not supported; the newest that is, is {NEWEST_OPSET}"
            )
        if not graph.outputs:
            raise ValueError("the graph has no outputs")
        self.wanted: set[str] = set()
        self.obstacle: str | None = None  # why the graph cannot be traced
        self._opset = graph.opset
        self._dynamic = {name for name, x in graph.tensors.items() if x.size > MAX_CONSTANT}
        self._statistics: set[str] = set()
        self._look_forward(graph)
        self._look_back(graph)

        self.constants: set[str] = set()  # the stored tensors that are part of the graph itself
        self.learnt: set[str] = set()
        for name in graph.tensors:
            is_weight = graph.may_learn(name)
            is_state = is_weight or name in self._dynamic or name in self._statistics
            if name in self.wanted or not is_state:
                self.constants.add(name)
            elif is_weight and name not in self._statistics:
                self.learnt.add(name)

    def _look_forward(self, graph: OperatorGraph) -> None:
        self._dynamic.update(port.name for port in graph.inputs)
        for operation in graph.operations:
            with within(label(operation)):
                declared = registry.find(operation.type, self._opset)
                declared.check(operation)
                for body in bodies(operation).values():
                    self._look_forward(body)
            if declared.is_eager:
                self.obstacle = f"the sizes that {label(operation)} gives depend on the data"
            if operation.type in _RECURRENT or not self._dynamic.isdisjoint(_sources(operation)):
                self._dynamic.update(filter(None, operation.outputs))

    def _look_back(self, graph: OperatorGraph) -> None:
        for operation in reversed(graph.operations):
            if not self.wanted.isdisjoint(operation.outputs):
                self.wanted.update(_sources(operation))
            if operation.type in _PASSING and not self._statistics.isdisjoint(operation.outputs):
                self._statistics.update(operation.inputs)
            for body in bodies(operation).values():
                self._look_back(body)
            declared = registry.find(operation.type, self._opset)
            slots = declared.slots(len(operation.inputs))
            for slot, name in zip(slots, operation.inputs, strict=True):
                if slot.name in declared.buffers:
                    self._statistics.add(name)
                if slot.needs_elements and name in self._dynamic:
                    self.obstacle = f"the {slot.name} of {label(operation)} depends on the data"
                elif slot.needs_elements and name:
                    self.wanted.add(name)


class Plan(NamedTuple):
    """The operations that some outputs need, each with the values that nothing later reads."""

    steps: list[tuple[Operation, list[str]]]
    needed: set[str]

    @staticmethod
    def of(graph: OperatorGraph, outputs: Collection[str]) -> Plan:
        needed, steps = set(outputs), []
        for operation in reversed(_stabilised(graph.operations)):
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


def _sources(operation: Operation) -> Iterator[str]:
    """The values whose elements reach an operation's outputs."""
    yield from filter(None, operation.inputs[: FORM_ONLY.get(operation.type)])
    for body in bodies(operation).values():
        yield from (port.name for port in body.outputs)


def _stabilised(operations: Sequence[Operation]) -> list[Operation]:
    """Chains of operators that lose digits or overflow, as one operator that does not.

    Log(ReduceSum(Exp(x))) is ReduceLogSumExp(x). The inner two stay, for their other readers.
    """
    makers = {name: operation for operation in operations for name in operation.outputs}

    def maker(operation: Operation, kind: str) -> Operation | None:
        found = makers.get(operation.inputs[0]) if operation.inputs else None
        return found if found and found.type == kind else None

    def rewritten(log: Operation) -> Operation:
        total = maker(log, "ReduceSum") if log.type == "Log" else None
        if total is None or (powers := maker(total, "Exp")) is None:
            return log
        inputs = (*powers.inputs, *total.inputs[1:])
        return replace(log, type="ReduceLogSumExp", inputs=inputs, attributes=total.attributes)

    return list(map(rewritten, operations))
