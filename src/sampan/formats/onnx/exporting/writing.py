"""An `OperatorGraph` as an ONNX file."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from sampan.extras import require
from sampan.formats.atomic import write_atomically
from sampan.formats.onnx.graph import Operation, OperatorGraph
from sampan.formats.onnx.parameters import CONSTANT, PARAMETER
from sampan.nn.net.interface import Port

MAX_BYTES = 2**31 - 2**24  # of weights: protobuf's limit, less room for the operations

_LEAST_IR_VERSION = 4  # before it, every weight had to be an input too


def write_graph(graph: OperatorGraph, path: Path, metadata: Mapping[str, str]) -> None:
    onnx = require("onnx", "onnx", "writing an ONNX file")
    if (size := sum(array.nbytes for array in graph.tensors.values())) > MAX_BYTES:
        raise ValueError(f"the weights take {size / 2**30:.1f} GiB, but an ONNX file holds under 2")
    opsets = [onnx.helper.make_opsetid("", graph.opset)]
    model = onnx.helper.make_model(
        _graph(onnx, graph, "main"),
        opset_imports=opsets,
        ir_version=max(onnx.helper.find_min_ir_version_for(opsets), _LEAST_IR_VERSION),
        producer_name="sampan",
    )
    onnx.helper.set_model_props(model, dict(metadata))
    write_atomically(path, model.SerializeToString())


def _graph(onnx: Any, graph: OperatorGraph, name: str) -> Any:
    return onnx.helper.make_graph(
        [_node(onnx, operation) for operation in graph.operations],
        name,
        [_port(onnx, port) for port in graph.inputs],
        [_port(onnx, port) for port in graph.outputs],
        [_tensor(onnx, graph, name) for name in graph.tensors],
    )


def _tensor(onnx: Any, graph: OperatorGraph, name: str) -> Any:
    tensor = onnx.numpy_helper.from_array(graph.tensors[name], name)
    tensor.doc_string = PARAMETER if graph.may_learn(name) else CONSTANT
    return tensor


def _port(onnx: Any, port: Port) -> Any:
    if port.dtype is None:
        return onnx.helper.make_empty_tensor_value_info(port.name)
    number = onnx.helper.np_dtype_to_tensor_dtype(port.dtype)
    return onnx.helper.make_tensor_value_info(port.name, number, port.shape)


def _node(onnx: Any, operation: Operation) -> Any:
    node = onnx.helper.make_node(
        operation.type, operation.inputs, operation.outputs, operation.name
    )
    for key, value in operation.attributes.items():
        if isinstance(value, OperatorGraph):
            value = _graph(onnx, value, key)
        elif isinstance(value, np.ndarray):
            value = onnx.numpy_helper.from_array(value)
        kind = onnx.AttributeProto.INTS if isinstance(value, list | tuple) and not value else None
        node.attribute.append(onnx.helper.make_attribute(key, value, attr_type=kind))
    return node
