"""A graph of ONNX's operators as plain data: what is imported, exported and kept in model files."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sampan.formats.onnx.limits import UnsupportedError, require_few_operations, require_shallow
from sampan.ir import dtypes
from sampan.ir.dtypes import DType
from sampan.ir.node import Array
from sampan.nn.net.interface import Port
from sampan.untrusted import quoted, within

# In the order of ONNX's numbers for them
_ELEMENT_TYPES = (
    *("undefined", "float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "string"),
    *("bool", "float16", "float64", "uint32", "uint64", "complex64", "complex128", "bfloat16"),
    *("float8e4m3fn", "float8e4m3fnuz", "float8e5m2", "float8e5m2fnuz", "uint4", "int4"),
    *("float4e2m1", "float8e8m0", "uint2", "int2", "float6e2m3", "float6e3m2"),
)

_CONSTANT_FORMS = {
    "value_float": (float, np.float32),
    "value_floats": (float, np.float32),
    "value_int": (int, np.int64),
    "value_ints": (int, np.int64),
}


@dataclass(frozen=True)
class Operation:
    """One use of an operator. An empty name stands for an input or output that is left out."""

    type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    # Numbers, texts, lists of those, arrays and graphs
    attributes: dict[str, Any] = field(default_factory=dict)
    name: str = ""


@dataclass
class OperatorGraph:
    """Operations in the order in which they run. A nested graph may read its parents' values."""

    opset: int
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    tensors: dict[str, Array] = field(default_factory=dict)  # weights and constants
    frozen: set[str] = field(default_factory=set)  # tensors that are not to be learnt
    scalars: set[str] = field(default_factory=set)  # the only ones without axes that are
    # By tensor: how learning it may differ from training the original. Model files omit these.
    doubts: dict[str, str] = field(default_factory=dict)

    def may_learn(self, name: str) -> bool:
        array = self.tensors[name]
        is_eligible = array.dtype.kind not in "biu" and (array.ndim > 0 or name in self.scalars)
        return is_eligible and name not in self.frozen

    def learn_only(self, names: Collection[str]) -> None:
        self.frozen = self.tensors.keys() - names
        self.scalars = {x for x in self.tensors.keys() - self.frozen if not self.tensors[x].ndim}


def names_in(graph: OperatorGraph) -> set[str]:
    """Of the values that a graph defines, without those of its nested graphs."""
    results = (name for operation in graph.operations for name in operation.outputs)
    return {*graph.tensors, *(port.name for port in graph.inputs), *results}


def fresh_name(name: str, taken: set[str]) -> str:
    """`name`, or one like it if that is taken. It is then taken too."""
    while name in taken:
        name += f"#{len(taken)}"
    taken.add(name)
    return name


def bodies(operation: Operation) -> dict[str, OperatorGraph]:
    return {key: x for key, x in operation.attributes.items() if isinstance(x, OperatorGraph)}


def graphs_in(graph: OperatorGraph) -> Iterator[OperatorGraph]:
    """It, and those nested in it at any depth."""
    yield graph
    for operation in graph.operations:
        for body in bodies(operation).values():
            yield from graphs_in(body)


def reads(operation: Operation) -> Iterator[str]:
    """The names that an operation reads, in its nested graphs too."""
    yield from filter(None, operation.inputs)
    for body in bodies(operation).values():
        yield from (port.name for port in body.outputs)
        for inner in body.operations:
            yield from reads(inner)


def label(operation: Operation) -> str:
    kind = operation.type if operation.type.isidentifier() else quoted(operation.type)
    return f"{kind[:80]} {quoted(operation.name or next(iter(operation.outputs), ''))}"


def number_of(dtype: DType) -> int:
    return _ELEMENT_TYPES.index(dtype.name)


def dtype_numbered(number: int) -> DType:
    name = _ELEMENT_TYPES[number] if 0 <= number < len(_ELEMENT_TYPES) else f"number {number}"
    if name not in dtypes.BY_NAME:
        raise UnsupportedError(f"the element type {name} is not supported")
    return dtypes.BY_NAME[name]


def wired(graph: OperatorGraph) -> OperatorGraph:
    """Checks that a graph's names connect, and gathers all its stored tensors at the top.

    In the copy, no two values share a name, even in nested graphs. The tensors of those graphs and
    of Constant operations belong to the outermost, whose names do not change.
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
            names[name] = fresh_name(name, self._taken) if depth else name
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
