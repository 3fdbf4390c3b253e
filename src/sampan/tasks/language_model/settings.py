"""The task's settings. docs/tasks/language-model.md says what each one means."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from sampan.tasks.language_model.units import UNITS
from sampan.tasks.settings import MAX_LAYERS, TaskSettings, overridden, setting
from sampan.zoo.recurrent import CELLS

RECIPES: dict[str, dict[str, Any]] = {
    # Zaremba, Sutskever and Vinyals (2014) sum the loss over a window's 20 steps, and use a rate of
    # 1 and a norm of 5. The loss here is a mean, so the same update takes 1 * 20 and 5 / 20.
    "zaremba-small": {
        "unit": "word",
        "embedding": 200,
        "hidden": 200,
        "dropout": 0.0,
        "init_range": 0.1,
        "epochs": 13,
        "batch_size": 20,
        "window": 20,
        "optimizer": "sgd",
        "lr": 20.0,
        "halve_after": 4,
        "max_grad_norm": 0.25,
    }
}


@dataclass(frozen=True)
class Settings(TaskSettings):
    recipe: str | None = setting(None, choices=RECIPES)

    unit: str = setting("character", "network", choices=UNITS)
    max_vocabulary: int = setting(10_000, at_least=3)

    model: str = setting("lstm", "network", choices=CELLS)
    embedding: int = setting(128, "network", at_least=1)
    hidden: int = setting(256, "network", at_least=1)
    layers: int = setting(2, "network", at_least=1, below=MAX_LAYERS + 1)
    tied: bool = setting(False, "network")
    dropout: float = setting(0.1, at_least=0, below=1)
    init_range: float | None = setting(None, at_least=0)

    batch_size: int = setting(32, at_least=1)
    window: int = setting(64, at_least=1)
    optimizer: str = setting("adam", choices=("adam", "sgd"))
    lr: float = setting(0.004, at_least=0)
    halve_after: int | None = setting(None, at_least=1)
    max_grad_norm: float = setting(1.0, at_least=0)  # 0 turns clipping off

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """A recipe stands between the defaults and `values`."""
        recipe = cls(recipe=values.get("recipe")).recipe
        return super().parse(overridden(RECIPES[recipe] if recipe else {}, values))
