"""What every task's training does around `Trainer.fit`: its files, its summary and its model."""

from __future__ import annotations

import functools
import hashlib
import json
import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar, cast

from sampan.core.jit.compile import repeatable
from sampan.data import Dataset
from sampan.data.files import Files
from sampan.distributed import world
from sampan.formats import Snapshot
from sampan.formats.outputs import not_ours, require_no_input, write_atomically
from sampan.formats.snapshot import is_snapshot
from sampan.ir.node import allowing_tf32
from sampan.nn import Module
from sampan.nn.module import load_current
from sampan.optim import Optimizer
from sampan.tasks import distribution, local_paths, stored
from sampan.tasks.model import TaskModel
from sampan.tasks.settings import TaskSettings, overridden
from sampan.training import (
    Callback,
    EarlyStopping,
    LearningCurve,
    Run,
    TensorBoard,
    Trainer,
    directory,
)
from sampan.training.batches import Batch, Loss
from sampan.training.directory import BEST, CURVE, METRICS, MODEL, SETTINGS
from sampan.training.logs import Record
from sampan.training.trainer import StaticTrainer

Train = TypeVar("Train", bound=Callable[..., Any])

_FEWEST_TO_RANK = 200  # with fewer held out, accuracies tie, so the loss picks the best epoch

_is_rehearsal = ContextVar("is_rehearsal", default=False)


class _Ready(BaseException):
    """Carries a model out of its recipe, past the handlers of errors."""


def recipe(kind: type[TaskModel[Any]], *also_writes: str) -> Callable[[Train], Train]:
    """Makes a task's `train` take the settings of distributed training, and resume as it began.

    What a resumed run is not told again, it takes from its checkpoint and not from the defaults.
    `also_writes` names what the task puts in a run's directory, beside the files that all do.
    """

    def decorate(train: Train) -> Train:
        @functools.wraps(train)
        @repeatable()
        def prepared(
            files: Files,
            out: str | Path,
            valid: Files | None = None,
            *,
            resume: bool = False,
            **overrides: Any,
        ) -> Any:
            if valid is not None and "held_out" in overrides:
                raise ValueError("the setting held_out has no use with --valid")
            settings = overridden(_begun_with(Path(out), kind), overrides) if resume else overrides
            for name in local_paths.INPUTS if resume else ():
                local_paths.require_located(name, settings.get(name))
            if not world().rank:
                inputs = [*_paths_in(files), *_paths_in(valid), *local_paths.inputs_in(settings)]
                _require_free(Path(out), kind.task, also_writes, inputs, resume, settings)
            return train(files, out, valid, resume=resume, **settings)

        return cast(Train, distribution.distributed(prepared))

    return decorate


def _begun_with(out: Path, kind: type[TaskModel[Any]]) -> dict[str, Any]:
    return _read_by_rank_0(lambda: stored.settings_to_resume(out, kind.task, kind._settings_type))


def data_begun_with(out: str | Path, task: str) -> dict[str, str]:
    """The `data` that `fit` was given for the run in `out`. Empty if that has no checkpoint."""
    return _read_by_rank_0(lambda: stored.identity_in(Path(out), task).get("data", {}))


