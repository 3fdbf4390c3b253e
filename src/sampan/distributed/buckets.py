"""Summing many tensors over the ranks in few messages: whole, compressed, or as rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from sampan.core.context import untraced
from sampan.core.creation import zeros, zeros_like
from sampan.core.deferred.calls import recorded
from sampan.core.functions import cat, where
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import node_of, wrap
from sampan.core.tensor.sparse import RowGradient, row_gradient, rows_of
from sampan.distributed.collectives import all_gather, start_sum
from sampan.distributed.group import Group, Pending
from sampan.ir import dtypes, external
from sampan.ir.autodiff import Rows
from sampan.ir.dtypes import DType
from sampan.ir.node import Array
from sampan.ir.primitives.elementwise import moved
from sampan.ir.primitives.indexed import check_index, scatter

COMPRESSIONS = ("none", "fp16", "bf16", "top-k")

# A message of this size takes about 3 ms at 10 Gbit/s, next to which its latency hardly counts.
BUCKET_BYTES = 4 << 20
_DEFAULT_DENSITY = 0.01
_HALVES = {"fp16": dtypes.float16, "bf16": dtypes.bfloat16}
_LARGEST_FP16 = 65504.0

_Wait: TypeAlias = Callable[[], Sequence[Tensor]]


class Buckets:
    """Compression keeps what it has left out of each tensor, and sends that with the next."""

    def __init__(self, group: Group, compression: str, density: float | None) -> None:
        self._group = group
        self._compression = compression
        self._density = density or _DEFAULT_DENSITY
        self._residuals: dict[Tensor, Tensor] = {}  # by parameter

    def forget(self) -> None:
        for residual in self._residuals.values():
            residual.zero_()

    def start(self, values: Mapping[Tensor, Tensor], *exactly: Tensor) -> StartedBuckets:
        """Begin to sum a value for each parameter, in their order.

        Tensors to be summed `exactly`, such as a loss, are their own keys and are never compressed.
        """
        exact = {x: x for x in exactly}
        if self._compression == "none":
            exact, values = {**exact, **values}, {}
        waits: list[tuple[list[Tensor], _Wait]]
        waits = [(list(x), start_sum(list(x.values()), self._group).wait) for x in _filled(exact)]
        compress = self._start_largest if self._compression == "top-k" else self._start_halves
        return StartedBuckets([*waits, *((list(x), compress(x)) for x in _filled(values))])

    def _start_halves(self, values: Mapping[Tensor, Tensor]) -> _Wait:
        limit = _LARGEST_FP16 / 2 / self._group.size  # so that no sum overflows
        halves = _take_halves(self._with_residuals(values), _HALVES[self._compression], limit)
        return start_sum(halves, self._group).wait

    def _start_largest(self, values: Mapping[Tensor, Tensor]) -> _Wait:
        own = _take_largest(self._with_residuals(values), self._density)

        def wait() -> Sequence[Tensor]:
            positions, terms = (all_gather(x, self._group) for x in own)
            return _scattered(positions, terms, [x.shape for x in values])

        return wait

    def _with_residuals(self, values: Mapping[Tensor, Tensor]) -> list[tuple[Tensor, Tensor]]:
        return [(value, self._residual(parameter)) for parameter, value in values.items()]

    def _residual(self, parameter: Tensor) -> Tensor:
        old = self._residuals.get(parameter)
        if old is None or (old.device, old.dtype) != (parameter.device, parameter.dtype):
            with untraced():
                self._residuals[parameter] = zeros_like(parameter)
        return self._residuals[parameter]


@recorded
def _take_halves(pairs: list[tuple[Tensor, Tensor]], dtype: DType, limit: float) -> list[Tensor]:
    """Add each value to its residual, and take out what 16 bits can hold."""
    halves = []
    for value, residual in pairs:
        owed = residual.add_(value)
        fitting = owed.clone()
        if dtype is dtypes.float16:  # an infinity must arrive, to stop all ranks
            fitting = where(owed.isfinite(), owed.clamp(-limit, limit), owed)
        halves.append(fitting.to(dtype))
        owed.sub_(halves[-1].to(owed.dtype))
    return halves


@recorded
def _take_largest(pairs: list[tuple[Tensor, Tensor]], density: float) -> tuple[Tensor, Tensor]:
    """Likewise, the largest elements: their positions among all, and their values."""
    positions, kept, offset = [], [], 0
    for value, residual in pairs:
        owed = residual.add_(value).view(-1)
        chosen = owed.abs().topk(math.ceil(density * int(owed.numel()))).indices
        positions.append((chosen + offset).to(dtypes.int32))
        kept.append(owed[chosen])
        owed[chosen] = 0
        offset += owed.numel()
    return cat(positions), cat(kept)


@recorded
def _scattered(positions: Tensor, terms: Tensor, shapes: list[tuple[int, ...]]) -> list[Tensor]:
    sizes = list(map(math.prod, shapes))
    places = check_index(node_of(positions), sum(sizes), "a position that a rank sent")
    total = node_of(zeros(sum(sizes), dtype=terms.dtype))
    sums = wrap(scatter(total, places, node_of(terms), add=True)).split(sizes)
    return [x.reshape(shape).clone() for x, shape in zip(sums, shapes, strict=True)]


@dataclass(frozen=True)
class StartedBuckets:
    _waits: list[tuple[list[Tensor], _Wait]]

    def wait(self) -> dict[Tensor, Tensor]:
        """The sums, under the keys that their terms had, and each on its key's device."""
        return {
            key: total.to(key.device, key.dtype)
            for keys, wait in self._waits
            for key, total in zip(keys, wait(), strict=True)
        }


