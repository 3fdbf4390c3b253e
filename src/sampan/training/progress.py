"""Showing a run's progress on standard error."""

from __future__ import annotations

import sys
from typing import Self

import rich.console
import rich.progress

from sampan.training.journal import Record


class Progress:
    """A live bar on a terminal. Elsewhere, such as in a log file, plain lines take its place."""

    def __init__(self, step: int, total_steps: int | None, visible: bool) -> None:
        self._total = "" if total_steps is None else f"/{total_steps}"
        self._visible = visible
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TimeRemainingColumn(),
            rich.progress.TextColumn("{task.description}"),
            console=rich.console.Console(stderr=True),
            disable=not (visible and sys.stderr.isatty()),
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
        )
        self._task = self._bar.add_task("starting", total=total_steps, completed=step)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bar.disable:  # stopping a disabled bar prints an empty line
            self._bar.stop()

    def advance(self, epoch: int, loss: float) -> None:
        self._bar.update(self._task, advance=1, description=f"epoch {epoch}  loss {loss:.4f}")

    def report(self, record: Record) -> None:
        """Print a line. The bar, where there is one, says all that is not a summary."""
        if record["event"] == "statistics" or (record["event"] == "step" and not self._bar.disable):
            return
        parts = [f"epoch {record['epoch']}", f"step {record['step']}{self._total}"]
        parts += [
            f"{key} {x:.4f}" for key, x in record.items() if key.startswith(("loss", "valid_"))
        ]
        self.say("  ".join([*parts, f"{record['seconds']:.0f} s"]))

    def say(self, line: str) -> None:
        if self._visible:
            print(line, file=sys.stderr, flush=True)
