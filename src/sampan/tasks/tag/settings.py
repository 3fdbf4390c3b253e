"""The task's settings. docs/tasks/tag.md says what each one means."""

from __future__ import annotations

from dataclasses import dataclass

from sampan.tasks.settings import MAX_LAYERS, Names, TaskSettings, setting

FORMATS = ("conll", "segmented", "peoples-daily", "text")


@dataclass(frozen=True)
class Settings(TaskSettings):
    format: str | None = setting(None, "files", choices=FORMATS)
    text: Names = setting((), "files")
    label: str | None = setting(None, "files")
    max_vocabulary: int = setting(50_000, at_least=4)
    max_length: int = setting(500, "use", at_least=1)
    vectors: str | None = None

    model: str = setting("lstm", "network", choices=("lstm",))
    embedding: int = setting(100, "network", at_least=1)
    filters: int = setting(128, "network", at_least=1)
    hidden: int = setting(128, "network", at_least=1)
    layers: int = setting(2, "network", at_least=1, below=MAX_LAYERS + 1)
    dropout: float = setting(0.4, at_least=0, below=1)
    word_dropout: float = setting(2.0, at_least=0)

    batch_size: int = setting(32, at_least=1)
    lr: float = setting(0.006, at_least=0)
    weight_decay: float = setting(0.05, at_least=0)
    max_grad_norm: float = setting(1.0, at_least=0)  # 0 turns clipping off
