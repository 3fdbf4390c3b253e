"""A new last layer, for a network that is to learn other classes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from sampan.core.random import randn
from sampan.formats.onnx import OnnxNet
from sampan.formats.onnx.graph import OperatorGraph
from sampan.nn import FeedForwardNet
from sampan.nn.net.interface import graph_of
from sampan.tasks.network.ports import Body, Ports

_WIDTHS = {"Linear": "out_features", "Conv2d": "out_channels"}
_PRODUCTS = ("Gemm", "MatMul", "Conv")
_VIEWS = ("Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Transpose")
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
        layer = next(x for x in graph_of(body).steps if made in x.outputs)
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
    """The weights that these values read are drawn again, and their shapes rewritten."""
    graph = body.graph
    tensors, operations = dict(graph.tensors), []
    made = {name for chain in chains for name in chain}
    weights = _weights_of(graph, made)
    for name in sorted(weights.keys() & tensors.keys()):
        sizes = list(tensors[name].shape)
        if old in sizes:
            sizes[-1 if weights[name] and sizes[-1] == old else sizes.index(old)] = new
            tensors[name] = (randn(sizes) * _SPREAD).numpy().astype(tensors[name].dtype)
    for each in graph.operations:
        is_changed = each.type == "Reshape" and each.outputs[0] in made | weights.keys()
        if is_changed and each.inputs[-1] in tensors:
            shape, name = tensors[each.inputs[-1]], f"{each.outputs[0]}.shape"  # it may be shared
            tensors[name] = np.where(shape == old, new, shape)
            each = replace(each, inputs=(each.inputs[0], name))
        operations.append(each)
    outputs = [
        replace(x, shape=x.shape and (x.shape[0], *(new if n == old else n for n in x.shape[1:])))
        for x in graph.outputs
    ]
    return OnnxNet(replace(graph, tensors=tensors, operations=operations, outputs=outputs))


def _weights_of(graph: OperatorGraph, made: set[str]) -> dict[str, bool]:
    """What these values are made with beside the data, and if its last axis has the classes."""
    weights: dict[str, bool] = {}
    for each in reversed(graph.operations):
        if each.type in _VIEWS:
            if each.outputs[0] in weights:
                weights[each.inputs[0]] = weights[each.outputs[0]] != (each.type == "Transpose")
        elif made.intersection(each.outputs) and each.type in _PRODUCTS:
            is_last = each.type != "Conv" and not each.attributes.get("transB")
            weights |= dict.fromkeys(each.inputs[1:], is_last)
        elif made.intersection(each.outputs):
            weights |= dict.fromkeys(set(each.inputs) - made, True)
    return weights
