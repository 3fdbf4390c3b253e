"""`Loader`: examples as padded batches of tensors.

A pass over a dataset or a stream is a series of groups of examples. A thread turns each group into
arrays, a few ahead of their use.
"""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np

from sampan.core.jit.compile import repeatable
from sampan.core.tensor.creation import tensor
from sampan.data.batches import Lengths, Packed, arranged, pooled, sharded, weighed
from sampan.data.dataset import Dataset
from sampan.data.providers import Sample, Stream
from sampan.ir.node import Array

T = TypeVar("T")

_BATCHES_SORTED_TOGETHER = 50  # of a stream; a dataset is sorted whole
_POLL_SECONDS = 0.2  # on Windows, Ctrl-C does not interrupt an endless wait
_GRACE_SECONDS = 2.0  # for a worker that is stuck in the user's code, as in a read from a pipe


class Loader:
    """Each pass gives tuples of CPU tensors, one for each entry of `fields`, batch first.

    Sequences are padded with 0, or as `padding` says. Instead, `collate` may make a tuple of arrays
    from a `Dataset` of a batch's examples. `bucket_by` names the fields whose lengths should be
    alike in a batch. `shuffle` is by default off for a dataset, and as its provider says for a
    stream; the order depends only on `seed` and the number of the pass.

    `shard=(index, count)` takes a share of the batches, equally many in each shard. A thread makes
    up to `prefetch` batches ahead.
    """

    def __init__(
        self,
        source: Dataset | Stream,
        fields: Iterable[str | Lengths],
        batch_size: int,
        *,
        shuffle: bool | None = None,
        seed: int = 0,
        bucket_by: str | Sequence[str] | None = None,
        padding: Mapping[str, float] | None = None,
        collate: Callable[[Dataset], Sequence[Any]] | None = None,
        shard: tuple[int, int] = (0, 1),
        prefetch: int = 2,
    ) -> None:
        if not isinstance(source, Dataset | Stream):
            raise TypeError(
                "Loader: the source must be a Dataset, or a provider called with its files, "
                f"not a {type(source).__name__}"
            )
        if shuffle is None:
            shuffle = isinstance(source, Stream) and bool(source.options.should_shuffle)
        request = Request(
            _listed(fields),
            batch_size,
            shuffle,
            seed,
            _listed(bucket_by or ()),
            padding or {},
            collate,
            shard,
        )
        _check(request, prefetch, source)
        self._batches: DatasetBatches | StreamBatches = (
            DatasetBatches(source, request)
            if isinstance(source, Dataset)
            else StreamBatches(source, request)
        )
        self._prefetch = prefetch
        self._passes = 0  # that have begun

    def __bool__(self) -> bool:
        return isinstance(self._batches, StreamBatches) or len(self) > 0

    def __len__(self) -> int:
        return len(self._planned("length"))

    def __iter__(self) -> Generator[tuple[Any, ...], None, None]:
        return self.iter_from(0)

    def iter_from(self, start: int) -> Generator[tuple[Any, ...], None, None]:
        """The next pass without its first `start` batches, which are never collated."""
        number, batches = self._passes, self._batches
        self._passes += 1

        def produce(cancelled: threading.Event) -> Generator[Sequence[Any], None, None]:
            group: Any
            for group in islice(batches.groups(number, cancelled), start, None):
                yield batches.arrays(group)

        return _as_tensors(prefetched(produce, self._prefetch))

    def order(self) -> list[int]:
        """The positions of the examples in the latest pass, or in the first if none has begun."""
        return [position for group in self._planned("order") for position in group]

    def state_dict(self) -> dict[str, int]:
        """With the number of batches taken, for `iter_from`, this finds any place again."""
        return {"passes": self._passes}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Make the next pass the one that followed `state_dict`."""
        self._passes = state["passes"]

    def _planned(self, wanted: str) -> list[list[int]]:
        if isinstance(self._batches, StreamBatches):
            raise TypeError(f"Loader: a stream has no {wanted} until it is read")
        return self._batches.groups(max(self._passes - 1, 0))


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


def prefetched(
    produce: Callable[[threading.Event], Generator[T, None, None]], ahead: int
) -> Generator[T, None, None]:
    """The items of `produce(cancelled)`, with at most `ahead` made before they are asked for.

    What the producer raises is raised here, after the items before it. Closing or dropping this
    generator ends the thread; a producer that is slow between items should watch `cancelled`.
    """
    cancelled = threading.Event()
    items = produce(cancelled)
    if not ahead:
        yield from items
        return
    ready: queue.SimpleQueue[Any] = queue.SimpleQueue()
    room: queue.SimpleQueue[None] = queue.SimpleQueue()  # as a Semaphore, but in C
    for _ in range(ahead - 1):
        room.put(None)

    def work() -> None:
        try:
            with closing(items), repeatable():  # or a resumed run could get other last bits
                for item in items:
                    ready.put(item)
                    room.get()
                    if cancelled.is_set():
                        break
        except BaseException as error:
            ready.put(_End(error))
        else:
            ready.put(_End(None))

    worker = threading.Thread(target=work, name="sampan-loader", daemon=True)
    try:
        worker.start()
        while not isinstance(item := _next_of(ready, worker), _End):
            room.put(None)
            yield item
        if isinstance(item.error, SystemExit):  # or a run would end as if it had succeeded
            raise RuntimeError(f"the loader's worker called exit({item.error})") from item.error
        if item.error:
            raise item.error
    finally:
        cancelled.set()
        room.put(None)
        if worker.is_alive() and worker is not threading.current_thread():  # which may collect us
            worker.join(_GRACE_SECONDS)


class _End(NamedTuple):
    error: BaseException | None


def _next_of(ready: queue.SimpleQueue[Any], worker: threading.Thread) -> Any:
    while True:
        try:
            return ready.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            if not worker.is_alive() and ready.empty():
                raise RuntimeError(
                    "the loader's worker is gone; a pass that began before a fork cannot go on "
                    "in the child"
                ) from None


def _as_tensors(
    batches: Generator[Sequence[Any], None, None],
) -> Generator[tuple[Any, ...], None, None]:
    """On the caller's thread, so that the worker needs nothing but NumPy."""
    with closing(batches):
        for batch in batches:
            if not isinstance(batch, tuple | list):
                raise TypeError(f"Loader: collate must return a tuple, not {type(batch).__name__}")
            yield tuple(tensor(x) if isinstance(x, np.ndarray) else x for x in batch)


