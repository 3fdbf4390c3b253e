"""The one control flow of training a task: read, split, build, fit, save and score."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
import json
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from sampan.core.jit.compile import repeatable
from sampan.core.random import manual_seed
from sampan.data.files import Files
from sampan.distributed import world
from sampan.distributed.strategies.base import Strategy
from sampan.formats import Snapshot
from sampan.formats.outputs import write_atomically
from sampan.ir.node import allowing_tf32
from sampan.nn.module import load_current
from sampan.tasks import local_paths, stored, user_code
from sampan.tasks.holdout import Learnt, Part, Split, Splitter
from sampan.tasks.registry import task_named
from sampan.tasks.settings import Distribution, overridden
from sampan.tasks.task import Objective, Plan, Scores, Setup, TaskModel
from sampan.training import Callback, EarlyStopping, LearningCurve, Run, TensorBoard, Trainer
from sampan.training.directory import BEST, MODEL, REFIT, SETTINGS
from sampan.training.logs import Record
from sampan.training.trainer import StaticTrainer

M = TypeVar("M", bound=TaskModel[Any, Any])
M_co = TypeVar("M_co", covariant=True)


@repeatable()
def train(
    task: str | type[M],
    /,
    files: Files,
    out: str | Path,
    valid: Files | None = None,
    *,
    resume: bool = False,
    **overrides: Any,
) -> tuple[M, Scores]:
    """Train a `task`, by its name or class, on `files`, and leave the run in the directory `out`.

    Keywords override settings. Returns the model and its scores on `valid`, or without that on a
    part that is held out. With `resume`, a run that `out` holds is carried on.
    """
    kind: Any = task_named(task) if isinstance(task, str) else task
    shared = {name: overrides.pop(name) for name in Distribution.among(overrides)}
    # A mistake should not wait for the data. Without settings, the Trainer goes by the model.
    strategy = Distribution.parse(shared).new_strategy() if shared else None
    if valid is not None and "held_out" in overrides:
        raise ValueError("the setting held_out has no use with --valid")
    # All ranks read the same files, and would make the same remarks on them.
    quiet = contextlib.redirect_stderr(io.StringIO()) if world().rank else contextlib.nullcontext()
    with quiet, user_code.blamed(kind.index_advice):
        begun, overrides = _open_run(kind, Path(out), files, valid, resume, overrides)
        setup, split = _read(kind, files, valid, overrides, Path(out), begun)
        return _Training(kind, Path(out), resume, strategy).run(setup, split)


class TrainFunction(Protocol[M_co]):
    def __call__(
        self,
        files: Files,
        out: str | Path,
        valid: Files | None = None,
        *,
        resume: bool = False,
        **overrides: Any,
    ) -> tuple[M_co, Scores]: ...


def train_function(kind: type[M]) -> TrainFunction[M]:
    """The `train` of a task's own module."""
    function = functools.partial(train, kind)
    function.__doc__ = "`sampan.tasks.train` for this task."
    return function


@repeatable()
def untrained(kind: type[M], files: Files, valid: Files | None, overrides: Mapping[str, Any]) -> M:
    """The model that `train` would begin with."""
    with user_code.blamed(kind.index_advice):
        return _build(kind, *_read(kind, files, valid, overrides, None, {}))


