"""A network's description, which may come from any file: its entries, and how they connect."""

from __future__ import annotations

import graphlib
import heapq
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sampan.ir.dtypes import BY_NAME, DType
from sampan.nn.module import Module
from sampan.untrusted import hint

_LAYER_KEYS = ("name", "type", "inputs", "outputs", "partition_dim")  # all others are its settings


class Input(NamedTuple):
    name: str
    shape: tuple[int | str, ...]  # a name stands for an open axis, whose size may vary
    dtype: DType


class Layer(NamedTuple):
    name: str
    type: str | Callable[..., Module]
    sources: tuple[str, ...]
    keywords: tuple[str, ...]  # the parameter of `forward` for each source, or none if in order
    outputs: tuple[str, ...]
    names_its_outputs: bool  # and otherwise its own name stands for its first result
    partition_dim: int  # what several ranks divide: 0 for the batch, 1 for the features
    settings: dict[str, Any]

    def __str__(self) -> str:
        return f"layer {self.name!r} ({getattr(self.type, '__name__', self.type)})"


class Wiring:
    """Layers are connected by named values, each of which is an input or one layer's output."""

    def __init__(self, inputs: Sequence[Input], layers: Sequence[Layer]) -> None:
        self.inputs = {declared.name: declared for declared in inputs}
        self._makers: dict[str, Layer] = {}
        for layer in layers:
            for name in layer.outputs:
                if name in self.inputs or name in self._makers:
                    owner = self._makers.get(name, "an input")
                    raise ValueError(f"{layer} gives {name!r}, a name that {owner} already has")
                self._makers[name] = layer
        for layer in layers:
            self.require(layer.sources, f"{layer} reads")
        self.layers = self._sorted(layers)

    def require(self, names: Iterable[str], who_wants: str) -> None:
        for name in names:
            if name in self.inputs or name in self._makers:
                continue
            for layer in self._makers.values():
                if layer.name == name:
                    raise ValueError(
                        f"{who_wants} {name!r}, but that layer's outputs have names of their own: "
                        + ", ".join(layer.outputs)
                    )
            raise ValueError(
                f"{who_wants} {name!r}, which is no input and no layer's output"
                + hint(name, [*self.inputs, *self._makers])
            )

    def ends(self) -> list[str]:
        """The outputs of the layers that no other layer reads."""
        read = {name for layer in self.layers for name in layer.sources}
        return [
            name
            for layer in self.layers
            if read.isdisjoint(layer.outputs)
            for name in layer.outputs
        ]

    def plan(self, wanted: Sequence[str]) -> tuple[list[str], list[tuple[Layer, set[str]]]]:
        """The inputs and layers that `wanted` needs, each layer with the values it reads last."""
        needed, steps = set(wanted), []
        for layer in reversed(self.layers):
            if not needed.isdisjoint(layer.outputs):
                steps.append((layer, set(layer.sources) - needed))
                needed.update(layer.sources)
        return [name for name in self.inputs if name in needed], steps[::-1]

    def _sorted(self, layers: Sequence[Layer]) -> list[Layer]:
        """Each layer after its sources, and otherwise as listed."""
        position = {layer.name: index for index, layer in enumerate(layers)}
        sorter: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
        for index, layer in enumerate(layers):
            makers = [self._makers[name] for name in layer.sources if name in self._makers]
            sorter.add(index, *(position[maker.name] for maker in makers))
        try:
            sorter.prepare()
        except graphlib.CycleError as error:
            cycle = " -> ".join(repr(layers[index].name) for index in error.args[1])
            raise ValueError(f"the layers form a cycle: {cycle}") from None
        order, ready = [], list[int]()
        while sorter.is_active():
            for index in sorter.get_ready():
                heapq.heappush(ready, index)
            order.append(heapq.heappop(ready))
            sorter.done(order[-1])
        return [layers[index] for index in order]


