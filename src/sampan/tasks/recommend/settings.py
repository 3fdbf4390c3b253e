"""The task's settings. docs/tasks/recommend.md says what each one means."""

from __future__ import annotations

from dataclasses import dataclass

from sampan.tasks.settings import TaskSettings, setting


@dataclass(frozen=True)
class Settings(TaskSettings):
    user: str | None = setting(None, "files")
    item: str | None = setting(None, "files")
    label: str | None = setting(None, "files")
    top_k: int | None = setting(None, "use", at_least=1)
    max_vocabulary: int = setting(1_000_000, at_least=2)

    model: str = setting("factorization", "network", choices=("factorization",))
    factors: int = setting(64, "network", at_least=1)
    penalty: float = setting(0.1, at_least=0)
    bias_prior: float = setting(3.0, at_least=0)

    batch_size: int = setting(1024, at_least=1)
    lr: float = setting(0.005, at_least=0)
