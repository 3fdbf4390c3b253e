"""A module as a graph of ONNX's operators: a network that needs no source, or a file."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sampan.activity import Activity, doing
from sampan.compiler.passes.loops import hoist
from sampan.compiler.passes.simplify import simplify
from sampan.core.storage import Storage
from sampan.core.tensor.base import steps_of, storage_of
from sampan.extras import require
from sampan.formats.onnx.exporter.capture import (
    Call,
    DynamicAxes,
    guarded,
    open_all_free,
    open_requested,
    why_fixed,
)
from sampan.formats.onnx.exporter.decomposition import decompose
from sampan.formats.onnx.exporter.translation import Builder, port_of, translate
from sampan.formats.onnx.graph import Operation, OperatorGraph, bodies
from sampan.formats.onnx.network import OnnxNet
from sampan.formats.onnx.parameters import CONSTANT, PARAMETER
from sampan.formats.outputs import write_atomically
from sampan.ir import sizes
from sampan.ir.node import Node, mode
from sampan.nn import Module
from sampan.nn.net.interface import Port
from sampan.untrusted import hint

MAX_BYTES = 2**31 - 2**24  # of weights: protobuf's limit, less room for the operations

_LEAST_IR_VERSION = 4  # before it, every weight had to be an input too


def trace(
    model: Module,
    args: Any,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic_axes: DynamicAxes | None = None,
) -> OnnxNet:
    """What `model(*args)` computes in evaluation mode, as plain data with a copy of the weights.

    Only the shapes and dtypes of `args` matter. Names default to the parameters of `forward` and
    the keys of its result. `dynamic_axes` lists the axes that may vary, as {"x": {0: "batch"}}; by
    default they are all that the model leaves free.
    """
    return OnnxNet(_convert(Call(model, args), input_names, output_names, dynamic_axes)).eval()


def export(
    model: Module,
    args: Any,
    f: str | os.PathLike[str],
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic_axes: DynamicAxes | None = None,
    *,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write what `trace` gives to the ONNX file `f`.

    An `OnnxNet` with `args=()` is written with the operators that it has, without tracing.
    """
    is_as_it_stands = isinstance(model, OnnxNet) and isinstance(args, tuple) and not args
    if is_as_it_stands and (input_names or output_names or dynamic_axes):
        raise ValueError("export: to rename or open an OnnxNet's axes, give example arguments")
    with doing(Activity.STORING):
        if isinstance(model, OnnxNet) and is_as_it_stands:
            graph = model.graph
        else:
            graph = _convert(Call(model, args), input_names, output_names, dynamic_axes)
        _write_graph(graph, Path(f), metadata or {})


def _convert(
    call: Call,
    input_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
    dynamic_axes: DynamicAxes | None,
) -> OperatorGraph:
    """The steps from a call of a module to a whole graph with its names and weights."""
    inputs = _overridden(call.input_names(), input_names, "input")
    with mode.using(symbolic=True, grad_enabled=False):
        if dynamic_axes is None:
            capture, conditions = open_all_free(call, inputs)
        else:
            capture, conditions = open_requested(call, inputs, dynamic_axes)
    outputs = _overridden(capture.output_names, output_names, "output")
    for name in set(dynamic_axes or ()) - {*inputs, *outputs}:
        raise ValueError(f"dynamic_axes names {name!r}{hint(name, [*inputs, *outputs])}")
    with mode.using(symbolic=True, grad_enabled=False):
        graph = simplify(hoist(capture.graph), splits_reductions=False)
        graph = decompose(guarded(graph, conditions))
    if branches := [str(fact) for fact, differs in conditions.items() if differs]:
        warnings.warn(
            f"{type(call.module).__name__} computes something else at other sizes, so its graph "
            f"gives an error unless {' and '.join(branches)}",
            stacklevel=3,
        )
    shape = graph.inputs[0].shape  # a vector may be one example, without a batch
    if dynamic_axes is None and len(shape) > 1 and isinstance(shape[0], int):
        warnings.warn(
            f"the first axis of {inputs[0]} is fixed in the graph: {why_fixed(shape[0])}. "
            "If that is meant, list the open axes as dynamic_axes",
            stacklevel=3,
        )

    own = _names_of_weights(call.module)
    taken = [*inputs, *outputs, *own.values()]
    for name in (x for x in [*inputs, *outputs] if taken.count(x) > 1):
        raise ValueError(f"two values are called {name!r}; give input_names or output_names")
    builder = Builder(taken)
    root = builder.root
    for name, node in zip(inputs, graph.inputs, strict=False):
        root.inputs.append(port_of(name, node))
        for axis, size in enumerate(node.shape):
            for symbol in (x for x in sizes.symbols_in(size) if sizes.same(x.size, size)):
                builder.axes.setdefault(symbol, (name, axis))
    weights = [own.get(storage) or builder.fresh("constant") for storage in capture.weights]
    root.tensors = {
        name: np.asarray(x.array) for name, x in zip(weights, capture.weights, strict=True)
    }

    def checked(name: str, node: Node) -> str:
        """Runtimes do not compare the axes that share a name, but this fails if they differ."""
        axes = ((n, x) for n, x in enumerate(node.shape) if isinstance(x, sizes.Size))
        if all(builder.axes.get(sizes.symbols_in(x)[0]) == (name, n) for n, x in axes):
            return name
        label = f"the graph needs {name} to be ({', '.join(map(str, node.shape))})"
        return builder.add("Reshape", name, builder.sizes(*node.shape), label=label, allowzero=1)

    results = translate(builder, graph, [*map(checked, inputs, graph.inputs), *weights])
    for name, result, node in zip(outputs, results, graph.outputs, strict=True):
        root.operations.append(Operation("Identity", (result,), (name,), name=name))
        root.outputs.append(port_of(name, node))
    _prune(root)
    root.learn_only({name for name, x in call.module.named_parameters() if x.requires_grad})
    return root


def _overridden(defaults: list[str], given: Sequence[str] | None, role: str) -> list[str]:
    given = given or []
    if isinstance(given, str) or len(given) > len(defaults):
        raise ValueError(f"{role}_names must be a list of at most {len(defaults)}, not {given!r}")
    return [*given, *defaults[len(given) :]]


def _names_of_weights(module: Module) -> dict[Storage, str]:
    """A tied weight goes by its first name."""
    tensors = reversed(module.state_dict().items())
    return {storage_of(tensor): name for name, tensor in tensors if not steps_of(tensor)}


def _prune(graph: OperatorGraph) -> set[str]:
    """Drop what no output needs, and return the names of all that is read."""
    needed = {port.name for port in graph.outputs}
    kept = []
    for operation in reversed(graph.operations):
        if not needed.isdisjoint(operation.outputs):
            kept.append(operation)
            needed.update(operation.inputs, *map(_prune, bodies(operation).values()))
    graph.operations = kept[::-1]
    graph.tensors = {name: x for name, x in graph.tensors.items() if name in needed}
    return needed


def _write_graph(graph: OperatorGraph, path: Path, metadata: Mapping[str, str]) -> None:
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
