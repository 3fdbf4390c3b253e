"""`Trainer`: the loop around a model, an optimizer and batches."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from sampan.core.autograd import enable_grad, no_grad
from sampan.core.compile import compile as compile_function
from sampan.core.creation import tensor
from sampan.core.tensor import Tensor
from sampan.core.trees import map_tensors
from sampan.data.windows import IGNORE_INDEX
from sampan.nn import Module
from sampan.nn import functional as F
from sampan.nn.utils import clip_grad_norm_
from sampan.optim import Optimizer
from sampan.optim.lr_scheduler import LRScheduler
from sampan.training.journal import Journal, Mean, Record
from sampan.training.progress import Progress

Batch: TypeAlias = Sequence[Any]  # the model's inputs, and then the target
Loss: TypeAlias = Callable[[Any, Tensor], Tensor]
Outcome: TypeAlias = tuple[Tensor, Tensor | int, Any]  # mean loss, its count, the next state
Step: TypeAlias = Callable[[Batch, Any], Outcome]


class Trainer:
    """Trains and evaluates `model` on batches of the form `(*inputs, target)`.

    `loss(output, target)` returns a mean over the elements of `target`, leaving out class numbers
    equal to its `ignore_index` attribute (by default -100). Reported losses weigh each batch by
    that count. `scheduler` advances after every step.

    A `stateful` model is called as `output, state = model(*inputs, state)`. The state is None for
    the first batch of a pass, and is carried to the next batch without its gradient.
    """

    def __init__(
        self,
        model: Module,
        optimizer: Optimizer | None = None,
        loss: Loss = F.cross_entropy,
        *,
        scheduler: LRScheduler | None = None,
        max_grad_norm: float | None = None,
        stateful: bool = False,
        compile: bool = True,
        progress: bool = True,
        metrics_file: str | Path | None = None,
    ) -> None:
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"Trainer: max_grad_norm must be positive, not {max_grad_norm}")
        self.model = model
        self.optimizer = optimizer
        self.scheduler = scheduler
        self._progress = progress
        self._metrics_file = metrics_file
        score = _scoring_step(model, loss, stateful)
        wrap: Callable[[Step], Step] = compile_function if compile else lambda step: step
        self._score = wrap(score)
        if optimizer is not None:
            self._learn = wrap(_learning_step(score, model, optimizer, max_grad_norm))

    @enable_grad()
    def fit(
        self,
        batches: Iterable[Batch],
        valid: Iterable[Batch] | None = None,
        *,
        epochs: int | None = None,
        steps: int | None = None,
    ) -> list[Record]:
        """Train for `epochs` passes (by default one) or for `steps` batches, but not both.

        `valid` is evaluated after each pass, even a partial one. Returns a record for each pass.
        A loss that is not finite raises FloatingPointError.
        """
        if self.optimizer is None:
            raise ValueError("Trainer: fit needs an optimizer")
        if epochs is None and steps is None:
            epochs = 1
        length = steps if epochs is None else epochs
        if None not in (epochs, steps) or not isinstance(length, int) or length < 1:
            raise ValueError("Trainer: give a positive whole number of either epochs or steps")
        total = epochs * len(batches) if epochs and isinstance(batches, Sized) else steps

        with Progress(total, self._progress) as progress, _mode(self.model, training=True):
            journal = Journal(progress, self._metrics_file)
            while len(journal.history) != epochs and journal.steps != steps:
                remaining = None if steps is None else steps - journal.steps
                for loss, count in _run(self._learn, islice(batches, remaining), "training"):
                    _require_finite(loss, f"the loss at step {journal.steps + 1}")
                    journal.end_step(loss, count, self.optimizer.param_groups[0]["lr"])
                    if self.scheduler is not None:
                        self.scheduler.step()
                scores = {} if valid is None else self.evaluate(valid)
                for name, value in scores.items():
                    _require_finite(value, f"the validation {name} after step {journal.steps}")
                journal.end_epoch(scores)
        return journal.history

    @no_grad()
    def evaluate(self, batches: Iterable[Batch]) -> dict[str, float]:
        """The mean "loss" over all targets, in evaluation mode."""
        mean = Mean()
        with _mode(self.model, training=False):
            for loss, count in _run(self._score, batches, "evaluation"):
                mean.add(loss, count)
        return {"loss": mean.value}


def _scoring_step(model: Module, loss: Loss, stateful: bool) -> Step:
    def score(batch: Batch, state: Any) -> Outcome:
        *inputs, target = batch
        output, state = model(*inputs, state) if stateful else (model(*inputs), None)
        ignored = getattr(loss, "ignore_index", IGNORE_INDEX)
        count = target.numel() if target.is_floating_point() else (target != ignored).sum()
        return loss(output, target), count, map_tensors(Tensor.detach, state)

    return score


def _learning_step(
    score: Step, model: Module, optimizer: Optimizer, max_grad_norm: float | None
) -> Step:
    def learn(batch: Batch, state: Any) -> Outcome:
        optimizer.zero_grad()
        loss, count, state = score(batch, state)
        loss.backward()
        if max_grad_norm is not None:
            clip_grad_norm_(model.parameters(), max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()  # so that a compiled step need not hand its gradients back
        return loss, count, state

    return learn


def _run(step: Step, batches: Iterable[Batch], purpose: str) -> Iterator[tuple[float, int]]:
    """One pass over `batches`, yielding each one's mean loss and the count behind it."""
    loss = state = None
    for batch in batches:
        if not isinstance(batch, tuple | list):
            raise TypeError(
                f"a batch must be a tuple (*inputs, target), not {type(batch).__name__}"
            )
        parts = [tensor(part) if isinstance(part, np.ndarray) else part for part in batch]
        loss, count, state = step(parts, state)
        yield float(loss), int(count)
    if loss is None:
        raise ValueError(
            f"there are no {purpose} batches; a generator can be read only once, so for "
            "several passes give a list or an object with __iter__"
        )


@contextmanager
def _mode(model: Module, training: bool) -> Iterator[None]:
    before = [(module, module.training) for module in model.modules()]
    model.train(training)
    try:
        yield
    finally:
        for module, was_training in before:
            module.training = was_training


def _require_finite(value: float, description: str) -> None:
    if not math.isfinite(value):
        raise FloatingPointError(
            f"{description} is {value}; lower the learning rate, and check the data"
        )
