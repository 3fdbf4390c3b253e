"""What every task adds to a run: its settings, its model file, and the callbacks they ask for."""

from __future__ import annotations

import dataclasses
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from sampan.formats.atomic import write_atomically
from sampan.tasks.settings import TaskSettings
from sampan.training import Callback, EarlyStopping, LearningCurve, Run, TensorBoard
from sampan.training.directory import MODEL, SETTINGS

S = TypeVar("S", bound=TaskSettings)

_INCIDENTAL = ("device", "encoding", "save_every", "keep", "plot")


def essentials(settings: S) -> S:
    """`settings` with the default for each one that a resumed run may change."""
    return dataclasses.replace(settings, **{x: getattr(type(settings), x) for x in _INCIDENTAL})


def callbacks(
    out: Path, settings: TaskSettings, summary: str, save_model: Callable[[Path], None]
) -> list[Callback]:
    class Files(Callback):
        """A callback, because those run while the directory is locked."""

        def on_start(self, run: Run) -> None:
            text = json.dumps(dataclasses.asdict(settings), indent=2) + "\n"
            write_atomically(out / SETTINGS, text.encode())
            print(summary, file=sys.stderr)

        def on_end(self, run: Run) -> None:
            save_model(out / MODEL)
            print(f"saved {out / MODEL}", file=sys.stderr)

    chosen: list[Callback] = [Files()]
    if settings.patience is not None:
        chosen.append(EarlyStopping(settings.patience))
    if settings.plot:
        chosen += [TensorBoard(), LearningCurve()]
    return chosen


def model_file(path: str | Path) -> Path:
    """The model that `path` means: the file itself, or the one in a run's directory."""
    return Path(path, MODEL) if Path(path).is_dir() else Path(path)
