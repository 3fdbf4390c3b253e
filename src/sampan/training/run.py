"""`Run`: what callbacks see of one call of `fit`."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from sampan.nn import Module
from sampan.optim import Optimizer
from sampan.training.journal import Record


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
