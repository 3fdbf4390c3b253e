"""What the networks that are data have in common: `FeedForwardNet`, and `OnnxNet` above `nn`.

Code that takes either calls it with `outputs=`, stores its `to_config()`, and learns the rest from
`graph_of` and `shapes_of`. Those are functions because a plain method would be a public name.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from sampan.core.tensor import Tensor
from sampan.ir.sizes import describe
from sampan.nn.module import Module
from sampan.untrusted import hint, quoted

Axis: TypeAlias = int | str | None  # fixed, an input's open axis, or following from open axes
Shape: TypeAlias = tuple[Axis, ...]
TrialSizes: TypeAlias = Mapping[str, tuple[int, int]]  # two for each open axis


@dataclass(frozen=True)
class Port:
    """An input or output. An axis has a size, a name, or None; the rank may be unknown too."""

    name: str
    dtype: np.dtype[Any] | None = None
    shape: Shape | None = None


class Step(NamedTuple):
    """A layer of a `FeedForwardNet`, or an operation of an `OnnxNet`."""

    name: str
    type: str  # the layer's class, or the operator
    inputs: tuple[str, ...]  # the values that it reads; an operation's weights are among them
    outputs: tuple[str, ...]
    settings: Mapping[str, Any]  # as described, or an operation's attributes
    tensors: list[Tensor]  # the parameters and buffers that it uses
    module: Module | None = None  # of a layer


class NetGraph(NamedTuple):
    kind: str  # "FeedForwardNet" or "OnnxNet", which is stored beside the config
    inputs: list[Port]
    outputs: list[Port]  # what a call returns by default
    steps: list[Step]  # in the order of running
    declared: dict[str, Port]  # the values whose forms are known without a trace


class GraphNet(Module):
    """A graph of named values, which plain data describes."""

    def forward(
        self, *inputs: Tensor, outputs: str | Sequence[str] | None = None, **named: Tensor
    ) -> Any:
        """One tensor for a name in `outputs`, and a tuple for a list of names."""
        raise NotImplementedError

    def to_config(self) -> dict[str, Any]:
        """In JSON's types, and without the weights. `formats.onnx.network.net_of` reads it."""
        raise NotImplementedError

    def _net_graph(self) -> NetGraph:
        raise NotImplementedError

    def _value_shapes(self) -> Mapping[str, Shape | None]:
        raise NotImplementedError


def graph_of(net: GraphNet) -> NetGraph:
    """Its inputs, outputs and steps. Nothing is traced, and no weight is fetched."""
    return net._net_graph()


def shapes_of(net: GraphNet) -> Mapping[str, Shape | None]:
    """The shape of each value, as far as it can be told. This may trace the network."""
    return net._value_shapes()


def bind_inputs(
    owner: str,
    names: Sequence[str],
    inputs: Sequence[Tensor],
    named: Mapping[str, Tensor],
    needed: Collection[str],
) -> dict[str, Tensor]:
    """A call's arguments by name. `owner` starts any message."""
    if len(inputs) > len(names):
        raise TypeError(f"{owner}: got {len(inputs)} inputs, but has only {quoted(list(names))}")
    values = dict(zip(names, inputs, strict=False))
    for name, value in named.items():
        if name not in names:
            raise TypeError(f"{owner}: there is no input {name!r}{hint(name, names)}")
        if name in values:
            raise TypeError(f"{owner}: input {name!r} was given twice")
        values[name] = value
    for name in names:
        if name in needed and name not in values:
            raise TypeError(f"{owner}: these outputs need the input {quoted(name)}")
    return values


def check_input(owner: str, name: str, shape: Shape | None, value: Any) -> None:
    if not isinstance(value, Tensor):
        kind = type(value).__name__
        raise TypeError(f"{owner}: input {quoted(name)} must be a tensor, not {kind}")
    if not fits(value.shape, shape):
        raise ValueError(
            f"{owner}: input {quoted(name)} has the shape {describe(value.shape)}, "
            f"expected {shown(shape)}"
        )


def fits(shape: Sequence[int], wanted: Sequence[Axis] | None) -> bool:
    if wanted is None:
        return True
    pairs = zip(shape, wanted, strict=False)
    return len(shape) == len(wanted) and all(n == m for n, m in pairs if isinstance(m, int))


def shown(shape: Sequence[Axis] | None) -> str:
    if shape is None:
        return "(...)"
    axes = ("?" if axis is None else quoted(axis).strip("'") for axis in shape)
    return f"({', '.join(axes)})"


def named_axes(first: Sequence[Any], second: Sequence[Any], sizes: TrialSizes) -> Shape | None:
    """A value's shape from two trials. An axis that differs is open, or follows from those."""
    if len(first) != len(second):
        return None
    names = {pair: name for name, pair in sizes.items()}
    return tuple(a if a == b else names.get((a, b)) for a, b in zip(first, second, strict=True))
