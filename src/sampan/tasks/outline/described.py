"""Outlines of the networks that are data: a `FeedForwardNet` and an `OnnxNet`."""

from __future__ import annotations

from typing import Any

import numpy as np

from sampan.formats.onnx.graph import OperatorGraph
from sampan.nn.net.interface import (
    GraphNet,
    graph_of,
    shapes_of,
)
from sampan.tasks.outline.layers import INPUT, OUTPUT, Layer, Outline, settings_of


def of_net(net: GraphNet) -> Outline:
    graph, shapes = graph_of(net), shapes_of(net)
    outline, makers = Outline(), {}
    for port in graph.inputs:
        settings = {} if port.dtype is None else {"dtype": port.dtype.name}
        makers[port.name] = outline.add(Layer(port.name, INPUT, settings, [], [shapes[port.name]]))
    for step in graph.steps:
        if step.module is None:
            settings = {key: _plain(value) for key, value in step.settings.items()}
        else:
            settings = settings_of(step.module, step.settings)
        sources = [makers[name] for name in step.inputs if name in makers]
        entry = Layer(step.name, step.type, settings, sources, list(map(shapes.get, step.outputs)))
        makers |= dict.fromkeys(step.outputs, outline.add(entry, step.tensors))
    if unread := outline.uncounted([*net.parameters(), *net.buffers()]):
        outline.add(Layer("other tensors", graph.kind), unread)
    for port in graph.outputs:
        sources = [makers[port.name]] if port.name in makers else []
        outline.add(Layer(port.name, OUTPUT, {}, sources, [shapes[port.name]]))
    return outline


def _plain(attribute: Any) -> Any:
    match attribute:
        case OperatorGraph():
            return f"{len(attribute.operations)} operations"
        case np.ndarray():
            return attribute.item() if attribute.size == 1 else f"tensor {attribute.shape}"
    return attribute