@dataclasses.dataclass(frozen=True)
class _Training(Generic[M]):
    kind: type[M]
    out: Path
    resume: bool
    strategy: Strategy | None

    def run(self, setup: Setup[Any, Any], split: Split) -> tuple[M, Scores]:
        model = _build(self.kind, setup, split)
        if setup.valid is not None:  # which is read as the model takes it
            examples = self.kind.read(setup.valid, setup.settings, model, "validate").examples
            part = Part.of(examples, self.kind.pairs(examples, setup.settings))
            split = dataclasses.replace(split, held_out=part)
        _report(setup, split)

        records, epochs = self._fit(model, split, self.out)
        unseen = split.unseen
        records = records if split.validation is unseen else []
        scores = model.finish(unseen and unseen.examples, self.out, records)

        if model.refits and split.training is not split.whole:
            split = dataclasses.replace(split, training=split.whole, held_out=None)
            setup = dataclasses.replace(
                setup, settings=model.settings, training=split.whole.examples
            )
            model = _build(self.kind, setup, split)
            self._fit(model, split, self.out / REFIT, epochs)
        return model, scores

    def _fit(
        self, model: M, split: Split, folder: Path, epochs: float = 0
    ) -> tuple[list[Record], float]:
        """Train for `epochs`, or else as the task says, and save. Gives the records and epochs."""
        training, validation = split.training.examples, split.validation
        batches: Any = model.batches(training, True)
        valid_batches = model.batches(validation.examples, False) if validation else None
        steps = round(epochs * len(batches)) if epochs else model.steps(batches)
        if model.settings.epochs is None:  # so that a resumed run is as long, by any later rule
            model.settings = model.settings.filled(steps=steps)
        plan = Plan(training, validation and validation.examples, batches, steps or 0)
        objective, settings = model.objective(plan), model.settings

        # A refit can repeat a schedule, but not a lucky epoch.
        keeps_best = objective.keep_best and bool(validation) and not model.refits
        saving = Saving(model, model.summary(plan), folder, self.out / MODEL, keeps_best)
        trainer = self._trainer(model, objective, saving, bool(validation))
        identity = stored.identity(split.identity() | model.metadata())
        if not world().rank:
            stored.make_ready(folder, identity, self.resume, settings.overwrite)
        if self.resume:
            identity = stored.as_begun(identity, folder, type(settings))
        with allowing_tf32() if settings.precision == "tf32" else contextlib.nullcontext():
            records = trainer.fit(
                batches,
                valid_batches,
                epochs=None if steps else settings.epochs,
                steps=steps,
                out=folder,
                resume=self.resume,
                save_every=settings.save_every,
                keep=settings.keep,
                metadata=identity,
            )
        model.network.eval()
        taken = records[-1]["step"] if records else plan.steps
        return records, taken / len(batches) if model.refits else 0

    def _trainer(self, model: M, objective: Objective, saving: Saving, validates: bool) -> Trainer:
        settings = model.settings
        callbacks: list[Callback] = [saving]
        if settings.patience is not None:
            callbacks.append(EarlyStopping(settings.patience))
        if settings.plot:
            callbacks += [TensorBoard(), LearningCurve()]
        score = objective.best_by if validates else None
        return (StaticTrainer if objective.static else Trainer)(
            model.network,
            objective.optimizer,
            objective.loss,
            scheduler=objective.scheduler,
            metrics=objective.metrics,
            max_grad_norm=objective.max_grad_norm or None,
            monitor=score and f"valid_{score}",
            maximize=True if score else None,
            callbacks=callbacks,
            # TF32 is a switch of the process.
            precision="fp32" if settings.precision == "tf32" else settings.precision,
            strategy=self.strategy,
            **objective.options,
        )


@dataclasses.dataclass(eq=False)
class Saving(Callback):
    """Writes the task's files. Callbacks run while the directory is locked."""

    on_every_rank = False  # `fit` ends by giving the others rank 0's weights

    model: TaskModel[Any, Any]
    summary: str
    out: Path
    model_file: Path
    keeps_best: bool

    def on_start(self, run: Run) -> None:
        text = json.dumps(self.model.settings.as_stored(), indent=2) + "\n"
        write_atomically(self.out / SETTINGS, text.encode())
        print(self.summary, file=sys.stderr)

    def on_end(self, run: Run) -> None:
        if self.keeps_best:
            load_current(self.model.network, Snapshot.load(self.out / BEST).tensors)
        self.model.save(self.model_file)
        print(f"saved {self.model_file}", file=sys.stderr)


