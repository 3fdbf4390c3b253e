"""The work on batches that can be compiled: learning, scoring and predicting."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from sampan.core.checks import faults_in, require_finite
from sampan.core.compile import Compiled
from sampan.core.compile import compile as compile_function
from sampan.core.context import context
from sampan.core.creation import get_rng_state, ones, set_rng_state, tensor
from sampan.core.functions import where
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import node_of, wrap
from sampan.core.tensor.gradients import variables_of
from sampan.core.tensor.sparse import RowGradient
from sampan.core.trees import map_tensors
from sampan.distributed.strategy import Strategy
from sampan.ir.dtypes import float32, float64
from sampan.ir.node import Node
from sampan.ir.primitives.elementwise import COPY
from sampan.ir.primitives.views import detach
from sampan.nn import Module
from sampan.optim import Optimizer
from sampan.training.analysis import Analysis
from sampan.training.batches import Batch, Count, Loss
from sampan.training.division import Division, Portion
from sampan.training.journal import Mean
from sampan.training.modes import saved, undone
from sampan.training.totals import Totals, UnfamiliarError, recording


class Update(NamedTuple):
    loss: Mean  # over the team's items
    state: Any  # to carry to the next batch
    gradients: dict[str, Tensor]  # by parameter, before clipping; empty unless asked for


class Score(NamedTuple):
    loss: Tensor
    totals: list[Tensor]  # of the loss, if they are known
    fixed: list[Tensor]  # what it combines them with
    output: Any
    state: Any


class _Part(NamedTuple):
    """Makes a batch one part of an update."""

    share: Tensor  # of the update, which multiplies the loss
    earlier_loss: Tensor  # of the batches accumulated so far, each times its share
    is_empty: bool  # whether this rank has no items, while others may
    early: Sequence[Tensor] = ()  # the whole update's, of the totals that must be known early
    scale: Tensor | None = None  # of its own totals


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
        roots = model, loss

        def forward(inputs: Batch, state: Any) -> tuple[Any, Any]:
            output, state = model(*inputs, state) if stateful else (model(*inputs), None)
            return output, map_tensors(Tensor.detach, state)

        def score(batch: Batch, state: Any, totals: Totals | None, keep_output: bool) -> Score:
            with _graph_for(totals):
                output, state = forward(batch[:-1], state)
                value = loss(output, batch[-1])
                own = [] if totals is None else totals.own(node_of(value))
                fixed = [] if totals is None else totals.fixed(node_of(value))
            return Score(
                value, _tensors(own), _tensors(fixed), output if keep_output else None, state
            )

        def measure(
            batch: Batch, state: Any, totals: Totals, early: Sequence[Tensor], keep_state: bool
        ) -> tuple[list[Tensor], Any]:
            """Compiled, this runs no more of the model than the early totals need: often none."""
            batch, state = map_tensors(Tensor.clone, (batch, state))  # the model may write to them
            with undone(roots), _graph_for(totals):
                output, state = forward(batch[:-1], state)
                own = totals.own(node_of(loss(output, batch[-1])), list(map(node_of, early)))
                return _tensors(totals.early(own)), state if keep_state else None

        def learning_loss(
            batch: Batch, state: Any, totals: Totals | None, part: _Part | None
        ) -> tuple[Tensor, Tensor | None, Any]:
            """With what it divides by, if the batch is a whole update and the totals show that."""
            with _graph_for(totals):
                output, state = forward(batch[:-1], state)
                if part and part.is_empty:
                    return _loss_of_nothing(loss, output, batch[-1]), None, state
                value, items = loss(output, batch[-1]), None
                if totals is not None and part and part.scale is not None:
                    early = list(map(node_of, part.early))
                    value = wrap(totals.of_whole(node_of(value), early, node_of(part.scale)))
                elif totals is not None:
                    items = totals.count(_tensors(totals.early(totals.own(node_of(value)))))
            return value, items, state

        def accumulate(
            batch: Batch, state: Any, totals: Totals | None, part: _Part
        ) -> tuple[Tensor, Any]:
            value, _, state = learning_loss(batch, state, totals, part)
            return _backward(value, part), state

        def update(
            optimizer: Optimizer,
            batch: Batch,
            state: Any,
            totals: Totals | None,
            part: _Part | None,
            keep_grads: bool,
        ) -> tuple[Tensor, Tensor | None, Any, dict[str, Tensor]]:
            if part is None:
                _clear_gradients(model, optimizer)
            value, items, state = learning_loss(batch, state, totals, part)
            parameters = _in_order_of_backward(optimizer, value)
            value = _backward(value, part)
            _require_connected(model, optimizer)
            value = strategy._exchange(parameters, value)
            # After the exchange, so that the whole team stops
            value = require_finite(value, value, "the loss")
            grads = strategy._gradients(parameters)
            one = require_finite(strategy._pool_faults(faults_in(grads)), ones(()), "a gradient")
            value = value * one
            # An update that waits for the check writes in place. Otherwise it would join its
            # gradient's product, and have all its results copied in afterwards.
            for grad in grads if context.trace and max_grad_norm is None else ():
                grad.mul_(one)
            named = model.named_parameters() if keep_grads else ()
            gradients = {name: _dense_copy(x.grad) for name, x in named if x.grad is not None}
            strategy._update(optimizer, max_grad_norm)
            _clear_gradients(model, optimizer)  # so that a compiled step need not hand them back
            return value, items, state, gradients

        compiled: Callable[[Any], Any] = (
            compile_function(precision=precision, static=True)
            if compile
            else lambda function: function
        )
        self.count = count
        self.forward = compiled(forward)
        self.score = compiled(score)
        self._measure = compiled(measure)
        self._accumulate = compiled(accumulate)
        self._update = compiled(update)
        self._is_compiled = compile
        self._is_alone = strategy.group.size == 1
        self._stateful = stateful
        self._roots = roots
        self._model = model
        self._strategy = strategy

    def learn(
        self,
        optimizer: Optimizer,
        batches: Sequence[Batch],
        division: Division,
        analysis: Analysis,
        state: Any,
        keep_grads: bool,
    ) -> Update:
        """Make the update that the team's rows of `batches` would give as one batch, or none."""
        for function in (self.forward, self.score) if self._strategy._holds_shares else ():
            if isinstance(function, Compiled):
                function._forget()  # it would keep the whole weights that it last saw
        portions = [division.portion(batch, analysis.axes) for batch in batches]
        self._strategy.size_ratio = max(portion.size_ratio for portion in portions)
        if self._is_compiled and len(batches) == 1:  # one program, which writes all or nothing
            return self._learn(optimizer, portions, division, analysis.totals, state, keep_grads)
        restore, generator = saved(self._roots), get_rng_state()
        try:
            return self._learn(optimizer, portions, division, analysis.totals, state, keep_grads)
        except (FloatingPointError, UnfamiliarError):
            restore()
            set_rng_state(generator)
            _clear_gradients(self._model, optimizer)
            raise

    def _learn(
        self,
        optimizer: Optimizer,
        portions: Sequence[Portion],
        division: Division,
        totals: Totals | None,
        state: Any,
        keep_grads: bool,
    ) -> Update:
        part, items = None, None
        if len(portions) > 1 or not division.is_whole:
            _clear_gradients(self._model, optimizer)
            if totals is None:
                parts, items = self._parts_by_count(portions)
            else:
                parts, items = self._parts_by_totals(portions, division, totals, state)
            *earlier, part = parts
            loss = 0.0
            for portion, each in zip(portions, earlier, strict=False):
                each = each._replace(earlier_loss=_number(loss))
                value, state = self._accumulate(portion.batch, state, totals, each)
                loss = float(value)
            part = part._replace(earlier_loss=_number(loss))
        batch = portions[-1].batch
        value, own, state, grads = self._update(optimizer, batch, state, totals, part, keep_grads)
        if items is None:
            items = float(self.count(batch[-1])) if totals is None else items_in(own)
        grads = self._strategy._team_gradients(grads)
        return Update(Mean(float(value) * items, items), state, grads)

    def _parts_by_count(self, portions: Sequence[Portion]) -> tuple[list[_Part], float]:
        """Each is a mean, and weighs as its items do. Returns the team's items too."""
        own, team = [], 0.0
        for batch, is_own, team_batch, _ in portions:
            own.append(float(self.count(batch[-1])) if is_own else 0.0)
            if team_batch is not None:
                team += own[-1] if team_batch is batch else float(self.count(team_batch[-1]))
        zero = _number(0)
        return [_Part(_number(x / (team or 1)), zero, not (x or self._is_alone)) for x in own], team

    def _parts_by_totals(
        self, portions: Sequence[Portion], division: Division, totals: Totals, state: Any
    ) -> tuple[list[_Part], float]:
        """Each is the whole update's loss, and all weigh the same."""
        early: list[Tensor] = []
        for _ in range(totals.rounds):
            early = self._measured(portions, totals, early, state)
        size = len(portions) * len(division.team)
        items = items_in(totals.count(early)) if any(x.team_batch for x in portions) else 0.0
        is_empty = not (items or division.in_lock_step)
        return [
            _Part(_number(1 / size), _number(0), is_empty, early, _number(size * x.is_own))
            for x in portions
        ], items

    def _measured(
        self, portions: Sequence[Portion], totals: Totals, early: Sequence[Tensor], state: Any
    ) -> list[Tensor]:
        """The early totals of the team's rows, under the draws that the real pass will make."""
        generator, found = get_rng_state(), []
        for portion in portions:
            is_needed = self._stateful and portion is not portions[-1]
            own, state = self._measure(portion.batch, state, totals, early, is_needed)
            values = [x.numpy().astype(np.float64).ravel() for x in own]
            found.append(values if portion.is_own else list(map(np.zeros_like, values)))
        set_rng_state(generator)
        sizes = {tuple(map(len, each)) for each in found}
        if len(sizes) > 1:
            raise ValueError(
                "Trainer: the loss has a sum over the examples for each position, and the batches "
                "of one step differ in length; pad them alike, or use accumulation=1"
            )
        sums = self._strategy._team().sum(np.sum(list(map(np.concatenate, found)), axis=0))
        return [tensor(x) for x in np.split(sums, np.cumsum(sizes.pop())[:-1])]


def items_in(count: Tensor | None) -> float:
    """What a batch weighs in a mean, if its loss divides by `count`. A sum's batch weighs 1."""
    return 1.0 if count is None else float(count.numpy().sum(dtype=np.float64))


def _graph_for(totals: Totals | None) -> AbstractContextManager[None]:
    return nullcontext() if totals is None or context.trace else recording()


def _tensors(nodes: Sequence[Node]) -> list[Tensor]:
    return [wrap(COPY(detach(x))) for x in nodes]


def _number(value: float) -> Tensor:
    return tensor(value, dtype=float64)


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
