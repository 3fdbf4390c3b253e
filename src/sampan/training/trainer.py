"""`Trainer`: a model, a loss and an optimizer, ready to be given batches."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from sampan.core.autograd import enable_grad, no_grad
from sampan.metrics import Metric
from sampan.nn import Module
from sampan.nn import functional as F
from sampan.optim import Optimizer
from sampan.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from sampan.training.batches import (
    Batch,
    Count,
    Loss,
    as_tensors,
    default_count,
    for_metrics,
    no_batches,
    option_of,
)
from sampan.training.callbacks import Callback
from sampan.training.journal import Mean, Record
from sampan.training.plan import Plan, require_count
from sampan.training.run import Run
from sampan.training.steps import Steps, mode


class Trainer:
    """Trains and evaluates `model` on batches of the form `(*inputs, target)`.

    `loss(output, target)` returns a mean, and `count(target)` says over how many items. By default
    those are the elements of `target`, with the loss's `ignore_index` and class `weight` applied.
    `accumulation` batches make one step, equal to the step on all of them joined.

    `scheduler` advances after each step or epoch, as `schedule_by` says. The best weights, early
    stopping and a plateau schedule follow `monitor`: by default "valid_loss", or else "loss".

    A `stateful` model is called as `output, state = model(*inputs, state)`. The state is None for
    the first batch of a pass, and is carried to the next batch without its gradient.

    `precision="bf16"` multiplies in bfloat16 and keeps all else in float32, as `compile` says.
    """

    def __init__(
        self,
        model: Module,
        optimizer: Optimizer | None = None,
        loss: Loss = F.cross_entropy,
        *,
        count: Count | None = None,
        metrics: Iterable[Metric] = (),
        scheduler: LRScheduler | None = None,
        schedule_by: Literal["step", "epoch"] = "step",
        accumulation: int = 1,
        max_grad_norm: float | None = None,
        monitor: str | None = None,
        maximize: bool | None = None,
        callbacks: Iterable[Callback] = (),
        stateful: bool = False,
        compile: bool = True,
        precision: str = "fp32",
        progress: bool = True,
    ) -> None:
        require_count("accumulation", accumulation)
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"Trainer: max_grad_norm must be positive, not {max_grad_norm}")
        if precision != "fp32" and not compile:
            raise ValueError(f"Trainer: precision={precision!r} needs compile=True")
        if schedule_by not in ("step", "epoch"):
            raise ValueError(f"Trainer: schedule_by must be 'step' or 'epoch', not {schedule_by!r}")
        if option_of(loss, "reduction", "mean") in ("sum", "none"):
            raise ValueError("Trainer: the loss must be a mean; give it reduction='mean'")
        if maximize is None and monitor not in (None, "loss", "valid_loss"):
            raise ValueError(f"Trainer: is a higher {monitor} better? Give maximize=True or False")
        maximize = bool(maximize)
        if isinstance(scheduler, ReduceLROnPlateau) and (scheduler.mode == "max") != maximize:
            raise ValueError(
                f"Trainer: the scheduler's mode is {scheduler.mode!r}, but maximize is {maximize}"
            )
        self.model = model
        self.optimizer = optimizer
        self.scheduler = scheduler
        self._loss = loss
        self._metrics = list(metrics)
        self._schedule_by = schedule_by
        self._accumulation = accumulation
        self._max_grad_norm = max_grad_norm
        self._monitor = monitor
        self._maximize = maximize
        self._callbacks = list(callbacks)
        self._progress = progress
        count = count or default_count(loss)
        self._steps = Steps(model, loss, count, max_grad_norm, stateful, compile, precision)

    @enable_grad()
    def fit(
        self,
        batches: Iterable[Batch],
        valid: Iterable[Batch] | None = None,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        valid_every: int | None = None,
        statistics_every: int | None = None,
        out: str | Path | None = None,
        resume: bool = False,
        save_every: int | None = None,
        keep: int = 2,
        metadata: Mapping[str, Any] | None = None,
    ) -> list[Record]:
        """Train for `epochs` passes (by default one) or for `steps` updates, but not both.

        `valid` is evaluated after each pass, even a partial one, or else each `valid_every` steps
        and at the end. Returns the record of each pass and of each such evaluation.

        The directory `out` gets the records, the best weights, and the last `keep` checkpoints,
        which are saved after each pass, each `save_every` steps, and on Ctrl-C or SIGTERM. With
        `resume`, training goes on from the latest, provided that `metadata` is the same.

        A loss that is not finite raises FloatingPointError, and makes no update.
        """
        if self.optimizer is None:
            raise ValueError("Trainer: fit needs an optimizer")
        plan = Plan(
            batches,
            valid,
            epochs=1 if epochs is None and steps is None else epochs,
            steps=steps,
            valid_every=valid_every,
            statistics_every=statistics_every,
            out=None if out is None else Path(out),
            resume=resume,
            save_every=save_every,
            keep=keep,
            metadata=metadata or {},
        )
        run = Run(self, self.optimizer, plan)
        with mode(self.model, training=True):
            run._execute()
        return [record for record in run.records if record["event"] in ("epoch", "valid")]

    @no_grad()
    def evaluate(self, batches: Iterable[Batch]) -> dict[str, float]:
        """The mean "loss" over all targets, and each metric's results, in evaluation mode."""
        mean, loss, state = Mean(), None, None
        for metric in self._metrics:
            metric.reset()
        with mode(self.model, training=False):
            for batch in map(as_tensors, batches):
                loss, output, state = self._steps.score(batch, state, bool(self._metrics))
                mean.add(float(loss), float(self._steps.count(batch[-1])))
                for metric in self._metrics:
                    metric.update(*for_metrics(self._loss, output, batch[-1]))
        if loss is None:
            raise no_batches("evaluation")
        scores = {"loss": mean.value}
        for metric in self._metrics:
            for name, value in metric.compute().items():
                if name in scores:
                    raise ValueError(f"Trainer: two results are called {name!r}; drop a metric")
                scores[name] = float(value)
        return scores

    @no_grad()
    def predict(self, batches: Iterable[Any]) -> list[Any]:
        """Each batch's output, in evaluation mode. A batch is an input, or a tuple of them."""
        outputs, state = [], None
        with mode(self.model, training=False):
            for batch in batches:
                inputs = as_tensors(batch if isinstance(batch, tuple | list) else [batch])
                output, state = self._steps.forward(inputs, state)
                outputs.append(output)
        return outputs
