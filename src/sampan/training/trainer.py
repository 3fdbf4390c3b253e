"""`Trainer`: a model, a loss and an optimizer, ready to be given batches."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from sampan.core.autograd import enable_grad, no_grad
from sampan.core.compile import repeatable
from sampan.core.context import eager
from sampan.distributed.strategies import as_strategy
from sampan.distributed.strategy import Role, Strategy
from sampan.metrics import Metric
from sampan.nn import Module
from sampan.nn import functional as F
from sampan.nn.normalization import _BatchNorm
from sampan.optim import Optimizer
from sampan.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from sampan.training.analysis import Analyzer
from sampan.training.batches import Batch, Count, Loss, as_tensors, default_count, option_of
from sampan.training.callbacks import Callback
from sampan.training.crew import Crew
from sampan.training.division import BatchDim, Division, require_batch_dim
from sampan.training.evaluation import evaluate
from sampan.training.journal import Record
from sampan.training.loop import Loop
from sampan.training.modes import mode
from sampan.training.plan import Plan, require_count
from sampan.training.replication import replicate
from sampan.training.steps import Steps


class Trainer:
    """Trains and evaluates `model` on batches of the form `(*inputs, target)`.

    `loss(output, target)` returns one number. `accumulation` batches make one step, equal to the
    step on all of them joined. The sums and means in the loss are found for that; where they cannot
    be, `count(target)` may say over how many items the loss is a mean.

    `scheduler` advances after each step or epoch, as `schedule_by` says. The best weights, early
    stopping and a plateau schedule follow `monitor`: by default "valid_loss", or else "loss".

    A `stateful` model is called as `output, state = model(*inputs, state)`. The state is None for
    the first batch of a pass, and is carried to the next batch without its gradient.

    The Python of the model and the loss runs on every step, and their arithmetic is compiled.
    `compile=False` runs everything under `sampan.eager()` instead.

    `precision="bf16"` multiplies in bfloat16 and keeps all else in float32, as `compile` says.

    Under an MPI launcher, all ranks call `fit` and `evaluate` with the same batches, and each takes
    its own rows. Their axis is found, or is `batch_dim`: one axis, or one for each part of a batch.
    `strategy`, an object or a name, says how they learn together; by default it is "allreduce", or
    "partition" for a `FeedForwardNet` that has a `partition_dim` of 1.
    """

    _is_static = False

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
        strategy: Strategy | str | None = None,
        batch_dim: BatchDim | None = None,
    ) -> None:
        require_count("accumulation", accumulation)
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"Trainer: max_grad_norm must be positive, not {max_grad_norm}")
        if precision != "fp32" and not compile:
            raise ValueError(f"Trainer: precision={precision!r} needs compile=True")
        if schedule_by not in ("step", "epoch"):
            raise ValueError(f"Trainer: schedule_by must be 'step' or 'epoch', not {schedule_by!r}")
        if batch_dim is not None:
            require_batch_dim(batch_dim)
        if option_of(loss, "reduction", "mean") == "none":
            raise ValueError("Trainer: the loss must be one number; give it reduction='mean'")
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
        self.strategy = as_strategy(strategy, model)
        self._analyzer = Analyzer(model, loss, count, batch_dim, stateful)
        self._running = repeatable if compile else eager
        self._crew: Crew | None = None  # during `fit`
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
        self._steps = Steps(
            model, loss, count, max_grad_norm, stateful, precision, self.strategy, self._is_static
        )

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

        A loss or a gradient that is not finite raises FloatingPointError, and changes nothing.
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
        loop = Loop(self, self.optimizer, plan)
        with self._running(), mode(self.model, training=True):
            loop.execute()
        return [record for record in loop.run.records if record["event"] in ("epoch", "valid")]

    @no_grad()
    def evaluate(self, batches: Iterable[Batch]) -> dict[str, float]:
        """The mean "loss" over all targets, and each metric's results, in evaluation mode."""
        with self._running():
            if self._crew:
                self._crew.gather()
                role = self._crew.evaluating
            else:
                group = self.strategy.group
                replicate(group, self.model, self._loss)
                role = Role(group, group.rank, self.strategy._evaluation_shares())
            with mode(self.model, training=False):
                return evaluate(self, batches, role)

    @no_grad()
    def predict(self, batches: Iterable[Any]) -> list[Any]:
        """Each batch's output, in evaluation mode. A batch is an input, or a tuple of them."""
        outputs, state = [], None
        with self._running(), mode(self.model, training=False):
            for batch in batches:
                inputs = as_tensors(batch if isinstance(batch, tuple | list) else [batch])
                output, state = self._steps.forward(inputs, state)
                outputs.append(output)
        return outputs

    def _division(self, role: Role) -> Division:
        # Batch norm may be left with one value a channel by one row.
        fewest = 2 if any(isinstance(x, _BatchNorm) for x in self.model.modules()) else 1
        return Division(role, fewest)


class StaticTrainer(Trainer):
    """For Sampan's own networks whose steps are so short, or so varied, that Python would show."""

    _is_static = True
