"""A server's side of the conversation. Servers never talk to each other.

From      To a server                                   Its answer
rank 0    "load": a shard, and who the workers are      none
worker    "push": gradients, once a step                the changes, when its team may go on
leader    "scale": the factor that clips them           (comes between those two)
worker    "gather"                                      the changes and the optimizer's state
rank 0    "finish": this call of `fit` is over          none
rank 0    "exit": so is the program                     none

To clip by the joint norm, a team's leader first gets the squared norm of each server's part.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from sampan.core.compile import repeatable
from sampan.core.tensor import Tensor
from sampan.core.tensor.sparse import RowGradient, stored_values
from sampan.distributed.link import Link
from sampan.distributed.parameter_server.messages import receive, send
from sampan.distributed.parameter_server.shard import Changes, Shard, squared_norm
from sampan.optim import Optimizer


@repeatable()
def serve(link: Link, own: Optimizer | None = None) -> bool:
    """Serve the workers of `link` for one call of `fit`. Returns whether another may follow."""
    shard, layout = None, None
    while (message := receive(link, 0)[1])["kind"] == "load":
        if shard is None or message["layout"] != layout:  # or else keep its compiled update
            shard, layout = Shard.of(message, own), message["layout"]
        shard.load(message)
        if not _Stretch(link, shard, message["teams"], message["staleness"]).run():
            return False
    return bool(message["kind"] == "finish")


@dataclass
class _Team:
    """Workers whose gradients add up to one update. The first is their leader."""

    ranks: list[int]
    steps: int = 0  # whose updates have been made
    is_waiting: bool = False  # for the answer to its last push
    pushes: dict[int, Mapping[str, Any]] = field(default_factory=dict)  # so far, by rank
    grads: dict[int, Tensor | RowGradient] = field(default_factory=dict)  # their sum
    changes: Changes = field(default_factory=Changes)


class _Stretch:
    """The steps between a "load" and the next "gather"."""

    def __init__(self, link: Link, shard: Shard, teams: list[list[int]], staleness: int) -> None:
        self._link = link
        self._shard = shard
        self._teams = [_Team(ranks) for ranks in teams]
        self._staleness = staleness

    def run(self) -> bool:
        """Returns False if the program ended first."""
        working = {rank: team for team in self._teams for rank in team.ranks}
        while working:
            rank, message = receive(self._link)
            if message["kind"] == "exit":
                return False
            team = working[rank]
            match message["kind"]:
                case "push":
                    team.pushes[rank] = message
                    if len(team.pushes) == len(team.ranks):
                        self._combine(team)
                case "scale":
                    for grad in team.grads.values() if message["scale"] != 1 else ():
                        stored_values(grad).mul_(message["scale"])
                    self._update(team)
                case "gather":
                    del working[rank]
        for team in self._teams:
            self._answer(team, state=self._shard.state())
        return True

    def _combine(self, team: _Team) -> None:
        """Sum in the order of the ranks, not of arrival, so that a run repeats bit for bit."""
        team.grads = self._shard.summed([team.pushes[rank]["grads"] for rank in team.ranks])
        if team.pushes[team.ranks[0]]["is_clipped"]:
            send(self._link, {"squared_norm": squared_norm(team.grads)}, team.ranks[0])
        else:
            self._update(team)

    def _update(self, team: _Team) -> None:
        self._shard.update(team.grads, team.pushes[team.ranks[0]]["settings"])
        for each in self._teams:
            each.changes.note(team.grads, self._shard)
        team.pushes, team.grads = {}, {}
        team.steps += 1
        team.is_waiting = True
        slowest = min(each.steps for each in self._teams)
        for each in self._teams:
            if each.is_waiting and each.steps - slowest <= self._staleness:
                each.is_waiting = False
                self._answer(each)

    def _answer(self, team: _Team, **more: Any) -> None:
        send(self._link, {"changes": team.changes.take(self._shard), **more}, *team.ranks)
