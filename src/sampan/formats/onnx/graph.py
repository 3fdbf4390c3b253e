"""A graph of ONNX's operators as plain data: what is imported, exported and kept in model files."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from sampan.ir.node import Array
from sampan.nn.net.interface import Port
from sampan.untrusted import quoted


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
