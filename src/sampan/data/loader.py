"""`Loader`: examples as padded batches of tensors."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np

from sampan.core.creation import tensor
from sampan.data.batching import DatasetBatches, Request, StreamBatches
from sampan.data.dataset import Dataset
from sampan.data.padding import Lengths
from sampan.data.prefetching import prefetched
from sampan.data.stream import Stream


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
