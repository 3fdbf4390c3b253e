"""Puts as much work as it can between each external call's start and its wait."""

from __future__ import annotations

import heapq
from collections import defaultdict
from dataclasses import replace

from sampan.compiler.expressions import Buffer
from sampan.compiler.program import CALLS, Repeat, Step, Wait


def overlap_calls(steps: list[Step]) -> list[Step]:
    """What the next start needs runs first, and a wait runs only when nothing as urgent can.

    As in fusion, only a read after a write orders two steps, so this precedes all reuse of memory.
    """
    if not any(CALLS in step.writes for step in steps):
        return steps
    steps = [replace(x, body=overlap_calls(x.body)) if isinstance(x, Repeat) else x for x in steps]
    needs = _needs(steps)
    deadlines = [len(steps)] * len(steps)  # the position of the first start that needs each step
    followers: list[list[int]] = [[] for _ in steps]
    for position, step in reversed(list(enumerate(steps))):
        if CALLS in step.writes and not isinstance(step, Wait):
            deadlines[position] = position
        for needed in needs[position]:
            deadlines[needed] = min(deadlines[needed], deadlines[position])
            followers[needed].append(position)

    ranks = [(deadlines[n], isinstance(step, Wait), n) for n, step in enumerate(steps)]
    ready = sorted(rank for rank, needed in zip(ranks, needs, strict=True) if not needed)
    ordered = []
    while ready:
        *_, position = heapq.heappop(ready)
        ordered.append(steps[position])
        for follower in followers[position]:
            needs[follower].remove(position)
            if not needs[follower]:
                heapq.heappush(ready, ranks[follower])
    return ordered


def _needs(steps: list[Step]) -> list[set[int]]:
    """The positions that must run before each step. A wait overtakes nothing: work that a start
    has overtaken, such as a weight's gradient, then fills the time until that start's own wait.
    """
    writers: dict[Buffer, list[int]] = defaultdict(list)
    needs = []
    last_wait = 0
    for position, step in enumerate(steps):
        needs.append({writer for buffer in step.reads for writer in writers[buffer]})
        if isinstance(step, Wait):
            needs[-1].update(range(last_wait, position))
            last_wait = position
        for buffer in step.writes:
            writers[buffer].append(position)
    return needs
