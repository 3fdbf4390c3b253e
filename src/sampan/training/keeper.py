"""Everything that a run is made of, saved to its directory and restored from it."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sampan.formats import Snapshot
from sampan.nn import Module
from sampan.training import directory
from sampan.training.checkpoint import load_checkpoint, save_checkpoint
from sampan.training.feed import random_state, set_random_state
from sampan.training.journal import Record
from sampan.training.plan import Plan

if TYPE_CHECKING:
    from sampan.training.run import Run
    from sampan.training.trainer import Trainer


class Keeper:
    def __init__(self, out: Path, run: Run, trainer: Trainer, plan: Plan) -> None:
        self.out = out
        self._run = run
        self._plan = plan
        self._parts = _parts(run, trainer)
        self._identity = _identity(run, trainer, plan)
        self._infinite_by_design = set(_not_finite(run.model))  # such as a forbidden transition

    def save(self) -> Path:
        """Write a checkpoint, and only then delete the oldest."""
        self._require_finite_weights()
        self._run._journal.sync()
        state = {name: part.state_dict() for name, part in self._parts.items()}
        state |= {"run": self._run._state_dict(), "random": random_state()}
        path = directory.checkpoint_path(self.out, self._run.step)
        save_checkpoint(path, self._identity, state)
        for old in directory.checkpoints(self.out)[: -self._plan.keep]:
            old.unlink()
        return path

    def save_best(self, record: Record) -> None:
        self._require_finite_weights()
        best = {"step": record["step"], self._run.monitor: record[self._run.monitor]}
        metadata = {**self._plan.metadata, "best": best}
        Snapshot(self._run.model.state_dict(), metadata).save(self.out / directory.BEST)

    def restore(self) -> Path | None:
        """Load the latest checkpoint and return its path, if there is one."""
        saved = directory.checkpoints(self.out)
        if not saved:
            return None
        try:
            state = load_checkpoint(saved[-1], self._identity)
            for name, part in self._parts.items():
                if name in state:  # a callback may be new
                    part.load_state_dict(state[name])
            self._run._load_state_dict(state["run"])
            set_random_state(state["random"])  # last, as finding the place in the data draws too
        except ValueError as error:
            raise ValueError(f"cannot resume from {saved[-1]}: {error}") from None
        return saved[-1]

    def _require_finite_weights(self) -> None:
        """A finite loss can have a gradient that is not, and its update must not be saved."""
        for name in _not_finite(self._run.model):
            if name not in self._infinite_by_design:
                raise self._run._diverged(f"{name} after step {self._run.step}")


def _parts(run: Run, trainer: Trainer) -> dict[str, Any]:
    """The objects that have state, in the order of loading. The data can refuse, so are first."""
    parts: dict[str, Any] = {"data": run._feed, "model": run.model, "optimizer": run.optimizer}
    parts["journal"] = run._journal
    if isinstance(trainer._loss, Module):
        parts["loss"] = trainer._loss
    if trainer.scheduler is not None:
        parts["scheduler"] = trainer.scheduler
    seen: Counter[str] = Counter()
    for callback in trainer._callbacks:
        kind = type(callback).__name__
        parts[f"callback.{kind}.{seen[kind]}"] = callback
        seen[kind] += 1
    return parts


def _identity(run: Run, trainer: Trainer, plan: Plan) -> dict[str, Any]:
    """What must be the same for a checkpoint to be of this run."""
    modules = {name or "class": type(x).__name__ for name, x in run.model.named_modules()}
    tensors = {name: f"{x.dtype.name} {x.shape}" for name, x in run.model.state_dict().items()}
    training = {
        "optimizer": type(run.optimizer).__name__,
        "scheduler": trainer.scheduler and type(trainer.scheduler).__name__,
        "schedule_by": trainer._schedule_by,
        "accumulation": trainer._accumulation,
        "monitor": run.monitor,
        "maximize": run.maximize,
        "batches_per_epoch": plan.batches_per_epoch,
    }
    own = {"model": modules | tensors, "trainer": training}
    for name in plan.metadata.keys() & {*own, "best"}:
        raise ValueError(f"Trainer: the metadata key {name!r} is taken; choose another")
    return {**plan.metadata, **own}


def _not_finite(model: Module) -> list[str]:
    named = model.named_parameters()
    return [name for name, x in named if not np.isfinite(x.detach().numpy()).all()]
