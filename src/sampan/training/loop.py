"""`Loop`: one call of `fit`, from its first step or its checkpoint to its end."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from sampan.activity import Activity, doing
from sampan.distributed.state import broadcast_state
from sampan.distributed.strategy import Role
from sampan.optim import Optimizer
from sampan.optim.lr_scheduler import ReduceLROnPlateau
from sampan.training import directory
from sampan.training.analysis import Analysis
from sampan.training.batches import Batch, digest
from sampan.training.carried import CarriedRows
from sampan.training.crew import Crew, require_same_batches
from sampan.training.division import Axes
from sampan.training.feed import Feed
from sampan.training.journal import Journal, Mean, Record
from sampan.training.keeper import Keeper, diverged
from sampan.training.monitor import monitored, require_among
from sampan.training.plan import Plan
from sampan.training.progress import Progress
from sampan.training.replication import replicate
from sampan.training.run import Run
from sampan.training.signals import HeldSignals
from sampan.training.statistics import statistics
from sampan.training.steps import Update

if TYPE_CHECKING:
    from sampan.training.trainer import Trainer

_STEPS_PER_RECORD = 100


class Loop:
    def __init__(self, trainer: Trainer, optimizer: Optimizer, plan: Plan) -> None:
        rank = trainer.strategy.group.rank
        monitor = monitored(trainer._monitor, plan, trainer._metrics)
        self.run = Run(trainer.model, optimizer, plan.out, monitor, trainer._maximize, rank)
        self.feed = Feed(plan.batches)
        path = None if rank else plan.out and plan.out / directory.METRICS
        self.journal = Journal(path, self.run.records)
        self._in_epoch = False
        self._stopped = False
        self._carried: Any = None  # a stateful model's state
        self._unpooled_loss = Mean()  # of this rank's team, since the workers last met
        self._trainer = trainer
        self._plan = plan
        self._callbacks = [x for x in trainer._callbacks if x.on_every_rank or not rank]
        self._keeper = plan.out and Keeper(plan.out, self, trainer, plan)
        self._signals = HeldSignals()

    @doing(Activity.TRAINING)
    def execute(self) -> None:
        trainer, strategy = self._trainer, self._trainer.strategy
        replicate(strategy.group, self.run.model, trainer._loss, self.run.optimizer)
        role = strategy._start(self.run.model, self.run.optimizer)
        with ExitStack() as stack:
            if role is None:
                if self.run.out:
                    stack.enter_context(self._signals)
                strategy._serve()
            else:
                self._work(role, stack)
                strategy._finish()
            # A callback may have changed rank 0's model at the end, and servers have none of this.
            replicate(strategy.group, self.run.model, trainer._loss, self.run.optimizer)
            ending = self.run.records, self._signals.agreed
            self.run.records[:], self._signals.agreed = broadcast_state(strategy.group, ending)

    def _work(self, role: Role, stack: ExitStack) -> None:
        trainer = self._trainer
        self._crew = trainer._crew = Crew(trainer.strategy, role, self.run.model)
        stack.callback(setattr, trainer, "_crew", None)
        self._division = self.feed.division = trainer._division(role)
        self._carried_rows = CarriedRows(self.run.model, self._crew, self._division, self._axes)
        stack.callback(self.feed.close)
        restored = None
        if self._keeper:
            if not self.run.rank:
                stack.enter_context(directory.claim(self._keeper.out, self._plan.resume))
            restored = self._keeper.restore(role.workers)
            stack.callback(self._leave, self._keeper, self.run.step)
            stack.enter_context(self._signals)
        self.journal.open()
        self.run.records[:] = broadcast_state(role.workers, self.run.records)
        progress = Progress(
            self.run.step, self._total_steps(), trainer._progress and not self.run.rank
        )
        self._progress = stack.enter_context(progress)
        if restored:
            progress.say(f"resuming after step {self.run.step}, from {restored}")
            if self._stopped:
                progress.say("this run stopped early; to go on, ask for more epochs or steps")
        for callback in self._callbacks:
            callback.on_start(self.run)
            stack.callback(callback.close, self.run)
        self._stopped |= self._crew.agree(self.run._is_stop_asked, None)[0]
        if self._train():
            self._notify("on_end")

    def _leave(self, keeper: Keeper, first_step: int) -> None:
        if self.run.step > first_step:
            keeper.settings.remember()

    def _train(self) -> bool:
        """Go on to the end, or until a signal. Returns whether it was the end."""
        if self.run.epoch > (self._plan.epochs or math.inf):  # a later call of `fit` went further
            return True
        while self._in_epoch or not self._is_over():
            is_first = not self._in_epoch
            if is_first:
                self.run.epoch += 1
                self._in_epoch, self._carried = True, None
                self.feed.begin_pass()
            if self._has_steps_left() and (group := self._take(is_first)):
                self._learn(group)
                if self._keeper and self.run.step == 1:
                    self._keeper.capture()  # what cannot be saved should not take an epoch to show
                if not self._is_meeting():
                    continue
                is_due = self._is_due(self._plan.save_every)
            else:
                self._pool_losses()
                self._crew.gather()
                with self._saved_on_failure():
                    self._end_epoch()
                is_due = True
            stop, signal = self._crew.agree(self.run._is_stop_asked, self._signals.received)
            self._stopped, self._signals.agreed = self._stopped or stop, signal
            if self._keeper and (is_due or signal):
                self._crew.gather()
                path = self._keeper.save(self._keeper.capture())
                if signal:
                    self._progress.say(f"interrupted after step {self.run.step}; saved {path}")
                    return False
        return True

    def _take(self, is_first: bool) -> list[Batch]:
        """A step's batches. Workers compare the first of a pass, and in lock step every target."""
        group, workers = self.feed.take(self._trainer._accumulation), self._crew.workers
        if workers.size > 1 and (is_first or self._crew.in_lock_step):
            targets = [batch[-1] for batch in group]
            seen = self.feed.digest(group[0]) if is_first and group else digest(targets)
            require_same_batches(workers, seen, f"the batch for step {self.run.step + 1}")
        return group

    def _is_meeting(self) -> bool:
        """Whether all workers come together after the step just made."""
        plan = self._plan
        occasions = _STEPS_PER_RECORD, plan.valid_every, plan.statistics_every, plan.save_every
        return self._crew.in_lock_step or any(map(self._is_due, occasions))

    def _pool_losses(self) -> None:
        loss, self._unpooled_loss = self._crew.pooled(self._unpooled_loss), Mean()
        self.journal.recent_loss.merge(loss)
        self.journal.epoch_loss.merge(loss)

    @contextmanager
    def _saved_on_failure(self) -> Iterator[None]:
        """If the block fails, save the run as it was before, so that only the block is repeated."""
        before = self._keeper and self._keeper.capture()
        try:
            yield
        except Exception as error:
            if self._keeper and before and not isinstance(error, FloatingPointError):
                path = self._keeper.save(before)
                self._progress.say(f"failed after step {self.run.step}; saved {path}")
            raise

    def _axes(self, batch: Batch) -> Axes:
        axes = self._trainer._analyzer.apply(lambda x: x.axes, [batch], self._division, self._whole)
        assert axes
        return axes

    def _whole(self) -> None:
        """Trials need the weights in one piece."""
        if self._trainer.strategy._holds_shares:
            self._crew.gather()

    def _learn(self, group: list[Batch]) -> None:
        trainer, optimizer, division = self._trainer, self.run.optimizer, self._division
        factor = trainer.strategy._rate_factor(self.run.step)
        inspect = self._is_due(self._plan.statistics_every, ahead=1)

        def step(analysis: Analysis) -> Update:
            with self._crew.stepping(), _scaled_rates(optimizer, factor):
                learn = trainer._steps.learn
                return learn(optimizer, group, division, analysis, self._carried, inspect)

        try:
            update = trainer._analyzer.apply(step, group, division, self._whole)
        except FloatingPointError as error:
            self._whole()  # all ranks fail together, and may go on with the model
            what = str(error).partition("\n")[0]  # without the line that called `fit`
            raise diverged(self.run, f"{what} at step {self.run.step + 1}") from None
        self.run.step += 1
        self._carried = update.state
        trainer.strategy._after_step(self.run.step)
        items = self._items_of(update, group)
        own = Mean(update.loss * items, items)
        self._unpooled_loss.merge(own)
        if self._is_meeting():
            self._pool_losses()
        shown = self.journal.recent_loss if self._crew.in_lock_step else own
        self._progress.advance(self.run.epoch, shown.value)
        if inspect:
            self._crew.gather()
            weights = statistics("parameter", dict(self.run.model.named_parameters()))
            self._record("statistics", weights | statistics("gradient", update.gradients))
        if self._is_due(_STEPS_PER_RECORD):
            loss, self.journal.recent_loss = self.journal.recent_loss, Mean()
            rate = self.run.optimizer.param_groups[0]["lr"] * factor
            self._record("step", {"loss": loss.value, "lr": rate})
        self._advance_schedule("step")
        self._notify("on_step", own.value)
        if self._is_due(self._plan.valid_every):
            self._judge(self._record("valid", self._validate()))

    def _items_of(self, update: Update, group: list[Batch]) -> float:
        """What an update weighs in the mean loss."""
        trainer, workers, items = self._trainer, self._crew.workers, update.items
        if self._division.is_whole and workers.size > 1:  # a new analysis takes all of them
            items = None if workers.sum(np.array([items is None], np.int64)).any() else items
        if items is None:
            items = trainer._analyzer.recount(group[0], self._division, self._whole)
        return float(trainer._steps.count(group[0][-1])) if items is None else items

    def _end_epoch(self) -> None:
        every = self._plan.valid_every
        is_scored = every is None or (self._is_over() and not self._is_due(every))
        scores = self._validate() if is_scored else {}
        loss, self.journal.epoch_loss = self.journal.epoch_loss, Mean()
        record = self._record("epoch", {"loss": loss.value, **scores})
        self._advance_schedule("epoch")
        if is_scored:
            self._judge(record)
        self._in_epoch = False

    def _validate(self) -> dict[str, float]:
        if self._plan.valid is None:
            return {}
        scores = self._trainer.evaluate(self._plan.valid)
        if not math.isfinite(scores["loss"]):
            raise diverged(self.run, f"the validation loss after step {self.run.step}")
        return {f"valid_{name}": value for name, value in scores.items()}

    def _judge(self, record: Record) -> None:
        """Act on a new value of the monitored quantity."""
        require_among(self.run.monitor, [x for x in record if x.startswith(("loss", "valid_"))])
        score, sign = record[self.run.monitor], -1 if self.run.maximize else 1
        if sign * score < (math.inf if self.run.best is None else sign * self.run.best):
            self.run.best = score
            if self._keeper:
                self._keeper.save_best(record)
        if isinstance(self._trainer.scheduler, ReduceLROnPlateau):
            self._trainer.scheduler.step(score)
        self._notify("on_score", score)

    def _advance_schedule(self, unit: str) -> None:
        scheduler = self._trainer.scheduler
        if scheduler is None or isinstance(scheduler, ReduceLROnPlateau):
            return
        if unit == self._trainer._schedule_by:
            scheduler.step()

    def _record(self, event: str, values: Mapping[str, float]) -> Record:
        record = self.journal.add(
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
        return not self._stopped and self.run.step < (self._plan.steps or math.inf)

    def _is_over(self) -> bool:
        """Whether no epoch is to follow this one."""
        return not self._has_steps_left() or self.run.epoch >= (self._plan.epochs or math.inf)

    def _total_steps(self) -> int | None:
        epochs, batches = self._plan.epochs, self._plan.batches_per_epoch
        if epochs and batches:
            return epochs * math.ceil(batches / self._trainer._accumulation)
        return self._plan.steps

    def state_dict(self) -> dict[str, Any]:
        """With the feed and the journal, this is all that says where the run stands."""
        return {
            "step": self.run.step,
            "epoch": self.run.epoch,
            "best": self.run.best,
            "in_epoch": self._in_epoch,
            "stopped": self._stopped,
            "carried": self._carried_rows.joined(self._carried, self.feed.latest),
            "epochs": self._plan.epochs or 0,
            "steps": self._plan.steps or 0,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.run.step, self.run.epoch, self.run.best = state["step"], state["epoch"], state["best"]
        self._in_epoch, self._stopped = state["in_epoch"], state["stopped"]
        self._carried = self._carried_rows.own(state["carried"], self.feed.latest)
        if (self._plan.epochs or 0) > state["epochs"] or (self._plan.steps or 0) > state["steps"]:
            self._stopped = False  # asking for more overrules an early stop


@contextmanager
def _scaled_rates(optimizer: Optimizer, factor: float) -> Iterator[None]:
    """Schedules and checkpoints never see the scaled rates, so the scaling suits them all."""
    rates = [(group, group["lr"]) for group in optimizer.param_groups if factor != 1]
    for group, rate in rates:
        group["lr"] = rate * factor
    try:
        yield
    finally:
        for group, rate in rates:
            group["lr"] = rate
