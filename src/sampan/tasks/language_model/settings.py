"""The task's settings. docs/language-model.md says what each one means."""

from __future__ import annotations

from dataclasses import dataclass

from sampan.tasks.language_model.units import UNITS
from sampan.tasks.settings import TaskSettings, setting
from sampan.zoo.language_model import CELLS


@dataclass(frozen=True)
class Settings(TaskSettings):
    unit: str = setting("character", choices=UNITS)
    max_vocabulary: int = setting(10_000, at_least=3)

    model: str = setting("lstm", choices=CELLS)
    embedding: int = setting(128, at_least=1)
    hidden: int = setting(256, at_least=1)
    layers: int = setting(2, at_least=1)
    dropout: float = setting(0.1, at_least=0, below=1)
    tied: bool = False

    batch_size: int = setting(32, at_least=1)
    window: int = setting(64, at_least=1)
    lr: float = setting(0.004, at_least=0)
    max_grad_norm: float = setting(1.0, at_least=0)  # 0 turns clipping off
