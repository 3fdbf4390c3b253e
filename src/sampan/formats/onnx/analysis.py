"""What can be told about a wired graph before it runs."""

from __future__ import annotations

from collections.abc import Iterator

from sampan.formats.onnx import operators, registry  # noqa: F401 (the first fills the second)
from sampan.formats.onnx.graph import Operation, OperatorGraph, bodies, label
from sampan.formats.onnx.refusals import MAX_CONSTANT, NEWEST_OPSET, UnsupportedError
from sampan.untrusted import within

# The inputs, from this position on, of which an operator reads only the shape and the type
FORM_ONLY = {"Shape": 0, "Size": 0, "CastLike": 1}
_RECURRENT = ("Loop", "Scan")
_PASSING = ("Identity", "Cast")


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


def _sources(operation: Operation) -> Iterator[str]:
    """The values whose elements reach an operation's outputs."""
    yield from filter(None, operation.inputs[: FORM_ONLY.get(operation.type)])
    for body in bodies(operation).values():
        yield from (port.name for port in body.outputs)
