"""The graph behind the loss of a real step, whose arithmetic may still be waiting."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from sampan.core.deferred.backward import (
    GraphFunction,
    origin_of,
    over_graph,
    reachable,
    sources_of,
)
from sampan.core.deferred.listing import Listing
from sampan.core.deferred.tape import current
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import node_of, wrap
from sampan.ir.node import Contents, Node, mode, next_serial
from sampan.ir.primitives.elementwise import COPY
from sampan.ir.primitives.views import detach
from sampan.training.totals import Totals


class LossGraph:
    """One batch's loss, with all that it was computed from. Its methods are those of `Totals`.

    It holds no tensor, so a flush runs no more of the model than something else needs.
    """

    def __init__(self, totals: Totals) -> None:
        self._totals = totals
        self._start = next_serial()
        self._recorded: set[Node] = set()  # eager nodes that keep their inputs for its sake
        self._origins: dict[int, tuple[Node, Contents]] = {}
        self._intact: list[Node] = []
        self.written: list[Node] = []  # by its forward pass, such as running statistics

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Within, neither eager code nor the reading of a value forgets how it was computed."""
        if mode.eager:
            with mode.using(recorded=self._recorded):
                yield
            return
        tape = current.tape
        outer, tape.origins = tape.origins, self._origins
        try:
            yield
        finally:
            tape.origins = outer

    def take(self, loss: Tensor) -> None:
        """Be the graph of `loss`, which has just been computed while `recording`."""
        self._loss = self._original(node_of(loss))
        current.tape.hold(self._loss)
        pending, seen = [self._loss.entry] if self._origins else [], set()
        while pending:  # calls that came after a read were given values
            if (entry := pending.pop()) is not None and entry not in seen:
                seen.add(entry)
                entry.inputs = list(map(self._original, entry.inputs))
                pending += [x.entry for x in entry.inputs]
        self._origins.clear()

    def own_and_fixed(self) -> tuple[list[Tensor], list[Tensor]]:
        tensors, count = self._apply(_OwnAndFixed(self._totals), [])
        return tensors[:count], tensors[count:]

    def early(self, of_whole: Sequence[Tensor] = ()) -> list[Tensor]:
        return self._apply(_Early(self._totals), list(map(node_of, of_whole)))[0]

    def of_whole(self, early: Sequence[Tensor], scale: Tensor) -> Tensor:
        given = list(map(node_of, (scale, *early)))
        # The new loss leaves the old one's graph at its totals. Naming the nodes behind those
        # lets a backward pass hand over at any of them, as it must at a custom rule.
        behind = () if mode.eager else Listing([self._loss]).referred()
        tracked = dict.fromkeys(x for x in behind if x.requires_grad)
        return self._apply(_OfWhole(self._totals, len(early)), [*given, *tracked])[0][0]

    def set_aside(self) -> None:
        """Other batches go forward before this one goes backward, and may write what it read."""
        if not mode.eager:
            self._intact = [x for x in Listing([self._loss]).referred() if not x.memory.overwritten]
            self.written = [x.node for x in current.tape.pending() if x.node.serial > self._start]

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """For the backward pass. A step's writes are only staged, so the old values are there."""
        overwritten = [x.memory for x in self._intact if x.memory.overwritten]
        for memory in overwritten:
            memory.overwritten = False
        try:
            with self.recording():
                yield
        finally:
            for memory in overwritten:
                memory.overwritten = True

    def close(self) -> None:
        """Otherwise a state that is carried on would hold every earlier step."""
        for node in self._recorded:
            node.inputs = ()
        self._recorded.clear()
        self._origins.clear()

    def _original(self, node: Node) -> Node:
        """The deferred node of which a flush has given `node` the value, or else `node`."""
        if node.entry is not None or node.memory.is_shared:
            return node
        if node.requires_grad:
            origin = origin_of(node)
        else:
            origin = self._origins.get(id(node.value), (node,))[0]
        is_same = origin.memory is node.memory and origin.requires_grad == node.requires_grad
        return origin if is_same else node

    def _apply(self, function: GraphFunction, others: list[Node]) -> tuple[list[Tensor], int]:
        inputs, is_at_hand = [self._loss, *others], mode.eager or mode.symbolic
        nodes, about = (
            function(inputs) if is_at_hand else over_graph(current.tape, function, inputs)
        )
        return list(map(wrap, nodes)), about  # type: ignore[return-value]


def first_uses(loss: Node) -> dict[int, int]:
    """By the id of each parameter, a serial that says when the forward pass first used it.

    Its gradient is finished when the backward pass gets there. Where the tape was cut is no matter.
    """
    uses: dict[int, int] = {}
    for node in reachable([loss]):
        for source in sources_of(node):
            if owner := source.attrs.get("owner"):
                key = id(owner())
                uses[key] = min(node.serial, uses.get(key, node.serial))
    return uses


@dataclass(frozen=True)
class _OwnAndFixed:
    totals: Totals

    def __call__(self, inputs: list[Node]) -> tuple[list[Node], int]:
        own = self.totals.own(inputs[0])
        return _values([*own, *self.totals.fixed(inputs[0])]), len(own)


@dataclass(frozen=True)
class _Early:
    totals: Totals

    def __call__(self, inputs: list[Node]) -> tuple[list[Node], None]:
        return _values(self.totals.early(self.totals.own(inputs[0], inputs[1:]))), None


@dataclass(frozen=True)
class _OfWhole:
    totals: Totals
    early: int

    def __call__(self, inputs: list[Node]) -> tuple[list[Node], None]:
        loss, scale, *others = inputs
        with mode.using(grad_enabled=True):
            return [COPY(self.totals.of_whole(loss, others[: self.early], scale))], None


def _values(nodes: Sequence[Node]) -> list[Node]:
    return [COPY(detach(x)) for x in nodes]
