"""A new last layer, for a network that is to learn other classes."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from sampan.core.creation import randn
from sampan.formats.onnx import OnnxNet
from sampan.formats.onnx.graph import Operation
from sampan.ir.node import Array
from sampan.nn import FeedForwardNet
from sampan.tasks.network.ports import Body, Ports

_WIDTHS = {"Linear": "out_features", "Conv2d": "out_channels"}
_PRODUCTS = ("Gemm", "MatMul", "Conv")
_SPREAD = 0.01  # of new weights, so that every class starts about as likely


def with_new_heads(body: Body, values: Sequence[str], old: int, new: int) -> Body:
    """A copy in which each of `values` scores `new` classes in place of `old`."""
    ports = Ports(body)
    if isinstance(body, OnnxNet):
        return _in_graph(body, [list(_back_from(ports, x, _PRODUCTS)) for x in values], old, new)
    config, state = body.to_config(), body.state_dict()
    entries = {entry["name"]: entry for entry in config["layers"]}
    for value in values:
        *_, made = _back_from(ports, value, list(_WIDTHS))
        layer = next(x for x in body._wiring.layers if made in x.outputs)
        entries[layer.name][_WIDTHS[ports.origins[made].type]] = new
        for name, x in body[layer.name].state_dict().items():
            state[f"{layer.name}.{name}"] = randn(new, *x.shape[1:]) * _SPREAD
    network = FeedForwardNet(**config)
    network.load_state_dict(state)
    return network


def _back_from(ports: Ports, value: str, kinds: Sequence[str]) -> Iterator[str]:
    """The values from this one back to the nearest that a layer of these kinds makes."""
    name = value
    while name in ports.origins:
        yield name
        if ports.origins[name].type in kinds:
            return
        name = ports.origins[name].source
    raise ValueError(f"the classes differ from the network's, but no last layer makes {value!r}")


def _in_graph(body: OnnxNet, chains: list[list[str]], old: int, new: int) -> OnnxNet:
    graph = body.graph
    tensors, made = dict(graph.tensors), {name for chain in chains for name in chain}
    for operation in graph.operations:
        for name in operation.inputs[1:] if made.intersection(operation.outputs) else ():
            if name in graph.tensors:
                tensors[name] = _resized(operation, graph.tensors[name], old, new)
    outputs = [
        dataclasses.replace(x, shape=x.shape and (*(new if n == old else n for n in x.shape),))
        for x in graph.outputs
    ]
    return OnnxNet(dataclasses.replace(graph, tensors=tensors, outputs=outputs))


def _resized(operation: Operation, array: Array, old: int, new: int) -> Array:
    """A weight, a bias, or the shape that scores are given."""
    if operation.type == "Reshape":
        return array + (array == old) * (new - old)
    if old not in array.shape:
        return array
    is_last = operation.type in ("Gemm", "MatMul") and not operation.attributes.get("transB")
    shape = list(array.shape)
    shape[-1 if is_last else shape.index(old)] = new
    return (randn(shape) * _SPREAD).numpy().astype(array.dtype)
