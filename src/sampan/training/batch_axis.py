"""Noticing that the axis along which ranks would cut a batch is time, and not its examples."""

from __future__ import annotations

import warnings

import numpy as np

from sampan.core.trees import flatten
from sampan.ir.node import Array
from sampan.nn import Module
from sampan.training.batches import Batch
from sampan.training.division import Division
from sampan.training.modes import trial

_ROUNDING = 1e-3  # of an output's largest element. The runs that are compared have the same shapes


class BatchAxisCheck:
    """Inputs and targets that both have time first can be cut along axis 0 without any error.

    So rank 0 tries a model that may take such batches, once, before any layer is split.
    """

    def __init__(self, model: Module, stateful: bool, is_wanted: bool) -> None:
        self._model = model
        self._state = [None] if stateful else []
        self._is_due = is_wanted and (
            stateful or any(getattr(x, "batch_first", True) is False for x in model.modules())
        )

    def look_at(self, batch: Batch, division: Division) -> None:
        if not self._is_due:
            return
        self._is_due = False
        if division.size(batch) > 1 and self._mixes_rows(batch, division):
            warnings.warn(
                "Trainer: the ranks cut each batch along axis 0, but the model's output for one "
                "row depends on the others, so the results will not be those of one process; if "
                "time comes first, give batch_dim=1",
                RuntimeWarning,
                stacklevel=2,
            )

    def _mixes_rows(self, batch: Batch, division: Division) -> bool:
        """If not, each output for two rows is also one for the first twice or the second twice."""
        pair = division.cut(batch, range(2))
        twins = (division.doubled(division.cut(pair, range(n, n + 1))) for n in range(2))
        for both, first, second in zip(*map(self._outputs, (pair, *twins)), strict=False):
            if both.ndim and both.size and both.shape == first.shape == second.shape:
                change = np.minimum(abs(both - first), abs(both - second))
                if change.max() > _ROUNDING * abs(both).max():
                    return True
        return False

    def _outputs(self, batch: Batch) -> list[Array]:
        with trial(self._model):
            output = self._model(*batch[:-1], *self._state)
        tensors = flatten(output[0] if self._state else output)[0]
        return [np.nan_to_num(x.float().numpy(), posinf=0, neginf=0) for x in tensors]
