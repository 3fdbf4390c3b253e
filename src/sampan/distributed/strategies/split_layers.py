"""Which layers `Partition` splits, and how each rank computes its part of them.

A `SplitLayer` is split by its output features. In a `FeedForwardNet`, `SplitRows` also lets the
layers with a `partition_dim` of 0 split the rows of their group's batch.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from sampan.core.context import context
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import node_of, wrap
from sampan.core.trees import map_tensors
from sampan.distributed.collectives import replicated, with_gradient
from sampan.distributed.group import Group
from sampan.distributed.strategies.split_tensors import Cut
from sampan.ir.primitives.views import detach
from sampan.nn import Embedding, EmbeddingBag, FeedForwardNet, Linear, Module, Parameter
from sampan.nn.convolution import ConvNd, ConvTransposeNd
from sampan.nn.module import is_overridden, own_tensors
from sampan.nn.net.description import Layer
from sampan.nn.net.interface import Axis
from sampan.nn.net.layers import layer_types
from sampan.nn.net.network import forward_with, layers_of, run_layer
from sampan.nn.noise import DropoutBase
from sampan.nn.normalization import BatchNormBase

_FORWARDS = [x.forward for x in (Linear, ConvNd, ConvTransposeNd, Embedding, EmbeddingBag)]

_BATCH = "batch"  # the name of the open axis that runs over examples


class Cuts(NamedTuple):
    """Of a layer's tensors."""

    parameters: dict[Tensor, Cut]
    output: Cut
    input: Cut | None = None  # only a grouped convolution can do with a part of its input


def marked_layers(model: Module) -> list[Module]:
    """Those that a `FeedForwardNet` in the model gives a `partition_dim` of 1."""
    nets = [x for x in model.modules() if isinstance(x, FeedForwardNet)]
    return [net[x.name] for net in nets for x in layers_of(net) if x.partition_dim == 1]


def choose_layers(model: Module, names: Sequence[str], group: Group) -> dict[Module, Cuts]:
    """The layers to split: in the named modules, or else in the marked ones, or else in all."""

    def within(root: Module, what: str | None) -> list[tuple[Module, Cuts]]:
        found = [(x, cuts) for x in root.modules() if (cuts := _cuts_of(x, group))]
        if what and not found:
            raise ValueError(
                f"partition: {what} has nothing to split among {group.size} ranks; that takes a "
                "Linear, Embedding, EmbeddingBag or convolution with its built-in forward, and an "
                "output feature for each rank, or in a grouped convolution a group"
            )
        return found

    if names:
        roots = [within(_submodule(model, name), f"layer {name!r}") for name in names]
    else:  # a description must serve any number of ranks, so what is too narrow stays whole
        roots = [within(x, None) for x in marked_layers(model)] or [within(model, "the model")]
    chosen = {layer: cuts for root in roots for layer, cuts in root}
    # Of tied layers the first decides how their weight is cut, and a product has more to gain.
    return dict(sorted(chosen.items(), key=lambda x: isinstance(x[0], Embedding | EmbeddingBag)))


class SplitLayer:
    """Computes this rank's features of a layer, and joins them with the other ranks'."""

    def __init__(self, layer: Module, cuts: Cuts, shares: dict[Tensor, Tensor]) -> None:
        self._layer = layer
        self._cuts = cuts
        self._own = copy.copy(layer)
        vars(self._own).update({name: shares[x] for name, x in _weights(layer).items()})
        if cuts.input and isinstance(self._own, ConvNd):
            channels = cuts.input.sizes[cuts.input.group.rank]
            self._own.groups = self._own.groups * channels // self._own.in_channels

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if context.scope and context.scope.is_cell:
            # One gather of the weights costs less than an exchange in each of a scan's steps.
            return type(self._layer).forward(self._layer, *args, **kwargs)
        args, kwargs = map_tensors(self._own_input, (args, kwargs))
        return self._cuts.output.join(self._own.forward(*args, **kwargs))

    def _own_input(self, x: Tensor) -> Tensor:
        cut = self._cuts.input
        return cut.part(x) if cut else replicated(x, self._cuts.output.group)


