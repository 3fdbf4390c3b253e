"""The work on batches: learning, scoring and predicting. Each is one compiled call."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from sampan.core.autograd import no_grad
from sampan.core.deferred.tape import current
from sampan.core.functions import cat, faults_in, require_finite, where
from sampan.core.jit.compile import compile as compile_function
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import node_of, storage_of
from sampan.core.tensor.creation import ones, tensor, zeros_like
from sampan.core.tensor.decorators import widened
from sampan.core.tensor.gradients import RowGradient, stored_values
from sampan.core.tensor.recording import recorded
from sampan.core.trees import map_tensors
from sampan.distributed.collectives import all_reduce
from sampan.ir.dtypes import float32, float64
from sampan.ir.node import Node, mode
from sampan.nn import Module
from sampan.optim import Optimizer
from sampan.optim.optimizer import parameters_of
from sampan.training.analysis import Analysis, Analyzer
from sampan.training.batches import Axes, Batch, Loss, default_count
from sampan.training.options import TrainerOptions
from sampan.training.replicas import Division, Portion, Replicas
from sampan.training.state import random_state, saved, saved_attributes, set_random_state
from sampan.training.totals import LossGraph, Totals, UnfamiliarError, first_uses, items_in

_ACCUMULATED = "the end of an accumulated batch"


class Update(NamedTuple):
    loss: float  # over the team's items
    items: float | None  # None if the loss's graph no longer shows how many
    state: Any  # to carry to the next batch
    gradients: dict[str, Tensor]  # by parameter, before clipping; empty unless asked for


class Score(NamedTuple):
    loss: Tensor
    totals: list[Tensor]  # of the loss, if they are known
    fixed: list[Tensor]  # what it combines them with
    output: Any
    state: Any


class Steps:
    """A Trainer's compiled calls, `update`, `score` and `forward`, and the work around them."""

    def __init__(
        self, model: Module, options: TrainerOptions, replicas: Replicas, static: bool
    ) -> None:
        """With `static`, warm calls skip Python, except in updates that are divided or shared."""
        loss, stateful = options.loss, options.stateful
        compiled = compile_function(precision=options.precision, static=static)
        self.analyzer = Analyzer(
            model, loss, options.count, options.batch_dim, stateful, replicas.join_weights
        )
        self.count = options.count or default_count(loss)
        self.forward = compiled(self._forward)
        self.score = compiled(self._score)
        self.update = compile_function(self._update, precision=options.precision)
        self._whole_update = compiled(self._update) if static and replicas.is_alone else self.update
        self._model = model
        self._loss = loss
        self._max_grad_norm = options.max_grad_norm
        self._stateful = stateful
        self._replicas = replicas
        self._synchronizer = replicas.synchronizer

    def learn(
        self,
        optimizer: Optimizer,
        batches: Sequence[Batch],
        step: int,
        state: Any,
        keep_grads: bool,
    ) -> Update:
        """Make the update that the team's rows of `batches` would give as one batch, or none.

        It follows `step` earlier ones.
        """

        def attempt(analysis: Analysis) -> Update:
            with self._replicas.stepping(optimizer, step):
                return self._learn(optimizer, batches, analysis, state, keep_grads)

        try:
            return self.analyzer.apply(attempt, batches, self._replicas.division.is_whole)
        except FloatingPointError:
            self._replicas.join_weights()  # all ranks fail together, and may go on with the model
            raise

    def items_of(self, update: Update, batches: Sequence[Batch]) -> float:
        """What an update weighs in the mean loss."""
        replicas, items = self._replicas, update.items
        is_whole = replicas.division.is_whole
        if is_whole and replicas.has_peers and replicas.any(items is None):
            items = None  # a new analysis takes all of them
        if items is None:
            items = self.analyzer.recount(batches[0], is_whole)
        return float(self.count(batches[0][-1])) if items is None else items

    def axes_of(self, batch: Batch) -> Axes:
        """Where a batch that replicas share has its rows."""
        axes = self.analyzer.apply(lambda analysis: analysis.axes, [batch], is_whole=False)
        assert axes
        return axes

    def _learn(
        self,
        optimizer: Optimizer,
        batches: Sequence[Batch],
        analysis: Analysis,
        state: Any,
        keep_grads: bool,
    ) -> Update:
        division = self._replicas.division
        portions = [division.portion(batch, analysis.axes) for batch in batches]
        totals, is_divided = analysis.totals, len(batches) > 1 or not division.is_whole
        update, divided = (self.update, division) if is_divided else (self._whole_update, None)
        self._clear_gradients(optimizer)
        with self._whole_or_not_at_all(optimizer, may_repeat=is_divided and totals is not None):
            loss, items, state, grads = update(
                optimizer, portions, divided, totals, state, keep_grads
            )
        if not is_divided and totals is None:
            items = float(self.count(batches[0][-1]))
        elif isinstance(items, Tensor):
            items = items_in(items)
        return Update(float(loss), items, state, self._synchronizer.team_gradients(grads))

    @contextmanager
    def _whole_or_not_at_all(self, optimizer: Optimizer, may_repeat: bool) -> Iterator[None]:
        """A compiled call takes back its own writes to tensors, but nothing else of Python's."""
        roots, is_eager = (self._model, self._loss), mode.eager and not mode.compiles_anyway
        restore = saved(roots) if is_eager else saved_attributes(roots if may_repeat else ())
        generators = random_state() if is_eager or may_repeat else None
        try:
            yield
        except Exception:
            restore()
            if generators:
                set_random_state(generators)
            self._clear_gradients(optimizer)
            raise

    def _forward(self, inputs: Batch, state: Any) -> tuple[Any, Any]:
        if not self._stateful:
            return self._model(*inputs), None
        output, state = self._model(*inputs, state)
        return output, map_tensors(Tensor.detach, state)

    def _score(self, batch: Batch, state: Any, totals: Totals | None, keep_output: bool) -> Score:
        with ExitStack() as stack:
            if graph := totals and _opened(totals, stack):
                stack.enter_context(graph.recording())
            output, state = self._forward(batch[:-1], state)
            loss = self._loss(output, batch[-1])
            if graph:
                graph.take(loss)
            own, fixed = graph.own_and_fixed() if graph else ([], [])
        return Score(loss, own, fixed, output if keep_output else None, state)

    def _update(
        self,
        optimizer: Optimizer,
        portions: Sequence[Portion],
        division: Division | None,
        totals: Totals | None,
        state: Any,
        keep_grads: bool,
    ) -> tuple[Tensor, Tensor | float | None, Any, dict[str, Tensor]]:
        """The loss, the items that it is a mean over, the state, and any gradients to keep."""
        synchronizer, parameters = self._synchronizer, parameters_of(optimizer)
        total = _Accumulator(list(map(synchronizer.held, parameters)), not self._replicas.is_alone)
        items: Tensor | float | None
        if division is None:  # one whole batch
            items, state = self._add_whole(total, portions[0].batch, totals, state)
        elif totals is None:
            items, state = self._add_by_count(total, portions, state)
        else:
            items, state = self._add_by_totals(total, portions, division, totals, state)
        if all(x.grad is None for x in total.parameters):
            _require_connected(self._model, parameters)
        uses = [total.first_uses.get(id(x), -1) for x in total.parameters]
        size_ratio = max(portion.size_ratio for portion in portions)
        loss = synchronizer.exchange(parameters, uses, total.loss, size_ratio)
        # After the exchange, so that the whole team stops
        grads = synchronizer.gradients(parameters)
        loss, one = _checked(loss, synchronizer.pool_faults(_faults_in(grads)))
        # An update that waits for the check writes in place. Otherwise it would join its
        # gradient's product, and have all its results copied in afterwards.
        if self._max_grad_norm is None and not mode.eager:
            _scale_(grads, one)
        named = self._model.named_parameters() if keep_grads else ()
        gradients = {name: _dense(x.grad).clone() for name, x in named if x.grad is not None}
        synchronizer.update(optimizer, self._max_grad_norm)
        self._clear_gradients(optimizer)  # so that the program need not hand them back
        return loss, items, state, gradients

    def _loss_of(self, batch: Batch, state: Any, is_empty: bool = False) -> tuple[Tensor, Any]:
        output, state = self._forward(batch[:-1], state)
        if is_empty:
            return _loss_of_nothing(self._loss, output, batch[-1]), state
        return self._loss(output, batch[-1]), state

    def _add_whole(
        self, total: _Accumulator, batch: Batch, totals: Totals | None, state: Any
    ) -> tuple[Tensor | float | None, Any]:
        """The totals only tell what the batch weighs in the mean loss."""
        items: Tensor | float | None = None
        with ExitStack() as stack:
            if graph := totals and _opened(totals, stack):
                stack.enter_context(graph.recording())
            loss, state = self._loss_of(batch, state)
            if graph and totals:
                graph.take(loss)
                with suppress(UnfamiliarError):
                    count = totals.count(graph.early())
                    items = 1.0 if count is None else count
            total.add(loss)
        return items, state

    def _add_by_count(
        self, total: _Accumulator, portions: Sequence[Portion], state: Any
    ) -> tuple[float, Any]:
        """Each batch's loss is a mean, and weighs as its items do. Returns the team's items."""
        counts, team = [], 0.0
        with mode.using(eager=True, compiles_anyway=False):
            for batch, is_own, team_batch, _ in portions:
                counts.append(float(self.count(batch[-1])) if is_own else 0.0)
                if team_batch is not None:
                    team += counts[-1] if team_batch is batch else float(self.count(team_batch[-1]))
        for portion, count in zip(portions, counts, strict=True):
            if total.loss is not None:
                total.run_so_far()
            is_empty = not count and not self._replicas.is_alone
            loss, state = self._loss_of(portion.batch, state, is_empty)
            total.add(loss, count / (team or 1))
        return team, state

    def _add_by_totals(
        self,
        total: _Accumulator,
        portions: Sequence[Portion],
        division: Division,
        totals: Totals,
        state: Any,
    ) -> tuple[Tensor | float, Any]:
        """Each batch's loss becomes the whole update's, and all weigh the same.

        All batches go forward before any goes backward, so that the model's Python runs once.
        """
        size = len(portions) * len(division.team)
        with ExitStack() as stack:
            graphs, found, state = self._go_forward(portions, totals, state, stack)
            early = self._added_up(found, portions)
            for _ in range(1, totals.rounds):
                found = []
                for graph in graphs:
                    found.append(graph.early(early))
                    if len(graphs) > 1:
                        _run(found[-1])
                early = self._added_up(found, portions)
            for graph, portion in zip(graphs, portions, strict=True):
                with graph.resumed():
                    total.add(graph.of_whole(early, _number(size * portion.is_own)), 1 / size)
                graph.close()
                if graph is not graphs[-1]:
                    total.run_so_far(graph.written)
        count = totals.count(early)
        items = _number(0) if all(x.team_batch is None for x in portions) else count
        if items is not None and not division.has_one_team:  # the loss of no items may be 0 / 0
            grads = [stored_values(x.grad) for x in total.parameters if x.grad is not None]
            total.loss = total.loss.clone()
            _zero_unless_any_([total.loss, *grads], items)
        return 1.0 if items is None else items, state

    def _go_forward(
        self, portions: Sequence[Portion], totals: Totals, state: Any, stack: ExitStack
    ) -> tuple[list[LossGraph], list[list[Tensor]], Any]:
        """Each batch's graph and early totals, and the last state."""
        graphs, found, team = [], [], self._synchronizer.teammates
        for portion in portions:
            graphs.append(graph := _opened(totals, stack))
            with graph.recording():
                loss, state = self._loss_of(portion.batch, state)
                graph.take(loss)
                del loss
                with suppress(UnfamiliarError):
                    found.append(graph.early())
                if len(portions) > 1 and totals.needs_model:
                    current.tape.flush(_ACCUMULATED)
            if len(portions) > 1:
                _run(found[-1] if found else [])
                graph.set_aside()
        # One rank's rows may have led the loss another way, and all must start again.
        unfamiliar = np.array([len(graphs) - len(found)], np.int64)
        if (team.sum(unfamiliar) if team.size > 1 else unfamiliar).any():
            raise UnfamiliarError
        return graphs, found, state

    @no_grad()
    def _added_up(self, found: list[list[Tensor]], portions: Sequence[Portion]) -> list[Tensor]:
        """The totals of the team's rows, from those of each of this rank's batches."""
        sizes = {tuple(x.numel() for x in each) for each in found}
        if len(sizes) > 1:
            raise ValueError(
                "Trainer: the loss has a sum over the examples for each position, and the batches "
                "of one step differ in length; pad them alike, or use accumulation=1"
            )
        if not found[0]:
            return []
        own = _joined_sum(found, [x.is_own for x in portions])
        return list(all_reduce(own, self._synchronizer.teammates).split(sizes.pop()))

    def _clear_gradients(self, optimizer: Optimizer) -> None:
        self._model.zero_grad()  # either may have parameters that the other lacks
        optimizer.zero_grad()


