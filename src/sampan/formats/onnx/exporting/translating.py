"""A graph of primitives as ONNX's operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sampan.formats.onnx.elements import number_of
from sampan.formats.onnx.exporting import windows
from sampan.formats.onnx.exporting.builder import OPSET, Builder
from sampan.formats.onnx.graph import OperatorGraph
from sampan.ir import dtypes
from sampan.ir.graph import Graph
from sampan.ir.node import Fusion, Node
from sampan.ir.primitives import elementwise as ew
from sampan.ir.primitives import views
from sampan.ir.primitives.sources import CONSTANT
from sampan.ir.scan import RESULT, SCAN
from sampan.ir.sizes import Dim, Shape, Size, numel, same, same_shape
from sampan.nn.net.interface import Port

_OPERATORS = {
    "negate": "Neg",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "power": "Pow",
    "maximum": "Max",
    "minimum": "Min",
    "less_equal": "LessOrEqual",
    "matmul": "MatMul",
    "sum": "ReduceSum",
    "product": "ReduceProd",
    "max": "ReduceMax",
    "min": "ReduceMin",
    **{x: x.title() for x in ("abs", "relu", "floor", "sqrt", "exp", "log", "tanh", "sigmoid")},
    **{x: x.title() for x in ("erf", "sin", "cos", "add", "less", "equal", "where")},
}
_LOGICAL = (ew.AND, ew.OR, ew.XOR, ew.NOT)
_BEFORE_THE_START = np.iinfo(np.int64).min


class _Value(NamedTuple):
    """A node's value before it is broadcast, which ONNX's elementwise operators do themselves."""

    name: str
    shape: Shape  # empty, or with as many axes as the node


def port_of(name: str, node: Node) -> Port:
    shape = tuple(str(size) if isinstance(size, Size) else size for size in node.shape)
    return Port(name, node.dtype.numpy, shape)


def translate(builder: Builder, graph: Graph, inputs: Sequence[str]) -> list[str]:
    """Write `graph`'s operations on the values called `inputs`, and name its outputs."""
    translation = _Translation(builder)
    for node, name in zip(graph.inputs, inputs, strict=True):
        translation.values[node] = _Value(name, node.shape)
    for node in graph.nodes:
        if node not in translation.values:
            translation.add(node)
    return list(map(translation.whole, graph.outputs))


