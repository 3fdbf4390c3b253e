"""What a network takes and gives, told alike for a `FeedForwardNet` and an `OnnxNet`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from sampan.formats.onnx.network import OnnxNet
from sampan.ir.node import Array
from sampan.nn import FeedForwardNet
from sampan.nn.net.interface import NetGraph, Port, Step, graph_of, shown
from sampan.untrusted import hint

Body: TypeAlias = FeedForwardNet | OnnxNet

_SOFTMAXES = ("Softmax", "LogSoftmax")
_RESHAPES = ("Identity", "Flatten", "Reshape", "Squeeze")


class Origin(NamedTuple):
    """The layer or operation that makes a value."""

    type: str
    source: str  # the first value that it reads, other than weights


_NO_ORIGIN = Origin("", "")  # of an input or a weight


class Ports:
    def __init__(self, body: Body) -> None:
        graph = graph_of(body)
        self.inputs, self.outputs, self._known = graph.inputs, graph.outputs, graph.declared
        self.origins = _origins_in(graph)
        if not self.inputs:
            raise ValueError("the network has no input")

    def value(self, name: str) -> Port:
        """An output, or any value inside the network."""
        if name not in self._known and name not in self.origins:
            raise ValueError(f"the network has no value {name!r}{hint(name, self.origins)}")
        return self._known.get(name, Port(name))

    def before_softmax(self, name: str) -> str | None:
        """The logits, if the value `name` is a softmax of them or its logarithm."""
        kind, source = self.maker(name)
        return source if kind in _SOFTMAXES else None

    def maker(self, name: str) -> Origin:
        """What last changed the numbers of the value `name`, and not just their shape."""
        return _maker(name, self.origins)

    def main_output(self) -> Port:
        """The last that is a softmax, as auxiliary heads come earlier; or else the first."""
        softmaxes = [port for port in self.outputs if self.before_softmax(port.name)]
        return softmaxes[-1] if softmaxes else self.outputs[0]

    def look_batched(self, takes_images: bool) -> bool:
        """Whether the first axis of every input seems to count the examples."""
        shapes = [port.shape for port in self.inputs]
        if not all(shapes):
            return False
        later = [axis for shape in shapes for axis in (shape or ())[1:] if isinstance(axis, str)]
        firsts = {(shape or ())[0] for shape in shapes}
        if any(axis in firsts or axis.lower() in ("batch", "batch_size") for axis in later):
            return False
        sizes = {axis for axis in firsts if isinstance(axis, int)}
        return sizes <= {1} or takes_images

    def declares_batch(self, name: str) -> bool:
        """Whether the value `name` is declared with the first axis of the inputs."""
        first = (self.value(name).shape or (None,))[0]
        return first is not None and any((x.shape or ())[:1] == (first,) for x in self.inputs)

    def fixed_batch(self) -> int | None:
        firsts = (port.shape[0] for port in self.inputs if port.shape)
        return next((axis for axis in firsts if isinstance(axis, int)), None)


def _origins_in(graph: NetGraph) -> dict[str, Origin]:
    of_data = {port.name for port in graph.inputs}
    origins: dict[str, Origin] = {}
    for each in graph.steps:
        source = next((name for name in each.inputs if name in of_data), "")
        origin = _spelt_softmax(each, origins) or Origin(each.type, source)
        origins |= dict.fromkeys(each.outputs, origin)
        of_data.update(each.outputs if source else ())
    return origins


def _maker(name: str, origins: Mapping[str, Origin]) -> Origin:
    origin = origins.get(name, _NO_ORIGIN)
    for _ in origins:  # no chain is longer
        if origin.type not in _RESHAPES:
            break
        origin = origins.get(origin.source, _NO_ORIGIN)
    return origin


def _spelt_softmax(each: Step, origins: Mapping[str, Origin]) -> Origin | None:
    """If `each` ends `exp(x) / sum(exp(x))`, or `exp(x) * (1 / sum(exp(x)))` as tracing gives."""
    if each.type not in ("Div", "Mul") or len(each.inputs) != 2:
        return None
    powers, total = origins.get(each.inputs[0], _NO_ORIGIN), _maker(each.inputs[1], origins)
    if each.type == "Mul":
        total = _maker(total.source, origins) if total.type in ("Div", "Reciprocal") else _NO_ORIGIN
    is_softmax = powers.type == "Exp" and total == ("ReduceSum", each.inputs[0])
    return Origin("Softmax", powers.source) if is_softmax else None


def converted(value: Any, port: Port) -> Array:
    """Numbers in the port's type. A conversion that would do more than round floats is refused."""
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"the lists for {port.name!r} are not all equally long") from None
    dtype = array.dtype if port.dtype is None else port.dtype
    if array.dtype.kind not in "biuf" and array.dtype != port.dtype:
        raise ValueError(f"{port.name!r} takes numbers, but is given other values")
    with np.errstate(all="ignore"):
        result = array.astype(dtype, copy=False)
    if dtype.kind in "biu" and result is not array and (wrong := array[result != array]).size:
        raise ValueError(f"{port.name!r} takes {dtype.name}, which cannot hold {wrong.flat[0]}")
    return result


def described(port: Port) -> str:
    dtype = "" if port.dtype is None else f" {port.dtype.name}"
    return f"{port.name!r}{dtype} {shown(port.shape)}"
