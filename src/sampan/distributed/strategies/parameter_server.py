"""`ParameterServer`: who serves, who works with whom, and a worker's part in each step.

server.py has the servers' side, and lists the messages.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from sampan.core.functions import cat
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import storage_of
from sampan.core.tensor.gradients import RowGradient
from sampan.distributed import rendezvous
from sampan.distributed.collectives import all_reduce
from sampan.distributed.group import Group, Link, Outbox, receive, send
from sampan.distributed.rendezvous import world
from sampan.distributed.strategies.base import (
    Role,
    Strategy,
    Synchronizer,
    checked_shares,
    require_whole,
)
from sampan.distributed.strategies.server import (
    BUILT_IN,
    ELEMENTWISE,
    Piece,
    as_patch,
    deal,
    serve,
    within,
    write,
)
from sampan.nn import Module
from sampan.optim import Optimizer
from sampan.optim.optimizer import parameters_of

_STALENESS = 2


class ParameterServer(Strategy):
    """Workers send gradients to servers, which each update a shard of the weights and return it.

    The servers are the job's `sampan pserver` ranks, or else the last `servers` ranks, by default
    one. The workers form `worker_groups`, each of which makes an update of its own from its rows
    of a batch. No group begins a step more than `staleness` steps ahead of the slowest, by default
    two. `shares` has a number for each worker, in proportion to which they take a batch's rows.

    Making one is a collective.
    """

    def __init__(
        self,
        group: Group | None = None,
        *,
        servers: int | None = None,
        worker_groups: int = 1,
        staleness: int | None = None,
        shares: Sequence[float] = (),
    ) -> None:
        require_whole("parameter-server", 1, servers=servers, worker_groups=worker_groups)
        require_whole("parameter-server", 0, staleness=staleness)
        if staleness is not None and worker_groups == 1:
            raise ValueError("parameter-server: staleness needs worker_groups of 2 or more")
        super().__init__(group or world())
        pservers = rendezvous.pserver_link if self.group is world() else None
        workers = _count_workers(self.group, pservers, servers, worker_groups)
        self.synchronizer = ParameterServerSynchronizer(
            self.group,
            pservers,
            checked_shares("parameter-server", shares, workers, "workers"),
            worker_groups,
            _STALENESS if staleness is None else staleness,
        )


class ParameterServerSynchronizer(Synchronizer):
    """The first ranks are the workers, one for each of `shares`, and form `teams` teams."""

    def __init__(
        self,
        group: Group,
        pservers: Link | None,
        shares: tuple[float, ...],
        teams: int,
        staleness: int,
    ) -> None:
        super().__init__(group)
        self._has_pservers = pservers is not None
        self._shares = shares
        self._staleness = staleness
        workers = len(shares)
        bounds = [workers * n // teams for n in range(teams + 1)]
        self._teams = [range(*pair) for pair in pairwise(bounds)]
        self._link = pservers or Link.among(group)
        self._workers = group.split(int(group.rank >= workers))
        self.teammates = group.split(sum(team.stop <= group.rank for team in self._teams))
        self._pushed: tuple[list[Tensor | RowGradient | None], float | None] = [], None

    def start(self, model: Module, optimizer: Optimizer) -> Role | None:
        self._optimizer = optimizer
        if self._has_pservers and type(optimizer) not in BUILT_IN.values():
            raise TypeError(
                f"parameter-server: a pserver runs none of the program's code, and so cannot apply "
                f"{type(optimizer).__name__}; use an optimizer of sampan.optim, or start the "
                "program on all ranks and give servers=M"
            )
        for team in self._teams:
            if self.group.rank in team:
                apart = team if len(self._teams) > 1 else None
                return Role(self._workers, self.group.rank, self._shares, apart)
        return None

    def serve(self) -> None:
        serve(self._link, None if type(self._optimizer) in BUILT_IN.values() else self._optimizer)

    def spread(self) -> None:
        self._client = _Client(self._link, [list(team) for team in self._teams], self._optimizer)
        if self.group.rank == 0:
            self._client.load(self._staleness)

    def exchange(
        self, parameters: Sequence[Tensor], uses: Sequence[int], loss: Tensor, size_ratio: int
    ) -> Tensor:
        """The servers sum the gradients."""
        return all_reduce(loss, self.teammates)

    def pool_faults(self, faults: Tensor) -> Tensor:
        return all_reduce(faults, self.teammates)

    def update(self, optimizer: Optimizer, max_grad_norm: float | None) -> None:
        """Only keep the gradients: how many rows of a table travel depends on the data."""
        self._pushed = [x.grad for x in parameters_of(optimizer)], max_grad_norm

    def team_gradients(self, exchanged: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: all_reduce(grad, self.teammates) for name, grad in exchanged.items()}

    def after_step(self, step: int) -> None:
        if self._client.is_outdated():
            self.gather()
            self.spread()
        pushed, self._pushed = self._pushed, ([], None)
        self._client.push(*pushed)

    def gather(self) -> None:
        self._client.gather()

    def finish(self) -> None:
        if self.group.rank == 0:
            send(self._link, {"kind": "finish"}, *range(self._workers.size, self._link.size))


class _Client:
    """A worker's side of the messages, from one "load" to the next "gather".

    In `link`, the servers follow the workers.
    """

    def __init__(self, link: Link, teams: list[list[int]], optimizer: Optimizer) -> None:
        self._link = link
        self._teams = teams
        self._optimizer = optimizer
        self._parameters = parameters_of(optimizer)
        self._can_split = _can_split(optimizer)
        workers = sum(map(len, teams))
        shards = deal([x.shape for x in self._parameters], self._can_split, link.size - workers)
        self._shards = dict(enumerate(shards, workers))  # by rank
        self._versions = self._current_versions()

    def is_outdated(self) -> bool:
        """Whether the optimizer has gained parameters, or changed in which it needs whole."""
        return self._can_split != _can_split(self._optimizer)

    def load(self, staleness: int) -> None:
        """Give the servers this worker's parameters and optimizer state."""
        saved = self._optimizer.state_dict()
        for server, pieces in self._shards.items():
            values = [piece.of(self._parameters[piece.number].detach()) for piece in pieces]
            optimizer = _part_of(saved, pieces)
            rule = type(self._optimizer).__name__
            forms = [(x.dtype.name, x.shape) for x in values]
            message = {
                "kind": "load",
                "rule": rule,
                "values": values,
                "optimizer": optimizer,
                "layout": (rule, forms, [group["params"] for group in optimizer["param_groups"]]),
                "teams": self._teams,
                "staleness": staleness,
            }
            send(self._link, message, server)

    def push(self, grads: Sequence[Tensor | RowGradient | None], max_norm: float | None) -> None:
        """Send a gradient or None for each parameter, and take in the weights that come back."""
        self._require_unchanged()
        patches = {n: as_patch(grad) for n, grad in enumerate(grads) if grad is not None}
        groups = self._optimizer.param_groups
        settings = [{name: x[name] for name in self._optimizer.defaults} for x in groups]
        outbox = Outbox(self._link)
        for server, pieces in self._shards.items():
            parts = {
                position: within(patches[piece.number], piece)
                for position, piece in enumerate(pieces)
                if piece.number in patches
            }
            message = {"grads": parts, "settings": settings, "is_clipped": max_norm is not None}
            outbox.post({"kind": "push", **message}, server)
        if max_norm is not None and any(team[0] == self._link.rank for team in self._teams):
            norm = sum(answer["squared_norm"] for answer in self._answers().values()) ** 0.5
            scale = min(max_norm / (norm + 1e-6), 1.0)  # as clip_grad_norm_ has it
            outbox.post({"kind": "scale", "scale": scale}, *self._shards)
        self._take_changes(self._answers())
        outbox.flush()

    def gather(self) -> None:
        """Wait for all workers, and take in the last changes and the optimizer's state."""
        self._require_unchanged()
        send(self._link, {"kind": "gather"}, *self._shards)
        answers = self._answers()
        self._take_changes(answers)
        parts: dict[int, list[Mapping[str, Tensor]]] = defaultdict(list)
        for server, pieces in self._shards.items():
            for position, state in answers[server]["state"].items():
                parts[pieces[position].number].append(state)
        states = {number: _joined(states) for number, states in sorted(parts.items())}
        self._optimizer.load_state_dict({**self._optimizer.state_dict(), "state": states})

    def _answers(self) -> dict[int, dict[str, Any]]:
        """One from each server. Taking them as they come means that none waits for another."""
        answers = dict(receive(self._link) for _ in self._shards)
        return {server: answers[server] for server in self._shards}

    def _take_changes(self, answers: Mapping[int, Mapping[str, Any]]) -> None:
        for server, pieces in self._shards.items():
            for position, patch in answers[server]["changes"].items():
                write(self._parameters[pieces[position].number], pieces[position], patch)
        self._versions = self._current_versions()

    def _current_versions(self) -> list[object]:
        return [storage_of(parameter).read() for parameter in self._parameters]

    def _require_unchanged(self) -> None:
        for number, version in enumerate(self._current_versions()):
            if version is not self._versions[number]:
                raise RuntimeError(
                    f"parameter-server: a worker wrote to parameter {number}, of shape "
                    f"{self._parameters[number].shape}, while the servers held it, and the change "
                    "would be lost; make it in on_start or after a validation, or use allreduce"
                )


