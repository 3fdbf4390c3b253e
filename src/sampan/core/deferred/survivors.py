"""Graphs that have run, and that a backward pass may yet need.

They keep no intermediate values, only what they read, and that pass runs them again. So a value
that is about to be overwritten in place is first copied for the graphs that still need it.
"""

from __future__ import annotations

import weakref
from collections.abc import Container, Hashable, Iterable, Sequence

from sampan.core.deferred.entries import Entry, is_released
from sampan.ir.node import Memory, Node
from sampan.ir.primitives.views import CUSTOM


class Survivors:
    """The nodes of one flush that still await a backward pass."""

    def __init__(self, nodes: Sequence[Node], cut: Hashable, computed: Container[Node]) -> None:
        """The `computed` nodes are about to get their values."""
        self.cut = cut  # where the tape ended
        self.foreseen: tuple[weakref.ref[Node], dict[Node, object]] | None = None
        self._nodes = list(map(weakref.ref, nodes))
        self._reads: dict[Memory, list[weakref.ref[Node]]] = {}
        entries, known = behind(nodes, computed)
        for entry in entries:
            entry.survivors += (self,)
        for node in known:
            self._reads.setdefault(node.memory, []).append(weakref.ref(node))
        for memory in self._reads:
            if memory.readers is None:
                memory.readers = weakref.WeakSet()
            memory.readers.add(self)
            memory.is_read = not memory.is_shared
        memories = [*self._reads, *(node.memory for node in nodes)]
        self._unwritten = [memory for memory in memories if not memory.overwritten]

    def is_intact(self) -> bool:
        """Whether nothing that the graph read or made has been written to since it ran."""
        return not any(memory.overwritten for memory in self._unwritten)

    def position_of(self, node: Node) -> int | None:
        return next((n for n, x in enumerate(self._nodes) if x() is node), None)

    def is_needed(self) -> bool:
        return any((node := x()) is not None and not is_released(node) for x in self._nodes)

    def reads(self, memory: Memory) -> list[Node]:
        nodes = (x() for x in self._reads[memory]) if self.is_needed() else ()
        return [node for node in nodes if node is not None]


def behind(nodes: Iterable[Node], computed: Container[Node] = ()) -> tuple[set[Entry], set[Node]]:
    """The entries and the known nodes that it takes to compute and differentiate `nodes`."""
    entries: set[Entry] = set()
    known: set[Node] = set()
    customs: set[Node] = set()
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node.op is CUSTOM and node not in customs:  # its rule reads its other inputs
            customs.add(node)
            pending += node.inputs
        if node.entry is None or node in computed:
            known.add(node)
        elif node.entry not in entries:
            entries.add(node.entry)
            pending += node.entry.inputs
    return entries, known


def release_dependents(nodes: Sequence[Node]) -> list[Entry]:
    """No backward pass can start from what depends on a graph that one has used up."""
    found = []
    for entry in sorted(behind(nodes)[0], key=lambda entry: entry.serial):
        is_live = entry.is_differentiable and not entry.released
        if is_live and any(x.requires_grad and is_released(x) for x in entry.inputs):
            entry.released = True
            found.append(entry)
    return found


def give_copies(nodes: Iterable[Node]) -> None:
    """Make known nodes independent of the memory that they are on."""
    copies: dict[int, tuple[object, object]] = {}
    for node in nodes:
        if (value := node.value) is not None:
            if id(value) not in copies:
                copies[id(value)] = value, value.copy()
            node.value = copies[id(value)][1]
