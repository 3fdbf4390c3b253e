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

import numpy as np

from sampan.core.jit.compile import repeatable
from sampan.core.random import manual_seed
from sampan.data.files import Files
from sampan.distributed import world
from sampan.distributed.strategies.base import Strategy
from sampan.formats import Snapshot
from sampan.formats.outputs import write_atomically
from sampan.ir.node import Array, allowing_tf32
from sampan.nn.module import load_current
from sampan.tasks import local_paths, stored, user_code
from sampan.tasks.holdout import Hashes, Learnt, Splitter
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
        return _Training(kind, files, valid, overrides, Path(out), begun).run(resume, strategy)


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
        return _Training(kind, files, valid, overrides, None, {}).model


@dataclasses.dataclass(frozen=True)
class _Part:
    examples: Any
    hashes: Hashes

    def where(self, mask: Array) -> _Part:
        positions = np.flatnonzero(mask)
        return self if mask.all() else _Part(self.examples[positions], self.hashes[positions])


class _Training(Generic[M]):
    """Making one reads and splits the data, and builds the model."""

    def __init__(
        self,
        kind: type[M],
        files: Files,
        valid: Files | None,
        overrides: Mapping[str, Any],
        out: Path | None,
        begun: Mapping[str, Any],
    ) -> None:
        settings, earlier = kind.configure(overrides)
        self._kind, self._settings = kind, settings
        # A resumed run need not be told again which model it continues from.
        self._inherited = (
            earlier.learnt if earlier else Learnt.from_text(begun.get("inherited", ""))
        )
        # Version 0.1 split without regard to duplicates, and its runs go on as they began.
        self._is_honest = not begun or "learnt" in begun

        manual_seed(settings.seed)
        data = kind.read(files, settings, earlier, "train")
        self._whole = self._hashed(data.examples)
        self._training, self._held_out = (self._whole, None) if valid is not None else self._split()
        given, training = tuple(overrides), self._training.examples
        self._setup = Setup(settings, data, training, files, valid, out, given, earlier, begun)
        self.model = self._build(self._setup, self._training)

    def run(self, resume: bool, strategy: Strategy | None) -> tuple[M, Scores]:
        setup, model, held_out = self._setup, self.model, self._held_out
        assert setup.out is not None
        if setup.valid is not None:
            data = self._kind.read(setup.valid, self._settings, model, "validate")
            held_out = self._hashed(data.examples)
        unseen = held_out and self._unseen(held_out)
        self._report(held_out, unseen)

        out = setup.out
        inherited = self._inherited or Learnt()
        fit = functools.partial(
            _fit, model_file=out / MODEL, inherited=inherited, resume=resume, strategy=strategy
        )
        watched = unseen if self._is_honest else held_out
        records, epochs = fit(model, self._training, watched, out)
        scores = model.finish(unseen and unseen.examples, out, records if watched is unseen else [])
        if model.refits and held_out:
            setup = dataclasses.replace(
                setup, settings=model.settings, training=setup.data.examples
            )
            model = self._build(setup, self._whole)
            fit(model, self._whole, None, out / REFIT, epochs=epochs)
        return model, scores

    def _hashed(self, examples: Any) -> _Part:
        return _Part(examples, Hashes.of(self._kind.pairs(examples, self._settings)))

    def _split(self) -> tuple[_Part, _Part | None]:
        whole, settings = self._whole, self._settings
        if self._is_honest:
            splitter = Splitter.of(whole.hashes.inputs, self._inherited or Learnt(), settings.seed)
        else:
            splitter = Splitter.by_position(len(whole.hashes.inputs), settings.seed)
        is_held = self._kind.hold_out(whole.examples, settings, splitter)
        if not splitter.leaves_unseen(is_held):
            return whole, None
        return whole.where(~is_held), whole.where(is_held)

    def _build(self, setup: Setup[Any, Any], training: _Part) -> M:
        manual_seed(setup.settings.seed)
        model = self._kind.build(setup)
        model.learnt = (self._inherited or Learnt()).including(training.hashes.inputs)
        model.network.to(setup.settings.device)
        return model

    def _unseen(self, held_out: _Part) -> _Part | None:
        """Without the examples that this run or an earlier one learns."""
        inputs = held_out.hashes.inputs
        is_seen = np.isin(inputs, self._training.hashes.inputs)
        is_seen |= (self._inherited or Learnt()).may_include(inputs)
        return None if is_seen.all() else held_out.where(~is_seen)

    def _report(self, held_out: _Part | None, unseen: _Part | None) -> None:
        """Say what honest validation has cost, or why it cannot be promised."""
        learner = "this run or the earlier model" if self._setup.earlier else "this run"
        if not (held_out and unseen):
            warnings.warn(
                f"there are no validation scores, since {learner} learns every example that could "
                "give them, or a duplicate of it; name files of other examples with --valid",
                stacklevel=5,
            )
        elif count := len(held_out.examples) - len(unseen.examples):
            share = count / len(held_out.examples)
            note = f"{share:.1%} of the validation data is left out, since {learner} learns it too"
            print(note, file=sys.stderr)
        if unseen and self._inherited is None and self._setup.valid is None:
            warnings.warn(
                "the earlier model's file does not say what it has learnt, so the validation "
                "scores may be too good; name files that it has never seen with --valid",
                stacklevel=5,
            )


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


def _fit(
    model: TaskModel[Any, Any],
    training: _Part,
    validation: _Part | None,
    out: Path,
    *,
    model_file: Path,
    inherited: Learnt,
    resume: bool,
    strategy: Strategy | None,
    epochs: float = 0,
) -> tuple[list[Record], float]:
    """Train for `epochs`, or else as the task says, and save. Returns the records and epochs."""
    held_out = validation and validation.examples
    batches: Any = model.batches(training.examples, True)
    valid_batches = model.batches(held_out, False) if validation else None
    steps = round(epochs * len(batches)) if epochs else model.steps(batches)
    if model.settings.epochs is None:  # so that a resumed run is as long, whatever the rule is then
        model.settings = model.settings.filled(steps=steps)
    plan = Plan(training.examples, held_out, batches, steps or 0)
    objective = model.objective(plan)
    settings = model.settings

    parts = {"training": training, "validation": validation}
    hashes = {name: part.hashes.fingerprint() for name, part in parts.items() if part}
    identity = stored.identity(
        {"examples": hashes, "inherited": inherited.to_text(), **model.metadata()}
    )
    # A refit can repeat a schedule, but not a lucky epoch.
    keeps_best = objective.keep_best and validation is not None and not model.refits
    saving = Saving(model, model.summary(plan), out, model_file, keeps_best)
    trainer = _trainer(model, objective, saving, strategy, validation is not None)
    if not world().rank:
        stored.make_ready(out, identity, resume, settings.overwrite)
    with allowing_tf32() if settings.precision == "tf32" else contextlib.nullcontext():
        records = trainer.fit(
            batches,
            valid_batches,
            epochs=None if steps else settings.epochs,
            steps=steps,
            out=out,
            resume=resume,
            save_every=settings.save_every,
            keep=settings.keep,
            metadata=stored.as_begun(identity, out, type(settings)) if resume else identity,
        )
    model.network.eval()
    taken = records[-1]["step"] if records else plan.steps
    return records, taken / len(batches) if model.refits else 0


def _trainer(
    model: TaskModel[Any, Any],
    objective: Objective,
    saving: Callback,
    strategy: Strategy | None,
    validates: bool,
) -> Trainer:
    settings, callbacks = model.settings, [saving]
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
        strategy=strategy,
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
