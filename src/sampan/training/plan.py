"""What a call of `fit` asks for."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sampan.training.batches import Batch


@dataclass(frozen=True)
class Plan:
    batches: Iterable[Batch]
    valid: Iterable[Batch] | None
    epochs: int | None
    steps: int | None
    valid_every: int | None
    statistics_every: int | None
    out: Path | None
    resume: bool
    save_every: int | None
    keep: int
    metadata: Mapping[str, Any]

    def __post_init__(self) -> None:
        length = self.steps if self.epochs is None else self.epochs
        if None not in (self.epochs, self.steps) or not isinstance(length, int) or length < 1:
            raise ValueError("Trainer: give a positive whole number of either epochs or steps")
        for name in ("valid_every", "statistics_every", "save_every"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        require_count("keep", self.keep)
        if self.out is None and (self.resume or self.save_every or self.metadata):
            raise ValueError("Trainer: resume, save_every and metadata need a directory, `out`")
        if self.valid is None and self.valid_every:
            raise ValueError("Trainer: valid_every needs validation batches, `valid`")
        for key, value in self.metadata.items():
            try:
                json.dumps({key: value})
            except (TypeError, ValueError) as error:
                raise TypeError(f"Trainer: metadata[{key!r}] must be plain JSON: {error}") from None

    @property
    def batches_per_epoch(self) -> int | None:
        try:
            return len(self.batches) if isinstance(self.batches, Sized) else None
        except TypeError:  # a loader has a length only if its source does
            return None


def require_count(name: str, value: object) -> None:
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"Trainer: {name} must be a positive whole number, not {value!r}")
