"""ONNX's protobuf messages as an `OperatorGraph`, with the model's own functions inlined."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sampan.formats.messages import Message
from sampan.formats.onnx.elements import dtype_numbered
from sampan.formats.onnx.graph import Operation, OperatorGraph, reads
from sampan.formats.onnx.parameters import find_parameters
from sampan.formats.onnx.refusals import (
    MAX_INLINED,
    MAX_KNOWN,
    MAX_RANK,
    UnsupportedError,
    require_few_operations,
    require_shallow,
)
from sampan.formats.onnx.schema import SCHEMA
from sampan.formats.onnx.stored import TensorReader
from sampan.formats.onnx.untying import Editor
from sampan.formats.onnx.wiring import wired
from sampan.nn.net.interface import Port
from sampan.untrusted import quoted, within

_STANDARD = ("", "ai.onnx")
_AXES = range(-MAX_RANK, MAX_RANK)
_FIELDS = {1: "f", 2: "i", 3: "s", 4: "t", 5: "g", 6: "floats", 7: "ints", 8: "strings"}


def read_graph(data: bytes, source: object, folder: Path | None = None) -> OperatorGraph:
    """Errors name `source`. Tensors may keep their elements in files within `folder`."""
    model = SCHEMA.from_bytes("ModelProto", data, source)
    with within(source):
        if not model.HasField("graph") or not model.opset_import:
            raise ValueError("it is truncated or is not an ONNX model: it lacks a graph or opset")
        graph = _Reader(model, folder).graph(model.graph, _Scope({}, "", {}, 0))
        editor = Editor(wired(graph))
        _replace_sequences(editor)
        find_parameters(editor, model)
        return editor.finish()


def _replace_sequences(editor: Editor) -> None:
    """Unoptimized, PyTorch's `split` and `chunk` are a SplitToSequence, read at fixed places."""
    graph = editor.graph
    makers = {name: operation for operation in graph.operations for name in operation.outputs}

    def part(output: str, sequence: str, index: int) -> Operation | None:
        match makers.get(sequence):
            case Operation("SplitToSequence", (source, sizes), _, attributes) if (
                0 <= index < MAX_KNOWN and graph.opset >= 13 and attributes.get("axis", 0) in _AXES
            ):
                axis, stored = attributes.get("axis", 0), graph.tensors.get(sizes)
            case _:
                return None
        if stored is not None and stored.dtype.kind == "i" and not stored.ndim and stored > 0:
            bounds = np.array([[index], [index + 1], [0]]) * int(stored) + [[0], [0], [axis]]
            names = (editor.store(f"{output}#bound", bound) for bound in bounds)
            return Operation("Slice", (source, *names), (output,))
        is_listed = sizes in makers and makers[sizes].type == "Concat"
        count = len(makers[sizes].inputs) if is_listed else 0 if stored is None else stored.size
        outputs = tuple(output if n == index else "" for n in range(min(count, MAX_KNOWN)))
        split = Operation("Split", (source, sizes), outputs, {"axis": axis})
        return split if index < count else None

    for number, operation in enumerate(graph.operations):
        match operation:
            case Operation("SequenceAt", (sequence, index), (output,)) if index in graph.tensors:
                if (place := graph.tensors[index]).dtype.kind == "i" and place.size == 1:
                    graph.operations[number] = part(output, sequence, place.item()) or operation
    read = {name for operation in graph.operations for name in reads(operation)}
    read.update(port.name for port in graph.outputs)
    graph.operations = [
        x for x in graph.operations if x.type != "SplitToSequence" or read.intersection(x.outputs)
    ]


class _Scope(NamedTuple):
    """How names and references read within one call of a function."""

    arguments: Mapping[str, str]
    prefix: str  # of its other names
    attributes: Mapping[str, Any]
    depth: int

    def name(self, name: str | bytes) -> str:
        text = _text(name)
        return self.arguments.get(text, self.prefix + text) if text else ""

    def deeper(self) -> _Scope:
        require_shallow(self.depth + 1)
        return self._replace(depth=self.depth + 1)


