"""`Client`: a worker's side of the conversation that server.py sets out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from sampan.core.functions import cat
from sampan.core.tensor import Tensor
from sampan.core.tensor.sparse import RowGradient
from sampan.distributed.link import Link
from sampan.distributed.parameter_server.messages import Outbox, receive, send
from sampan.distributed.parameter_server.patches import as_patch, within, write
from sampan.distributed.parameter_server.pieces import Piece, deal
from sampan.distributed.parameter_server.shard import ELEMENTWISE
from sampan.optim import Optimizer


class Client:
    """Lasts from one "load" to the next "gather". In `link`, the servers follow the workers."""

    def __init__(self, link: Link, teams: list[list[int]], optimizer: Optimizer) -> None:
        self._link = link
        self._teams = teams
        self._optimizer = optimizer
        self._parameters = optimizer._params()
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
        return [parameter._storage.read() for parameter in self._parameters]

    def _require_unchanged(self) -> None:
        for number, version in enumerate(self._current_versions()):
            if version is not self._versions[number]:
                raise RuntimeError(
                    f"parameter-server: a worker wrote to parameter {number}, of shape "
                    f"{self._parameters[number].shape}, while the servers held it, and the change "
                    "would be lost; make it in on_start or after a validation, or use allreduce"
                )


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
