"""The orders in which a loader visits a dataset."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, Generic, TypeVar

import numpy as np

from sampan.core.draws import Generator
from sampan.core.random import multinomial, randint, randperm
from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import as_tensor
from sampan.ir import dtypes
from sampan.launcher import LaunchInfo, launch_info

T = TypeVar("T", covariant=True)


class Sampler(Generic[T]):
    """A subclass defines `__iter__`, which gives positions or lists of them, and `__len__`."""

    def __init__(self, data_source: Sized | None = None) -> None:
        pass

    def __iter__(self) -> Iterator[T]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__")


class SequentialSampler(Sampler[int]):
    """Every position, in order."""

    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self.data_source)))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler(Sampler[int]):
    """A new random order each pass. Without `replacement`, all come before any comes again."""

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Generator | None = None,
    ) -> None:
        if num_samples is not None:
            require_positive("RandomSampler: num_samples", num_samples)
        self.data_source = data_source
        self.replacement = replacement
        self.generator = generator
        self._num_samples = num_samples

    @property
    def num_samples(self) -> int:
        return len(self.data_source) if self._num_samples is None else self._num_samples

    def __iter__(self) -> Iterator[int]:
        total, wanted = len(self.data_source), self.num_samples
        if wanted and not total:
            raise ValueError("RandomSampler: the dataset is empty")
        for start in range(0, wanted, total or 1):  # a sampler may be all but endless
            count = min(total, wanted - start)
            if self.replacement:
                yield from randint(total, (count,), generator=self.generator).tolist()
            else:
                yield from randperm(total, generator=self.generator).tolist()[:count]

    def __len__(self) -> int:
        return self.num_samples


class SubsetRandomSampler(Sampler[int]):
    """`indices`, in a new random order each pass."""

    def __init__(self, indices: Sequence[int], generator: Generator | None = None) -> None:
        self.indices = indices
        self.generator = generator

    def __iter__(self) -> Iterator[int]:
        for position in randperm(len(self.indices), generator=self.generator).tolist():
            yield self.indices[position]

    def __len__(self) -> int:
        return len(self.indices)


class WeightedRandomSampler(Sampler[int]):
    """`num_samples` positions, drawn in proportion to their `weights`."""

    def __init__(
        self,
        weights: Sequence[float] | Tensor,
        num_samples: int,
        replacement: bool = True,
        generator: Generator | None = None,
    ) -> None:
        require_positive("WeightedRandomSampler: num_samples", num_samples)
        self.weights = as_tensor(weights, dtypes.float64)
        if self.weights.ndim != 1:
            raise ValueError(
                f"WeightedRandomSampler: weights must be a vector, not {self.weights.shape}"
            )
        self.num_samples = num_samples
        self.replacement = replacement
        self.generator = generator

    def __iter__(self) -> Iterator[int]:
        yield from multinomial(
            self.weights, self.num_samples, self.replacement, generator=self.generator
        ).tolist()

    def __len__(self) -> int:
        return self.num_samples


class BatchSampler(Sampler[list[Any]]):
    """What `sampler` gives, in lists of `batch_size`."""

    def __init__(self, sampler: Iterable[Any], batch_size: int, drop_last: bool) -> None:
        require_positive("batch_size", batch_size)
        self.sampler = sampler
        self.batch_size = batch_size
        self.drop_last = drop_last

    def __iter__(self) -> Iterator[list[Any]]:
        remaining = iter(self.sampler)
        while len(group := list(itertools.islice(remaining, self.batch_size))) == self.batch_size:
            yield group
        if group and not self.drop_last:
            yield group

    def __len__(self) -> int:
        return _share(len(self.sampler), self.batch_size, self.drop_last)  # type: ignore[arg-type]


class DistributedSampler(Sampler[int]):
    """One rank's share of the positions. Call `set_epoch` before each pass, for a new order.

    Shares are equal: the first positions come twice, or with `drop_last` the last are left out.
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        launch = launch_info() or LaunchInfo(rank=0, size=1, local_rank=0)
        if rank is None and num_replicas not in (None, launch.size):
            raise ValueError(
                f"DistributedSampler: the job has {launch.size} ranks; give a rank too"
            )
        num_replicas = launch.size if num_replicas is None else num_replicas
        rank = launch.rank if rank is None else rank
        if not 0 <= rank < num_replicas:
            raise ValueError(f"DistributedSampler: there is no rank {rank} among {num_replicas}")
        self.dataset = dataset
        self.num_replicas, self.rank = num_replicas, rank
        self.shuffle, self.seed, self.epoch = shuffle, seed, 0
        self.drop_last = drop_last
        self.num_samples = _share(len(dataset), num_replicas, drop_last)
        self.total_size = self.num_samples * num_replicas

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        order = range(len(self.dataset))
        if self.shuffle:
            generator = Generator().manual_seed(self.seed + self.epoch)
            order = randperm(len(order), generator=generator).tolist()
        endless = itertools.cycle(order)
        return itertools.islice(endless, self.rank, self.total_size, self.num_replicas)

    def __len__(self) -> int:
        return self.num_samples


def require_positive(what: str, value: Any) -> None:
    if not isinstance(value, int | np.integer) or value < 1:
        raise ValueError(f"{what} must be a positive integer, not {value!r}")


def _share(total: int, parts: int, drop_last: bool) -> int:
    return total // parts if drop_last else -(-total // parts)
