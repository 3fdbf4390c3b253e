"""The task's settings. docs/tasks/rbm.md says what each one means."""

from __future__ import annotations

from dataclasses import dataclass

from sampan.tasks.images import ImageSettings
from sampan.tasks.settings import setting

MAX_GIBBS_STEPS = 100  # each is compiled separately


@dataclass(frozen=True)
class Settings(ImageSettings):
    size: int | None = setting(None, "network", at_least=1)
    grey: bool | None = setting(None, "network")

    model: str = setting("rbm", "network", choices=("rbm",))
    hidden: int = setting(1000, "network", at_least=1)

    gibbs_steps: int = setting(1, at_least=1, below=MAX_GIBBS_STEPS + 1)
    batch_size: int = setting(100, at_least=1)
    lr: float = setting(0.1, at_least=0)
    momentum: float = setting(0.5, at_least=0, below=1)
    weight_decay: float = setting(2e-4, at_least=0)
