"""`DataLoader`: any examples, stacked into batches."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from sampan.core.creation import tensor
from sampan.core.draws import Generator
from sampan.core.functions import stack
from sampan.core.sampling import randperm
from sampan.core.tensor import Tensor
from sampan.utils.data.datasets import IterableDataset, examples_at, stacked_at


class DataLoader:
    """Batches of anything that has `__getitem__` and `__len__`, or of an `IterableDataset`.

    `sampler` is any iterable of positions. Shuffling draws from `generator`, or the global one.
    The caller's thread makes each batch, whatever `num_workers` and `pin_memory` are.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool | None = None,
        sampler: Iterable[int] | None = None,
        *,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        generator: Generator | None = None,
    ) -> None:
        if not isinstance(batch_size, int | np.integer) or batch_size < 1:
            raise ValueError(
                f"DataLoader: batch_size must be a positive integer, not {batch_size!r}"
            )
        if shuffle and sampler is not None:
            raise ValueError("DataLoader: give shuffle or a sampler, not both")
        if isinstance(dataset, IterableDataset) and (shuffle or sampler is not None):
            raise ValueError("DataLoader: an IterableDataset decides its own order")
        self.dataset = dataset
        self.batch_size = batch_size
        self.sampler = sampler
        self.collate_fn = collate_fn or default_collate
        self.drop_last = drop_last
        self._shuffle = shuffle
        self._generator = generator

    def __len__(self) -> int:
        count = len(self.dataset if self.sampler is None else self.sampler)  # type: ignore[arg-type]
        return count // self.batch_size if self.drop_last else -(-count // self.batch_size)

    def __iter__(self) -> Iterator[Any]:
        if isinstance(self.dataset, IterableDataset):
            return map(self.collate_fn, self._groups(self.dataset))
        return map(self._batch, self._groups(self._order()))

    def _order(self) -> Iterable[int]:
        if self.sampler is not None:
            return self.sampler
        if not self._shuffle:
            return range(len(self.dataset))
        order: list[int] = randperm(len(self.dataset), generator=self._generator).tolist()
        return order

    def _groups(self, items: Iterable[Any]) -> Iterator[list[Any]]:
        remaining = iter(items)
        while group := list(itertools.islice(remaining, self.batch_size)):
            if len(group) == self.batch_size or not self.drop_last:
                yield group

    def _batch(self, positions: list[int]) -> Any:
        if self.collate_fn is default_collate and (rows := stacked_at(self.dataset, positions)):
            return list(rows)
        return self.collate_fn(examples_at(self.dataset, positions))


def default_collate(batch: Sequence[Any]) -> Any:
    """Stack examples: tensors, arrays or numbers, or tuples, lists and dicts of them.

    Python floats become float64, and strings stay as they are.
    """
    first = batch[0]
    if isinstance(first, Tensor):
        return stack(batch)
    if isinstance(first, str | bytes):
        return batch
    if isinstance(first, np.ndarray | np.generic | int | float):
        return tensor(np.stack(batch))
    if isinstance(first, Mapping):
        return {key: default_collate([example[key] for example in batch]) for key in first}
    if not isinstance(first, Sequence):
        raise TypeError(f"DataLoader: cannot stack a {type(first).__name__}; give a collate_fn")
    if any(len(example) != len(first) for example in batch):
        raise ValueError("DataLoader: the examples differ in length; pad them in a collate_fn")
    parts = [default_collate(part) for part in zip(*batch, strict=True)]
    return type(first)(*parts) if hasattr(first, "_fields") else parts
