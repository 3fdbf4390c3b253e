"""What every task's training does around `Trainer.fit`: its files, its summary and its model."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import math
import sys
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from sampan.data import Dataset
from sampan.formats import Snapshot
from sampan.formats.atomic import write_atomically
from sampan.optim import Optimizer
from sampan.tasks import distribution
from sampan.tasks.model import TaskModel
from sampan.tasks.settings import TaskSettings
from sampan.training import Callback, EarlyStopping, LearningCurve, Run, TensorBoard, Trainer
from sampan.training.batches import Batch, Loss
from sampan.training.directory import BEST, MODEL, SETTINGS
from sampan.training.journal import Record

HELD_OUT_SHARE = 0.1  # of the examples, where no validation files are given

_INCIDENTAL = ("device", "encoding", "save_every", "keep", "plot")

_is_rehearsal = ContextVar("is_rehearsal", default=False)


class _Ready(BaseException):
    """Carries a model out of its recipe, past the handlers of errors."""


def untrained(train: Callable[[], object]) -> TaskModel[Any]:
    """The model that `train` builds from its data and settings. It stops where it would `fit`."""
    token = _is_rehearsal.set(True)
    try:
        train()
    except _Ready as ready:
        model: TaskModel[Any] = ready.args[0]
        return model
    finally:
        _is_rehearsal.reset(token)
    raise ValueError("this job trains no network")


def fit(
    model: TaskModel[Any],
    optimizer: Optimizer,
    loss: Loss,
    batches: Iterable[Batch],
    valid: Iterable[Batch] | None,
    *,
    out: str | Path,
    resume: bool,
    steps: int | None,
    summary: str,
    data: dict[str, str],
    keep_best: bool = True,
    save_as: Path | None = None,
    **options: Any,
) -> list[Record]:
    """Train `model` for `steps`, or else for its settings' epochs, and save it in `out`
    or as `save_as`.

    `data` has the `fingerprint` of each part, which a resumed run must match. With `keep_best`, the
    model ends with the weights that scored best. `options` go to the `Trainer`.
    """
    if _is_rehearsal.get():
        raise _Ready(model)
    settings, folder = model.settings, Path(out)

    class Files(Callback):
        """A callback, because those run while the directory is locked."""

        on_every_rank = False  # `fit` ends by giving the others rank 0's weights

        def on_start(self, run: Run) -> None:
            text = json.dumps(dataclasses.asdict(settings), indent=2) + "\n"
            write_atomically(folder / SETTINGS, text.encode())
            print(summary, file=sys.stderr)

        def on_end(self, run: Run) -> None:
            if keep_best and valid is not None:
                model.network.load_state_dict(Snapshot.load(folder / BEST).tensors)
            path = save_as or folder / MODEL
            model.save(path)
            print(f"saved {path}", file=sys.stderr)

    callbacks: list[Callback] = [*options.pop("callbacks", ()), Files()]
    if settings.patience is not None:
        callbacks.append(EarlyStopping(settings.patience))
    if settings.plot:
        callbacks += [TensorBoard(), LearningCurve()]
    essentials = dataclasses.replace(settings, **{x: getattr(TaskSettings, x) for x in _INCIDENTAL})
    options |= {"precision": settings.precision, "strategy": distribution.current_strategy()}
    trainer = Trainer(model.network, optimizer, loss, callbacks=callbacks, **options)
    return trainer.fit(
        batches,
        valid,
        epochs=None if steps else settings.epochs,
        steps=steps,
        out=out,
        resume=resume,
        save_every=settings.save_every,
        keep=settings.keep,
        metadata={"data": data, **model._metadata(essentials)},
    )


def count_steps(
    settings: TaskSettings, batches: int, epochs: int, at_least: int = 0, at_most: float = math.inf
) -> int:
    """How long to train on `batches` an epoch: as told, or else `epochs` within the two limits."""
    if settings.epochs is not None:
        return settings.epochs * batches
    return settings.steps or int(min(max(epochs, math.ceil(at_least / batches)) * batches, at_most))


def rise_and_fall(steps: int, warm_up: float) -> Callable[[int], float]:
    """A share of the peak rate, which rises for the share `warm_up` of the steps and then falls."""
    rising = math.ceil(warm_up * steps)
    return lambda step: min((step + 1) / rising, (steps - step) / max(steps - rising, 1))


def fingerprint(dataset: Dataset) -> str:
    digest = hashlib.sha256()
    for name in dataset.names:
        for value in dataset[name]:
            raw = value.tobytes() if hasattr(value, "tobytes") else ascii(value).encode()
            digest.update(raw + b"\n")
    return f"{len(dataset):,} examples with the hash {digest.hexdigest()[:16]}"
