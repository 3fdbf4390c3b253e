"""`Trainer`: a model, a loss and an optimizer, and the `Loop` that trains them on batches."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

from sampan.activity import Activity, doing
from sampan.core.autograd import enable_grad, no_grad
from sampan.core.context import eager
from sampan.core.jit.compile import repeatable
from sampan.distributed.strategies import as_strategy
from sampan.distributed.strategies.base import Strategy
from sampan.metrics import Metric
from sampan.nn import Module
from sampan.nn import functional as F
from sampan.optim import Optimizer
from sampan.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from sampan.training.batches import Batch, BatchDim, BatchReader, Count, Loss, as_tensors
from sampan.training.callbacks import Callback, Run
from sampan.training.checkpoint import Checkpointer, HeldSignals, diverged
from sampan.training.directory import METRICS
from sampan.training.evaluation import evaluate
from sampan.training.logs import Mean, MetricsLog, Progress, Record, statistics
from sampan.training.options import FitOptions, TrainerOptions, monitored, require_among
from sampan.training.replicas import Replicas
from sampan.training.state import mode
from sampan.training.step import Steps

_STEPS_PER_RECORD = 100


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
        self._options = TrainerOptions(
            loss=loss,
            count=count,
            metrics=list(metrics),
            schedule_by=schedule_by,
            accumulation=accumulation,
            max_grad_norm=max_grad_norm,
            monitor=monitor,
            maximize=maximize,
            callbacks=list(callbacks),
            stateful=stateful,
            compile=compile,
            precision=precision,
            progress=progress,
            batch_dim=batch_dim,
        )
        maximize = bool(maximize)
        if isinstance(scheduler, ReduceLROnPlateau) and (scheduler.mode == "max") != maximize:
            raise ValueError(
                f"Trainer: the scheduler's mode is {scheduler.mode!r}, but maximize is {maximize}"
            )
        self.model = model
        self.optimizer = optimizer
        self.scheduler = scheduler
        self.strategy = as_strategy(strategy, model)
        self._running = repeatable if compile else eager
        self._replicas = Replicas(self.strategy, model, loss)
        self._steps = Steps(model, self._options, self._replicas, self._is_static)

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
        fit = FitOptions(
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
        loop = Loop(self, self.optimizer, self._options, fit, self._steps, self._replicas)
        with self._running(), mode(self.model, training=True):
            loop.execute()
        return [record for record in loop.run.records if record["event"] in ("epoch", "valid")]

    @no_grad()
    def evaluate(self, batches: Iterable[Batch]) -> dict[str, float]:
        """The mean "loss" over all targets, and each metric's results, in evaluation mode."""
        with self._running():
            division = self._replicas.evaluation()
            with mode(self.model, training=False):
                return evaluate(batches, division, self._options, self._steps, self._replicas)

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


class StaticTrainer(Trainer):
    """For Sampan's own networks whose steps are so short, or so varied, that Python would show."""

    _is_static = True


