"""`AllReduce`: every rank holds the whole model, and all add up their gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from sampan.core.autograd import no_grad
from sampan.core.creation import zeros_like
from sampan.core.tensor import Tensor
from sampan.core.tensor.sparse import RowGradient
from sampan.distributed.buckets import COMPRESSIONS, Buckets, StartedRows
from sampan.distributed.group import Group
from sampan.distributed.joining import world
from sampan.distributed.nccl import connect
from sampan.distributed.state import average_
from sampan.distributed.strategy import Role, Strategy, checked_shares, require_whole
from sampan.nn import Module
from sampan.optim import Optimizer

SCALINGS = {"none": 0.0, "sqrt": 0.5, "linear": 1.0}  # each with the power of `batch_ratio`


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
        self._shares = checked_shares("allreduce", shares, self.group.size, "ranks")
        self._weight = self._shares[self.group.rank] / sum(self._shares)
        self._every = exchange_every
        self._full_factor: float = (batch_ratio or 1.0) ** SCALINGS[scaling]
        self._warm_up = warm_up
        self._buckets = Buckets(self.group, compression, density)
        self._common: dict[Tensor, Tensor] = {}  # the weights that ranks last agreed on

    def _evaluation_shares(self) -> tuple[float, ...]:
        return self._shares

    def _start(self, model: Module, optimizer: Optimizer) -> Role:
        self._optimizer, rank = optimizer, self.group.rank
        connect(self.group, model.parameters())
        self._buckets.forget()
        team = range(rank, rank + 1) if self._every > 1 else None
        return Role(self.group, rank, self._shares, team)

    def _spread(self) -> None:
        if self._every > 1 and self.group.size > 1:
            self._common = {x: x.detach().clone() for x in self._optimizer._params()}

    def _rate_factor(self, step: int) -> float:
        return 1 + (self._full_factor - 1) * min(step / self._warm_up if self._warm_up else 1, 1)

    def _team(self) -> Group:
        return self.group if self._every == 1 else Group()

    def _exchange(self, parameters: Sequence[Tensor], uses: Sequence[int], loss: Tensor) -> Tensor:
        if self.group.size == 1 or self._every > 1:
            return loss
        return self._sum(in_common_order(self.group, parameters, uses), loss)

    @no_grad()
    def _sum(self, parameters: Sequence[Tensor], loss: Tensor) -> Tensor:
        """All ranks give the same `parameters`, with gradients of the same kinds."""
        grads = {x: x.grad for x in parameters}
        dense = {x: grad for x, grad in grads.items() if isinstance(grad, Tensor)}
        started = self._buckets.start(dense, loss)
        started_rows = {
            x: StartedRows(grad, self.group, self.size_ratio)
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

    @no_grad()
    def _after_step(self, step: int) -> None:
        """Ranks exchange changes rather than weights, since those are what can be compressed."""
        if self._common and step % self._every == 0:
            learnt = [x for x in self._common if x.requires_grad]
            moves = {x: (x - self._common[x]) * self._weight for x in learnt}
            for parameter, move in self._buckets.start(moves).wait().items():
                parameter.copy_(self._common[parameter].add_(move))

    def _gather(self) -> None:
        """In lock step too, as devices of two kinds round differently and so drift apart."""
        parameters, states = self._optimizer._params(), self._optimizer.state
        moments = [x for each in parameters for _, x in sorted(states.get(each, {}).items())]
        average_(self.group, [*parameters, *moments], self._weight)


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


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(f"allreduce: {problem}")