class _Accumulator:
    """The loss and the gradients of an update, to which each batch adds its share."""

    def __init__(self, parameters: Sequence[Tensor], wants_order: bool) -> None:
        self.loss: Any = None
        self.parameters = parameters  # as this rank holds them
        self.first_uses: dict[int, int] = {}  # in the latest batch, by the id of a parameter
        self._wants_order = wants_order
        self._earlier: dict[Tensor, Tensor] = {}

    def add(self, loss: Tensor, share: float | None = None) -> None:
        if self._wants_order:
            self.first_uses = first_uses(node_of(loss))
        if share is None:
            loss.backward()
            self.loss = loss.detach()
            return
        factor = _number(share)
        (loss * factor.to(loss.dtype)).backward()
        own = widened(loss.detach())
        own = own * factor.to(own.dtype)
        self.loss = own if self.loss is None else self.loss + own

        earlier, self._earlier = self._earlier, {}
        pairs = [(old, None if x.grad is None else _dense(x.grad)) for x, old in earlier.items()]
        for parameter, total in zip(earlier, _added(pairs), strict=True):
            parameter.grad = None
            parameter.grad = total

    def run_so_far(self, written: Sequence[Node] | None = None) -> None:
        """Between batches, so that only one has its activations in memory. If later ones have
        gone forward already, `written` is what the last to go backward has left besides.

        The gradients are then kept out of `grad`, since a step remembers all that it overwrites.
        """
        self._earlier = {x: x.grad for x in self.parameters if isinstance(x.grad, Tensor)}
        for parameter in self._earlier:
            parameter.grad = None
        if written is None:
            current.tape.flush(_ACCUMULATED)
        else:
            rows = [x.grad for x in self.parameters if isinstance(x.grad, RowGradient)]
            sparse = [x for grad in rows for x in (grad.indices, grad.rows)]
            _run([self.loss, *self._earlier.values(), *sparse], written)


