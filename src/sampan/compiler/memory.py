"""The memory plan: one arena, in which buffers that are never alive together share space."""

from __future__ import annotations

import bisect
import itertools
import operator
from collections import defaultdict
from typing import NamedTuple

from sampan.compiler.expressions import Buffer
from sampan.compiler.program import Repeat, Step, walk
from sampan.ir.sizes import Bindings, evaluate

ALIGNMENT = 64
# Tensors' sizes are often multiples of 4 KB. Without a gap, a kernel's streams would all fall into
# the same few sets of the first-level cache.
_GAP = 5 * ALIGNMENT


class Lifetime(NamedTuple):
    first: int
    last: int


class ArenaPlan(NamedTuple):
    offsets: dict[Buffer, int]  # in bytes
    size: int


def lifetimes(steps: list[Step]) -> dict[Buffer, Lifetime]:
    """When each buffer of the arena is in use. What a loop takes from outside lasts all of it.

    So does all that it uses if threads take its rows, since they may be at different steps.
    """
    found: dict[Buffer, Lifetime] = {}
    clock = itertools.count()

    def visit(step: Step) -> None:
        start = next(clock)
        for inner in step.body if isinstance(step, Repeat) else ():
            visit(inner)
        end = next(clock)
        users = walk([step]) if isinstance(step, Repeat) and step.rows else [step]
        for root in (buffer.root for user in users for buffer in (*user.reads, *user.writes)):
            if not root.external:
                found[root] = Lifetime(
                    min(found[root].first, start) if root in found else start, end
                )

    for step in steps:
        visit(step)
    return found


def plan_arena(alive: dict[Buffer, Lifetime], sizes: Bindings, piece: int = 1 << 62) -> ArenaPlan:
    """Place the largest buffers first, each at the lowest offset that is free all its life.

    Where one allocation cannot hold the arena, it comes in pieces, and no buffer lies across two.
    """
    counts = {size: evaluate(size, sizes) for size in {buffer.size for buffer in alive}}
    lengths = {}
    for buffer in alive:
        length = counts[buffer.size] * buffer.dtype.itemsize
        lengths[buffer] = -(-length // ALIGNMENT) * ALIGNMENT + _GAP
    occupancy = _Occupancy(max((last for _, last in alive.values()), default=0))
    offsets = {
        buffer: occupancy.place(alive[buffer], lengths[buffer], piece)
        for buffer in sorted(alive, key=lengths.__getitem__, reverse=True)
    }
    return ArenaPlan(offsets, max((offsets[x] + lengths[x] for x in alive), default=0))


class ArenaPlanner:
    """A plan serves smaller sizes too, which costs nothing where the arena never shrinks."""

    def __init__(self, steps: list[Step]) -> None:
        self._alive = lifetimes(steps)
        self._sizes = list({buffer.size for buffer in self._alive})
        self._latest: tuple[list[int], ArenaPlan] | None = None

    def plan(self, sizes: Bindings) -> ArenaPlan:
        counts, latest = [evaluate(size, sizes) for size in self._sizes], self._latest
        if latest is None or any(map(operator.gt, counts, latest[0])):
            latest = self._latest = counts, plan_arena(self._alive, sizes)
        return latest[1]


class _Occupancy:
    """The bytes that are taken at each time, as a segment tree: node `n` covers the times of nodes
    `2n` and `2n + 1`. A set of bytes is the sorted starts and ends of its runs.
    """

    def __init__(self, last_time: int) -> None:
        self._leaves = 1 << last_time.bit_length()
        self._throughout: dict[int, list[int]] = defaultdict(list)  # taken for a whole node
        self._within: dict[int, list[int]] = defaultdict(list)  # for it, or for any below it

    def place(self, lifetime: Lifetime, length: int, piece: int) -> int:
        covering, above = self._nodes(lifetime)
        taken = [runs for node in covering if (runs := self._within.get(node))]
        taken += [runs for node in above if (runs := self._throughout.get(node))]
        offset, tried = 0, -1
        while offset != tried:
            tried = offset
            for runs in taken:
                while True:
                    end = bisect.bisect(runs, offset) | 1  # of the first run that ends later
                    if end > len(runs) or offset + length <= runs[end - 1]:
                        break
                    offset = runs[end]
            if offset % piece + length > piece:
                offset += -offset % piece
        for node in covering:
            _add_run(self._throughout[node], offset, offset + length)
        for node in (*covering, *above):
            _add_run(self._within[node], offset, offset + length)
        return offset

    def _nodes(self, lifetime: Lifetime) -> tuple[list[int], list[int]]:
        """The fewest nodes that make up a lifetime, and all that are above them."""
        covering, above = [], set()
        start, end = lifetime.first + self._leaves, lifetime.last + 1 + self._leaves
        while start < end:
            if start & 1:
                covering.append(start)
            if end & 1:
                covering.append(end - 1)
            start, end = (start + 1) >> 1, end >> 1
        for node in covering:
            while (node := node >> 1) and node not in above:
                above.add(node)
        return covering, sorted(above)


def _add_run(runs: list[int], start: int, end: int) -> None:
    first, last = bisect.bisect_left(runs, start), bisect.bisect(runs, end)
    runs[first:last] = (start, end)[first & 1 : 2 - (last & 1)]
