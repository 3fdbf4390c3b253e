"""The work on batches that can be compiled: learning, scoring and predicting."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from sampan.core.checks import require_finite
from sampan.core.compile import Compiled
from sampan.core.compile import compile as compile_function
from sampan.core.context import context
from sampan.core.creation import tensor
from sampan.core.functions import where
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import node_of
from sampan.core.tensor.gradients import variables_of
from sampan.core.tensor.sparse import RowGradient
from sampan.core.trees import map_tensors
from sampan.distributed.strategy import Strategy
from sampan.ir.dtypes import float32, float64
from sampan.nn import Module
from sampan.optim import Optimizer
from sampan.training.batches import Batch, Count, Loss
from sampan.training.division import Portion
from sampan.training.journal import Mean


class Update(NamedTuple):
    loss: Mean  # over the team's items
    state: Any  # to carry to the next batch
    gradients: dict[str, Tensor]  # by parameter, before clipping; empty unless asked for


class _Part(NamedTuple):
    """Makes a batch one part of an update."""

    share: Tensor  # of the update's items
    earlier_loss: Tensor  # of the batches accumulated so far, each times its share
    is_empty: bool  # whether this rank has no items, while others may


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
        strategy: Strategy,
    ) -> None:
        is_alone = strategy.group.size == 1

        def forward(inputs: Batch, state: Any) -> tuple[Any, Any]:
            output, state = model(*inputs, state) if stateful else (model(*inputs), None)
            return output, map_tensors(Tensor.detach, state)

        def score(batch: Batch, state: Any, keep_output: bool) -> tuple[Tensor, Any, Any]:
            output, state = forward(batch[:-1], state)
            return loss(output, batch[-1]), output if keep_output else None, state

        def learning_loss(batch: Batch, state: Any, part: _Part | None) -> tuple[Tensor, Any]:
            output, state = forward(batch[:-1], state)
            if is_alone:
                return require_finite(loss(output, batch[-1])), state
            if part and part.is_empty:
                return _loss_of_nothing(loss, output, batch[-1]), state
            return loss(output, batch[-1]), state

        def accumulate(batch: Batch, state: Any, part: _Part) -> tuple[Tensor, Any]:
            value, state = learning_loss(batch, state, part)
            return _backward(value, part), state

        def update(
            optimizer: Optimizer, batch: Batch, state: Any, part: _Part | None, keep_grads: bool
        ) -> tuple[Tensor, Any, dict[str, Tensor]]:
            if part is None:
                _clear_gradients(model, optimizer)
            value, state = learning_loss(batch, state, part)
            parameters = _in_order_of_backward(optimizer, value)
            value = _backward(value, part)
            _require_connected(model, optimizer)
            value = strategy._exchange(parameters, value)
            if not is_alone:  # checked after the exchange, so that the whole team stops
                value = require_finite(value)
            named = model.named_parameters() if keep_grads else ()
            gradients = {name: _dense_copy(x.grad) for name, x in named if x.grad is not None}
            strategy._update(optimizer, max_grad_norm)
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
        self._strategy = strategy

    def learn(
        self, optimizer: Optimizer, portions: Sequence[Portion], state: Any, keep_grads: bool
    ) -> Update:
        """Make the one update that the team's `portions` would give if they were joined."""
        for function in (self.forward, self.score) if self._strategy._holds_shares else ():
            if isinstance(function, Compiled):
                function._forget()  # it would keep the whole weights that it last saw
        total, part = sum(portion.team_items for portion in portions), None
        if len(portions) > 1 or self._strategy.group.size > 1:
            _clear_gradients(self._model, optimizer)
            earlier = 0.0
            for portion in portions[:-1]:
                part = self._part(portion, total, earlier)
                value, state = self._accumulate(portion.batch, state, part)
                earlier = float(value)
            part = self._part(portions[-1], total, earlier)
        self._strategy.size_ratio = max(portion.size_ratio for portion in portions)
        value, state, grads = self._update(optimizer, portions[-1].batch, state, part, keep_grads)
        grads = self._strategy._team_gradients(grads)
        return Update(Mean(float(value) * total, total), state, grads)

    def _part(self, portion: Portion, total: float, earlier_loss: float) -> _Part:
        share = tensor(portion.items / (total or 1), dtype=float64)
        is_empty = not portion.items and self._strategy.group.size > 1
        return _Part(share, tensor(earlier_loss, dtype=float64), is_empty)


def _backward(loss: Tensor, part: _Part | None) -> Tensor:
    """Add a batch's gradients to the update's, and return the update's loss so far."""
    if part is None:
        loss.backward()
        return loss.detach()
    (loss * part.share.to(loss.dtype)).backward()
    dtype = float32 if loss.dtype.is_half else loss.dtype
    return loss.detach().to(dtype) * part.share.to(dtype) + part.earlier_loss.to(dtype)


def _loss_of_nothing(loss: Loss, output: Any, target: Any) -> Tensor:
    """Zero, with a gradient of zero for each parameter, even if `loss` divides by its count."""
    never = tensor(False)
    cut_off = map_tensors(lambda x: where(never, x, x.detach()) if x.requires_grad else x, output)
    return where(never, loss(cut_off, target), 0.0)


def _in_order_of_backward(optimizer: Optimizer, loss: Tensor) -> list[Tensor]:
    """A gradient is finished when backward passes the parameter's first use.

    Only a trace numbers those uses alike on all ranks, and only a trace gains from the order.
    """
    owners = [x.attrs["owner"] for x in variables_of([node_of(loss)])] if context.trace else []
    first_use = {id(owner()): n for n, owner in reversed(list(enumerate(owners))) if owner}
    return sorted(optimizer._params(), key=lambda x: first_use.get(id(x), -1))[::-1]


def _require_connected(model: Module, optimizer: Optimizer) -> None:
    learnt = set(optimizer._params())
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
