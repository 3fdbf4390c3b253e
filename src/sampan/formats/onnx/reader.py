"""ONNX's protobuf messages as an `OperatorGraph`, with the model's own functions inlined."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sampan.formats.onnx.graph import Operation, OperatorGraph, dtype_numbered, reads, wired
from sampan.formats.onnx.limits import (
    MAX_INLINED,
    MAX_KNOWN,
    MAX_RANK,
    UnsupportedError,
    require_few_operations,
    require_room,
    require_shallow,
)
from sampan.formats.onnx.parameters import find_parameters
from sampan.formats.onnx.tied_weights import Editor
from sampan.formats.protobuf import Message, Schema
from sampan.ir import dtypes
from sampan.ir.node import Array
from sampan.nn.net.interface import Port
from sampan.untrusted import quoted, resolved_inside, within

# The fields that decide what a model computes, and what it learns
SCHEMA = Schema(
    {
        "ModelProto": """
            2 producer_name bytes, 7 graph Graph, 8 opset_import OperatorSet[],
            25 functions Function[]""",
        "OperatorSet": "1 domain string, 2 version int64",
        "Graph": """
            1 node Node[], 5 initializer Tensor[], 11 input ValueInfo[], 12 output ValueInfo[],
            13 value_info Remarks[], 15 sparse_initializer bytes[], 16 metadata_props Note[]""",
        "Function": """
            1 name string, 4 input string[], 5 output string[], 6 attribute string[],
            7 node Node[], 9 opset_import OperatorSet[], 10 domain string,
            11 attribute_proto Attribute[], 13 overload string""",
        "Node": """
            1 input string[], 2 output string[], 3 name string, 4 op_type string,
            5 attribute Attribute[], 7 domain string, 8 overload string, 9 metadata_props Note[]""",
        "Attribute": """
            1 name string, 2 f float, 3 i int64, 4 s bytes, 5 t Tensor, 6 g Graph,
            7 floats float[], 8 ints int64[], 9 strings bytes[], 20 type int32,
            21 ref_attr_name string""",
        "Tensor": """
            1 dims int64[], 2 data_type int32, 3 segment bytes, 4 float_data float[],
            5 int32_data int32[], 7 int64_data int64[], 8 name string, 9 raw_data bytes,
            10 double_data double[], 12 doc_string bytes, 13 external_data Entry[],
            14 data_location int32""",
        "Entry": "1 key string, 2 value string",
        "Note": "1 key bytes, 2 value bytes",
        "Remarks": "1 name string, 4 metadata_props Note[]",  # the rest of a ValueInfo
        "ValueInfo": "1 name string, 2 type Type",
        "Type": """
            1 tensor_type TensorType, 4 sequence bytes, 5 map bytes, 7 opaque bytes,
            8 sparse_tensor bytes, 9 optional bytes""",
        "TensorType": "1 elem_type int32, 2 shape Shape",
        "Shape": "1 dim Dimension[]",
        "Dimension": "1 dim_value int64, 2 dim_param string",
    }
)

_STANDARD = ("", "ai.onnx")
_AXES = range(-MAX_RANK, MAX_RANK)
_ATTRIBUTE_FIELDS = {1: "f", 2: "i", 3: "s", 4: "t", 5: "g", 6: "floats", 7: "ints", 8: "strings"}

_EXTERNAL = 1
_ELEMENT_FIELDS = {
    dtypes.float32: "float_data",
    dtypes.float64: "double_data",
    dtypes.int64: "int64_data",
}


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
        self._tensors = _TensorReader(folder)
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
        if attribute.type not in _ATTRIBUTE_FIELDS:
            raise UnsupportedError(
                f"the attribute {quoted(attribute.name)} has type {attribute.type}, "
                "which is not supported"
            )
        field = _ATTRIBUTE_FIELDS[attribute.type]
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


class _TensorReader:
    """Reads one model's tensors, from its file or those beside it. The latter needs a folder."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._taken: dict[tuple[int, int], int] = {}  # bytes, by device and inode

    def read(self, tensor: Message) -> Array:
        with within(f"tensor {quoted(tensor.name)}"):
            return self._read(tensor)

    def _read(self, tensor: Message) -> Array:
        dtype, shape = dtype_numbered(tensor.data_type), tuple(tensor.dims)
        require_room(shape)
        if tensor.HasField("segment"):
            raise UnsupportedError("segments are not supported")
        size = math.prod(shape) * dtype.itemsize
        if tensor.data_location == _EXTERNAL:
            data = self._external({x.key: x.value for x in tensor.external_data}, size)
        elif tensor.HasField("raw_data"):
            data = tensor.raw_data
        elif dtype in _ELEMENT_FIELDS:
            data = np.array(getattr(tensor, _ELEMENT_FIELDS[dtype]), dtype.numpy).tobytes()
        else:  # the narrower types keep their bits in int32s
            data = np.array(tensor.int32_data, np.int32).astype(f"i{dtype.itemsize}").tobytes()
        if len(data) != size:
            raise ValueError(f"its shape {shape} needs {size} bytes, but it has {len(data)}")
        if dtype is dtypes.bool_:
            return np.frombuffer(data, np.uint8).astype(bool).reshape(shape)
        return np.frombuffer(data, dtype.numpy).reshape(shape)

    def _external(self, entries: dict[str, str], size: int) -> bytes:
        location = entries.get("location", "")
        if self._folder is None or not isinstance(location, str):
            raise ValueError(f"its data is in another file, {quoted(location)}")
        numbers = [entries.get("offset", "0"), entries.get("length", str(size))]
        if not all(x.isascii() and x.isdigit() and len(x) < 20 for x in numbers):
            raise ValueError(f"its offset and length, {quoted(numbers)}, must be whole numbers")
        offset, length = map(int, numbers)
        try:
            path = resolved_inside(self._folder, self._folder / location)
            if path is None:
                raise ValueError(f"its data, {quoted(location)}, lies outside the model's folder")
            if not path.is_file():
                raise ValueError(f"its data, {quoted(location)}, is not a file beside the model")
            status = path.stat()
            key = status.st_dev, status.st_ino
            self._taken[key] = self._taken.get(key, 0) + length
            if max(offset + length, self._taken[key]) > status.st_size:
                raise ValueError(
                    f"{quoted(location)} is too short for the tensors said to be in it"
                )
            with path.open("rb") as file:
                file.seek(offset)
                return file.read(length)
        except (OSError, RuntimeError) as error:  # the latter for a loop of links
            raise ValueError(f"cannot read its data, {quoted(location)}: {quoted(error)}") from None
