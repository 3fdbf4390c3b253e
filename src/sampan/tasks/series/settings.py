"""The task's settings. docs/tasks/series.md says what each one means."""

from __future__ import annotations

from dataclasses import dataclass

from sampan.tasks.settings import MAX_LAYERS, Names, TaskSettings, setting
from sampan.zoo.recurrent import CELLS

MAX_WINDOW = 99_999


@dataclass(frozen=True)
class Settings(TaskSettings):
    """Training fills in `label`, `inputs`, `classify`, `window` and `hidden` from the data."""

    label: Names = setting((), "use")
    inputs: Names | None = setting(None, "use")
    time: Names | None = setting(None, "use")
    group: str | None = setting(None, "use")
    day_first: bool | None = setting(None, "use")
    since: str | None = setting(None, "files")

    classify: bool | None = setting(None, "network")
    window: int | None = setting(None, "network", at_least=1, below=MAX_WINDOW + 1)
    horizon: int = setting(1, "network", at_least=1)

    model: str = setting("gru", "network", choices=CELLS)
    hidden: int | None = setting(None, "network", at_least=1)
    layers: int = setting(1, "network", at_least=1, below=MAX_LAYERS + 1)
    dropout: float = setting(0.1, at_least=0, below=1)

    batch_size: int = setting(32, at_least=1)
    lr: float = setting(0.01, at_least=0)
    weight_decay: float = setting(0.1, at_least=0)
