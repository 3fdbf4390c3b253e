"""Which examples share a batch, and which shard gets them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from sampan.data.padding import Array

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


def sharded(groups: Iterable[list[T]], index: int, count: int) -> Iterator[list[T]]:
    """One shard's part of each group. A group too small to go round joins the one before it."""
    if count == 1:
        yield from groups
        return
    held: list[T] = []
    for group in groups:
        if len(held) >= count and len(group) >= count:
            yield held[index::count]
            held = []
        held = held + group
    if len(held) >= count:
        yield held[index::count]
    elif held:
        raise ValueError(f"Loader: {len(held)} examples are too few for {count} shards")
