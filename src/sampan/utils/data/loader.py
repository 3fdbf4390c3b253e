"""PyTorch's `DataLoader`."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from sampan.core.draws import Generator
from sampan.core.random import randint
from sampan.utils.data.collation import default_collate, default_convert
from sampan.utils.data.datasets import IterableDataset, examples_at, is_rows, stacked_at
from sampan.utils.data.samplers import (
    BatchSampler,
    RandomSampler,
    SequentialSampler,
    require_positive,
)
from sampan.utils.data.workers import WorkerPool

T = TypeVar("T", covariant=True)

# The samplers are made from these, so a later change would go unheeded.
_FIXED = ("batch_sampler", "batch_size", "dataset", "drop_last", "persistent_workers", "sampler")


class DataLoader(Generic[T]):
    """Batches of anything that has `__getitem__` and `__len__`, or of an `IterableDataset`.

    `sampler` is any iterable of positions. Shuffling draws from `generator`, or the global one.
    `num_workers` processes each make up to `prefetch_factor` batches ahead. Batches always come in
    order, and `pin_memory` changes nothing.
    """

    _is_built = False

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        is_iterable, has_order = isinstance(dataset, IterableDataset), sampler is not None
        if num_workers < 0 or timeout < 0:
            raise ValueError("DataLoader: num_workers and timeout cannot be negative")
        if prefetch_factor is not None:
            require_positive("DataLoader: prefetch_factor", prefetch_factor)
        if shuffle and has_order:
            raise ValueError("DataLoader: give shuffle or a sampler, not both")
        if is_iterable and (shuffle or has_order or batch_sampler is not None):
            raise ValueError("DataLoader: an IterableDataset decides its own order")
        if batch_sampler is not None and (batch_size != 1 or shuffle or has_order or drop_last):
            raise ValueError(
                "DataLoader: a batch_sampler takes the place of batch_size, shuffle, sampler "
                "and drop_last"
            )
        if batch_size is None and drop_last:
            raise ValueError("DataLoader: drop_last needs a batch_size")
        if shuffle:
            sampler = RandomSampler(dataset, generator=generator)
        elif sampler is None:
            sampler = () if is_iterable else SequentialSampler(dataset)
        if batch_sampler is not None:
            batch_size = None
        elif batch_size is not None:
            batch_sampler = BatchSampler(sampler, batch_size, drop_last)
        if collate_fn is None:
            collate_fn = default_convert if batch_sampler is None else default_collate
        self.dataset = dataset
        self.batch_size = batch_size
        self.sampler = sampler
        self.batch_sampler = batch_sampler
        self.num_workers = num_workers
        self.collate_fn = collate_fn
        self.pin_memory, self.pin_memory_device = pin_memory, pin_memory_device
        self.drop_last = drop_last
        self.timeout = timeout
        self.worker_init_fn = worker_init_fn
        self.multiprocessing_context = multiprocessing_context
        self.generator = generator
        self.prefetch_factor = prefetch_factor or (2 if num_workers else None)
        self.persistent_workers = persistent_workers
        self.in_order = in_order
        self._pool: WorkerPool | None = None
        self._is_built = True

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_built and name in _FIXED:
            raise ValueError(f"DataLoader: {name} cannot change; make another loader")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pool": None}

    def __len__(self) -> int:
        if not isinstance(self.dataset, IterableDataset):
            return len(self._requests())  # type: ignore[arg-type]
        return len(BatchSampler(self.dataset, self.batch_size or 1, self.drop_last))

    def __iter__(self) -> Iterator[Any]:
        fetcher = _Fetcher(self)
        # Rows of tensors are taken in less time than a worker would need to hand them over.
        is_trivial = fetcher.takes_rows and self.worker_init_fn is None
        if not self.num_workers or is_trivial or os.name != "posix":
            return _Pass(fetcher.batches(self._requests()), self.__len__)
        pool = self._pool
        if pool is None or pool.is_closed:
            pool = WorkerPool(
                fetcher,
                count=self.num_workers,
                ahead=self.prefetch_factor or 2,
                seed=randint(2**62, (), generator=self.generator).item(),
                timeout=self.timeout,
                initialise=self.worker_init_fn,
                context=self.multiprocessing_context,
                is_persistent=self.persistent_workers,
            )
            self._pool = pool if self.persistent_workers else None
        pool.start_pass(self._requests())
        return _Pass(pool, self.__len__)

    def _requests(self) -> Iterable[Any]:
        """For each batch, what to take from the dataset."""
        if isinstance(self.dataset, IterableDataset):
            return itertools.repeat(None)
        return self.sampler if self.batch_sampler is None else self.batch_sampler


class _Fetcher:
    """The part of a loader that makes batches, which is all that a worker is given."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset = loader.dataset
        self._collate = loader.collate_fn
        self._is_batched = loader.batch_sampler is not None
        self._batch_size, self._drop_last = loader.batch_size, loader.drop_last
        self.takes_rows = (
            self._is_batched and self._collate is default_collate and is_rows(self.dataset)
        )

    def batches(self, requests: Iterable[Any]) -> Iterator[Any]:
        """One for each request, while the dataset lasts. After an error it can go on."""
        if not isinstance(self.dataset, IterableDataset):
            return map(self._batch, requests)
        if self._batch_size is None:
            return map(self._collate, self.dataset)
        return map(self._collate, BatchSampler(self.dataset, self._batch_size, self._drop_last))

    def _batch(self, request: Any) -> Any:
        if not self._is_batched:
            return self._collate(self.dataset[request])
        if self.takes_rows and (rows := stacked_at(self.dataset, request)):
            return list(rows)
        return self._collate(examples_at(self.dataset, request))


class _Pass:
    """An iterator with a length, which progress bars ask for."""

    def __init__(self, batches: Iterator[Any], length: Callable[[], int]) -> None:
        self._batches, self._length = batches, length

    def __iter__(self) -> _Pass:
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    def __len__(self) -> int:
        return self._length()
