"""Scoring batches, with their rows shared among the ranks and each counted once."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from sampan.distributed.group import Group
from sampan.distributed.state import gather_states
from sampan.distributed.strategy import Role
from sampan.distributed.waiting import note_progress
from sampan.metrics import Metric
from sampan.metrics.metric import Tally
from sampan.training.batches import Batch, Loss, as_tensors, digest, for_metrics, no_batches
from sampan.training.crew import require_same_batches
from sampan.training.division import Division
from sampan.training.feed import open_pass
from sampan.training.journal import Mean
from sampan.training.steps import Steps


def evaluate(
    batches: Iterable[Batch],
    steps: Steps,
    loss: Loss,
    metrics: Sequence[Metric],
    role: Role,
    divide: Callable[[Role], Division],
) -> dict[str, float]:
    """The same scores on all of `role.workers`, each of which is a replica of its own."""
    workers = role.workers
    if not all(hasattr(metric, "state_dict") for metric in metrics):
        role = Role(Group())  # its totals cannot travel, so each rank must see every row
    division = divide(role)
    mean, state, targets, is_empty = Mean(), None, hashlib.sha256(), True
    for metric in metrics:
        metric.reset()
    for batch in map(as_tensors, open_pass(batches, division)):
        is_empty = False
        note_progress()
        if workers.size > 1:
            targets.update(digest(batch[-1:]).encode())
        rows = division.own(batch)
        if rows is None:
            continue
        value, output, state = steps.score(rows, state, bool(metrics))
        if (count := float(steps.count(rows[-1]))) or division.is_whole:
            mean.add(float(value), count)
        for metric in metrics:
            metric.update(*for_metrics(loss, output, rows[-1]))
    require_same_batches(workers, targets.hexdigest(), "their evaluation batches")
    if is_empty:
        raise no_batches("evaluation")
    if not division.is_whole:
        mean = _merged(workers, mean, metrics)
    scores = {"loss": mean.value}
    for metric in metrics:
        for name, score in metric.compute().items():
            if name in scores:
                raise ValueError(f"Trainer: two results are called {name!r}; drop a metric")
            scores[name] = float(score)
    return dict(workers.broadcast_value(scores))  # devices of two kinds round differently


def _merged(workers: Group, mean: Mean, metrics: Sequence[Any]) -> Mean:
    """Give each metric what it has seen on all ranks, and return the mean over them."""
    own = vars(mean), [metric.state_dict() for metric in metrics]
    everyones = gather_states(workers, own)
    whole = Mean()
    for metric in metrics:
        metric.reset()
    for part, states in everyones:
        whole.merge(Mean(**part))
        for metric, state in zip(metrics, states, strict=True):
            # A tally replaces its totals on loading, and may refer to a whole model.
            other = copy.copy(metric) if isinstance(metric, Tally) else copy.deepcopy(metric)
            other.load_state_dict(state)
            metric.merge(other)
    return whole
