"""The workers of a run, and what they settle among themselves between steps."""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from sampan.core.creation import get_rng_state, set_rng_state, tensor
from sampan.distributed.group import Group
from sampan.distributed.state import average_
from sampan.distributed.strategy import Role, Strategy
from sampan.nn import Module
from sampan.training.journal import Mean

_SEED_STRIDE = 0x1E3779B97F4A7C15  # odd, so that no two replicas get one seed


class Crew:
    """With one worker, none of this costs anything."""

    def __init__(self, strategy: Strategy, role: Role, model: Module) -> None:
        self.role = role
        self.workers = role.workers
        self.is_first = role.workers.rank == 0
        self.in_lock_step = role.team is None or role.workers.size == 1
        self._strategy = strategy
        self._model = model
        self._is_gathered = True
        replicas: list[int] = role.workers.gather_values(role.replica)
        shares = tuple(role.shares[x] / replicas.count(x) for x in replicas)
        self.evaluating = Role(role.workers, role.workers.rank, shares)  # each has the whole model
        self.leads_replica = replicas.index(role.replica) == role.workers.rank
        self._leads_team = self.leads_replica and (not role.team or role.team[0] == role.replica)

    def gather(self) -> None:
        """Make the model and the optimizer whole and alike on all workers, if they are not."""
        if not self._is_gathered:
            self._is_gathered = True
            self._strategy._gather()
            shares = self.evaluating.shares
            average_(self.workers, self._model.buffers(), shares[self.workers.rank] / sum(shares))

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Inside, each replica draws its own dropout. Outside, all draw alike for their data."""
        if self._is_gathered:
            self._is_gathered = False
            self._strategy._spread()
        key = self.role.replica * _SEED_STRIDE % 2**63
        _toggle_seed(key)
        try:
            yield
        finally:
            _toggle_seed(key)

    def pooled(self, loss: Mean) -> Mean:
        """The mean over all teams, from this one's."""
        if self.in_lock_step:
            return loss
        own = [loss.total, loss.count] if self._leads_team else [0.0, 0.0]
        return Mean(*self.workers.sum(np.array(own, np.float64)).tolist())

    def agree(self, stop: bool, received: int | None) -> tuple[bool, int | None]:
        """Whether any worker was asked to stop, and a signal that any has received."""
        if self.workers.size == 1:
            return stop, received
        self._strategy._before_meeting()
        votes = np.array([stop, received == signal.SIGINT, received == signal.SIGTERM], np.int64)
        stops, interrupts, terminations = self.workers.sum(votes)
        received = signal.SIGINT if interrupts else signal.SIGTERM if terminations else None
        return bool(stops), received


def require_same_batches(workers: Group, digest: str, what: str) -> None:
    own = np.frombuffer(digest.encode(), np.uint8)
    everyones = np.empty((workers.size, len(own)), np.uint8)
    workers._start_gather(own, everyones).wait()
    for rank in np.flatnonzero((everyones != everyones[0]).any(axis=1)):
        raise ValueError(
            f"Trainer: ranks 0 and {rank} differ in {what}; give every rank the same batches, "
            "unsharded and from the same seed, as each takes its own rows of them"
        )


def _toggle_seed(key: int) -> None:
    if key:
        seed, draws = get_rng_state().tolist()
        set_rng_state(tensor([seed ^ key, draws]))