class _Reader:
    def __init__(self, model: Message, folder: Path | None) -> None:
        self._tensors = TensorReader(folder)
        self._functions = {(x.domain, x.name, x.overload): x for x in model.functions}
        imports = itertools.chain(model.opset_import, *(x.opset_import for x in model.functions))
        self._opset = next((x.version for x in imports if x.domain in _STANDARD), 1)
        self._count = 0  # of operations and calls
        self._growth = 0

    def graph(self, graph: Message, scope: _Scope) -> OperatorGraph:
        if graph.sparse_initializer:
            raise UnsupportedError("sparse tensors are not supported")
        tensors = {scope.name(x.name): self._tensors.read(x) for x in graph.initializer}
        if len(tensors) < len(graph.initializer):
            raise ValueError("two stored tensors have the same name")
        return OperatorGraph(
            self._opset,
            # Old files list every weight among the inputs.
            [_port(x, scope) for x in graph.input if scope.name(x.name) not in tensors],
            [_port(x, scope) for x in graph.output],
            self._operations(graph.node, scope),
            tensors,
        )

    def _operations(self, nodes: Iterable[Message], scope: _Scope) -> list[Operation]:
        operations = []
        for node in nodes:
            self._count += 1
            require_few_operations(self._count)
            function = self._functions.get((node.domain, node.op_type, node.overload))
            if function is None and node.domain not in _STANDARD:
                name = f"{_text(node.domain)}.{_text(node.op_type)}"
                raise UnsupportedError(f"the operator {quoted(name)} is not supported")
            operation = Operation(
                _text(node.op_type),
                tuple(map(scope.name, node.input)),
                tuple(map(scope.name, node.output)),
                self._attributes(node.attribute, scope),
                _text(node.name),
            )
            operations += self._inlined(operation, function, scope) if function else [operation]
        return operations

    def _inlined(self, call: Operation, function: Message, outer: _Scope) -> list[Operation]:
        self._grow(function.ByteSize())
        defaults = self._attributes(function.attribute_proto, outer)
        for name in call.attributes.keys() - {*function.attribute, *defaults}:
            raise ValueError(f"the function {quoted(call.type)} has no attribute {quoted(name)}")
        if len(call.inputs) > len(function.input) or len(call.outputs) > len(function.output):
            raise ValueError(f"the function {quoted(call.type)} has too few inputs or outputs")
        scope = _Scope(
            dict(itertools.zip_longest(function.input, call.inputs, fillvalue="")),
            f"{call.type}#{self._count}/",
            defaults | call.attributes,
            outer.deeper().depth,
        )
        results = zip(function.output, call.outputs, strict=False)
        return self._operations(function.node, scope) + [
            Operation("Identity", (scope.name(inner),), (name,)) for inner, name in results if name
        ]

    def _grow(self, size: int) -> None:
        self._growth += size
        if self._growth > MAX_INLINED:
            raise ValueError(f"its functions come to more than {MAX_INLINED:,} bytes")

    def _attributes(self, attributes: Iterable[Message], scope: _Scope) -> dict[str, Any]:
        found = {}
        for attribute in attributes:
            name = _text(attribute.name)
            if name in found:
                raise ValueError(f"the attribute {quoted(name)} is given twice")
            if not attribute.ref_attr_name:
                found[name] = self._value(attribute, scope)
            elif attribute.ref_attr_name in scope.attributes:
                value = found[name] = scope.attributes[attribute.ref_attr_name]
                if isinstance(value, OperatorGraph):
                    raise UnsupportedError("a graph as a function's attribute is not supported")
                self._grow(value.nbytes if isinstance(value, np.ndarray) else sys.getsizeof(value))
        return found

    def _value(self, attribute: Message, scope: _Scope) -> Any:
        if attribute.type not in _FIELDS:
            raise UnsupportedError(
                f"the attribute {quoted(attribute.name)} has type {attribute.type}, "
                "which is not supported"
            )
        field = _FIELDS[attribute.type]
        value = getattr(attribute, field)
        match field:
            case "t":
                return self._tensors.read(value)
            case "g":
                return self.graph(value, scope.deeper())
            case "s":
                return _text(value)
            case "strings":
                return list(map(_text, value))
            case "floats" | "ints":
                return list(value)
        return value


def _port(info: Message, scope: _Scope) -> Port:
    name, tensor = scope.name(info.name), info.type.tensor_type
    with within(quoted(name)):
        for field, _ in info.type.ListFields():
            if field.name != "tensor_type":
                raise UnsupportedError(f"the type {field.name} is not supported")
        dtype = dtype_numbered(tensor.elem_type).numpy if tensor.elem_type else None
    shape = tuple(map(_axis, tensor.shape.dim)) if tensor.HasField("shape") else None
    return Port(name, dtype, shape)


def _axis(dimension: Message) -> int | str | None:
    """Some exporters write -1 for a size that is open."""
    if dimension.HasField("dim_value") and dimension.dim_value >= 0:
        return int(dimension.dim_value)
    return _text(dimension.dim_param) or None


def _text(value: str | bytes) -> str:
    """Protobuf hands over a string field as bytes if it is not UTF-8."""
    try:
        return value if isinstance(value, str) else value.decode()
    except UnicodeDecodeError:
        raise ValueError(f"the text {quoted(value)} is not UTF-8") from None
