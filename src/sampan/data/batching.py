"""A pass over a dataset or a stream as groups of examples, and a group as arrays."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from operator import attrgetter
from typing import Any

import numpy as np

from sampan.data.dataset import Dataset
from sampan.data.grouping import arranged, pooled, sharded, weighed
from sampan.data.padding import Lengths, Packed
from sampan.data.stream import Sample, Stream
from sampan.ir.node import Array

_BATCHES_SORTED_TOGETHER = 50  # of a stream; a dataset is sorted whole


@dataclass(frozen=True)
class Request:
    """The arguments of a `Loader`."""

    fields: Sequence[str | Lengths]
    batch_size: int
    shuffle: bool
    seed: int
    bucket_by: Sequence[str]
    padding: Mapping[str, float]
    collate: Callable[[Dataset], Sequence[Any]] | None
    shard: tuple[int, int]

    @property
    def columns(self) -> list[str]:
        """Those that `fields` are made from."""
        return list(dict.fromkeys(x.field if isinstance(x, Lengths) else x for x in self.fields))

    def rng(self, number: int) -> np.random.Generator | None:
        """For pass `number`, if it is shuffled."""
        seed = np.random.SeedSequence(self.seed, spawn_key=(number,))
        return np.random.default_rng(seed) if self.shuffle else None

    def pack(self, values_of: Callable[[str], Sequence[Any]]) -> dict[str, Packed]:
        return {x: Packed(x, values_of(x), self.padding.get(x, 0)) for x in self.columns}

    def arrays(self, packed: Mapping[str, Packed], positions: Array) -> list[Array]:
        return [
            packed[x.field].lengths(positions, x.depth)
            if isinstance(x, Lengths)
            else packed[x].padded(positions)
            for x in self.fields
        ]


class DatasetBatches:
    """A group is the positions of its examples."""

    def __init__(self, dataset: Dataset, request: Request) -> None:
        self._dataset, self._request = dataset, request
        self._lengths = [_lengths(name, dataset[name]) for name in request.bucket_by]
        self._packed = {} if request.collate else request.pack(dataset.__getitem__)

    def groups(self, number: int, cancelled: threading.Event | None = None) -> list[list[int]]:
        rng, size = self._request.rng(number), self._request.batch_size
        order = arranged(len(self._dataset), self._lengths, rng).tolist()
        runs = (order[start : start + size] for start in range(0, len(order), size))
        groups = list(sharded(runs, *self._request.shard))
        if rng is not None and self._lengths:
            rng.shuffle(groups)  # alike in all shards, whose steps then take about equally long
        return groups

    def arrays(self, group: list[int]) -> Sequence[Any]:
        if self._request.collate:
            return self._request.collate(self._dataset[group])
        return self._request.arrays(self._packed, np.array(group))


class StreamBatches:
    """A group is its samples."""

    def __init__(self, stream: Stream, request: Request) -> None:
        self._stream, self._request = stream, request
        self._specimens = stream._form.specimens()
        self._columns = {name: position for position, name in enumerate(self._specimens)}

    def groups(self, number: int, cancelled: threading.Event) -> Iterator[list[Sample]]:
        stream, request = self._stream, self._request
        rng = request.rng(number)
        files = arranged(len(stream.files), (), rng).tolist()
        samples: Iterable[Sample] = stream._samples(files, request.seed, number, cancelled)
        if rng is not None:
            samples = pooled(samples, *stream.options.pool, rng)
        groups = self._weighed(samples)
        return sharded(self._bucketed(groups, rng) if request.bucket_by else groups, *request.shard)

    def arrays(self, group: list[Sample]) -> Sequence[Any]:
        if self._request.collate:
            examples = Dataset({name: self._column(group, name) for name in self._columns})
            return self._request.collate(examples)
        # The specimen settles the type and the depth, even if every sequence here is empty.
        packed = self._request.pack(
            lambda name: [*self._column(group, name), self._specimens[name]]
        )
        return self._request.arrays(packed, np.arange(len(group)))

    def _column(self, samples: list[Sample], name: str) -> list[Any]:
        position = self._columns[name]
        return [sample.values[position] for sample in samples]

    def _weighed(self, samples: Iterable[Sample]) -> Iterator[list[Sample]]:
        may_exceed = self._stream.options.can_over_batch_size
        return weighed(samples, attrgetter("weight"), self._request.batch_size, may_exceed)

    def _bucketed(
        self, groups: Iterator[list[Sample]], rng: np.random.Generator | None
    ) -> Iterator[list[Sample]]:
        while samples := list(chain.from_iterable(islice(groups, _BATCHES_SORTED_TOGETHER))):
            lengths = [_lengths(x, self._column(samples, x)) for x in self._request.bucket_by]
            order = arranged(len(samples), lengths, rng).tolist()
            regrouped = list(self._weighed(map(samples.__getitem__, order)))
            if rng is not None:
                rng.shuffle(regrouped)
            yield from regrouped


def _lengths(name: str, values: Sequence[Any]) -> Array:
    try:
        return np.fromiter(map(len, values), np.int64, len(values))
    except TypeError:
        raise ValueError(f"Loader: bucket_by needs sequences, which {name!r} are not") from None
