"""`ParameterServer`: who serves, who works with whom, and a worker's part in each step."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from sampan.core.tensor import Tensor
from sampan.core.tensor.sparse import RowGradient
from sampan.distributed.collectives import all_reduce
from sampan.distributed.group import Group
from sampan.distributed.joining import world
from sampan.distributed.link import Link
from sampan.distributed.parameter_server import dedicated
from sampan.distributed.parameter_server.client import Client
from sampan.distributed.parameter_server.messages import send
from sampan.distributed.parameter_server.server import serve
from sampan.distributed.parameter_server.shard import BUILT_IN
from sampan.distributed.strategy import Role, Strategy, checked_shares, require_whole
from sampan.nn import Module
from sampan.optim import Optimizer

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
        self._staleness = _STALENESS if staleness is None else staleness
        pservers = dedicated.link if self.group is world() else None
        self._has_pservers = pservers is not None
        workers = _count_workers(self.group, pservers, servers, worker_groups)
        self._shares = checked_shares("parameter-server", shares, workers, "workers")
        bounds = [workers * n // worker_groups for n in range(worker_groups + 1)]
        self._teams = [range(*pair) for pair in pairwise(bounds)]
        self._link = pservers or Link.among(self.group)
        self._workers = self.group.split(int(self.group.rank >= workers))
        self._teammates = self.group.split(
            sum(team.stop <= self.group.rank for team in self._teams)
        )
        self._pushed: tuple[list[Tensor | RowGradient | None], float | None] = [], None

    def _start(self, model: Module, optimizer: Optimizer) -> Role | None:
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

    def _serve(self) -> None:
        serve(self._link, None if type(self._optimizer) in BUILT_IN.values() else self._optimizer)

    def _spread(self) -> None:
        self._client = Client(self._link, [list(team) for team in self._teams], self._optimizer)
        if self.group.rank == 0:
            self._client.load(self._staleness)

    def _team(self) -> Group:
        return self._teammates

    def _exchange(self, parameters: Sequence[Tensor], uses: Sequence[int], loss: Tensor) -> Tensor:
        """The servers sum the gradients."""
        return all_reduce(loss, self._teammates)

    def _pool_faults(self, faults: Tensor) -> Tensor:
        return all_reduce(faults, self._teammates)

    def _update(self, optimizer: Optimizer, max_grad_norm: float | None) -> None:
        """Only keep the gradients: how many rows of a table travel depends on the data."""
        self._pushed = [x.grad for x in optimizer._params()], max_grad_norm

    def _team_gradients(self, exchanged: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: all_reduce(grad, self._teammates) for name, grad in exchanged.items()}

    def _after_step(self, step: int) -> None:
        if self._client.is_outdated():
            self._gather()
            self._spread()
        pushed, self._pushed = self._pushed, ([], None)
        self._client.push(*pushed)

    def _gather(self) -> None:
        self._client.gather()

    def _finish(self) -> None:
        if self.group.rank == 0:
            send(self._link, {"kind": "finish"}, *range(self._workers.size, self._link.size))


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
