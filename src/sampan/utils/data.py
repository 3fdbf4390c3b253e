"""PyTorch's datasets and loader, for programs that are ported from it."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from sampan.core.draws import Generator
from sampan.core.functions import stack
from sampan.core.random import randperm
from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import tensor

__all__ = [
    "DataLoader",
    "Dataset",
    "IterableDataset",
    "Subset",
    "TensorDataset",
    "default_collate",
    "random_split",
]

T = TypeVar("T", covariant=True)


class Dataset(Generic[T]):
    """A subclass defines `__getitem__` and `__len__`."""

    def __getitem__(self, index: Any) -> T:
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__")


class IterableDataset(Dataset[T]):
    """A subclass defines `__iter__`."""

    def __iter__(self) -> Iterator[T]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__")


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    """Each example is a tuple, with one row of each tensor."""

    def __init__(self, *tensors: Tensor) -> None:
        if not tensors or not all(isinstance(x, Tensor) for x in tensors):
            raise TypeError("TensorDataset takes tensors; convert arrays with sampan.tensor()")
        if len(set(lengths := list(map(len, tensors)))) > 1:
            raise ValueError(f"TensorDataset: the tensors differ in their lengths, {lengths}")
        self.tensors = tensors

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        index = np.array(index) if isinstance(index, list) else index  # its items may be tensors
        return tuple(x[index] for x in self.tensors)

    def __len__(self) -> int:
        return len(self.tensors[0])


class Subset(Dataset[T]):
    """The examples of `dataset` at `indices`."""

    def __init__(self, dataset: Dataset[T], indices: Sequence[int]) -> None:
        self.dataset = dataset
        self.indices = indices

    def __getitem__(self, index: Any) -> T:
        if isinstance(index, list):
            return self.dataset[[self.indices[each] for each in index]]
        return self.dataset[self.indices[index]]

    def __len__(self) -> int:
        return len(self.indices)


def random_split(
    dataset: Any, lengths: Sequence[float], generator: Generator | None = None
) -> list[Subset[Any]]:
    """Random parts of these lengths, or of these shares if they add up to one."""
    total, counts = len(dataset), [int(length) for length in lengths]
    if math.isclose(sum(lengths), 1):
        counts = [math.floor(total * share) for share in lengths]
        for turn in range(total - sum(counts)):
            counts[turn % len(counts)] += 1
    if sum(counts) != total or min(lengths, default=0) < 0:
        raise ValueError(
            f"random_split: the lengths {list(lengths)} must add up to 1 or to the dataset's "
            f"{total}, and none may be negative"
        )
    order = randperm(total, generator=generator).tolist()
    bounds = itertools.pairwise(itertools.accumulate(counts, initial=0))
    return [Subset(dataset, order[start:stop]) for start, stop in bounds]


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
        if self.collate_fn is default_collate and (rows := _stacked_at(self.dataset, positions)):
            return list(rows)
        return self.collate_fn(_examples_at(self.dataset, positions))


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


def _examples_at(dataset: Any, positions: list[Any]) -> Any:
    """By the dataset's `__getitems__`, if it has one."""
    if _is_plain(dataset, Subset):
        return _examples_at(dataset.dataset, [dataset.indices[x] for x in positions])
    fetch = getattr(dataset, "__getitems__", None)
    return fetch(positions) if fetch else [dataset[x] for x in positions]


def _stacked_at(dataset: Any, positions: list[Any]) -> tuple[Tensor, ...] | None:
    """The examples as one batch, if they are rows of tensors that can be taken at once."""
    if _is_plain(dataset, Subset):
        return _stacked_at(dataset.dataset, [dataset.indices[x] for x in positions])
    if not _is_plain(dataset, TensorDataset):
        return None
    try:
        rows = list(map(operator.index, positions))  # a list of tensors would index several axes
    except TypeError:
        return None
    return tuple(x[rows] for x in dataset.tensors)


def _is_plain(dataset: object, kind: type[Dataset[Any]]) -> bool:
    """Whether it is a `kind`, with no way of its own to fetch examples."""
    lookup = getattr(type(dataset), "__getitem__", None)
    return lookup is kind.__getitem__ and not hasattr(dataset, "__getitems__")
