"""A parameter server, and the pieces of the parameters that it holds.

Servers never talk to each other. These are the messages between them and the workers:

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

import copy
import functools
import math
import signal
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from sampan import optim
from sampan.core.autograd import no_grad
from sampan.core.jit.compile import compile as compile_function
from sampan.core.jit.compile import repeatable
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import array_of, node_of, write_rows
from sampan.core.tensor.creation import from_numpy
from sampan.core.tensor.gradients import RowGradient, stored_values
from sampan.distributed.group import Link, receive, send
from sampan.distributed.rendezvous import join_as_server
from sampan.ir.dtypes import float32
from sampan.ir.node import Array
from sampan.optim.optimizer import (
    Optimizer,
    Params,
    moves_every_row,
)

# Their rules look at one element at a time, so they give the same result on any part of a tensor.
ELEMENTWISE = (
    optim.SGD,
    optim.Adadelta,
    optim.Adagrad,
    optim.Adam,
    optim.AdamW,
    optim.Adamax,
    optim.RMSprop,
)
BUILT_IN: dict[str, Callable[[Params], Optimizer]] = {
    kind.__name__: kind for kind in (*ELEMENTWISE, optim.LAMB, optim.LARS)
}

_LEAST_TO_SPLIT = 4096  # elements. Each piece costs two messages a step, however small it is

# How gradients and weights travel: whole, or as ascending, distinct indices and a row for each
Patch: TypeAlias = Tensor | tuple[Tensor, Tensor]


def run_server() -> None:
    """`sampan pserver`: serve one call of `fit` after another, until the program ends."""
    link = join_as_server()
    for number in (signal.SIGINT, signal.SIGTERM):  # the workers need the servers to save
        signal.signal(number, signal.SIG_IGN)
    while serve(link):
        pass


@repeatable()
def serve(link: Link, own: Optimizer | None = None) -> bool:
    """Serve the workers of `link` for one call of `fit`. Returns whether another may follow."""
    shard, layout = None, None
    while (message := receive(link, 0)[1])["kind"] == "load":
        if shard is None or message["layout"] != layout:  # or else keep its compiled update
            shard, layout = _Shard.of(message, own), message["layout"]
        shard.load(message)
        if not _Session(link, shard, message["teams"], message["staleness"]).run():
            return False
    return bool(message["kind"] == "finish")


class Piece(NamedTuple):
    number: int  # of its parameter, in the optimizer's order
    rows: range | None = None  # None for the whole

    def of(self, tensor: Tensor) -> Tensor:
        """A view of this part of the parameter, its gradient or its state. A scalar is whole."""
        if self.rows is None or not tensor.ndim:
            return tensor
        return tensor[self.rows.start : self.rows.stop]


def deal(
    shapes: Sequence[tuple[int, ...]], can_split: Sequence[bool], servers: int
) -> list[list[Piece]]:
    """Each server's pieces, in order, so that all hold about as many elements.

    Whole parameters go first, the largest to the emptiest server. The rows of the others are then
    poured in, filling one server after another to a common level. So the rows of a parameter go
    up with the server's number.
    """
    sizes = [math.prod(shape) for shape in shapes]
    poured = [n for n, size in enumerate(sizes) if can_split[n] and size >= _LEAST_TO_SPLIT]
    shards: list[list[Piece]] = [[] for _ in range(servers)]
    loads = [0] * servers
    for number in sorted(set(range(len(sizes))) - set(poured), key=lambda n: (-sizes[n], n)):
        server = loads.index(min(loads))
        shards[server].append(Piece(number))
        loads[server] += sizes[number]

    left, server = sum(sizes[number] for number in poured), 0
    for number in poured:
        start, length = 0, shapes[number][0]
        width = sizes[number] // length
        while start < length:
            room = _level(loads[server:], left) - loads[server]
            rows = range(start, min(start + round(room / width), length))
            if rows:
                shards[server].append(Piece(number, rows))
                loads[server] += len(rows) * width
                start, left = rows.stop, left - len(rows) * width
            if start < length:
                server += 1  # the last has room for all that is left
    return [sorted(shard, key=lambda piece: piece.number) for shard in shards]


def as_patch(grad: Tensor | RowGradient) -> Patch:
    """A gradient on the host, without the rows of zeros that stand for repeated lookups."""
    if not isinstance(grad, RowGradient):
        return grad.cpu()
    indices = _host(grad.indices).astype(np.int64)
    is_last = np.diff(indices, append=-1) != 0
    return from_numpy(indices[is_last]), from_numpy(_host(grad.rows)[is_last])


def within(patch: Patch, piece: Piece) -> Patch:
    """What falls in `piece`, whose first row is then row 0."""
    if isinstance(patch, Tensor):
        return piece.of(patch)
    if piece.rows is None:
        return patch
    indices, rows = patch
    first, last = np.searchsorted(_host(indices), [piece.rows.start, piece.rows.stop]).tolist()
    return indices[first:last] - piece.rows.start, rows[first:last]


@no_grad()
def write(parameter: Tensor, piece: Piece, patch: Patch) -> None:
    """Overwrite what `patch` covers of a piece."""
    if isinstance(patch, Tensor):
        piece.of(parameter).copy_(patch)
    elif len(patch[0]):
        indices = patch[0] + (piece.rows.start if piece.rows else 0)
        write_rows(parameter, *(node_of(x.to(parameter.device)) for x in (indices, patch[1])))


class _Shard:
    """One server's pieces of the parameters, and the optimizer that updates them.

    Pieces go by their positions here. The model that they came from is unknown.
    """

    def __init__(self, values: Sequence[Tensor], optimizer: Optimizer) -> None:
        self.values = values
        self._optimizer = optimizer
        self._dense_step = compile_function(optimizer.step)

    @staticmethod
    def of(description: Mapping[str, Any], own: Optimizer | None) -> _Shard:
        """An optimizer that is not built in takes its rule from `own`, the script's."""
        values = description["values"]
        groups = [
            {**group, "params": [values[position] for position in group["params"]]}
            for group in description["optimizer"]["param_groups"]
        ]
        if own is None:
            return _Shard(values, BUILT_IN[description["rule"]](groups))
        optimizer = copy.copy(own)
        Optimizer.__init__(optimizer, groups, own.defaults)
        return _Shard(values, optimizer)

    def load(self, description: Mapping[str, Any]) -> None:
        for value, given in zip(self.values, description["values"], strict=True):
            value.copy_(given)
        self._optimizer.load_state_dict(description["optimizer"])

    def state(self) -> dict[int, dict[str, Tensor]]:
        state: dict[int, dict[str, Tensor]] = self._optimizer.state_dict()["state"]
        return state

    def summed(self, parts: Sequence[Mapping[int, Patch]]) -> dict[int, Tensor | RowGradient]:
        """The gradient of each piece for which any worker has one."""
        return {
            position: _summed(patches, value.shape)
            for position, value in enumerate(self.values)
            if (patches := [part[position] for part in parts if position in part])
        }

    def moved_whole(self) -> set[int]:
        """The pieces of which an update changes every row, whichever rows its gradient has."""
        optimizer = self._optimizer
        groups = [x for x in optimizer.param_groups if moves_every_row(optimizer, x.operands)]
        whole = {value for group in groups for value in group.params}
        return {position for position, value in enumerate(self.values) if value in whole}

    def update(
        self, grads: Mapping[int, Tensor | RowGradient], settings: Sequence[Mapping[str, Any]]
    ) -> None:
        for group, wanted in zip(self._optimizer.param_groups, settings, strict=True):
            for name, value in wanted.items():
                if group[name] != value:
                    group[name] = value
        # The numbers of rows vary in every way, which would mean program after program.
        for kind, step in (Tensor, self._dense_step), (RowGradient, self._optimizer.step):
            for position, grad in grads.items():
                self.values[position].grad = grad if isinstance(grad, kind) else None
            step()
        self._optimizer.zero_grad()


