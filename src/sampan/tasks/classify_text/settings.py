"""The task's settings. docs/tasks/classify-text.md says what each one means."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from sampan.data.text.labelled import FORMATS
from sampan.tasks.settings import Names, TaskSettings, setting
from sampan.zoo.text_classifiers import SUMMARIES

NETWORKS = ("bow", *SUMMARIES)

# Where other models' defaults differ from those of "bow"
_NEURAL = {"lr": 0.003, "dropout": 0.5, "max_length": 400, "max_vocabulary": 50_000}
_DEFAULTS = {"bow": {}, **dict.fromkeys(SUMMARIES, _NEURAL), "average": {**_NEURAL, "lr": 0.01}}
_PRETRAINED = {"lr": 1e-4, "dropout": 0.1, "max_length": 256}


@dataclass(frozen=True)
class Settings(TaskSettings):
    text: Names = setting((), "files")
    label: Names = setting((), "files")
    format: str | None = setting(None, "files", choices=FORMATS)
    separator: str | None = setting(None, "use")
    max_length: int = setting(2000, "use", at_least=4)
    threshold: float = setting(0.5, "use", at_least=0, below=1)

    model: str = setting("bow", "network")
    embedding: int = setting(128, "network", at_least=1)
    hidden: int = setting(128, "network", at_least=1)
    max_vocabulary: int = setting(500_000, at_least=2)
    vectors: str | None = None

    batch_size: int = setting(32, at_least=1)
    lr: float = setting(15.0, at_least=0)
    dropout: float = setting(0.0, at_least=0, below=1)
    class_weights: Names = ()
    refit: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in () if self.model in SUMMARIES else ("embedding", "hidden", "vectors"):
            self.refuse(name, f"is not for {self.model}; choose --model {' or '.join(SUMMARIES)}")

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        model = values.get("model", cls.model)
        defaults = _DEFAULTS[model] if model in NETWORKS else _PRETRAINED
        return super().parse({**defaults, **values})

    @classmethod
    def choices(cls, name: str) -> tuple[str, ...]:
        """Any other "model" is a run or a pretrained encoder."""
        return NETWORKS if name == "model" else super().choices(name)
