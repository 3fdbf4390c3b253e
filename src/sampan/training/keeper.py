"""Everything that a run is made of, saved to its directory and restored from it."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sampan.core.tensor import Tensor
from sampan.distributed.group import Group
from sampan.distributed.state import broadcast_state
from sampan.formats import Snapshot
from sampan.nn import Module
from sampan.training import directory
from sampan.training.checkpoint import as_checkpoint, load_checkpoint, require_same
from sampan.training.feed import random_state, set_random_state
from sampan.training.journal import Record
from sampan.training.learners import Learners
from sampan.training.plan import Plan
from sampan.training.run import Run
from sampan.training.settings import Settings

if TYPE_CHECKING:
    from sampan.training.loop import Loop
    from sampan.training.trainer import Trainer


class Keeper:
    """Every worker has one and calls it alike, but only rank 0's touches the directory."""

    def __init__(self, out: Path, loop: Loop, trainer: Trainer, plan: Plan) -> None:
        self.out = out
        self._run = run = loop.run
        self._journal = loop.journal
        self._plan = plan
        self._modules = {"model": run.model}
        if isinstance(trainer._loss, Module):
            self._modules["loss"] = trainer._loss
        self._learners = Learners(self._modules, run.optimizer)
        self.settings = Settings(
            out, self._learners, run.optimizer, trainer.scheduler, trainer._loss
        )
        self._parts: dict[str, Any] = {
            "data": loop.feed,  # in the order of loading: the data can refuse, so are first
            **self._modules,
            "optimizer": run.optimizer,
            "learners": self._learners,
            "journal": loop.journal,
            **_optional_parts(trainer),
            "settings": self.settings,
            "run": loop,
        }
        _require_tensors(self._modules)
        self._identity = _identity(run, trainer, plan, self._learners.loose_parameters())
        self._goal = {"monitor": run.monitor, "maximize": run.maximize}
        self._infinite_by_design = set(self._not_finite())  # such as a forbidden transition

    def capture(self) -> Snapshot:
        """A checkpoint of this moment, which stays good until the next step."""
        state = {name: part.state_dict() for name, part in self._parts.items()}
        state |= {"goal": self._goal, "random": random_state()}
        return as_checkpoint(self._identity, state)

    def save(self, checkpoint: Snapshot) -> Path:
        """Write a checkpoint, and only then delete the oldest."""
        self._require_finite_weights()
        path = directory.checkpoint_path(self.out, self._run.step)
        if self._run.rank:
            return path
        self._journal.sync()
        path.parent.mkdir(exist_ok=True)
        checkpoint.save(path)
        (self.out / directory.UNSAVED).unlink(missing_ok=True)
        for old in directory.checkpoints(self.out)[: -self._plan.keep]:
            old.unlink()
        return path

    def save_best(self, record: Record) -> None:
        self._require_finite_weights()
        if self._run.rank:
            return
        best = {"step": record["step"], self._run.monitor: record[self._run.monitor]}
        metadata = {**self._plan.metadata, "best": best}
        Snapshot(self._run.model.state_dict(), metadata).save(self.out / directory.BEST)

    def restore(self, workers: Group) -> Path | None:
        """Load the latest checkpoint and return its path, if there is one."""
        saved = [] if workers.rank else directory.checkpoints(self.out)
        latest = workers.broadcast_value(str(saved[-1]) if saved else None)
        if latest is None:
            return None
        try:
            state = {} if workers.rank else load_checkpoint(Path(latest), self._identity)
            state = broadcast_state(workers, state)
            if state["run"]["best"] is not None:  # until then, a mistaken monitor can be mended
                require_same(state["goal"], self._goal)
            self.settings.reconcile(state)
            for name, part in self._parts.items():
                if name in state:  # a callback may be new
                    part.load_state_dict(state[name])
            set_random_state(state["random"])  # last, as finding the place in the data draws too
        except ValueError as error:
            raise ValueError(f"cannot resume from {latest}: {error}") from None
        return Path(latest)

    def _require_finite_weights(self) -> None:
        """An update can overflow though its gradient is finite, and must not be saved."""
        for name in self._not_finite():
            if name not in self._infinite_by_design:
                raise diverged(self._run, f"{name} after step {self._run.step}")

    def _not_finite(self) -> list[str]:
        tensors = self._learners.loose_parameters()
        for key, module in self._modules.items():
            tensors |= {f"{key}.{name}": x for name, x in module.state_dict().items()}
        return [name for name, x in tensors.items() if not np.isfinite(x.detach().numpy()).all()]


def diverged(run: Run, what: str) -> FloatingPointError:
    saved = directory.checkpoints(run.out) if run.out and not run.rank else []
    where = f"; the last good checkpoint is {saved[-1]}" if saved else ""
    return FloatingPointError(
        f"{what} is not finite; lower the learning rate, and check the data{where}"
    )


def _require_tensors(modules: dict[str, Module]) -> None:
    for key, module in modules.items():
        for name, value in module.state_dict().items():
            if not isinstance(value, Tensor):
                raise TypeError(
                    f"Trainer: the {key}'s state {name!r} is a {type(value).__name__}, and a file "
                    "of weights holds only tensors; return one from get_extra_state"
                )


def _optional_parts(trainer: Trainer) -> dict[str, Any]:
    parts: dict[str, Any] = {}
    if trainer.scheduler is not None:
        parts["scheduler"] = trainer.scheduler
    seen: Counter[str] = Counter()
    for callback in trainer._callbacks:
        kind = type(callback).__name__
        parts[f"callback.{kind}.{seen[kind]}"] = callback
        seen[kind] += 1
    return parts


def _identity(run: Run, trainer: Trainer, plan: Plan, loose: dict[str, Tensor]) -> dict[str, Any]:
    """What must be the same for a checkpoint to be of this run."""
    modules = {
        name or "class": f"{type(x).__name__}({x.extra_repr()})"
        for name, x in run.model.named_modules()
    }
    tensors = {
        name: f"{x.dtype.name} {tuple(x.shape)}"
        for name, x in (run.model.state_dict() | loose).items()
    }
    training = {
        "optimizer": type(run.optimizer).__name__,
        "scheduler": trainer.scheduler and type(trainer.scheduler).__name__,
        "schedule_by": trainer._schedule_by,
        "accumulation": trainer._accumulation,
        "max_grad_norm": trainer._max_grad_norm,
        "batches_per_epoch": plan.batches_per_epoch,
    }
    own = {"model": modules | tensors, "trainer": training}
    for name in plan.metadata.keys() & {*own, "best"}:
        raise ValueError(f"Trainer: the metadata key {name!r} is taken; choose another")
    return {**plan.metadata, **own}