def _listed(entries: Any) -> list[Any]:
    return [entries] if isinstance(entries, str | Lengths) else list(entries)


def _lengths(name: str, values: Sequence[Any]) -> Array:
    try:
        return np.fromiter(map(len, values), np.int64, len(values))
    except TypeError:
        raise ValueError(f"Loader: bucket_by needs sequences, which {name!r} are not") from None


def _check(request: Request, prefetch: int, source: Dataset | Stream) -> None:
    index, count = request.shard
    for name, value, least in [
        ("batch_size", request.batch_size, 1),
        ("seed", request.seed, 0),
        ("prefetch", prefetch, 0),
        ("the shard's index", index, 0),
        ("the number of shards", count, index + 1),
    ]:
        if not isinstance(value, int | np.integer) or value < least:
            raise ValueError(f"Loader: {name} must be a whole number from {least}, not {value!r}")
    names = source.names if isinstance(source, Dataset) else list(source._form.specimens())
    for name in [*request.columns, *request.bucket_by, *request.padding]:
        if name not in names:
            raise ValueError(f"Loader: there is no field {name!r}; there are: {', '.join(names)}")
    if request.collate and request.padding:
        raise ValueError("Loader: padding has no effect with collate, which must pad for itself")
    if not request.fields and not request.collate:
        raise ValueError("Loader: name the fields of a batch, or give collate")
