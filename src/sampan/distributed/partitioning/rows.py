"""The layers of a `FeedForwardNet` that split a group's batch, and the glue around them."""

from __future__ import annotations

import functools
from collections.abc import Container, Sequence
from typing import Any

from sampan.core.context import context
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import node_of, wrap
from sampan.distributed.collectives import _with_gradient
from sampan.distributed.group import Group
from sampan.distributed.partitioning.cuts import Cut
from sampan.ir.primitives.views import detach
from sampan.nn import FeedForwardNet, Module
from sampan.nn.net.description import Layer
from sampan.nn.net.interface import Axis
from sampan.nn.net.layers import layer_types
from sampan.nn.noise import _Noise
from sampan.nn.normalization import _BatchNorm

BATCH = "batch"  # the name of the open axis that runs over examples


class _Own:
    """This rank's rows of a value, which are joined with the others' only if a layer needs all."""

    def __init__(self, rows: Tensor, cut: Cut) -> None:
        self.rows = rows
        self.cut = cut

    @functools.cached_property
    def whole(self) -> Tensor:
        # A group averages the gradients of unsplit parameters, where those of rows should add up.
        return self.cut.join(_with_gradient_times(self.rows, self.cut.group.size))


class SplitRows:
    """Stands in for a network's `forward`, and for its `_run` of one layer."""

    def __init__(self, net: FeedForwardNet, split: Container[Tensor], group: Group) -> None:
        self._net = net
        self._group = group
        shapes = net.shapes()
        self._axes = {name: x.index(BATCH) for name, x in shapes.items() if x.count(BATCH) == 1}
        self._layers = {
            layer.name
            for layer in net._wiring.layers
            if layer.partition_dim == 0
            and self._axes.keys() >= {*layer.sources, *layer.outputs}
            and all(map(_keeps_rows_apart, net[layer.name].modules()))
            and not _works_along_rows(net[layer.name], shapes[layer.sources[0]])
            and not any(x in split for x in net[layer.name].parameters())
        }
        # Only weights make work that is worth cutting a whole value for.
        self._worth_a_cut = {name for name in self._layers if list(net[name].parameters())}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        result = type(self._net).forward(self._net, *args, **kwargs)
        return tuple(map(_whole, result)) if isinstance(result, tuple) else _whole(result)

    def run(self, layer: Layer, sources: list[Tensor | _Own]) -> list[Tensor] | list[_Own]:
        run = functools.partial(type(self._net)._run, self._net, layer)
        count = self._rows_to_split(layer, sources)
        if count < self._group.size:
            return run(list(map(_whole, sources)))
        cuts = {x: Cut.even(self._group, count, axis) for x, axis in self._axes.items()}
        results = run([_own(x, cuts[name]) for x, name in zip(sources, layer.sources, strict=True)])
        return [_Own(x, cuts[name]) for x, name in zip(results, layer.outputs, strict=True)]

    def _rows_to_split(self, layer: Layer, sources: list[Tensor | _Own]) -> int:
        if layer.name not in self._layers or (context.scope and context.scope.is_cell):
            return 0
        for source in sources:
            if isinstance(source, _Own):
                return sum(source.cut.sizes)
        if layer.name not in self._worth_a_cut:
            return 0
        return int(_whole(sources[0]).shape[self._axes[layer.sources[0]]])


def _keeps_rows_apart(module: Module) -> bool:
    """Whether it is known to give each row, and each weight, what it would in the whole batch."""
    return (
        type(module) in layer_types().values()
        and not isinstance(module, _Noise | _BatchNorm)
        and not getattr(module, "dropout", 0)
        and not getattr(module, "sparse", False)
    )


def _works_along_rows(module: Module, shape: Sequence[Axis]) -> bool:
    """Whether its `dim` is the batch, as that of a softmax over the examples is."""
    dim = getattr(module, "dim", None)
    dims = [dim] if isinstance(dim, int) else dim or []
    return any(shape[each % len(shape)] == BATCH for each in dims)


def _whole(value: Tensor | _Own) -> Tensor:
    return value.whole if isinstance(value, _Own) else value


def _own(value: Tensor | _Own, cut: Cut) -> Tensor:
    if isinstance(value, _Own):
        return value.rows
    return _with_gradient_times(cut.part(value), 1 / cut.group.size)


def _with_gradient_times(x: Tensor, factor: float) -> Tensor:
    node = node_of(x)
    return wrap(_with_gradient(detach(node), node, lambda grad: grad * factor))
