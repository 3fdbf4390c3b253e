"""`AllReduce`: every rank holds the whole model, and all add up their gradients.

They do so in few messages, called buckets: whole, compressed, or for a sparse table as rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from sampan.core.autograd import no_grad
from sampan.core.context import untraced
from sampan.core.functions import cat, where
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import node_of, wrap
from sampan.core.tensor.creation import zeros, zeros_like
from sampan.core.tensor.gradients import RowGradient, row_gradient, rows_of
from sampan.core.tensor.recording import recorded
from sampan.distributed.collectives import all_gather, start_sum
from sampan.distributed.group import Group, average_
from sampan.distributed.nccl import connect
from sampan.distributed.polling import Pending
from sampan.distributed.rendezvous import world
from sampan.distributed.strategies.base import (
    Role,
    Strategy,
    Synchronizer,
    checked_shares,
    require_whole,
)
from sampan.ir import dtypes, external
from sampan.ir.autodiff import Rows
from sampan.ir.dtypes import DType
from sampan.ir.node import Array
from sampan.ir.primitives.elementwise import moved
from sampan.ir.primitives.indexed import check_index, scatter
from sampan.nn import Module
from sampan.optim import Optimizer
from sampan.optim.optimizer import parameters_of

SCALINGS = {"none": 0.0, "sqrt": 0.5, "linear": 1.0}  # each with the power of `batch_ratio`

COMPRESSIONS = ("none", "fp16", "bf16", "top-k")

# A message of this size takes about 3 ms at 10 Gbit/s, next to which its latency hardly counts.
BUCKET_BYTES = 4 << 20
_DEFAULT_DENSITY = 0.01
_HALVES = {"fp16": dtypes.float16, "bf16": dtypes.bfloat16}
_LARGEST_FP16 = 65504.0

_Wait: TypeAlias = Callable[[], Sequence[Tensor]]


class AllReduce(Strategy):
    """With no options, it makes the updates that one process would make on the same batches.

    `shares` has a number for each rank, in proportion to which they take a batch's rows.

    With `exchange_every` above 1, each rank steps by its own rows, and after so many steps all
    average their weights. `compression` sends "fp16" or "bf16", or with "top-k" only the share
    `density` of each tensor that is largest. What it leaves out is added to the next exchange.

    For a batch that is `batch_ratio` times the one that the learning rate was chosen for, `scaling`
    multiplies the rate by that ratio ("linear") or by its root ("sqrt"). The factor rises to that
    from 1 over the first `warm_up` steps. This also works in one process.
    """

    def __init__(
        self,
        group: Group | None = None,
        *,
        shares: Sequence[float] = (),
        exchange_every: int = 1,
        compression: str = "none",
        density: float | None = None,
        scaling: str = "none",
        batch_ratio: float | None = None,
        warm_up: int = 0,
    ) -> None:
        super().__init__(group or world())
        require_whole("allreduce", 1, exchange_every=exchange_every)
        require_whole("allreduce", 0, warm_up=warm_up)
        _require(
            compression in COMPRESSIONS,
            f"compression must be one of {', '.join(COMPRESSIONS)}, not {compression!r}",
        )
        _require(density is None or compression == "top-k", "density needs compression='top-k'")
        _require(density is None or 0 < density <= 1, f"density must be in (0, 1], not {density}")
        _require(
            scaling in SCALINGS, f"scaling must be one of {', '.join(SCALINGS)}, not {scaling!r}"
        )
        if scaling == "none":
            _require(batch_ratio is None and not warm_up, "batch_ratio and warm_up need a scaling")
        else:
            _require(
                batch_ratio is not None and 0 < batch_ratio < math.inf,
                "scaling needs a positive batch_ratio: the batch size over the one that the "
                f"learning rate suits, not {batch_ratio}",
            )
        self.synchronizer = AllReduceSynchronizer(
            self.group,
            checked_shares("allreduce", shares, self.group.size, "ranks"),
            exchange_every,
            Buckets(self.group, compression, density),
            (batch_ratio or 1.0) ** SCALINGS[scaling],
            warm_up,
        )


class AllReduceSynchronizer(Synchronizer):
    def __init__(
        self,
        group: Group,
        shares: tuple[float, ...],
        every: int,
        buckets: Buckets,
        full_factor: float,
        warm_up: int,
    ) -> None:
        super().__init__(group)
        self.teammates = group if every == 1 else Group()
        self.evaluation_shares = self._shares = shares
        self._weight = shares[group.rank] / sum(shares)
        self._every = every
        self._buckets = buckets
        self._full_factor = full_factor  # of the learning rate, once it has warmed up
        self._warm_up = warm_up
        self._common: dict[Tensor, Tensor] = {}  # the weights that ranks last agreed on

    def start(self, model: Module, optimizer: Optimizer) -> Role:
        self._optimizer, rank = optimizer, self.group.rank
        connect(self.group, model.parameters())
        self._buckets.forget()
        team = range(rank, rank + 1) if self._every > 1 else None
        return Role(self.group, rank, self._shares, team)

    def spread(self) -> None:
        if self._every > 1 and self.group.size > 1:
            self._common = {x: x.detach().clone() for x in parameters_of(self._optimizer)}

    def rate_factor(self, step: int) -> float:
        return 1 + (self._full_factor - 1) * min(step / self._warm_up if self._warm_up else 1, 1)

    def exchange(
        self, parameters: Sequence[Tensor], uses: Sequence[int], loss: Tensor, size_ratio: int
    ) -> Tensor:
        if self.teammates.size == 1:
            return loss
        ordered = in_common_order(self.group, parameters, uses)
        return self._buckets.sum_gradients(ordered, loss, size_ratio)

    @no_grad()
    def after_step(self, step: int) -> None:
        """Ranks exchange changes rather than weights, since those are what can be compressed."""
        if self._common and step % self._every == 0:
            learnt = [x for x in self._common if x.requires_grad]
            moves = {x: (x - self._common[x]) * self._weight for x in learnt}
            for parameter, move in self._buckets.start(moves).wait().items():
                parameter.copy_(self._common[parameter].add_(move))

    def gather(self) -> None:
        average_learnt_(self.group, self._optimizer, self._weight)


class Buckets:
    """Sums many tensors over the ranks in few messages.

    Compression keeps what it has left out of each tensor, and sends that with the next.
    """

    def __init__(
        self, group: Group, compression: str = "none", density: float | None = None
    ) -> None:
        self._group = group
        self._compression = compression
        self._density = density or _DEFAULT_DENSITY
        self._residuals: dict[Tensor, Tensor] = {}  # by parameter

    def forget(self) -> None:
        for residual in self._residuals.values():
            residual.zero_()

    @no_grad()
    def sum_gradients(self, parameters: Sequence[Tensor], loss: Tensor, size_ratio: int) -> Tensor:
        """Replace each `grad` with the ranks' sum, and return the sum of `loss`.

        All ranks give the same `parameters`, with gradients of the same kinds.
        """
        grads = {x: x.grad for x in parameters}
        dense = {x: grad for x, grad in grads.items() if isinstance(grad, Tensor)}
        started = self.start(dense, loss)
        started_rows = {
            x: _StartedRows(grad, self._group, size_ratio)
            for x, grad in grads.items()
            if isinstance(grad, RowGradient)
        }
        sums = started.wait()
        loss = sums.pop(loss)
        for parameter, grad in sums.items():
            parameter.grad = None  # or the step would keep the rank's own, in case it fails
            parameter.grad = grad
        for parameter, rows in started_rows.items():
            parameter.grad = None
            parameter.grad = rows.wait()
        return loss

    def start(self, values: Mapping[Tensor, Tensor], *exactly: Tensor) -> _StartedBuckets:
        """Begin to sum a value for each parameter, in their order.

        Tensors to be summed `exactly`, such as a loss, are their own keys and are never compressed.
        """
        exact = {x: x for x in exactly}
        if self._compression == "none":
            exact, values = {**exact, **values}, {}
        waits: list[tuple[list[Tensor], _Wait]]
        waits = [(list(x), start_sum(list(x.values()), self._group).wait) for x in _filled(exact)]
        compress = self._start_largest if self._compression == "top-k" else self._start_halves
        return _StartedBuckets([*waits, *((list(x), compress(x)) for x in _filled(values))])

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


def in_common_order(
    group: Group, parameters: Sequence[Tensor], uses: Sequence[int]
) -> list[Tensor]:
    """The parameters, in the order in which most ranks' backward passes finish them.

    Python may branch on a rank's rows, and use parameters in another order or not at all. So the
    ranks also see to it that each has a gradient of the same kind on all of them, or on none.
    """
    grads = [x.grad for x in parameters]
    positions = np.argsort(np.argsort(uses, kind="stable"))
    kinds = [x is not None for x in grads], [isinstance(x, RowGradient) for x in grads]
    positions, present, sparse = group.sum(np.array([positions, *kinds], np.int64))
    for number in np.flatnonzero((present > 0) & (sparse < group.size)).tolist():
        if not isinstance(grad := grads[number], Tensor):
            parameter = parameters[number]
            parameter.grad = zeros_like(parameter) if grad is None else grad.to_dense()
    return [parameters[number] for number in np.argsort(positions, kind="stable")[::-1]]


def average_learnt_(group: Group, optimizer: Optimizer, weight: float) -> None:
    """Average the parameters and their state.

    Ranks in lock step need that too, as devices of two kinds round differently and so drift apart.
    """
    parameters, states = parameters_of(optimizer), optimizer.state
    moments = [x for each in parameters for _, x in sorted(states.get(each, {}).items())]
    average_(group, [*parameters, *moments], weight)


@dataclass(frozen=True)
class _StartedBuckets:
    _waits: list[tuple[list[Tensor], _Wait]]

    def wait(self) -> dict[Tensor, Tensor]:
        """The sums, under the keys that their terms had, and each on its key's device."""
        return {
            key: total.to(key.device, key.dtype)
            for keys, wait in self._waits
            for key, total in zip(keys, wait(), strict=True)
        }


class _StartedRows:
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


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(f"allreduce: {problem}")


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
