"""Scoring batches, with their rows shared among the ranks and each counted once."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import numpy as np

from sampan.distributed.group import Group
from sampan.distributed.state import gather_states
from sampan.distributed.strategy import Role
from sampan.distributed.waiting import note_progress
from sampan.ir.node import Array
from sampan.metrics.metric import Tally
from sampan.training.analysis import Analysis
from sampan.training.batches import Batch, as_tensors, digest, no_batches
from sampan.training.crew import require_same_batches
from sampan.training.division import Division
from sampan.training.feed import open_pass
from sampan.training.journal import Mean
from sampan.training.reading import Reading
from sampan.training.totals import Totals, items_in

if TYPE_CHECKING:
    from sampan.training.trainer import Trainer


class _WholeLoss:
    """The loss of all batches as one, from their totals, or else their mean by their items."""

    def __init__(self, totals: Totals | None) -> None:
        self._totals = totals
        self._mean = Mean()
        self._sums: list[Array] = []
        self._fixed: list[Array] = []

    def add(self, mean: Mean, sums: list[Array], fixed: list[Array], is_alike: bool) -> None:
        """`is_alike` says whether `sums` are this loss's totals."""
        self._mean.merge(mean)
        if not is_alike:
            self._totals = None
        elif not any(x.any() for x in sums):
            return
        elif not self._sums:
            self._sums, self._fixed = sums, fixed
        else:
            has_same_shapes = [x.shape for x in sums] == [x.shape for x in self._sums]
            if has_same_shapes and all(map(np.array_equal, fixed, self._fixed)):
                self._sums = list(map(np.add, self._sums, sums))
            else:
                self._totals = None

    def over(self, workers: Group) -> _WholeLoss:
        """What all `workers` have seen."""
        own = vars(self._mean), self._sums, self._fixed, self._totals is not None
        whole = _WholeLoss(self._totals)
        for mean, sums, fixed, is_alike in gather_states(workers, own):
            whole.add(Mean(**mean), sums, fixed, is_alike)
        return whole

    @property
    def value(self) -> float:
        exact = None if self._totals is None else self._totals.loss(self._sums, self._fixed)
        return self._mean.value if exact is None else exact


def evaluate(trainer: Trainer, batches: Iterable[Batch], role: Role) -> dict[str, float]:
    """The same scores on all of `role.workers`, each of which is a replica of its own."""
    workers, steps, metrics = role.workers, trainer._steps, trainer._metrics
    division, first, iterator = _begin(trainer, batches, role)
    loss, state, targets = _WholeLoss(first.totals), None, hashlib.sha256()
    reading = Reading(trainer._loss, metrics)

    def score(analysis: Analysis) -> Any:
        rows, is_own, *_ = division.portion(batch, analysis.axes)
        if not is_own:
            return state
        totals = analysis.totals
        result = steps.score(rows, state, totals, bool(metrics))
        if totals is None:
            items = float(steps.count(rows[-1]))
        else:
            items = items_in(totals.count(totals.early(result.totals)))
        sums, fixed = ([x.numpy().astype(np.float64).ravel() for x in each] for each in result[1:3])
        mean = Mean(float(result.loss) * items if items else 0.0, items)
        loss.add(mean, sums, fixed, totals == first.totals)
        reading.update(result.output, rows[-1], is_empty=not items)
        return result.state

    for metric in metrics:
        metric.reset()
    for batch in iterator:
        note_progress()
        if workers.size > 1:
            targets.update(digest(batch[-1:]).encode())
        state = trainer._analyzer.apply(score, [batch], division)
    require_same_batches(workers, targets.hexdigest(), "their evaluation batches")
    if not division.is_whole:
        loss = loss.over(workers)
        _merge(workers, metrics)
    scores = {"loss": loss.value}
    for metric in metrics:
        for name, value in metric.compute().items():
            if name in scores:
                raise ValueError(f"Trainer: two results are called {name!r}; drop a metric")
            scores[name] = float(value)
    return dict(workers.broadcast_value(scores))  # devices of two kinds round differently


def _begin(
    trainer: Trainer, batches: Iterable[Batch], role: Role
) -> tuple[Division, Analysis, Iterator[Batch]]:
    """A pass whose rows are shared if the ranks' results can be added up, and otherwise whole."""
    whole = trainer._division(Role(Group()))
    can_travel = all(hasattr(metric, "state_dict") for metric in trainer._metrics)
    division = trainer._division(role) if can_travel else whole
    iterator = map(as_tensors, open_pass(batches, division))
    if not (first := list(islice(iterator, 1))):
        raise no_batches("evaluation")
    analysis = trainer._analyzer.of(first, division)
    is_nested = analysis.totals is not None and analysis.totals.is_nested
    refusals = np.array([bool(analysis.why_not_cut or is_nested)], np.int64)
    if not division.is_whole and role.workers.sum(refusals).any():
        division = whole
        if hasattr(batches, "_only_rows"):  # it has made only this rank's rows
            first, iterator = [], map(as_tensors, open_pass(batches, whole))
    return division, analysis, chain(first, iterator)


def _merge(workers: Group, metrics: Sequence[Any]) -> None:
    """Give each metric what it has seen on all ranks."""
    everyones = gather_states(workers, [metric.state_dict() for metric in metrics])
    for metric in metrics:
        metric.reset()
    for states in everyones:
        for metric, state in zip(metrics, states, strict=True):
            # A tally replaces its totals on loading, and may refer to a whole model.
            other = copy.copy(metric) if isinstance(metric, Tally) else copy.deepcopy(metric)
            other.load_state_dict(state)
            metric.merge(other)