def _open_run(
    kind: type[TaskModel[Any, Any]],
    out: Path,
    files: Files,
    valid: Files | None,
    resume: bool,
    overrides: dict[str, Any],
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The metadata of any run to resume, and the settings: those not given are as it began.

    Only rank 0 looks, since the others need not see the run's directory.
    """
    group, begun, resumed = world(), {}, {}
    if resume and not group.rank and (begun := stored.identity_in(out, kind.task)):
        resumed = stored.settings_to_resume(begun, out, kind.settings_type)
    if resume and group.size > 1:
        begun, resumed = group.broadcast_value([begun, resumed])
    settings = overridden(resumed, overrides)
    for name in local_paths.INPUTS if resume else ():
        local_paths.require_located(name, settings.get(name))
    if not group.rank:
        inputs = [*_paths_in(files), *_paths_in(valid), *local_paths.inputs_in(settings)]
        stored.require_free(out, kind.task, kind.also_writes, inputs, resume, settings)
    return begun, settings


def _paths_in(files: object) -> list[str]:
    listed = files if isinstance(files, list | tuple) else [files]
    return [str(x) for x in listed if isinstance(x, str | Path)]


def _read(
    kind: type[TaskModel[Any, Any]],
    files: Files,
    valid: Files | None,
    overrides: Mapping[str, Any],
    out: Path | None,
    begun: Mapping[str, Any],
) -> tuple[Setup[Any, Any], Split]:
    """The settings and the training files, of which a part is held out unless there is `valid`."""
    settings, earlier = kind.configure(overrides)
    manual_seed(settings.seed)
    data = kind.read(files, settings, earlier, "train")
    whole = Part.of(data.examples, kind.pairs(data.examples, settings))

    # A resumed run need not be told again which model it continues from.
    inherited = earlier.learnt if earlier else Learnt.from_text(begun.get("inherited", ""))
    split = Split(whole, whole, None, inherited, is_old_run=bool(begun) and "learnt" not in begun)
    if valid is None:
        if split.is_old_run:
            splitter = Splitter.by_position(len(whole), settings.seed, begun.get("data", {}))
        else:
            splitter = Splitter.of(whole.inputs, inherited, settings.seed)
        is_held = kind.hold_out(data.examples, settings, splitter)
        if splitter.leaves_unseen(is_held):
            rest, held_out = whole.where(~is_held), whole.where(is_held)
            split = dataclasses.replace(split, training=rest, held_out=held_out)
    given, training = tuple(overrides), split.training.examples
    return Setup(settings, data, training, files, valid, out, given, earlier, begun), split


def _build(kind: type[M], setup: Setup[Any, Any], split: Split) -> M:
    manual_seed(setup.settings.seed)
    model = kind.build(setup)
    model.learnt = split.inherited.including(split.training.inputs)
    model.network.to(setup.settings.device)
    return model


def _report(setup: Setup[Any, Any], split: Split) -> None:
    """Say what honest validation has cost, or why it cannot be promised."""
    if split.is_old_run:
        print("version 0.1 began this run, so a change to its data may go unseen", file=sys.stderr)
    learner = "this run or the earlier model" if setup.earlier else "this run"
    if not (split.held_out and split.unseen):
        warnings.warn(
            f"there are no validation scores, since {learner} learns every example that could "
            "give them, or a duplicate of it; name files of other examples with --valid",
            stacklevel=5,
        )
        return
    if share := 1 - len(split.unseen) / len(split.held_out):
        note = f"{share:.1%} of the validation data is left out, since {learner} learns it too"
        print(note, file=sys.stderr)
    if setup.valid is None and split.inherited.may_miss(split.whole.inputs):
        warnings.warn(
            "the earlier model's file does not say all that it has learnt, so the validation "
            "scores may be too good; name files that it has never seen with --valid",
            stacklevel=5,
        )
