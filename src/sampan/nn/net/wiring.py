"""Which layer feeds which, and so the order in which they run."""

from __future__ import annotations

import graphlib
import heapq
from collections.abc import Iterable, Sequence

from sampan.nn.net.description import Input, Layer
from sampan.untrusted import hint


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
