"""Code that a run calls as it goes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from sampan.training.journal import Record
from sampan.training.run import Run


class Callback:
    """Override any of these. They run outside the compiled step, so they may read values.

    On several ranks, every worker calls them alike. One that writes files or prints should set
    `on_every_rank` to False, and then runs only on rank 0.
    """

    on_every_rank = True

    def on_start(self, run: Run) -> None:
        """Before the first step. A resumed run has been restored, and `run.step` is not 0."""

    def on_step(self, run: Run, loss: float) -> None:
        """After each update of the weights."""

    def on_record(self, run: Run, record: Record) -> None:
        """For each line of metrics.jsonl, such as the summary of an epoch."""

    def on_score(self, run: Run, score: float) -> None:
        """For each new value of the monitored quantity."""

    def on_end(self, run: Run) -> None:
        """When the run has finished, rather than failed or been interrupted."""

    def close(self, run: Run) -> None:
        """Last of all, however the run ended."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint should keep: tensors and JSON values."""
        return {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take back what `state_dict` returned, before `on_start`."""


class EarlyStopping(Callback):
    """Stops the run once `patience` scores in a row have not improved by more than `min_delta`."""

    def __init__(self, patience: int, min_delta: float = 0.0) -> None:
        if not isinstance(patience, int) or patience < 1:
            raise ValueError(f"EarlyStopping: patience must be at least 1, not {patience}")
        if not min_delta >= 0:
            raise ValueError(f"EarlyStopping: min_delta must be at least 0, not {min_delta}")
        self.patience = patience
        self.min_delta = min_delta
        self._lowest = math.inf
        self._waited = 0

    def on_start(self, run: Run) -> None:
        if run.step == 0:
            self._lowest, self._waited = math.inf, 0

    def on_score(self, run: Run, score: float) -> None:
        cost = -score if run.maximize else score
        self._waited += 1
        if cost < self._lowest - self.min_delta:
            self._lowest, self._waited = cost, 0
        if self._waited >= self.patience:
            run.stop()

    def state_dict(self) -> dict[str, Any]:
        return {"lowest": self._lowest, "waited": self._waited}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._lowest, self._waited = state_dict["lowest"], state_dict["waited"]
