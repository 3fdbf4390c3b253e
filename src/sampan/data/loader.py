"""`Loader`: examples as padded batches of tensors."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from sampan.core.creation import tensor
from sampan.data.dataset import Dataset
from sampan.data.grouping import arranged, sharded
from sampan.data.padding import Array, Lengths, Packed
from sampan.data.prefetching import prefetched


class Loader:
    """Each pass gives tuples of CPU tensors, one for each entry of `fields`, batch first.

    `collate`, if given, takes the place of padding: from a batch's examples, as a `Dataset`, it
    makes a tuple of arrays.
    """

    def __init__(
        self,
        source: Dataset,
        fields: Sequence[str | Lengths],
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        bucket_by: str | Sequence[str] | None = None,
        padding: Mapping[str, float] | None = None,
        collate: Callable[[Dataset], Sequence[Any]] | None = None,
        shard: tuple[int, int] = (0, 1),
        prefetch: int = 2,
    ) -> None:
        self._source, self._fields, self._batch_size = source, fields, batch_size
        self._shuffle, self._seed, self._shard = shuffle, seed, shard
        self._collate, self._prefetch = collate, prefetch
        self._passes = 0
        keys = [bucket_by] if isinstance(bucket_by, str) else bucket_by or []
        self._lengths = [np.array([len(x) for x in source[name]]) for name in keys]
        names = [] if collate else [x.field if isinstance(x, Lengths) else x for x in fields]
        self._packed = {x: Packed(x, source[x], (padding or {}).get(x, 0)) for x in set(names)}

    def __len__(self) -> int:
        return len(self._groups(0))

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        groups = self._groups(self._passes)
        self._passes += 1

        def produce(cancelled: threading.Event) -> Generator[Sequence[Any], None, None]:
            return (self._arrays(np.array(group)) for group in groups)

        def tensors() -> Iterator[tuple[Any, ...]]:
            with closing(prefetched(produce, self._prefetch)) as batches:
                for batch in batches:
                    yield tuple(tensor(x) if isinstance(x, np.ndarray) else x for x in batch)

        return tensors()

    def order(self) -> list[int]:
        """The positions of the examples in the latest pass, or in the first if none has begun."""
        return [x for group in self._groups(max(self._passes - 1, 0)) for x in group]

    def state_dict(self) -> dict[str, int]:
        return {"passes": self._passes}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._passes = state["passes"]

    def _groups(self, number: int) -> list[list[int]]:
        rng = np.random.default_rng([self._seed, number]) if self._shuffle else None
        order = arranged(len(self._source), self._lengths, rng).tolist()
        size = self._batch_size * self._shard[1]
        groups = list(sharded((order[x : x + size] for x in range(0, len(order), size)), *self._shard))
        if rng is not None and self._lengths:
            rng.shuffle(groups)
        return groups

    def _arrays(self, positions: Array) -> Sequence[Any]:
        if self._collate:
            return self._collate(self._source[positions])
        return [
            self._packed[x.field].lengths(positions, x.depth)
            if isinstance(x, Lengths)
            else self._packed[x].padded(positions)
            for x in self._fields
        ]