class SplitRows:
    """Stands in for a network's `forward`."""

    def __init__(self, net: FeedForwardNet, split: Container[Tensor], group: Group) -> None:
        self._net = net
        self._group = group
        shapes = net.shapes()
        self._axes = {name: x.index(_BATCH) for name, x in shapes.items() if x.count(_BATCH) == 1}
        self._layers = {
            layer.name
            for layer in layers_of(net)
            if layer.partition_dim == 0
            and self._axes.keys() >= {*layer.sources, *layer.outputs}
            and all(map(_keeps_rows_apart, net[layer.name].modules()))
            and not _works_along_rows(net[layer.name], shapes[layer.sources[0]])
            and not any(x in split for x in net[layer.name].parameters())
        }
        # Only weights make work that is worth cutting a whole value for.
        self._worth_a_cut = {name for name in self._layers if list(net[name].parameters())}

    def forward(
        self, *inputs: Tensor, outputs: str | Sequence[str] | None = None, **named: Tensor
    ) -> Any:
        result = forward_with(self._net, self._run, inputs, outputs, named)
        return tuple(map(_whole, result)) if isinstance(result, tuple) else _whole(result)

    def _run(self, layer: Layer, sources: list[Tensor | _OwnRows]) -> list[Tensor] | list[_OwnRows]:
        run = functools.partial(run_layer, self._net, layer)
        count = self._rows_to_split(layer, sources)
        if count < self._group.size:
            return run(list(map(_whole, sources)))
        cuts = {x: Cut.even(self._group, count, axis) for x, axis in self._axes.items()}
        results = run([_own(x, cuts[name]) for x, name in zip(sources, layer.sources, strict=True)])
        return [_OwnRows(x, cuts[name]) for x, name in zip(results, layer.outputs, strict=True)]

    def _rows_to_split(self, layer: Layer, sources: list[Tensor | _OwnRows]) -> int:
        if layer.name not in self._layers or (context.scope and context.scope.is_cell):
            return 0
        for source in sources:
            if isinstance(source, _OwnRows):
                return sum(source.cut.sizes)
        if layer.name not in self._worth_a_cut:
            return 0
        return int(_whole(sources[0]).shape[self._axes[layer.sources[0]]])


class _OwnRows:
    """This rank's rows of a value, which are joined with the others' only if a layer needs all."""

    def __init__(self, rows: Tensor, cut: Cut) -> None:
        self.rows = rows
        self.cut = cut

    @functools.cached_property
    def whole(self) -> Tensor:
        # A group averages the gradients of unsplit parameters, where those of rows should add up.
        return self.cut.join(_with_gradient_times(self.rows, self.cut.group.size))


def _submodule(model: Module, name: str) -> Module:
    try:
        return model.get_submodule(name)
    except AttributeError as error:
        raise ValueError(f"partition: {error}") from None


def _weights(layer: Module) -> dict[str, Tensor]:
    return {name: x for name, x in own_tensors(layer).items() if name in ("weight", "bias")}


def _cuts_of(layer: Module, group: Group) -> Cuts | None:
    """None unless the layer computes as a built-in one, and is wide enough."""
    weights = _weights(layer)
    is_built_in = getattr(getattr(layer, "forward", None), "__func__", None) in _FORWARDS
    if isinstance(layer, ConvNd) and is_overridden(layer._conv_forward):
        return None
    if (
        not is_built_in
        or "weight" not in weights
        or any(type(x) is not Parameter for x in weights.values())
    ):
        return None
    weight_axis, output_axis, grouped_inputs = 0 if isinstance(layer, Linear) else 1, -1, 0
    units = features = weights["weight"].shape[weight_axis]  # a unit is not divided further
    if isinstance(layer, ConvNd):
        weight_axis, output_axis = int(layer.transposed), -1 - layer._axes
        units = features = layer.out_channels
        if layer.groups > 1:
            weight_axis, units, grouped_inputs = 0, layer.groups, layer.in_channels
    if units < group.size:
        return None

    def cut(length: int, axis: int) -> Cut:
        return Cut.even(group, units, axis).stretched(length)

    axes = {"weight": weight_axis, "bias": 0}
    return Cuts(
        {x: cut(x.shape[axes[name]], axes[name]) for name, x in weights.items()},
        cut(features, output_axis),
        cut(grouped_inputs, output_axis) if grouped_inputs else None,
    )


def _keeps_rows_apart(module: Module) -> bool:
    """Whether it is known to give each row, and each weight, what it would in the whole batch."""
    return (
        type(module) in layer_types().values()
        and not isinstance(module, DropoutBase | BatchNormBase)
        and not getattr(module, "dropout", 0)
        and not getattr(module, "sparse", False)
    )


def _works_along_rows(module: Module, shape: Sequence[Axis]) -> bool:
    """Whether its `dim` is the batch, as that of a softmax over the examples is."""
    dim = getattr(module, "dim", None)
    dims = [dim] if isinstance(dim, int) else dim or []
    return any(shape[each % len(shape)] == _BATCH for each in dims)


def _whole(value: Tensor | _OwnRows) -> Tensor:
    return value.whole if isinstance(value, _OwnRows) else value


def _own(value: Tensor | _OwnRows, cut: Cut) -> Tensor:
    if isinstance(value, _OwnRows):
        return value.rows
    return _with_gradient_times(cut.part(value), 1 / cut.group.size)


def _with_gradient_times(x: Tensor, factor: float) -> Tensor:
    node = node_of(x)
    return wrap(with_gradient(detach(node), node, lambda grad: grad * factor))
