"""Which examples share a batch, and which shard gets them."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from sampan.ir.node import Array

T = TypeVar("T")

# Lengths are blurred by this share before sorting, so that long examples, which seldom tie, still
# meet other neighbours in each pass.
_BLUR = 0.05


def arranged(count: int, lengths: Sequence[Array], rng: np.random.Generator | None) -> Array:
    """Positions in order of `lengths`, the first foremost. Ties are shuffled if there is `rng`."""
    order = np.arange(count) if rng is None else rng.permutation(count)
    if not lengths:
        return order
    keys = [each[order] for each in lengths]
    if rng is not None:
        keys[0] = np.rint(keys[0] * rng.uniform(1 - _BLUR, 1 + _BLUR, count))
    return order[np.lexsort(keys[::-1])]


def pooled(items: Iterable[T], least: float, most: float, rng: np.random.Generator) -> Iterator[T]:
    """Shuffled within a pool that gives its first item when it holds `least`.

    From then on it takes two items for each that it gives, until it holds `most`.
    """
    draw = random.Random(rng.bytes(16)).random  # a tenth of the cost of NumPy's, one at a time
    pool: list[T] = []

    def taken() -> T:
        position = int(draw() * len(pool))
        pool[position], pool[-1] = pool[-1], pool[position]
        return pool.pop()

    for item in items:
        pool.append(item)
        if len(pool) >= least:
            yield taken()
            least = min(least + 1, most)
    while pool:
        yield taken()


def weighed(
    items: Iterable[T], weigh: Callable[[T], float], size: int, may_exceed: bool
) -> Iterator[list[T]]:
    """Runs of items that weigh `size`. One that would cross it ends its run, or begins the next."""
    group: list[T] = []
    total = 0.0
    for item in items:
        weight = weigh(item)
        if not may_exceed and total + weight > size:
            if weight > size:
                raise ValueError(
                    f"one sample weighs {weight:g}, more than the batch size of {size}; raise "
                    "that, or allow can_over_batch_size"
                )
            yield group
            group, total = [], 0.0
        group.append(item)
        total += weight
        if total >= size:
            yield group
            group, total = [], 0.0
    if group:
        yield group


def sharded(groups: Iterable[list[T]], index: int, count: int) -> Iterator[list[T]]:
    """Deal the groups in turn, and give shard `index` its own.

    The last ones are halved until every shard has as many, or joined if they are too small for it.
    """
    if count == 1:
        yield from groups
        return
    held: list[list[T]] = []
    for group in groups:
        held.append(group)
        if len(held) == 2 * count:  # a round stays in hand, in case the last one needs its items
            yield held[index]
            del held[:count]
    items = sum(map(len, held))
    wanted = count * min(math.ceil(len(held) / count), items // count)
    if held and not wanted:
        raise ValueError(f"Loader: {items} examples are too few for {count} shards")
    while len(held) < wanted:
        position, group = max(enumerate(held), key=lambda entry: len(entry[1]))
        held[position : position + 1] = group[: len(group) // 2], group[len(group) // 2 :]
    for position, group in enumerate(held[wanted:]):
        held[position] = held[position] + group
    yield from held[index:wanted:count]
