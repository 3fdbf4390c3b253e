"""The steps from a call of a module to a whole graph with its names and weights."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import numpy as np

from sampan.compiler.passes.loops import hoist
from sampan.compiler.passes.simplify import simplify
from sampan.core.storage import Storage
from sampan.formats.onnx.exporting.axes import DynamicAxes, open_all_free, open_requested, why_fixed
from sampan.formats.onnx.exporting.branches import guarded
from sampan.formats.onnx.exporting.builder import Builder
from sampan.formats.onnx.exporting.capture import Call
from sampan.formats.onnx.exporting.decomposing import decompose
from sampan.formats.onnx.exporting.translating import port_of, translate
from sampan.formats.onnx.graph import Operation, OperatorGraph, bodies
from sampan.ir import sizes
from sampan.ir.node import Node, mode
from sampan.nn import Module
from sampan.untrusted import hint


def convert(
    call: Call,
    input_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
    dynamic_axes: DynamicAxes | None,
) -> OperatorGraph:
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
    return {tensor._storage: name for name, tensor in tensors if not tensor._steps}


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