def _count_workers(group: Group, pservers: Group | None, servers: int | None, teams: int) -> int:
    if pservers and servers not in (None, pservers.size - group.size):
        raise ValueError(
            f"parameter-server: servers is {servers}, but the job has "
            f"{pservers.size - group.size} pserver ranks; leave servers out"
        )
    serving = 0 if pservers else servers or 1
    if group.size - serving < teams:
        raise ValueError(
            f"parameter-server: servers={serving} and worker_groups={teams} need at least "
            f"{serving + teams} ranks, but there are {group.size}; start more with --workers "
            "or mpiexec -n"
        )
    return group.size - serving


def _can_split(optimizer: Optimizer) -> list[bool]:
    """A rule or a clipping that takes a parameter's norm needs all of it on one server."""
    is_elementwise = type(optimizer) in ELEMENTWISE
    groups = optimizer.param_groups
    return [is_elementwise and not group["clip_norm"] for group in groups for _ in group.params]


def _part_of(saved: Mapping[str, Any], pieces: Sequence[Piece]) -> dict[str, Any]:
    """The `state_dict` of an optimizer that has only `pieces`, with the same groups."""
    positions = {piece.number: position for position, piece in enumerate(pieces)}
    return {
        "state": {
            position: {name: piece.of(x) for name, x in saved["state"][piece.number].items()}
            for position, piece in enumerate(pieces)
            if piece.number in saved["state"]
        },
        "param_groups": [
            {**group, "params": [positions[n] for n in group["params"] if n in positions]}
            for group in saved["param_groups"]
        ],
    }


def _joined(states: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """A parameter's state, from that of its pieces. They agree on scalars, such as the step."""
    return {
        name: cat([state[name] for state in states]) if first.ndim else first
        for name, first in states[0].items()
    }
