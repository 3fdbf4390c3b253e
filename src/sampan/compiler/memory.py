"""The memory plan: one arena, in which buffers that are never alive together share space."""

from __future__ import annotations

import bisect
import itertools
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
    lengths = {}
    for buffer in alive:
        length = evaluate(buffer.size, sizes) * buffer.dtype.itemsize
        lengths[buffer] = -(-length // ALIGNMENT) * ALIGNMENT + _GAP
    offsets = {}
    placed: list[tuple[int, int, int, int]] = []  # start, end, first and last, by start
    for buffer in sorted(alive, key=lengths.__getitem__, reverse=True):
        (first, last), length = alive[buffer], lengths[buffer]
        offset = 0
        for start, end, other_first, other_last in placed:
            if other_first <= last and first <= other_last:
                if offset + length <= start:
                    break
                offset = max(offset, end)
                if offset % piece + length > piece:
                    offset += -offset % piece
        offsets[buffer] = offset
        bisect.insort(placed, (offset, offset + length, first, last))
    return ArenaPlan(offsets, max((end for _, end, _, _ in placed), default=0))
