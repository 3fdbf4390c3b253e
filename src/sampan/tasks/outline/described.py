"""Outlines of the networks that are data: a `FeedForwardNet` and an `OnnxNet`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from sampan.core.context import TraceError
from sampan.core.trace import dry_run, symbolic_tensor
from sampan.formats.onnx.graph import OperatorGraph, Port, reads
from sampan.formats.onnx.network import OnnxNet
from sampan.ir import dtypes
from sampan.nn import FeedForwardNet
from sampan.tasks.outline.layers import (
    INPUT,
    OUTPUT,
    Layer,
    Outline,
    Shape,
    TrialSizes,
    named_axes,
    settings_of,
)

# The first of these outlasts an image network's pooling, and the second fits short sequences.
_TRIAL_UNITS = (32, 1)


def of_feed_forward_net(net: FeedForwardNet) -> Outline:
    outline, shapes, makers = Outline(), net.shapes(), {}
    for name, declared in net._wiring.inputs.items():
        settings = {"dtype": declared.dtype.name}
        makers[name] = outline.add(Layer(name, INPUT, settings, [], [shapes[name]]))
    for layer in net._wiring.layers:
        module, sources = net[layer.name], [makers[name] for name in layer.sources]
        entry = Layer(
            layer.name, type(module).__name__, settings_of(module, layer.settings), sources
        )
        entry.shapes = [shapes[name] for name in layer.outputs]
        position = outline.add(entry, [*module.parameters(), *module.buffers()])
        makers |= dict.fromkeys(layer.outputs, position)
    for name in net._resolve(net._outputs):
        outline.add(Layer(name, OUTPUT, {}, [makers[name]], [shapes[name]]))
    return outline


def of_onnx_net(net: OnnxNet) -> Outline:
    graph, stored = net.graph, dict(net._own_tensors())
    outline, shapes, makers = Outline(), _shapes(net, graph), {}
    for port in graph.inputs:
        settings = {} if port.dtype is None else {"dtype": port.dtype.name}
        makers[port.name] = outline.add(Layer(port.name, INPUT, settings, [], [shapes[port.name]]))
    for operation in graph.operations:
        read, results = list(reads(operation)), list(filter(None, operation.outputs))
        entry = Layer(
            operation.name or next(iter(results), ""),
            operation.type,
            {key: _plain(value) for key, value in operation.attributes.items()},
            [makers[name] for name in read if name in makers],
            [shapes.get(name) for name in results],
        )
        position = outline.add(entry, [stored[name] for name in read if name in stored])
        makers |= dict.fromkeys(results, position)
    if unread := outline.uncounted(stored.values()):
        outline.add(Layer("other tensors", "OnnxNet"), unread)
    for port in graph.outputs:
        sources = [makers[port.name]] if port.name in makers else []
        outline.add(Layer(port.name, OUTPUT, {}, sources, [shapes[port.name]]))
    return outline


def _shapes(net: OnnxNet, graph: OperatorGraph) -> dict[str, Shape | None]:
    """Those of all values, or only the declared ones if the graph cannot be traced."""
    declared = {port.name: port.shape for port in (*graph.outputs, *graph.inputs)}
    if any(port.shape is None for port in graph.inputs):
        return declared
    names = [name for operation in graph.operations for name in operation.outputs if name]
    for is_by_position, unit in itertools.product((False, True), _TRIAL_UNITS):
        sizes = _trial_sizes(graph.inputs, unit, is_by_position)
        with suppress(ValueError, TypeError, TraceError):
            first, second = (_trial(net, names, sizes, number) for number in (0, 1))
            pairs = zip(names, first, second, strict=True)
            inputs = {port.name: _axes(port) for port in graph.inputs}
            return declared | inputs | {name: named_axes(a, b, sizes) for name, a, b in pairs}
    return declared


def _axes(port: Port) -> tuple[int | str, ...]:
    shape = enumerate(port.shape or ())
    return tuple(f"{port.name}_{n}" if axis is None else axis for n, axis in shape)


def _trial_sizes(ports: Sequence[Port], unit: int, is_by_position: bool) -> TrialSizes:
    """An axis that comes first is taken for the batch, and stays small.

    Files often give different names, or none, to axes that must be equal: hence `is_by_position`.
    """
    sizes: dict[str, tuple[int, int]] = {}
    for port in ports:
        for position, axis in enumerate(_axes(port)):
            if isinstance(axis, str) and axis not in sizes:
                size = 6 + (position if is_by_position else len(sizes))
                step = unit if position else 1
                sizes[axis] = size * step, (size + 5) * step
    return sizes


def _trial(net: OnnxNet, names: list[str], sizes: TrialSizes, number: int) -> list[Shape]:
    with dry_run():
        inputs = [
            symbolic_tensor(
                [sizes[axis][number] if isinstance(axis, str) else axis for axis in _axes(port)],
                dtypes.float32 if port.dtype is None else dtypes.from_numpy(port.dtype),
            )
            for port in net.inputs
        ]
        return [value.shape for value in net.eval()(*inputs, outputs=names)]


def _plain(attribute: Any) -> Any:
    match attribute:
        case OperatorGraph():
            return f"{len(attribute.operations)} operations"
        case np.ndarray():
            return attribute.item() if attribute.size == 1 else f"tensor {attribute.shape}"
    return attribute
