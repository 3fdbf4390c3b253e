"""Code that a run calls as it goes, and what it sees of the run.

The libraries of the callbacks that plot come with the `plot` extra.
"""

from __future__ import annotations

import io
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sampan.extras import require
from sampan.formats.outputs import write_atomically
from sampan.nn import Module
from sampan.optim import Optimizer
from sampan.training.directory import CURVE, EVENTS
from sampan.training.logs import Record
from sampan.utils.tensorboard import load_tensorboardx

_POSITION = ("event", "epoch", "step", "seconds")  # the keys of a record that are not results
_SECONDS_PER_DRAWING = 30  # a drawing takes longer than the epochs of a small model do
_OURS = ".sampan"  # ends the names of our files of events, since only those may be deleted
_MOST_MARKERS = 40  # on one line; more would hide it


@dataclass(eq=False, repr=False)
class Run:
    """What `fit` gives to callbacks. They may read its attributes, and call `stop`.

    `step` counts the updates made, and `epoch` is the one under way, from 1. `best` is the best
    value of `monitor` so far. `records` are the lines of metrics.jsonl, with those from before a
    resumption. Only the process whose `rank` is 0 should write to `out`, or print.
    """

    model: Module
    optimizer: Optimizer
    out: Path | None
    monitor: str
    maximize: bool
    rank: int
    step: int = 0
    epoch: int = 0
    best: float | None = None
    records: list[Record] = field(default_factory=list)
    _is_stop_asked: bool = field(default=False, init=False)  # the other ranks have yet to hear

    def stop(self) -> None:
        """Make this step the last. The epoch is still validated, recorded and saved."""
        self._is_stop_asked = True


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


class TensorBoard(Callback):
    """Writes every record as events, in the folder "tensorboard" of the run's directory."""

    on_every_rank = False

    def __init__(self) -> None:
        self._library = load_tensorboardx("TensorBoard")
        self._writer: Any = None

    def on_start(self, run: Run) -> None:
        # A killed run's events may end before its checkpoint or after it, so they are made anew.
        folder = _directory(run, self) / EVENTS
        for path in folder.glob(f"events.out.tfevents.*{_OURS}"):
            path.unlink()
        self._writer = self._library.FileWriter(str(folder), flush_secs=10, filename_suffix=_OURS)
        self._began = time.time() - (run.records[-1]["seconds"] if run.records else 0)
        for record in run.records:
            self.on_record(run, record)

    def on_record(self, run: Run, record: Record) -> None:
        for name, value in record.items():
            if name not in _POSITION:
                tag = name if "/" in name else f"{record['event']}/{name}"
                summary = self._library.summary.scalar(tag, value)
                self._writer.add_summary(summary, record["step"], self._began + record["seconds"])

    def close(self, run: Run) -> None:
        self._writer.close()


class LearningCurve(Callback):
    """Draws the losses, the metrics and the learning rate, as "curve.png" in the directory."""

    on_every_rank = False

    def __init__(self) -> None:
        self._library = require("matplotlib.figure", "plot", "LearningCurve")

    def on_start(self, run: Run) -> None:
        self._path = _directory(run, self) / CURVE
        self._drawn = time.monotonic()

    def on_record(self, run: Run, record: Record) -> None:
        if time.monotonic() - self._drawn > _SECONDS_PER_DRAWING:
            self._draw(run.records)

    def close(self, run: Run) -> None:
        self._draw(run.records)

    def _draw(self, records: Sequence[Record]) -> None:
        panels = _panels(records)
        if not panels:
            return
        columns = min(len(panels), 3)
        rows = math.ceil(len(panels) / columns)
        figure = self._library.Figure(figsize=(4.5 * columns, 3.4 * rows), layout="constrained")
        for number, (title, lines) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(rows, columns, number, title=title, xlabel="step")
            for label, points in lines.items():
                marker = "o" if len(points) <= _MOST_MARKERS else ""
                color = "C0" if label == "training" else "C1"
                axes.plot(
                    *zip(*points.items(), strict=True), color + marker + "-", ms=3, label=label
                )
            axes.set_xlim(0, 1.03 * records[-1]["step"])
            axes.locator_params("x", integer=True, nbins=6)
            axes.grid(alpha=0.3)
            axes.legend(frameon=False)
        picture = io.BytesIO()
        figure.savefig(picture, format="png", dpi=110)
        write_atomically(self._path, picture.getvalue())
        self._drawn = time.monotonic()


def _panels(records: Sequence[Record]) -> dict[str, dict[str, dict[int, float]]]:
    """For each quantity, its "training" and "validation" values by step."""
    # The training loss is recorded both by step and by epoch. Show whichever is finer.
    events = [record["event"] for record in records]
    finer = max(("epoch", "step"), key=events.count)
    panels: dict[str, dict[str, dict[int, float]]] = {"loss": {}}
    for record in records:
        for name, value in record.items():
            if name.startswith("valid_"):
                title, label = name.removeprefix("valid_"), "validation"
            elif name == "lr" or (name == "loss" and record["event"] == finer):
                title, label = "learning rate" if name == "lr" else name, "training"
            else:
                continue
            panels.setdefault(title, {}).setdefault(label, {})[record["step"]] = value
    return {title: lines for title, lines in panels.items() if lines}


def _directory(run: Run, user: Callback) -> Path:
    if run.out is None:
        raise ValueError(f"{type(user).__name__} writes to the run's directory; give fit an `out`")
    return run.out