def _read_by_rank_0(read: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """The other ranks need not see the run's directory."""
    group = world()
    found = {} if group.rank else read()
    return dict(group.broadcast_value(found)) if group.size > 1 else found


def _paths_in(files: object) -> list[str]:
    listed = files if isinstance(files, list | tuple) else [files]
    return [str(x) for x in listed if isinstance(x, str | Path)]


def _require_free(
    out: Path,
    task: str,
    also_writes: Sequence[str],
    inputs: Sequence[str | Path],
    resume: bool,
    settings: Mapping[str, Any],
) -> None:
    """Refuse, before any data is read, to replace a file in `out` that is not this run's own."""
    asked = TaskSettings(**{x: settings[x] for x in ("plot", "overwrite") if x in settings})
    names = [SETTINGS, METRICS, BEST, MODEL, *also_writes, *[CURVE] * asked.plot]
    inputs = [*inputs, *(Path(x, MODEL) for x in inputs)]  # a model is named by its directory too
    if not asked.overwrite:
        for name in _not_of_the_run(out, names, resume):
            raise not_ours(out / name, "exists, and is not known to be part of this run")
        if resume and stored.is_record_edited(out, task):
            raise FileExistsError(
                f"{out / SETTINGS} was edited, but a run resumes with the settings in its "
                "checkpoint; undo that, or add --overwrite to replace the file"
            )
    for name in names:
        require_no_input(out / name, inputs)


def _not_of_the_run(out: Path, names: Sequence[str], resume: bool) -> list[str]:
    """Those of `names` that are in `out`, but that no run of ours has put there.

    This goes by what the files hold, so that a run can be copied to another machine and resumed.
    """
    present = [name for name in names if (out / name).exists()]
    record, saved = local_paths.recorded(out), directory.checkpoints(out)
    if not (record or saved or (out / directory.UNSAVED).exists()):
        lock = out / directory.LOCK  # which locking would empty
        return present + [lock.name] * (lock.is_file() and lock.stat().st_size > 0)
    directory.protect_earlier_run(out, resume)
    is_own = {
        SETTINGS: bool(record),
        MODEL: bool(saved) and is_snapshot(out / MODEL),
        CURVE: bool(record.get("plot")) or (out / directory.EVENTS).is_dir(),
    }
    return [name for name in present if not is_own.get(name, True)]


def _prepare(out: Path, identity: Mapping[str, Any], resume: bool, overwrite: bool) -> None:
    """As late as can be, so that a mistake in the data or the settings costs no earlier run."""
    if resume and directory.checkpoints(out):
        stored.conceal_paths_in_checkpoint(out, identity)
    elif overwrite:
        directory.discard_run(out)
        if local_paths.recorded(out / directory.REFIT):
            directory.discard_run(out / directory.REFIT)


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
    static: bool = False,
    **options: Any,
) -> list[Record]:
    """Train `model` for `steps`, or else for its settings' epochs, and save it in `out`
    or as `save_as`.

    `data` has the `fingerprint` of each part, which a resumed run must match. With `keep_best`, the
    model ends with the weights that scored best. A `static` network's warm steps skip Python.
    `options` go to the `Trainer`.
    """
    if _is_rehearsal.get():
        raise _Ready(model)
    if model.settings.epochs is None:  # so that a resumed run is as long, whatever the rule is then
        model.settings = model.settings.filled(steps=steps)
    settings, folder = model.settings, Path(out)
    identity = stored.identity({"data": data, **model._metadata()})

    class Saving(Callback):
        """A callback, because those run while the directory is locked."""

        on_every_rank = False  # `fit` ends by giving the others rank 0's weights

        def on_start(self, run: Run) -> None:
            text = json.dumps(settings.as_stored(), indent=2) + "\n"
            write_atomically(folder / SETTINGS, text.encode())
            print(summary, file=sys.stderr)

        def on_end(self, run: Run) -> None:
            if keep_best and valid is not None:
                load_current(model.network, Snapshot.load(folder / BEST).tensors)
            path = save_as or folder / MODEL
            model.save(path)
            print(f"saved {path}", file=sys.stderr)

    callbacks: list[Callback] = [*options.pop("callbacks", ()), Saving()]
    if settings.patience is not None:
        callbacks.append(EarlyStopping(settings.patience))
    if settings.plot:
        callbacks += [TensorBoard(), LearningCurve()]
    is_tf32 = settings.precision == "tf32"  # which is a switch of the process
    precision = "fp32" if is_tf32 else settings.precision
    options |= {"precision": precision, "strategy": distribution.current_strategy()}
    kind = StaticTrainer if static else Trainer
    trainer = kind(model.network, optimizer, loss, callbacks=callbacks, **options)
    if not world().rank:
        _prepare(folder, identity, resume, settings.overwrite)
    with allowing_tf32() if is_tf32 else nullcontext():
        return trainer.fit(
            batches,
            valid,
            epochs=None if steps else settings.epochs,
            steps=steps,
            out=out,
            resume=resume,
            save_every=settings.save_every,
            keep=settings.keep,
            metadata=stored.as_begun(identity, folder, type(settings)) if resume else identity,
        )


def count_steps(
    settings: TaskSettings, batches: int, epochs: int, at_least: int = 0, at_most: float = math.inf
) -> int:
    """How long to train on `batches` an epoch: as told, or else `epochs` within the two limits."""
    if settings.epochs is not None:
        return settings.epochs * batches
    return settings.steps or int(min(max(epochs, math.ceil(at_least / batches)) * batches, at_most))


def best_by(score: str, held_out: int) -> dict[str, Any]:
    """The Trainer's options that keep the epoch with the highest `score`, if it can tell."""
    return {"monitor": f"valid_{score}", "maximize": True} if held_out >= _FEWEST_TO_RANK else {}


def count_weights(network: Module) -> int:
    return sum(x.numel() for x in network.parameters() if x.requires_grad)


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
