"""What a `Trainer` and a call of its `fit` were asked for, checked before any work is done."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sampan.metrics import Metric
from sampan.metrics.metric import Tally
from sampan.training.batches import Batch, BatchDim, Count, Loss, option_of
from sampan.training.callbacks import Callback


@dataclass(frozen=True)
class TrainerOptions:
    """The arguments of `Trainer`, which says what they mean."""

    loss: Loss
    count: Count | None
    metrics: list[Metric]
    schedule_by: str
    accumulation: int
    max_grad_norm: float | None
    monitor: str | None
    maximize: bool | None
    callbacks: list[Callback]
    stateful: bool
    compile: bool
    precision: str
    progress: bool
    batch_dim: BatchDim | None

    def __post_init__(self) -> None:
        _require_count("accumulation", self.accumulation)
        if self.max_grad_norm is not None and not self.max_grad_norm > 0:
            raise ValueError(f"Trainer: max_grad_norm must be positive, not {self.max_grad_norm}")
        if self.precision != "fp32" and not self.compile:
            raise ValueError(f"Trainer: precision={self.precision!r} needs compile=True")
        if self.schedule_by not in ("step", "epoch"):
            raise ValueError(
                f"Trainer: schedule_by must be 'step' or 'epoch', not {self.schedule_by!r}"
            )
        if self.batch_dim is not None:
            _require_batch_dim(self.batch_dim)
        if option_of(self.loss, "reduction", "mean") == "none":
            raise ValueError("Trainer: the loss must be one number; give it reduction='mean'")
        if self.maximize is None and self.monitor not in (None, "loss", "valid_loss"):
            raise ValueError(
                f"Trainer: is a higher {self.monitor} better? Give maximize=True or False"
            )


@dataclass(frozen=True)
class FitOptions:
    """The arguments of `Trainer.fit`."""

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
                _require_count(name, getattr(self, name))
        _require_count("keep", self.keep)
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


def monitored(options: TrainerOptions, fit: FitOptions) -> str:
    """The name of the quantity that the best weights, early stopping and a plateau schedule follow.

    One that no record will have is refused now, rather than after an epoch.
    """
    metrics = options.metrics
    monitor = options.monitor or ("loss" if fit.valid is None else "valid_loss")
    names = [] if fit.valid_every else ["loss"]
    if fit.valid is not None:
        tallies = [x for x in metrics if isinstance(x, Tally)]
        if monitor.startswith("valid_") and len(tallies) < len(metrics):
            return monitor  # a metric of the user's may yet supply any name
        names += ["valid_loss", *(f"valid_{name}" for x in tallies for name in x.compute())]
    require_among(monitor, names)
    return monitor


def require_among(monitor: str, names: Sequence[str]) -> None:
    if monitor not in names:
        raise ValueError(f"Trainer: cannot monitor {monitor!r}; there are: {', '.join(names)}")


def _require_count(name: str, value: object) -> None:
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"Trainer: {name} must be a positive whole number, not {value!r}")


def _require_batch_dim(batch_dim: Any) -> None:
    *inputs, target = (batch_dim or [None]) if isinstance(batch_dim, tuple | list) else [batch_dim]
    if not all(isinstance(x, int) and x >= 0 for x in [target, *filter(None, inputs)]):
        raise ValueError(
            "Trainer: batch_dim must be an axis from 0, or one for each part of a batch, "
            f"where an input may have None; not {batch_dim!r}"
        )