class _Changes:
    """What has changed in a shard since some workers last heard from it."""

    def __init__(self) -> None:
        self._whole: set[int] = set()
        self._rows: dict[int, Tensor] = {}

    def note(self, grads: Mapping[int, Tensor | RowGradient], shard: _Shard) -> None:
        moved_whole = shard.moved_whole()
        for position, grad in grads.items():
            if isinstance(grad, RowGradient) and position not in moved_whole:
                self._rows[position] = _union(
                    [self._rows.get(position, grad.indices), grad.indices]
                )
            else:
                self._whole.add(position)

    def take(self, shard: _Shard) -> dict[int, Patch]:
        """The present values of all that, which then counts as heard."""
        patches: dict[int, Patch] = {n: (x, shard.values[n][x]) for n, x in self._rows.items()}
        patches |= {position: shard.values[position] for position in self._whole}
        self._whole, self._rows = set(), {}
        return patches


@dataclass
class _Team:
    """Workers whose gradients add up to one update. The first is their leader."""

    ranks: list[int]
    steps: int = 0  # whose updates have been made
    is_waiting: bool = False  # for the answer to its last push
    pushes: dict[int, Mapping[str, Any]] = field(default_factory=dict)  # so far, by rank
    grads: dict[int, Tensor | RowGradient] = field(default_factory=dict)  # their sum
    changes: _Changes = field(default_factory=_Changes)


class _Session:
    """The steps between a "load" and the next "gather"."""

    def __init__(self, link: Link, shard: _Shard, teams: list[list[int]], staleness: int) -> None:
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
            send(self._link, {"squared_norm": _squared_norm(team.grads)}, team.ranks[0])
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


def _squared_norm(grads: Mapping[int, Tensor | RowGradient]) -> float:
    stored = [stored_values(grad) for grad in grads.values()]
    return sum(float((x.to(float32) if x.dtype.is_half else x).norm()) ** 2 for x in stored)


def _level(loads: Sequence[int], amount: int) -> float:
    """How high `amount` comes, if it settles on the lowest of `loads`."""
    lowest = sorted(loads)
    return min((sum(lowest[:count]) + amount) / count for count in range(1, len(lowest) + 1))


def _summed(patches: Sequence[Patch], shape: tuple[int, ...]) -> Tensor | RowGradient:
    """The gradient that these add up to, in the order given. It may take the first one's memory."""
    sparse = [x for x in patches if isinstance(x, tuple)]
    if not sparse:
        total, *others = (x for x in patches if isinstance(x, Tensor))
        for other in others:
            np.add(_host(total), _host(other), out=_host(total))
        return total
    if len(sparse) < len(patches):
        dense = [x if isinstance(x, Tensor) else RowGradient(*x, shape).to_dense() for x in patches]
        return _summed(dense, shape)
    used = _union([indices for indices, _ in sparse])
    rows = np.zeros((len(used), *shape[1:]), sparse[0][1].dtype.numpy)
    for indices, values in sparse:
        rows[np.searchsorted(_host(used), _host(indices))] += _host(values)
    return RowGradient(used, from_numpy(rows), shape)


def _union(indices: Sequence[Tensor]) -> Tensor:
    return from_numpy(functools.reduce(np.union1d, map(_host, indices)))


def _host(tensor: Tensor) -> Array:
    return array_of(tensor, "a parameter server")
