"""What a way of sharing training among ranks consists of.

A `Strategy` is what users make. It checks their settings, and has a `Synchronizer`, which is what
training calls. Every rank of the group calls `fit` with the same batches and rank 0's state. Then:

    role = start(model, optimizer)
    on a server:   serve()
    on a worker:   spread()
                   for each step:  backward, exchange(), pool_faults(), update()     one call
                                   after_step(), before_meeting()
                   around each validation and checkpoint:  gather(), spread()
                   gather(), finish()

A run that resumes at its end goes from `start` straight to `finish`. Afterwards rank 0 gives its
weights, optimizer state and records to all others, servers too.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from sampan.core.tensor import Tensor
from sampan.core.tensor.gradients import stored_values
from sampan.distributed.group import Group
from sampan.nn import Module
from sampan.nn.utils import clip_grad_norm_
from sampan.optim import Optimizer
from sampan.optim.optimizer import parameters_of


class Strategy:
    """One process that trains by itself, unless a subclass brings its own `synchronizer`."""

    def __init__(self, group: Group | None = None) -> None:
        self.group = group or Group()  # the ranks that call `fit` and `evaluate` together
        self.synchronizer = Synchronizer(self.group)


@dataclass(frozen=True)
class Role:
    """A worker's place in the job. The ranks of one replica get the same rows and random draws."""

    workers: Group  # all ranks that read data. Its rank 0 is the job's, and keeps the directory
    replica: int = 0
    shares: tuple[float, ...] = (1.0,)  # of a batch's rows, in any unit, for each replica
    # The replicas whose gradients add up to one update, this one among them. With None that is all
    # of them, in lock step. Otherwise workers meet only for records, validation and checkpoints.
    team: range | None = None


class Synchronizer:
    """Keeps the ranks' weights in step. As it stands it does nothing, which suits one process.

    `exchange` and `update` are part of a compiled step, which may fail after they have returned.
    So they keep their state in tensors, and their collectives on tensors run when the step does.
    """

    holds_shares = False  # whether `spread` frees whole parameters, which nothing else may keep

    def __init__(self, group: Group) -> None:
        self.group = group
        self.teammates = Group()  # one rank of each replica in this worker's team
        self.evaluation_shares = (1.0,) * group.size  # of the rows, for each rank outside `fit`

    def start(self, model: Module, optimizer: Optimizer) -> Role | None:
        """Prepare for a call of `fit`. Returns None on a server, which reads no data."""
        return Role(self.group)

    def serve(self) -> None:
        """A server's whole part in `fit`. Return once the workers have called `finish`."""

    def spread(self) -> None:
        """Go on training from the model and optimizer, which are whole and alike on all workers.

        Their values may have changed since `start` or `gather`, as they do on resuming.
        """

    def rate_factor(self, step: int) -> float:
        """What multiplies the learning rates in the update that follows `step` earlier ones."""
        return 1.0

    def held(self, parameter: Tensor) -> Tensor:
        """What this rank holds of a parameter, and so has the `grad`."""
        return parameter

    def exchange(
        self, parameters: Sequence[Tensor], uses: Sequence[int], loss: Tensor, size_ratio: int
    ) -> Tensor:
        """Sum each parameter's `grad` over the team, and return the sum of `loss`.

        Both are already weighted by this replica's share of the team's items. `parameters` are the
        optimizer's, and some may have no gradient. `uses` orders them by their first use in this
        rank's forward pass, which is the reverse of the order in which backward finishes them.
        The team has at most `size_ratio` times the rows of this replica, which bounds what it can
        send in a collective whose sizes follow the rows.

        If the result is not finite, the step raises and writes no state.
        """
        return loss

    def gradients(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        """What this rank holds of their gradients after the exchange."""
        return [stored_values(x.grad) for x in map(self.held, parameters) if x.grad is not None]

    def pool_faults(self, faults: Tensor) -> Tensor:
        """Sum a number over the ranks that make one update from different `gradients`."""
        return faults

    def update(self, optimizer: Optimizer, max_grad_norm: float | None) -> None:
        """Clip the gradients, and change the weights."""
        if max_grad_norm is not None:
            clip_grad_norm_(parameters_of(optimizer), max_grad_norm)
        optimizer.step()

    def team_gradients(self, exchanged: dict[str, Tensor]) -> dict[str, Tensor]:
        """For statistics, after the step: finish any sums that `exchange` left to others."""
        return exchanged

    def after_step(self, step: int) -> None:
        """Act outside the compiled step, once this worker has made `step` updates."""

    def before_meeting(self) -> None:
        """Act after a step's callbacks, before the workers settle whether to go on."""

    def gather(self) -> None:
        """Make the model and the optimizer whole and alike on all workers, until `spread`.

        The caller itself averages the model's buffers, such as batch norm's statistics.
        """

    def finish(self) -> None:
        """After the last `gather` of a run that ended or was interrupted, but did not fail."""


def require_whole(owner: str, least: int, **values: object) -> None:
    """None stands for an option that was not given."""
    for name, value in values.items():
        if value is not None and not (isinstance(value, int) and value >= least):
            raise ValueError(f"{owner}: {name} must be a whole number from {least}, not {value!r}")


def checked_shares(owner: str, given: Sequence[float], count: int, unit: str) -> tuple[float, ...]:
    """A share of the rows for each of `count` replicas. They are equal if none are `given`."""
    if len(given) not in (0, count) or not all(0 < x < math.inf for x in given):
        raise ValueError(
            f"{owner}: shares must be a positive number for each of the {count} {unit}, "
            f"not {tuple(given)}"
        )
    return tuple(map(float, given)) or (1.0,) * count
