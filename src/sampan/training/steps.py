"""The work on batches that can be compiled: learning, scoring and predicting."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from sampan.core.checks import require_finite
from sampan.core.compile import compile as compile_function
from sampan.core.creation import tensor
from sampan.core.tensor import Tensor
from sampan.core.tensor.sparse import RowGradient
from sampan.core.trees import map_tensors
from sampan.ir.dtypes import float64
from sampan.nn import Module
from sampan.nn.utils import clip_grad_norm_
from sampan.optim import Optimizer
from sampan.training.batches import Batch, Count, Loss
from sampan.training.journal import Mean


class Update(NamedTuple):
    loss: Mean
    state: Any  # to carry to the next batch
    gradients: dict[str, Tensor]  # by parameter, before clipping; empty unless asked for


class Steps:
    def __init__(
        self,
        model: Module,
        loss: Loss,
        count: Count,
        max_grad_norm: float | None,
        stateful: bool,
        compile: bool,
        precision: str,
    ) -> None:
        def forward(inputs: Batch, state: Any) -> tuple[Any, Any]:
            output, state = model(*inputs, state) if stateful else (model(*inputs), None)
            return output, map_tensors(Tensor.detach, state)

        def score(batch: Batch, state: Any, keep_output: bool) -> tuple[Tensor, Any, Any]:
            output, state = forward(batch[:-1], state)
            return loss(output, batch[-1]), output if keep_output else None, state

        def accumulate(batch: Batch, state: Any, share: Tensor | None) -> tuple[Tensor, Any]:
            value, _, state = score(batch, state, keep_output=False)
            value = require_finite(value)
            (value if share is None else value * share.to(value.dtype)).backward()
            return value, state

        def update(
            optimizer: Optimizer, batch: Batch, state: Any, share: Tensor | None, keep_grads: bool
        ) -> tuple[Tensor, Any, dict[str, Tensor]]:
            if share is None:
                _clear_gradients(model, optimizer)
            value, state = accumulate(batch, state, share)
            _require_connected(model, optimizer)
            named = model.named_parameters() if keep_grads else ()
            gradients = {name: _dense_copy(x.grad) for name, x in named if x.grad is not None}
            if max_grad_norm is not None:
                learnt = [x for group in optimizer.param_groups for x in group.params]
                clip_grad_norm_(learnt, max_grad_norm)
            optimizer.step()
            _clear_gradients(model, optimizer)  # so that a compiled step need not hand them back
            return value, state, gradients

        wrap: Callable[[Any], Any] = (
            compile_function(precision=precision) if compile else lambda function: function
        )
        self.count = count
        self.forward = wrap(forward)
        self.score = wrap(score)
        self._accumulate = wrap(accumulate)
        self._update = wrap(update)
        self._model = model

    def learn(
        self, optimizer: Optimizer, batches: Sequence[Batch], state: Any, keep_grads: bool
    ) -> Update:
        """Make the one update that `batches` would give if they were joined."""
        counts = [float(self.count(batch[-1])) for batch in batches]
        shares: Sequence[Tensor | None] = [None]
        if len(batches) > 1:
            _clear_gradients(self._model, optimizer)
            shares = [tensor(count / (sum(counts) or 1), dtype=float64) for count in counts]
        mean = Mean()
        for batch, count, share in zip(batches[:-1], counts, shares, strict=False):
            value, state = self._accumulate(batch, state, share)
            mean.add(float(value), count)
        value, state, grads = self._update(optimizer, batches[-1], state, shares[-1], keep_grads)
        mean.add(float(value), counts[-1])
        return Update(mean, state, grads)


def _require_connected(model: Module, optimizer: Optimizer) -> None:
    learnt = {x for group in optimizer.param_groups for x in group.params}
    if learnt.isdisjoint(model.parameters()) and all(x.grad is None for x in learnt):
        raise ValueError(
            "Trainer: none of the optimizer's parameters is in the model or affects the loss; "
            "build the optimizer from this model's parameters()"
        )


def _dense_copy(grad: Tensor | RowGradient) -> Tensor:
    return grad.to_dense() if isinstance(grad, RowGradient) else grad.clone()


def _clear_gradients(model: Module, optimizer: Optimizer) -> None:
    model.zero_grad()  # either may have parameters that the other lacks
    optimizer.zero_grad()


@contextmanager
def mode(model: Module, training: bool) -> Iterator[None]:
    """Put `model` in training or evaluation mode, and afterwards each module back in its own.

    The parts of a training model that were put in evaluation mode are frozen on purpose, and stay.
    """
    before = [(module, module.training) for module in model.modules()]
    frozen = [module for module, was_training in before if model.training and not was_training]
    model.train(training)
    for module in frozen:
        module.training = False
    try:
        yield
    finally:
        for module, was_training in before:
            module.training = was_training
