"""A stateful model's state, which ranks hold by rows and a checkpoint holds whole."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from sampan.core.creation import from_numpy
from sampan.core.trees import flatten, unflatten
from sampan.nn import Module
from sampan.training.batches import Batch
from sampan.training.crew import Crew
from sampan.training.division import Axes, Division
from sampan.training.modes import trial


class CarriedRows:
    """Each method also takes the `batch` that the state came from."""

    def __init__(
        self, model: Module, crew: Crew, division: Division, axes_of: Callable[[Batch], Axes]
    ) -> None:
        self._model = model
        self._crew = crew
        self._division = division
        self._axes_of = axes_of
        self._axes: list[int | None] | None = None

    def joined(self, state: Any, batch: Batch) -> Any:
        """The state of all rows, from each worker's."""
        if state is None or self._division.is_whole:
            return state
        pieces = self._division.pieces(self._axes_of(batch).size(batch))
        contributes = self._crew.leads_replica and bool(pieces[self._crew.role.replica])
        replicas = self._crew.workers.gather_values(self._crew.role.replica)
        tensors, structure = flatten(state)
        for position, axis in enumerate(self._row_axes(batch)):
            if axis is not None:
                rows = np.moveaxis(tensors[position].numpy(), axis, 0)
                parts = self._crew.workers.gather(rows if contributes else rows[:0])
                whole = np.concatenate([parts[x] for x in np.argsort(replicas)])
                tensors[position] = from_numpy(np.ascontiguousarray(np.moveaxis(whole, 0, axis)))
        return unflatten(structure, tensors)

    def own(self, state: Any, batch: Batch) -> Any:
        """This worker's state, from that of all rows."""
        if state is None or self._division.is_whole:
            return state
        rows = self._division.rows(self._axes_of(batch).size(batch))
        tensors, structure = flatten(state)
        for position, axis in enumerate(self._row_axes(batch)):
            if axis is not None:
                tensors[position] = tensors[position].narrow(axis, rows.start, len(rows)).clone()
        return unflatten(structure, tensors)

    def _row_axes(self, batch: Batch) -> list[int | None]:
        """For each tensor of the state, the axis that grows when the model is given another row.

        Sizes alone cannot tell: two layers on two rows give an LSTM's state as (2, 2, hidden).
        """
        if self._axes is None:
            axes = self._axes_of(batch)
            one = axes.cut(batch, range(1))
            two = axes.joined(one, one)
            with trial(self._model):
                states = [flatten(self._model(*x[:-1], None)[1])[0] for x in (one, two)]
            self._axes = [
                next((axis for axis in range(x.ndim) if x.shape[axis] != y.shape[axis]), None)
                for x, y in zip(*states, strict=True)
            ]
        return self._axes
