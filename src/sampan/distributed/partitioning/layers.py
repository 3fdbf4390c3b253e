"""Which layers are split by their features, and how each rank computes its own."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

from sampan.core.context import context
from sampan.core.tensor import Tensor
from sampan.core.trees import map_tensors
from sampan.distributed.collectives import replicated
from sampan.distributed.group import Group
from sampan.distributed.partitioning.cuts import Cut
from sampan.nn import Embedding, EmbeddingBag, FeedForwardNet, Linear, Module, Parameter
from sampan.nn.convolution import _Filters, _TransposedFilters
from sampan.nn.module import is_overridden

_FORWARDS = [x.forward for x in (Linear, _Filters, _TransposedFilters, Embedding, EmbeddingBag)]


class Cuts(NamedTuple):
    """Of a layer's tensors."""

    parameters: dict[Tensor, Cut]
    output: Cut
    input: Cut | None = None  # only a grouped convolution can do with a part of its input


def marked_layers(model: Module) -> list[Module]:
    """Those that a `FeedForwardNet` in the model gives a `partition_dim` of 1."""
    nets = [x for x in model.modules() if isinstance(x, FeedForwardNet)]
    return [net[x.name] for net in nets for x in net._wiring.layers if x.partition_dim == 1]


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
        if cuts.input and isinstance(self._own, _Filters):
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


def _submodule(model: Module, name: str) -> Module:
    try:
        return model.get_submodule(name)
    except AttributeError as error:
        raise ValueError(f"partition: {error}") from None


def _weights(layer: Module) -> dict[str, Tensor]:
    return {name: x for name, x in layer._own_tensors() if name in ("weight", "bias")}


def _cuts_of(layer: Module, group: Group) -> Cuts | None:
    """None unless the layer computes as a built-in one, and is wide enough."""
    weights = _weights(layer)
    is_built_in = getattr(getattr(layer, "forward", None), "__func__", None) in _FORWARDS
    if isinstance(layer, _Filters) and is_overridden(layer._conv_forward):
        return None
    if not is_built_in or any(type(x) is not Parameter for x in weights.values()):
        return None
    weight_axis, output_axis, grouped_inputs = 0 if isinstance(layer, Linear) else 1, -1, 0
    units = features = weights["weight"].shape[weight_axis]  # a unit is not divided further
    if isinstance(layer, _Filters):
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