def _opened(totals: Totals, stack: ExitStack) -> LossGraph:
    return stack.enter_context(closing(LossGraph(totals)))


def _run(tensors: Sequence[Tensor], nodes: Sequence[Node] = ()) -> None:
    wanted = [x for x in (*(storage_of(x).node for x in tensors), *nodes) if x and x.entry]
    if wanted:
        current.tape.advance(_ACCUMULATED, wanted)


def _number(value: float) -> Tensor:
    return tensor(value, dtype=float64)


def _dense(grad: Tensor | RowGradient) -> Tensor:
    return grad.to_dense() if isinstance(grad, RowGradient) else grad


def _loss_of_nothing(loss: Loss, output: Any, target: Any) -> Tensor:
    """Zero, with a gradient of zero for each parameter, even if `loss` divides by its count."""
    never = tensor(False)
    cut_off = map_tensors(lambda x: where(never, x, x.detach()) if x.requires_grad else x, output)
    return where(never, loss(cut_off, target), 0.0)


def _require_connected(model: Module, parameters: Sequence[Tensor]) -> None:
    if set(parameters).isdisjoint(model.parameters()):
        raise ValueError(
            "Trainer: none of the optimizer's parameters is in the model or affects the loss; "
            "build the optimizer from this model's parameters()"
        )


