"""An `OperatorGraph` as JSON values, and back. Reading trusts nothing."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any, TypeVar

import numpy as np

from sampan.core.context import context
from sampan.formats.onnx.graph import Operation, OperatorGraph
from sampan.formats.onnx.refusals import require_room, require_shallow
from sampan.ir import dtypes
from sampan.ir.node import Array
from sampan.nn.net.interface import Port
from sampan.untrusted import quoted

T = TypeVar("T")

_NOT_FINITE = ("inf", "-inf", "nan")  # JSON lacks these numbers


def encode_graph(graph: OperatorGraph, constants: Collection[str]) -> dict[str, Any]:
    """Of the tensors that are not among `constants`, only the type and the shape are written."""
    return {
        "opset": graph.opset,
        "inputs": [_encode_port(port) for port in graph.inputs],
        "outputs": [_encode_port(port) for port in graph.outputs],
        "operations": [
            {
                "type": operation.type,
                "name": operation.name,
                "inputs": list(operation.inputs),
                "outputs": list(operation.outputs),
                "attributes": {key: _encode(x) for key, x in operation.attributes.items()},
            }
            for operation in graph.operations
        ],
        "tensors": {name: _encode_array(x, name in constants) for name, x in graph.tensors.items()},
        "frozen": sorted(graph.frozen),
    }


def _encode_port(port: Port) -> dict[str, Any]:
    return {
        "name": port.name,
        "dtype": None if port.dtype is None else np.dtype(port.dtype).name,
        "shape": None if port.shape is None else list(port.shape),
    }


def _encode_array(array: Array, with_elements: bool) -> dict[str, Any]:
    form = {"dtype": array.dtype.name, "shape": list(array.shape)}
    return {**form, "elements": _encode(array.ravel().tolist())} if with_elements else form


def _encode(value: Any) -> Any:
    if isinstance(value, OperatorGraph):
        return {"graph": encode_graph(value, value.tensors)}
    if isinstance(value, np.ndarray):
        return {"tensor": _encode_array(value, with_elements=True)}
    if isinstance(value, list | tuple):
        return [_encode(item) for item in value]
    return {"float": str(value)} if isinstance(value, float) and not math.isfinite(value) else value


def decode_graph(config: Any, depth: int = 0) -> OperatorGraph:
    """A tensor that was written without its elements holds zeros, which take no memory."""
    require_shallow(depth)
    opset, inputs, outputs, operations, tensors, frozen = _fields(
        config, "a graph", "opset", "inputs", "outputs", "operations", "tensors", "frozen"
    )
    graph = OperatorGraph(
        _typed(opset, int, "an opset"),
        [_decode_port(x) for x in _typed(inputs, list, "inputs")],
        [_decode_port(x) for x in _typed(outputs, list, "outputs")],
        [_decode_operation(x, depth) for x in _typed(operations, list, "operations")],
        {
            _typed(name, str, "a name"): _decode_array(x, needs_elements=False)
            for name, x in _typed(tensors, dict, "tensors").items()
        },
        set(_names(frozen)),
    )
    graph.scalars = {name for name, x in tensors.items() if not x["shape"] and "elements" not in x}
    return graph


def _decode_port(config: Any) -> Port:
    name, dtype, shape = _fields(config, "an input or output", "name", "dtype", "shape")
    for axis in [] if shape is None else _typed(shape, list, "a shape"):
        if not (axis is None or isinstance(axis, str) or (type(axis) is int and axis >= 0)):
            raise ValueError(f"an axis must be a size, a name or null, not {quoted(axis)}")
    return Port(
        _typed(name, str, "a name"),
        None if dtype is None else _dtype(dtype).numpy,
        None if shape is None else tuple(shape),
    )


def _decode_operation(config: Any, depth: int) -> Operation:
    kind, name, inputs, outputs, attributes = _fields(
        config, "an operation", "type", "name", "inputs", "outputs", "attributes"
    )
    return Operation(
        _typed(kind, str, "an operation's type"),
        _names(inputs),
        _names(outputs),
        {key: _decode(x, depth) for key, x in _typed(attributes, dict, "attributes").items()},
        _typed(name, str, "a name"),
    )


def _decode(value: Any, depth: int) -> Any:
    if isinstance(value, dict) and value.keys() == {"graph"}:
        return decode_graph(value["graph"], depth + 1)
    if isinstance(value, dict) and value.keys() == {"tensor"}:
        return _decode_array(value["tensor"], needs_elements=True)
    return [_scalar(x) for x in value] if isinstance(value, list) else _scalar(value)


def _scalar(value: Any) -> Any:
    if isinstance(value, dict) and value.keys() == {"float"} and value["float"] in _NOT_FINITE:
        return float(value["float"])
    if isinstance(value, float | str) or (isinstance(value, int) and -(2**63) <= value < 2**63):
        return value
    raise ValueError(f"{quoted(value)} is not a number or a text that ONNX can hold")


def _decode_array(config: Any, needs_elements: bool) -> Array:
    has_elements = needs_elements or "elements" in _typed(config, dict, "a tensor")
    keys = ("dtype", "shape", "elements") if has_elements else ("dtype", "shape")
    name, shape, *_ = _fields(config, "a tensor", *keys)
    dtype = _dtype(name)
    shape = tuple(_typed(size, int, "a size") for size in _typed(shape, list, "a shape"))
    require_room(shape)
    if not has_elements:
        if context.before_creating:  # a model file's loader compares this with what the file holds
            context.before_creating(shape)
        return np.broadcast_to(np.zeros((), dtype.numpy), shape)
    elements = [_scalar(x) for x in _typed(config["elements"], list, "a tensor's elements")]
    kind = float if dtype.is_floating_point else int
    lowest, highest = dtypes.bounds(dtype)
    if len(elements) != math.prod(shape) or any(
        not isinstance(x, int | kind) or x < lowest or x > highest for x in elements
    ):
        raise ValueError(f"{quoted(elements)} are not the elements of {dtype.name} {shape}")
    with np.errstate(over="ignore"):
        return np.array(elements, dtype.numpy).reshape(shape)


def _dtype(name: Any) -> dtypes.DType:
    if _typed(name, str, "a dtype") not in dtypes.BY_NAME:
        raise ValueError(f"{quoted(name)} is not one of {', '.join(dtypes.BY_NAME)}")
    return dtypes.BY_NAME[name]


def _names(names: Any) -> tuple[str, ...]:
    return tuple(_typed(name, str, "a name") for name in _typed(names, list, "names"))


def _fields(config: Any, what: str, *keys: str) -> list[Any]:
    if _typed(config, dict, what).keys() != set(keys):
        raise ValueError(f"{what} must have the keys {', '.join(keys)}, not {quoted(list(config))}")
    return [config[key] for key in keys]


def _typed(value: Any, kind: type[T], what: str) -> T:
    if type(value) is not kind:
        raise ValueError(f"{what} must be of type {kind.__name__}, not {type(value).__name__}")
    return value