class StartedRows:
    """The sum of the ranks' sparse gradients. Only the rows that were looked up travel.

    All ranks together have at most `size_ratio` times the lookups of this one.
    """

    def __init__(self, grad: RowGradient, group: Group, size_ratio: int) -> None:
        self._shape = grad.shape
        self._place = node_of(grad.rows).place
        self._started = [
            external.start(_Join(group), x, (x.shape[0] * size_ratio, *x.shape[1:]), x.dtype)
            for x in rows_of(grad)
        ]

    def wait(self) -> RowGradient:
        joined = Rows(*(moved(external.wait(x), self._place) for x in self._started))
        return row_gradient(joined, self._shape)


@dataclass(frozen=True)
class _Join(external.ExternalCall):
    """Lays all ranks' indices, or all their rows, end to end in a destination with room to spare.

    A rank knows only its own number of them until this runs. The spare room gets the first index
    and rows of zeros, which add nothing and touch no further row.
    """

    group: Group

    def start(self, source: Array, destination: Array) -> Pending:
        lengths = np.concatenate(self.group.gather(np.array([len(source)], np.int64)))
        total = lengths.sum()
        if total > len(destination):
            raise ValueError(
                f"the ranks look up {total} rows of a sparse table, and this one only "
                f"{len(source)}; give each example equally many lookups, or use sparse=False"
            )
        destination[total:] = source[0] if source.dtype.kind in "iu" else 0
        sizes = (lengths * math.prod(source.shape[1:])).tolist()
        return self.group._start_gather(source, destination[:total], sizes)

    def wait(self, handle: Pending) -> None:
        handle.wait()

    def __str__(self) -> str:
        return "all-gather of rows"


def _filled(values: Mapping[Tensor, Tensor]) -> Iterator[dict[Tensor, Tensor]]:
    """Runs of one dtype, each closed once it holds `BUCKET_BYTES`."""
    bucket: dict[Tensor, Tensor] = {}
    nbytes, dtype = 0, None
    for key, value in values.items():
        if bucket and (nbytes >= BUCKET_BYTES or value.dtype is not dtype):
            yield bucket
            bucket, nbytes = {}, 0
        bucket[key], dtype = value, value.dtype
        nbytes += value.numel() * dtype.itemsize
    if bucket:
        yield bucket