def copied(value: Any) -> Any:
    """A deep copy in JSON's types, where there is one: lists for tuples, numbers for NumPy's."""
    if isinstance(value, Mapping):
        return {key: copied(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [copied(item) for item in value]
    if isinstance(value, DType):
        return value.name
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and is_plain(item) for key, item in value.items())
    if isinstance(value, list):
        return all(map(is_plain, value))
    return value is None or isinstance(value, bool | int | float | str)


def read_inputs(entries: Any) -> list[Input]:
    inputs = []
    for name, entry in _named_entries("input", entries):
        shape, dtype = entry.get("shape"), entry.get("dtype", "float32")
        if name in ("self", "outputs"):
            raise ValueError(f"an input cannot be named {name!r}, which the call itself uses")
        for key in entry.keys() - {"name", "shape", "dtype"}:
            raise ValueError(f"input {name!r} has the key {key!r}; it takes name, shape and dtype")
        if not isinstance(shape, list) or not all(map(_is_axis, shape)):
            raise ValueError(
                f"input {name!r} needs a shape, a list of positive sizes and of names for the axes "
                f"that vary, such as ['batch', 784], but has {shape!r}"
            )
        if not isinstance(dtype, str) or dtype not in BY_NAME:
            raise ValueError(f"input {name!r} has the dtype {dtype!r}{hint(dtype, BY_NAME)}")
        inputs.append(Input(name, tuple(shape), BY_NAME[dtype]))
    return inputs


def read_layers(entries: Any, inputs: list[Input], partition_dim: Any) -> list[Layer]:
    layers = []
    usual_dim = _read_partition_dim(partition_dim, "the network")
    previous = inputs[0].name if len(inputs) == 1 else None
    for name, entry in _named_entries("layer", entries):
        kind, sources = entry.get("type"), entry.get("inputs", previous)
        if isinstance(kind, Module) or not (isinstance(kind, str) or callable(kind)):
            raise ValueError(f"layer {name!r} needs a type, such as 'Linear', but has {kind!r}")
        if "inputs" not in entry and previous is None:
            raise ValueError(f"layer {name!r} must name its inputs, as the network has several")
        keywords = tuple(sources) if isinstance(sources, dict) else ()
        listed = list(sources.values()) if isinstance(sources, dict) else sources
        layer = Layer(
            name,
            kind,
            read_names(listed, f"the inputs of layer {name!r}"),
            keywords,
            read_names(entry.get("outputs", name), f"the outputs of layer {name!r}"),
            "outputs" in entry,
            _read_partition_dim(entry.get("partition_dim", usual_dim), f"layer {name!r}"),
            {key: value for key, value in entry.items() if key not in _LAYER_KEYS},
        )
        layers.append(layer)
        previous = layer.outputs[0]
    return layers


def read_names(names: Any, what: str) -> tuple[str, ...]:
    listed = names if isinstance(names, list | tuple) else [names]
    if not listed or not all(map(_is_name, listed)):
        raise ValueError(f"{what} must be a name or a list of names, not {names!r}")
    return tuple(listed)


def _named_entries(kind: str, entries: Any) -> Iterable[tuple[str, dict[str, Any]]]:
    if not isinstance(entries, list) or not entries:
        raise ValueError(f"{kind}s must be a list with a dict for each {kind}, not {entries!r}")
    named: dict[str, dict[str, Any]] = {}
    for position, entry in enumerate(entries):
        if not isinstance(entry, dict) or not _is_name(entry.get("name")):
            raise ValueError(f"{kind}s[{position}] must be a dict with a name, not {entry!r}")
        if named.setdefault(entry["name"], entry) is not entry:
            raise ValueError(f"two {kind}s are named {entry['name']!r}")
    return named.items()


def _read_partition_dim(value: Any, owner: str) -> int:
    if type(value) is not int or value not in (0, 1):
        raise ValueError(
            f"the partition_dim of {owner} must be 0, for the batch, or 1, for the features, "
            f"not {value!r}"
        )
    return value


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and value != ""


def _is_axis(value: Any) -> bool:
    return _is_name(value) or (type(value) is int and value > 0)