class _Translation:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.values: dict[Node, _Value] = {}
        self._results: dict[Node, list[str]] = {}  # of scans

    def add(self, node: Node) -> None:
        if node.op is SCAN:
            self._results[node] = self._scan(node, **node.attrs)
        elif node.op is CONSTANT:
            self.values[node] = _Value(self.builder.scalar(node.attrs["value"], node.dtype), ())
        elif node.op is views.EXPAND:
            self.values[node] = self.values[node.inputs[0]]
        elif node.op is RESULT:
            name = self._results[node.inputs[0]][node.attrs["position"]]
            self.values[node] = _Value(name, node.shape)
        elif node.op.is_elementwise:
            names, shapes = zip(*(self.values[x] for x in node.inputs), strict=True)
            axes = zip(*filter(None, shapes), strict=True)
            shape = tuple(next((n for n in each if not same(n, 1)), 1) for each in axes)
            self.values[node] = _Value(self._elementwise(node, *names), shape)
        else:
            self.values[node] = _Value(self._other(node, *map(self.whole, node.inputs)), node.shape)

    def whole(self, node: Node) -> str:
        name, shape = self.values[node]
        if same_shape(shape, node.shape):
            return name
        return self.builder.add("Expand", name, self.builder.sizes(*node.shape))

    def _elementwise(self, node: Node, *inputs: str) -> str:
        builder, op = self.builder, node.op
        if op is ew.CAST:
            return builder.add("Cast", *inputs, to=number_of(node.dtype))
        if op in _LOGICAL:
            prefix = "" if node.dtype is dtypes.bool_ else "Bitwise"
            return builder.add(prefix + op.name.title(), *inputs)
        if op is ew.REMAINDER:
            return self._remainder(node, *inputs)
        if op is ew.CHECK_INDEX:
            return self._gather(builder.arange(node.attrs["bound"]), node, *inputs)
        return builder.add(_operator_for(node), *inputs)

    def _remainder(self, node: Node, a: str, b: str) -> str:
        add = self.builder.add
        if not node.dtype.is_floating_point:
            return add("Mod", a, b)
        rest = add("Mod", a, b, fmod=1)  # with the sign of a, where Python's has that of b
        is_opposite = add(
            "Less", add("Mul", rest, add("Sign", b)), self.builder.scalar(0, node.dtype)
        )
        return add("Where", is_opposite, add("Add", rest, b), rest)

    def _gather(self, table: str, check: Node, indices: str) -> str:
        """Gather checks its indices, but lets negative ones count from the end."""
        builder = self.builder
        if not check.attrs["wrap"]:
            zero, bound = (builder.scalar(n, dtypes.int64) for n in (0, check.attrs["bound"]))
            indices = builder.add("Where", builder.add("Less", indices, zero), bound, indices)
        failure: ew.Failure = check.attrs["failure"]
        return builder.add("Gather", table, indices, label=failure.message.partition(" {")[0])

    def _other(self, node: Node, *inputs: str) -> str:
        builder, attrs = self.builder, node.attrs
        match node.op.name:
            case "literal":
                return builder.constant(np.asarray(attrs["array"]))
            case "arange":
                steps = builder.arange(attrs["length"])
                is_long = node.dtype is dtypes.int64
                return steps if is_long else builder.add("Cast", steps, to=number_of(node.dtype))
            case "reshape":
                return self._reshape(inputs[0], node.shape)
            case "permute":
                return builder.add("Transpose", *inputs, perm=list(attrs["order"]))
            case "slice":
                return self._slice(node, inputs[0], **attrs)
            case "concat":
                return builder.add("Concat", *inputs, axis=attrs["axis"])
            case "gather":
                table, check = node.inputs
                if check.op is ew.CHECK_INDEX and same(check.attrs["bound"], table.shape[0]):
                    return self._gather(inputs[0], check, self.whole(check.inputs[0]))
                return builder.add("Gather", *inputs)
            case "scatter":
                base, indices, rows = inputs
                indices = builder.add("Unsqueeze", indices, builder.sizes(1))
                reduction = "add" if attrs["add"] else "none"
                return builder.add("ScatterND", base, indices, rows, reduction=reduction)
            case "argsort":
                operands = [*inputs, builder.sizes(node.shape[-1])]
                return builder.add_several("TopK", operands, 2, largest=0)[1]
            case "convolve":
                return windows.convolve(builder, node, *inputs)
            case "convolve_back":
                return windows.convolve_back(builder, node, *inputs)
            case "pool":
                return windows.pool(builder, node, *inputs)
        axes = [builder.sizes(*attrs["axes"])] if node.op.fusion is Fusion.REDUCE else []
        return builder.add(_operator_for(node), *inputs, *axes)

    def _reshape(self, x: str, shape: Shape) -> str:
        fixed = [size for size in shape if isinstance(size, int)]
        if len(fixed) >= len(shape) - 1 and numel(fixed):  # a runtime can then infer the shape
            target = self.builder.sizes(*(n if isinstance(n, int) else -1 for n in shape))
            return self.builder.add("Reshape", x, target)
        return self.builder.add("Reshape", x, self.builder.sizes(*shape), allowzero=1)

    def _slice(self, node: Node, x: str, axis: int, start: Dim, length: Dim, step: int) -> str:
        sizes = self.builder.sizes
        if step < 0:  # an end of -1 would mean the last element, so reverse the whole axis first
            x = self.builder.add("Slice", x, *map(sizes, (-1, _BEFORE_THE_START, axis, -1)))
            start, step = node.inputs[0].shape[axis] - 1 - start, -step
        return self.builder.add("Slice", x, *map(sizes, (start, start + length * step, axis, step)))

    def _scan(
        self, node: Node, body: Graph, states: int, sequences: int, length: Dim, reverse: bool
    ) -> list[str]:
        builder, operands = self.builder, list(map(self.whole, node.inputs))
        passed, captured = operands[: states + sequences], operands[states + sequences :]
        ports = [port_of(builder.fresh("step"), x) for x in body.inputs[: len(passed)]]
        names = [*(port.name for port in ports), *captured]
        if not sequences:  # only a sequence can tell Scan its length
            passed.append(builder.arange(length))
            ports.append(Port(builder.fresh("step"), dtypes.int64.numpy, ()))
        with builder.writing(OperatorGraph(OPSET, ports)) as inner:
            for name, output in zip(translate(builder, body, names), body.outputs, strict=True):
                inner.outputs.append(port_of(builder.add("Identity", name), output))
        counts = {"input": len(passed) - states, "output": len(body.outputs) - states}
        directions = {f"scan_{k}_directions": [1] * n for k, n in counts.items() if n and reverse}
        return builder.add_several(
            "Scan",
            passed,
            len(body.outputs),
            label="",
            body=inner,
            num_scan_inputs=counts["input"],
            **directions,
        )


def _operator_for(node: Node) -> str:
    if node.op.name not in _OPERATORS:
        raise ValueError(f"ONNX has no operator for Sampan's primitive {node.op.name!r}")
    return _OPERATORS[node.op.name]
