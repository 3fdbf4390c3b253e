"""Checks that a graph's names connect, and gathers all its stored tensors at the top."""

from __future__ import annotations

from collections import ChainMap
from dataclasses import replace

import numpy as np

from sampan.formats.onnx.graph import Operation, OperatorGraph, bodies, label, names_in
from sampan.formats.onnx.refusals import UnsupportedError, require_few_operations, require_shallow
from sampan.ir.node import Array
from sampan.untrusted import quoted, within

_CONSTANT_FORMS = {
    "value_float": (float, np.float32),
    "value_floats": (float, np.float32),
    "value_int": (int, np.int64),
    "value_ints": (int, np.int64),
}


def wired(graph: OperatorGraph) -> OperatorGraph:
    """A copy in which no two values share a name, even in nested graphs, and in which the tensors
    of those graphs and of Constant operations belong to the outermost, whose names do not change.
    """
    wiring = _Wiring(graph)
    copy = wiring.copy(graph, ChainMap(), depth=0)
    copy.tensors, copy.frozen = wiring.tensors, wiring.frozen
    copy.scalars, copy.doubts = set(graph.scalars), dict(graph.doubts)
    return copy


class _Wiring:
    def __init__(self, top: OperatorGraph) -> None:
        self.tensors: dict[str, Array] = {}
        self.frozen: set[str] = set()
        self._count = 0
        self._taken = names_in(top)

    def copy(self, graph: OperatorGraph, names: ChainMap[str, str], depth: int) -> OperatorGraph:
        require_shallow(depth)

        def define(name: str) -> str:
            if not name or name in names.maps[0]:
                raise ValueError(f"the name {quoted(name)} is empty or is defined twice")
            names[name] = self._unused(name) if depth else name
            return names[name]

        def look_up(name: str) -> str:
            if name not in names:
                raise ValueError(f"{quoted(name)} is read, but nothing before defines it")
            return names[name]

        inputs = [replace(port, name=define(port.name)) for port in graph.inputs]
        for name, array in graph.tensors.items():
            self._store(define(name), array, is_frozen=name in graph.frozen)
        operations = []
        for operation in graph.operations:
            self._count += 1
            require_few_operations(self._count)
            with within(label(operation)):
                if operation.type == "Constant":
                    array = _constant(operation)
                    self._store(define(operation.outputs[0]), array, is_frozen=True)
                    continue
                nested = {
                    key: self.copy(body, names.new_child(), depth + 1)
                    for key, body in bodies(operation).items()
                }
                sources = [name and look_up(name) for name in operation.inputs]
                results = [name and define(name) for name in operation.outputs]
            attributes = operation.attributes | nested
            operations.append(
                Operation(
                    operation.type, _trimmed(sources), tuple(results), attributes, operation.name
                )
            )
        outputs = [replace(port, name=look_up(port.name)) for port in graph.outputs]
        return OperatorGraph(graph.opset, inputs, outputs, operations)

    def _store(self, name: str, array: Array, is_frozen: bool) -> None:
        self.tensors[name] = array
        if is_frozen:
            self.frozen.add(name)

    def _unused(self, name: str) -> str:
        while name in self._taken:
            name += f"#{len(self._taken)}"
        self._taken.add(name)
        return name


def _trimmed(names: list[str]) -> tuple[str, ...]:
    while names and not names[-1]:
        names.pop()
    return tuple(names)


def _constant(operation: Operation) -> Array:
    if operation.inputs or len(operation.outputs) != 1 or len(operation.attributes) != 1:
        raise ValueError("it must have one attribute, one output and no input")
    [(form, value)] = operation.attributes.items()
    if form == "value" and isinstance(value, np.ndarray):
        return value
    if form not in _CONSTANT_FORMS:
        raise UnsupportedError(f"the attribute {quoted(form)} is not supported")
    kind, dtype = _CONSTANT_FORMS[form]
    elements = value if form.endswith("s") else [value]
    if not isinstance(elements, list | tuple) or not all(isinstance(x, kind) for x in elements):
        raise ValueError(f"the attribute {form} has the wrong type: {quoted(value)}")
    with np.errstate(over="ignore"):
        return np.array(value, dtype)
