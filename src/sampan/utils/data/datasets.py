"""PyTorch's datasets, and the quickest way to take a batch of examples from each."""

from __future__ import annotations

import bisect
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from sampan.core.draws import Generator
from sampan.core.random import randperm
from sampan.core.tensor import Tensor

T = TypeVar("T", covariant=True)


class Dataset(Generic[T]):
    """A subclass defines `__getitem__` and `__len__`."""

    def __getitem__(self, index: Any) -> T:
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__")

    def __add__(self, other: Dataset[T]) -> Dataset[T]:
        return ConcatDataset([self, other])


class IterableDataset(Dataset[T]):
    """A subclass defines `__iter__`."""

    def __iter__(self) -> Iterator[T]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__")

    def __add__(self, other: Dataset[T]) -> Dataset[T]:
        return ChainDataset([self, other])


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
        return tuple([x[index] for x in self.tensors])

    def __len__(self) -> int:
        return len(self.tensors[0])


class StackDataset(Dataset[Any]):
    """Each example is a tuple or a dict, with one example of each dataset."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if bool(args) == bool(kwargs):
            raise ValueError("StackDataset: give datasets either by position or by name")
        lengths = [len(x) for x in args or kwargs.values()]
        if len(set(lengths)) > 1:
            raise ValueError(f"StackDataset: the datasets differ in their lengths, {lengths}")
        self.datasets, self._length = args or kwargs, lengths[0]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(self.datasets, dict):
            return {name: x[index] for name, x in self.datasets.items()}
        return tuple(x[index] for x in self.datasets)

    def __len__(self) -> int:
        return self._length


class ConcatDataset(Dataset[T]):
    """The examples of each dataset in turn."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        if not self.datasets or any(isinstance(x, IterableDataset) for x in self.datasets):
            raise ValueError(
                "ConcatDataset: needs datasets with __getitem__; ChainDataset joins iterable ones"
            )
        self.cumulative_sizes = list(itertools.accumulate(map(len, self.datasets)))

    def __getitem__(self, index: Any) -> T:
        if not -len(self) <= index < len(self):
            raise IndexError(f"ConcatDataset: there is no example {index} among {len(self)}")
        index = operator.index(index) % len(self)
        part = bisect.bisect_right(self.cumulative_sizes, index)
        example: T = self.datasets[part][index - (self.cumulative_sizes[part - 1] if part else 0)]
        return example

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]


class ChainDataset(IterableDataset[Any]):
    """The examples of each `IterableDataset` in turn."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = datasets

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self.datasets)

    def __len__(self) -> int:
        return sum(map(len, self.datasets))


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


def examples_at(dataset: Any, positions: list[Any]) -> Any:
    """By the dataset's `__getitems__`, if it has one."""
    if _is_plain(dataset, Subset):
        return examples_at(dataset.dataset, [dataset.indices[x] for x in positions])
    fetch = getattr(dataset, "__getitems__", None)
    return fetch(positions) if fetch else [dataset[x] for x in positions]


def stacked_at(dataset: Any, positions: list[Any]) -> tuple[Tensor, ...] | None:
    """The examples as one batch, if they are rows of tensors that can be taken at once."""
    if _is_plain(dataset, Subset):
        return stacked_at(dataset.dataset, [dataset.indices[x] for x in positions])
    if not _is_plain(dataset, TensorDataset):
        return None
    try:
        rows = list(map(operator.index, positions))  # a list of tensors would index several axes
    except TypeError:
        return None
    return tuple(x[rows] for x in dataset.tensors)


def is_rows(dataset: Any) -> bool:
    """Whether its examples are rows of tensors, which no code of the user's touches."""
    if _is_plain(dataset, Subset):
        return is_rows(dataset.dataset)
    return _is_plain(dataset, TensorDataset)


def _is_plain(dataset: object, kind: type[Dataset[Any]]) -> bool:
    """Whether it is a `kind`, with no way of its own to fetch examples."""
    lookup = getattr(type(dataset), "__getitem__", None)
    return lookup is kind.__getitem__ and not hasattr(dataset, "__getitems__")