class Loop:
    """One call of `fit`, from its first step or its checkpoint to its end."""

    def __init__(
        self,
        trainer: Trainer,
        optimizer: Optimizer,
        options: TrainerOptions,
        fit: FitOptions,
        steps: Steps,
        replicas: Replicas,
    ) -> None:
        monitor, maximize = monitored(options, fit), bool(options.maximize)
        self.run = run = Run(trainer.model, optimizer, fit.out, monitor, maximize, replicas.rank)
        self._trainer = trainer
        self._options = options
        self._fit = fit
        self._steps = steps
        self._replicas = replicas
        self._reader = BatchReader(fit.batches)
        path = fit.out / METRICS if fit.out and replicas.is_first else None
        self._log = MetricsLog(path, run.records)
        self._callbacks = [x for x in options.callbacks if x.on_every_rank or replicas.is_first]
        self._checkpointer = fit.out and Checkpointer(
            run, trainer.scheduler, options, fit, replicas, self._reader, self._log, self
        )
        self._signals = HeldSignals()
        self._in_epoch = False
        self._stopped = False
        self._carried: Any = None  # a stateful model's state
        self._unpooled_loss = Mean()  # since the replicas last met

    @doing(Activity.TRAINING)
    def execute(self) -> None:
        run, signals = self.run, self._signals
        with self._replicas.training(run.optimizer) as is_worker, ExitStack() as stack:
            if is_worker:
                self._begin(stack)
                if self._train():
                    self._notify("on_end")
            elif run.out:  # a server must last until the workers have saved
                stack.enter_context(signals)
            outcome = run.records, signals.agreed
            run.records[:], signals.agreed = self._replicas.finish(run.optimizer, outcome)

    def _begin(self, stack: ExitStack) -> None:
        """Resume, if there is a checkpoint. `stack` gets all that must be closed at the end."""
        run, replicas = self.run, self._replicas
        self._reader.own_rows = replicas.division.own_rows
        stack.callback(self._reader.close)
        restored = None
        if self._checkpointer:
            restored = stack.enter_context(self._checkpointer.opened())
            stack.enter_context(self._signals)
        self._log.open()
        run.records[:] = replicas.broadcast(run.records)
        is_visible = self._options.progress and replicas.is_first
        self._progress = stack.enter_context(Progress(run.step, self._total_steps(), is_visible))
        if restored:
            self._progress.say(f"resuming after step {run.step}, from {restored}")
            if self._stopped:
                self._progress.say("this run stopped early; to go on, ask for more epochs or steps")
        for callback in self._callbacks:
            callback.on_start(run)
            stack.callback(callback.close, run)
        self._stopped |= replicas.agree(run._is_stop_asked, None)[0]

    def _train(self) -> bool:
        """Go on to the end, or until a signal. Returns whether it was the end."""
        if self.run.epoch > (self._fit.epochs or math.inf):  # a later call of `fit` went further
            return True
        while self._in_epoch or not self._is_over():
            is_first = not self._in_epoch
            if is_first:
                self.run.epoch += 1
                self._in_epoch, self._carried = True, None
                self._reader.begin_pass()
            if self._has_steps_left() and (batches := self._take(is_first)):
                self._learn(batches)
                if self._checkpointer and self.run.step == 1:
                    self._checkpointer.capture()  # so that a fault does not take an epoch to show
                if not self._is_meeting():
                    continue
                is_due = self._is_due(self._fit.save_every)
            else:
                self._pool_losses()
                self._replicas.gather()
                with self._saved_on_failure():
                    self._end_epoch()
                is_due = True
            stop, signal = self._replicas.agree(self.run._is_stop_asked, self._signals.received)
            self._stopped, self._signals.agreed = self._stopped or stop, signal
            if self._checkpointer and (is_due or signal):
                self._replicas.gather()
                path = self._checkpointer.save(self._checkpointer.capture())
                if signal:
                    self._progress.say(f"interrupted after step {self.run.step}; saved {path}")
                    return False
        return True

    def _take(self, is_first: bool) -> list[Batch]:
        """A step's batches."""
        batches = self._reader.take(self._options.accumulation)
        self._replicas.compare_batches(batches, self._reader, is_first, self.run.step + 1)
        return batches

    def _is_meeting(self) -> bool:
        """Whether the replicas come together after the step just made, to record, save or stop."""
        fit = self._fit
        occasions = _STEPS_PER_RECORD, fit.valid_every, fit.statistics_every, fit.save_every
        return self._replicas.in_lock_step or any(map(self._is_due, occasions))

    def _pool_losses(self) -> None:
        loss, self._unpooled_loss = self._replicas.pooled(self._unpooled_loss), Mean()
        self._log.recent_loss.merge(loss)
        self._log.epoch_loss.merge(loss)

    @contextmanager
    def _saved_on_failure(self) -> Iterator[None]:
        """If the block fails, save the run as it was before, so that only the block is repeated."""
        before = self._checkpointer and self._checkpointer.capture()
        try:
            yield
        except Exception as error:
            if self._checkpointer and before and not isinstance(error, FloatingPointError):
                path = self._checkpointer.save(before)
                self._progress.say(f"failed after step {self.run.step}; saved {path}")
            raise

    def _learn(self, batches: list[Batch]) -> None:
        run, replicas = self.run, self._replicas
        inspect = self._is_due(self._fit.statistics_every, ahead=1)
        try:
            update = self._steps.learn(run.optimizer, batches, run.step, self._carried, inspect)
        except FloatingPointError as error:
            what = str(error).partition("\n")[0]  # without the line that called `fit`
            raise diverged(run, f"{what} at step {run.step + 1}") from None
        run.step += 1
        self._carried = update.state
        replicas.after_step(run.step)
        items = self._steps.items_of(update, batches)
        own = Mean(update.loss * items, items)
        self._unpooled_loss.merge(own)
        if self._is_meeting():
            self._pool_losses()
        shown = self._log.recent_loss if replicas.in_lock_step else own
        self._progress.advance(run.epoch, shown.value)
        if inspect:
            replicas.gather()
            weights = statistics("parameter", dict(run.model.named_parameters()))
            self._record("statistics", weights | statistics("gradient", update.gradients))
        if self._is_due(_STEPS_PER_RECORD):
            loss, self._log.recent_loss = self._log.recent_loss, Mean()
            rate = run.optimizer.param_groups[0]["lr"] * replicas.rate_factor(run.step - 1)
            self._record("step", {"loss": loss.value, "lr": rate})
        self._advance_schedule("step")
        self._notify("on_step", own.value)
        if self._is_due(self._fit.valid_every):
            self._act_on_score(self._record("valid", self._validate()))

    def _end_epoch(self) -> None:
        every = self._fit.valid_every
        is_scored = every is None or (self._is_over() and not self._is_due(every))
        scores = self._validate() if is_scored else {}
        loss, self._log.epoch_loss = self._log.epoch_loss, Mean()
        record = self._record("epoch", {"loss": loss.value, **scores})
        self._advance_schedule("epoch")
        if is_scored:
            self._act_on_score(record)
        self._in_epoch = False

    def _validate(self) -> dict[str, float]:
        if self._fit.valid is None:
            return {}
        scores = self._trainer.evaluate(self._fit.valid)
        if not math.isfinite(scores["loss"]):
            raise diverged(self.run, f"the validation loss after step {self.run.step}")
        return {f"valid_{name}": value for name, value in scores.items()}

    def _act_on_score(self, record: Record) -> None:
        """`record` has a new value of the monitored quantity."""
        require_among(self.run.monitor, [x for x in record if x.startswith(("loss", "valid_"))])
        score, sign = record[self.run.monitor], -1 if self.run.maximize else 1
        if sign * score < (math.inf if self.run.best is None else sign * self.run.best):
            self.run.best = score
            if self._checkpointer:
                self._checkpointer.save_best(record)
        if isinstance(self._trainer.scheduler, ReduceLROnPlateau):
            self._trainer.scheduler.step(score)
        self._notify("on_score", score)

    def _advance_schedule(self, unit: str) -> None:
        scheduler = self._trainer.scheduler
        if scheduler is None or isinstance(scheduler, ReduceLROnPlateau):
            return
        if unit == self._options.schedule_by:
            scheduler.step()

    def _record(self, event: str, values: Mapping[str, float]) -> Record:
        record = self._log.add(
            {"event": event, "epoch": self.run.epoch, "step": self.run.step, **values}
        )
        self._progress.report(record)
        self._notify("on_record", record)
        return record

    def _notify(self, hook: str, *arguments: Any) -> None:
        for callback in self._callbacks:
            getattr(callback, hook)(self.run, *arguments)

    def _is_due(self, every: int | None, ahead: int = 0) -> bool:
        return every is not None and (self.run.step + ahead) % every == 0

    def _has_steps_left(self) -> bool:
        return not self._stopped and self.run.step < (self._fit.steps or math.inf)

    def _is_over(self) -> bool:
        """Whether no epoch is to follow this one."""
        return not self._has_steps_left() or self.run.epoch >= (self._fit.epochs or math.inf)

    def _total_steps(self) -> int | None:
        epochs, batches = self._fit.epochs, self._fit.batches_per_epoch
        if epochs and batches:
            return epochs * math.ceil(batches / self._options.accumulation)
        return self._fit.steps

    def state_dict(self) -> dict[str, Any]:
        """With the reader and the log, this is all that says where the run stands."""
        latest, axes_of = self._reader.latest, self._steps.axes_of
        return {
            "step": self.run.step,
            "epoch": self.run.epoch,
            "best": self.run.best,
            "in_epoch": self._in_epoch,
            "stopped": self._stopped,
            "carried": self._replicas.joined_state(self._carried, latest, axes_of),
            "epochs": self._fit.epochs or 0,
            "steps": self._fit.steps or 0,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.run.step, self.run.epoch, self.run.best = state["step"], state["epoch"], state["best"]
        self._in_epoch, self._stopped = state["in_epoch"], state["stopped"]
        latest, axes_of = self._reader.latest, self._steps.axes_of
        self._carried = self._replicas.own_state(state["carried"], latest, axes_of)
        if (self._fit.epochs or 0) > state["epochs"] or (self._fit.steps or 0) > state["steps"]:
            self._stopped = False  # asking for more overrules an early stop
