"""An `OperatorGraph` as JSON values, and back. Reading trusts nothing."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, BaseModel

from sampan.core.context import context
from sampan.formats.onnx.graph import Operation, OperatorGraph
from sampan.formats.onnx.limits import require_room, require_shallow
from sampan.ir import dtypes
from sampan.ir.node import Array
from sampan.nn.net.interface import Port
from sampan.untrusted import quoted
from sampan.validation import validate

_NOT_FINITE = ("inf", "-inf", "nan")  # JSON lacks these numbers


def _known_dtype(name: str) -> str:
    if name not in dtypes.BY_NAME:
        raise ValueError(f"must be one of {', '.join(dtypes.BY_NAME)}")
    return name


def _axis(axis: object) -> object:
    if not (axis is None or isinstance(axis, str) or (type(axis) is int and axis >= 0)):
        raise ValueError("must be a size, a name or null")
    return axis


class _Entry(BaseModel, strict=True, extra="forbid", defer_build=True):
    """A part of a config, as it is stored."""


class _Port(_Entry):
    name: str
    dtype: Annotated[str, AfterValidator(_known_dtype)] | None
    shape: list[Annotated[Any, AfterValidator(_axis)]] | None


class _Tensor(_Entry):
    dtype: Annotated[str, AfterValidator(_known_dtype)]
    shape: list[int]
    elements: list[Any] | None = None


class _Operation(_Entry):
    type: str
    name: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


class _Graph(_Entry):
    opset: int
    inputs: list[_Port]
    outputs: list[_Port]
    operations: list[_Operation]
    tensors: dict[str, _Tensor]
    frozen: list[str]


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


def decode_graph(config: Any, depth: int = 0) -> OperatorGraph:
    """A tensor that was written without its elements holds zeros, which take no memory."""
    require_shallow(depth)
    graph: _Graph = validate(_Graph, config, "graph")
    return OperatorGraph(
        graph.opset,
        list(map(_decode_port, graph.inputs)),
        list(map(_decode_port, graph.outputs)),
        [_decode_operation(x, depth) for x in graph.operations],
        {name: _decode_array(x) for name, x in graph.tensors.items()},
        set(graph.frozen),
        {name for name, x in graph.tensors.items() if not x.shape and x.elements is None},
    )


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


def _decode_port(port: _Port) -> Port:
    dtype = None if port.dtype is None else dtypes.BY_NAME[port.dtype].numpy
    return Port(port.name, dtype, None if port.shape is None else tuple(port.shape))


def _decode_operation(entry: _Operation, depth: int) -> Operation:
    attributes = {key: _decode(x, depth) for key, x in entry.attributes.items()}
    return Operation(entry.type, tuple(entry.inputs), tuple(entry.outputs), attributes, entry.name)


def _decode(value: Any, depth: int) -> Any:
    if isinstance(value, dict) and value.keys() == {"graph"}:
        return decode_graph(value["graph"], depth + 1)
    if isinstance(value, dict) and value.keys() == {"tensor"}:
        tensor: _Tensor = validate(_Tensor, value["tensor"], "an attribute's tensor")
        if tensor.elements is None:
            raise ValueError("an attribute's tensor lacks its elements")
        return _decode_array(tensor)
    return [_scalar(x) for x in value] if isinstance(value, list) else _scalar(value)


def _scalar(value: Any) -> Any:
    if isinstance(value, dict) and value.keys() == {"float"} and value["float"] in _NOT_FINITE:
        return float(value["float"])
    if isinstance(value, float | str) or (isinstance(value, int) and -(2**63) <= value < 2**63):
        return value
    raise ValueError(f"{quoted(value)} is not a number or a text that ONNX can hold")


def _decode_array(tensor: _Tensor) -> Array:
    dtype, shape = dtypes.BY_NAME[tensor.dtype], tuple(tensor.shape)
    require_room(shape)
    if tensor.elements is None:
        if context.before_creating:  # a model file's loader compares this with what the file holds
            context.before_creating(shape)
        return np.broadcast_to(np.zeros((), dtype.numpy), shape)
    elements = list(map(_scalar, tensor.elements))
    kind = float if dtype.is_floating_point else int
    lowest, highest = dtypes.bounds(dtype)
    if len(elements) != math.prod(shape) or any(
        not isinstance(x, int | kind) or x < lowest or x > highest for x in elements
    ):
        raise ValueError(f"{quoted(elements)} are not the elements of {dtype.name} {shape}")
    with np.errstate(over="ignore"):
        return np.array(elements, dtype.numpy).reshape(shape)