# Each of these is one entry on the tape, however many parameters there are.

_faults_in = recorded(faults_in)


@recorded
def _checked(loss: Tensor, faults: Tensor) -> tuple[Tensor, Tensor]:
    """The loss and the number 1, which both depend on the checks."""
    loss = require_finite(loss, loss, "the loss")
    one = require_finite(faults, ones(()), "a gradient")
    return loss * one, one


@recorded
def _scale_(grads: list[Tensor], factor: Tensor) -> None:
    for grad in grads:
        grad.mul_(factor)


@recorded
def _zero_unless_any_(tensors: list[Tensor], items: Tensor) -> None:
    for x in tensors:
        x.masked_fill_(items.sum() == 0, 0)


@recorded
def _added(pairs: list[tuple[Tensor, Tensor | None]]) -> list[Tensor]:
    return [x if y is None else x + y for x, y in pairs]


@recorded
def _joined_sum(parts: list[list[Tensor]], are_counted: list[bool]) -> Tensor:
    dtype = float64 if any(x.dtype is float64 for x in parts[0]) else float32
    device = next((x.device for x in parts[0] if x.device.type != "cpu"), "cpu")
    rows = [cat([x.to(device, dtype).reshape(-1) for x in part]) for part in parts]
    return sum(compress(rows, are_counted), zeros_like(rows[0]))
