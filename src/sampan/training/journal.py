"""What a run has done so far: its counters, its mean losses, and the records made of them."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

from sampan.training.progress import Progress

Record: TypeAlias = dict[str, float]

_STEPS_PER_RECORD = 100


class Mean:
    """The exact mean over all items, from the means of batches of any sizes."""

    def __init__(self) -> None:
        self.total = 0.0
        self.count = 0

    def add(self, mean: float, count: int) -> None:
        self.total += mean * count
        self.count += count

    @property
    def value(self) -> float:
        return self.total / max(self.count, 1)


class Journal:
    """Counts steps and epochs, and sends records to the display and to a JSON Lines file."""

    def __init__(self, progress: Progress, path: str | Path | None) -> None:
        self.steps = 0
        self.history: list[Record] = []  # one record for each finished epoch
        self._progress = progress
        self._path = path
        self._started = time.monotonic()
        self._recent_loss = Mean()
        self._epoch_loss = Mean()
        self._append("")  # find out now if the file cannot be written

    @property
    def epoch(self) -> int:
        """The epoch under way, counting from 1."""
        return len(self.history) + 1

    def end_step(self, loss: float, count: int, lr: float) -> None:
        self.steps += 1
        self._recent_loss.add(loss, count)
        self._epoch_loss.add(loss, count)
        self._progress.advance(self.epoch, self._recent_loss.value)
        if self.steps % _STEPS_PER_RECORD == 0:
            self._record("step", {"loss": self._recent_loss.value, "lr": lr})
            self._recent_loss = Mean()

    def end_epoch(self, valid: Mapping[str, float]) -> None:
        scores = {f"valid_{name}": value for name, value in valid.items()}
        self.history.append(self._record("epoch", {"loss": self._epoch_loss.value, **scores}))
        self._epoch_loss = Mean()

    def _record(self, event: str, values: Record) -> Record:
        seconds = round(time.monotonic() - self._started, 3)
        record = {"epoch": self.epoch, "step": self.steps, **values, "seconds": seconds}
        self._append(json.dumps({"event": event, **record}) + "\n")
        self._progress.report(record, is_summary=event == "epoch")
        return record

    def _append(self, text: str) -> None:
        if self._path is not None:
            with open(self._path, "a", encoding="utf-8") as file:
                file.write(text)
