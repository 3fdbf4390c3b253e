"""Trying a model and a loss on a few rows, to learn how the parts of a batch make up its loss.

The trials run on NumPy, and leave no mark on the model or on any random state.
"""

from __future__ import annotations

import enum
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import islice, starmap
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from sampan.core.context import eager
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import node_of, storage_of, wrap
from sampan.core.tensor.creation import from_numpy
from sampan.core.trees import flatten, map_tensors
from sampan.ir.dtypes import float32
from sampan.ir.graph import Graph, ancestors
from sampan.ir.node import Array, Node, mode
from sampan.ir.primitives.elementwise import RANDOM_BITS
from sampan.ir.primitives.reductions import SUM
from sampan.ir.primitives.sources import LITERAL, constant, literal
from sampan.ir.primitives.views import DETACH
from sampan.nn import Module
from sampan.training.batches import Axes, Batch, BatchDim, Count, Loss, digest, is_built_in_mean
from sampan.training.state import undone
from sampan.training.totals import (
    MixesRowsError,
    OpaqueError,
    Totals,
    UnfamiliarError,
    is_over_nothing,
    items_in,
    rebuilt,
)

T = TypeVar("T")
_Forward: TypeAlias = Callable[[Batch], Any]  # from a batch's inputs to the model's output

_ROUNDING = 1e-3  # of a tensor's largest element: products of other sizes add in other orders
_HALF_ROUNDING = 3e-2
_MOST_REVISIONS = 3  # a loss that changes more often changes with every batch

_MODEL_MIXES = (
    "the model's output for one example depends on the others, or on noise that Sampan did not "
    "draw; if each batch is one example without a batch axis, give batch_dim=(None, 0)"
)
_LOSS_MIXES = "what one example adds to the loss depends on the others, as in a contrastive loss"
_NO_SUM = (
    "the loss is not made of sums and means over the examples; if it is one mean, "
    "give count=, which says over how many items"
)


class Analysis(NamedTuple):
    axes: Axes | None = None
    totals: Totals | None = None  # without them, the loss is a mean over what `count` counts
    why_not_cut: str = ""  # why ranks cannot share a batch
    why_not_joined: str = ""  # why batches cannot be accumulated
    lacks_rows: bool = False  # it was made on one row, which shows too little
    lacks_values: bool = False  # a total was 0, and Python's reads may have hidden another


class Analyzer:
    """Keeps an analysis for each mode of the model and each form of batch.

    `prepare` comes before any trial. `is_whole` says that this rank takes all rows of a batch.
    """

    def __init__(
        self,
        model: Module,
        loss: Loss,
        count: Count | None,
        batch_dim: BatchDim | None,
        stateful: bool,
        prepare: Callable[[], None],
    ) -> None:
        self._model = model
        self._loss = loss
        self._count = count
        self._batch_dim = batch_dim
        self._stateful = stateful
        self._prepare = prepare
        self._known: dict[object, Analysis] = {}
        self._revisions: Counter[object] = Counter()

    def of(self, batches: Sequence[Batch], is_whole: bool) -> Analysis:
        """The analysis for the batches of one step."""
        is_divided = len(batches) > 1 or not is_whole
        if not is_divided and self._is_counted():
            return Analysis()
        key = self._key(batches[0])
        known = self._known.get(key)
        has_rows = known and known.lacks_rows and known.axes and _has_rows(known.axes, batches)
        if known is None or has_rows or (known.lacks_values and is_divided):
            self._prepare()
            with eager():
                known = self._known[key] = self._analyse(batches)
        return known

    def apply(self, action: Callable[[Analysis], T], batches: Sequence[Batch], is_whole: bool) -> T:
        """`action` on a sound analysis, and again on a new one if the loss's graph has changed."""

        def attempt() -> T:
            analysis = self.of(batches, is_whole)
            if not is_whole and analysis.why_not_cut:
                raise _refusal("ranks", analysis.why_not_cut, "strategy='single'")
            if len(batches) > 1 and analysis.why_not_joined:
                raise _refusal("accumulation", analysis.why_not_joined, "accumulation=1")
            return action(analysis)

        with suppress(UnfamiliarError):
            return attempt()
        key = self._key(batches[0])
        can_count = self._count is not None or (is_whole and len(batches) == 1)
        if self._forget(key) or not can_count:
            self._known.pop(key, None)
            with suppress(*[UnfamiliarError] * can_count):
                return attempt()
        self._count_instead(key)
        return attempt()

    def recount(self, batch: Batch, is_whole: bool) -> float | None:
        """What a whole batch weighs, whose loss had an unfamiliar graph. None is up to `count`."""
        key = self._key(batch)
        self._prepare()
        if not self._forget(key):
            self._count_instead(key)
        if (totals := self.of([batch], is_whole).totals) is None:
            return None
        with eager(), suppress(UnfamiliarError):
            count = totals.count(totals.early(totals.own(self._run(self._forward, batch).loss)))
            return items_in(None if count is None else wrap(count))
        return None

    def _forget(self, key: object) -> bool:
        """Make way for a new analysis, unless there have been too many."""
        self._revisions[key] += 1
        return self._revisions[key] <= _MOST_REVISIONS and bool(self._known.pop(key))

    def _count_instead(self, key: object) -> None:
        why = "" if self._count else _NO_SUM
        self._known[key] = Analysis(self._known[key].axes, None, why, why)

    def _key(self, batch: Batch) -> object:
        return self._model.training, mode.grad_enabled, *(x.ndim for x in flatten(batch)[0])

    def _is_counted(self) -> bool:
        return self._count is None and is_built_in_mean(self._loss)

    def _analyse(self, batches: Sequence[Batch]) -> Analysis:
        given = None if self._batch_dim is None else Axes.given(self._batch_dim, batches[0])
        candidates = [given] if given else Axes.candidates(batches[0])
        found = self._search(self._forward, batches, candidates)
        if not isinstance(found, _Failure):
            return found
        hint = f" with batch_dim={self._batch_dim} (without it, the axis is found)" * bool(given)
        why = found.text + hint
        if found.stage is _Stage.LOSS:
            return Analysis(None, None, why, why)

        # A model may take only whole batches, as one of graphs or of a fixed size does.
        # They can still be accumulated, if the loss alone can be divided.
        output = self._run(self._forward, batches[0]).output
        output = map_tensors(
            lambda x: generic_like(x).requires_grad_(x.is_floating_point()), output
        )
        pair = output, batches[0][-1]
        candidates = Axes.candidates(pair, given and given.dims[-1])
        alone = self._search(lambda inputs: inputs[0], [pair], candidates)
        has_scalars = any(not x.ndim and x.is_floating_point() for x in flatten(output)[0])
        totals = None if isinstance(alone, _Failure) or has_scalars else alone.totals
        if found.stage is _Stage.MODEL:
            return Analysis(None, totals, why, why)
        if isinstance(alone, _Failure) and alone.stage is _Stage.LOSS:
            return Analysis(None, None, why, alone.text)
        is_known = totals is not None or self._count is not None or self._is_counted()
        advice = "; if the loss is one mean, give count=, which says over how many items"
        return Analysis(None, totals, why, "" if is_known else why + advice)

    def _search(
        self, forward: _Forward, batches: Sequence[Batch], candidates: Iterable[Axes]
    ) -> Analysis | _Failure:
        """The analysis along the first axes that serve, or else the most telling failure."""
        failures, fewest_shared = [], math.inf
        for axes in candidates:
            if axes.dims.count(None) > fewest_shared:  # a part that can be cut does have rows
                break
            try:
                found = self._along(axes, forward, batches)
            except _WrongCountError:
                raise
            except Exception as error:  # of the user's code, on what may be no batch at all
                text = f"a part of a batch fails with {type(error).__name__}: {error}"
                found = _Failure(_Stage.RUNNING, text)
            if not isinstance(found, _Failure):
                return found
            failures.append(found)
            if found.stage is not _Stage.RUNNING:
                fewest_shared = axes.dims.count(None)
        unfit = "no axis is equally long in the tensors of a batch; give batch_dim"
        return max(failures, key=lambda x: x.stage, default=_Failure(_Stage.RUNNING, unfit))

    def _along(
        self, axes: Axes, forward: _Forward, batches: Sequence[Batch]
    ) -> Analysis | _Failure:
        halves = _halves(axes, batches)
        samples = axes.joined(*halves), *halves
        runs = [self._run(forward, x) for x in samples]
        outputs = [run.evaluate([run.loss, *run.outputs]) for run in runs]
        if failure := _output_failure(outputs, _shares_alike(axes, batches)):
            return failure

        totals, lacks_values = None, False
        try:
            for batch in samples[0], *batches:
                run = runs[0] if batch is samples[0] else self._run(forward, batch)
                twin = self._run(forward, axes.joined(batch, batch))
                totals = Totals(run.loss, twin.loss, run.boundary)
                values = [x.value for x in totals.own(run.loss)] if run.has_read else []
                if not (lacks_values := not all(np.asarray(x).any() for x in values)):
                    break
            if totals is not None and not _adds_up(totals, runs):
                totals = None
        except MixesRowsError:
            return _Failure(_Stage.LOSS, _LOSS_MIXES)
        except (OpaqueError, UnfamiliarError):
            totals = None

        if self._count:
            counts = [float(self._count(x[-1])) for x in samples]
            if problem := _count_problem(counts, [x[0].item() for x in outputs]):
                if totals is not None:
                    raise _WrongCountError(f"Trainer: {problem}; leave count out, and it is found")
                return _Failure(_Stage.LOSS, problem)
        elif totals is None:
            return _Failure(_Stage.LOSS, _NO_SUM)
        elif self._is_counted() and not totals.is_nested:
            totals = None
        lacks_values &= totals is not None
        return Analysis(axes, totals, "", "", not _has_rows(axes, batches), lacks_values)

    def _forward(self, inputs: Batch) -> Any:
        return self._model(*inputs, None)[0] if self._stateful else self._model(*inputs)

    def _run(self, forward: _Forward, batch: Batch) -> _Run:
        """The whole graph of `batch`'s loss."""
        batch = map_tensors(Tensor.clone, batch)  # the model may write to it
        with (
            undone([self._model, self._loss]),
            mode.using(rows_apart=True, recorded=set(), has_read=False),
        ):
            output = forward(batch[:-1])
            outputs = list(map(node_of, flatten(output)[0]))
            boundary = constant(0, (), float32).serial
            loss = node_of(self._loss(output, batch[-1]))
            return _Run(loss, output, outputs, boundary, mode.has_read)


class _WrongCountError(ValueError):
    pass


class _Stage(enum.IntEnum):
    """Where a trial failed."""

    RUNNING = enum.auto()
    MODEL = enum.auto()
    LOSS = enum.auto()


class _Failure(NamedTuple):
    stage: _Stage
    text: str


class _Run(NamedTuple):
    loss: Node
    output: Any  # only the forms of its tensors can be used
    outputs: list[Node]
    boundary: int  # the serial between the model's nodes and the loss's
    has_read: bool  # whether Python has seen any value

    def evaluate(self, nodes: Sequence[Node]) -> list[Array]:
        with mode.using(symbolic=True):
            nodes = _typical(nodes)
        leaves = [x for x in ancestors(nodes) if not x.inputs]
        given = {x: x.value for x in leaves}
        given |= {x: x.attrs["array"] for x in leaves if x.op is LITERAL}
        arrays = {x: np.asarray(array) for x, array in given.items() if array is not None}
        return Graph(arrays, nodes).evaluate(list(arrays.values()))


def generic_like(x: Tensor) -> Tensor:
    """Fixed values without ties, which are valid as logits and as probabilities."""
    if not x.is_floating_point():
        return from_numpy(np.zeros(x.shape, x.dtype.numpy)).to(x.device)
    values = np.random.default_rng(0).uniform(0.3, 0.7, x.shape)
    return from_numpy(values.astype(x.dtype.numpy)).to(x.device)


def _typical(outputs: Sequence[Node]) -> list[Node]:
    """Without noise, which depends on a row's position, or weights of zero, which hide a layer."""

    def small(weight: Node) -> Node:
        values = np.random.default_rng(0).uniform(0.01, 0.1, weight.shape)
        return literal(values.astype(weight.dtype.numpy))

    changes: dict[Node, Callable[[Node], Node]] = {}
    for node in ancestors(outputs):
        if node.op is RANDOM_BITS:
            changes[node] = lambda bits: bits.like(-1)  # for which dropout keeps everything
        elif node.op is DETACH and (owner := node.attrs.get("owner")) and _is_zero(owner()):
            changes[node] = small
    return rebuilt(outputs, changes)


def _is_zero(weight: Tensor | None) -> bool:
    array = None if weight is None else storage_of(weight).array
    return array is not None and not np.asarray(array).any()


def _has_rows(axes: Axes, batches: Sequence[Batch]) -> bool:
    return any(axes.size(batch) > 1 for batch in batches)


def _shares_alike(axes: Axes, batches: Sequence[Batch]) -> bool:
    """Whether the parts that have no rows are the same in all `batches`."""
    shared = (
        [x for x, dim in zip(each, axes.dims, strict=True) if dim is None] for each in batches
    )
    return len(set(map(digest, shared))) == 1


def _output_failure(outputs: Sequence[Sequence[Array]], shares_alike: bool) -> _Failure | None:
    """From the outputs for some rows, and for each of their halves."""
    triples = list(zip(*outputs, strict=True))
    with_rows = [each for each in triples if len({x.shape for x in each}) > 1]
    unsplit = [each for each in with_rows if not _is_split(*each)]
    if any(first.shape == second.shape for _, first, second in unsplit):
        return _Failure(_Stage.MODEL, _MODEL_MIXES)
    if unsplit:
        return _Failure(_Stage.RUNNING, "the model pads its output to fit the examples of a batch")
    # A mean over time looks like one over examples. Only a loss is taken for the latter.
    if not with_rows and not (shares_alike and all(x.size == 1 for x in outputs[0])):
        return _Failure(_Stage.RUNNING, "the model's output has no axis of examples")
    return None


def _halves(axes: Axes, batches: Sequence[Batch]) -> tuple[Batch, Batch]:
    """Two pairs of rows, since a single row is often a special case."""
    batch = max(batches, key=axes.size)
    size = axes.size(batch)
    if size >= 4:
        return axes.cut(batch, range(2)), axes.cut(batch, range(size - 2, size))
    first, last = axes.cut(batch, range(1)), axes.cut(batch, range(size - 1, size))
    if size == 1 and len({tuple(x.shape for x in flatten(each)[0]) for each in batches}) == 1:
        last = batches[-1]
    return axes.joined(first, first), axes.joined(last, last)


def _adds_up(totals: Totals, runs: Sequence[_Run]) -> bool:
    """Whether the totals of the first run are made of just the terms of the other two."""
    early: list[Node] = []
    if totals.is_nested:
        with mode.using(symbolic=True):
            own = totals.own(runs[0].loss)
        early = [literal(np.array(x)) for x in totals.early(runs[0].evaluate(own))]
    terms, others, fixed = [], [], []
    for run in (x for x in runs if not is_over_nothing(x.loss)):
        with mode.using(symbolic=True):
            own, constants = totals.own(run.loss, early), totals.fixed(run.loss)
        operands = [x.inputs[0] for x in own if x.op is SUM]
        values = iter(run.evaluate([*operands, *constants, *(x for x in own if x.op is not SUM)]))
        terms.append(list(islice(values, len(operands))))
        fixed.append(list(islice(values, len(constants))))
        others.append(list(values))
    return (
        all(starmap(_is_split, zip(*terms, strict=True)))
        and all(starmap(_is_sum, zip(*others, strict=True)))
        and all(_is_close(x, y) for each in fixed[1:] for x, y in zip(fixed[0], each, strict=True))
    )


def _count_problem(counts: Sequence[float], losses: Sequence[float]) -> str:
    """What is wrong with the counts of some rows and of their two halves, if anything."""
    if not math.isclose(counts[0], sum(counts[1:]), rel_tol=1e-4):
        return f"count gives {counts[0]:g} for some rows, but {sum(counts[1:]):g} for their halves"
    sums = (np.array(n * x if n else 0.0) for n, x in zip(counts, losses, strict=True))
    return "" if _is_sum(*sums) else "the loss is not a mean over the items that count counts"


def _is_sum(whole: Array, *parts: Array) -> bool:
    terms = np.array(parts, np.float64)
    return _is_close(whole, terms.sum(0), abs(terms).sum(0))


def _is_split(whole: Array, *parts: Array) -> bool:
    """Whether `whole` has the elements of its `parts`, in whatever layout."""
    is_half = whole.dtype.name in ("float16", "bfloat16")
    tolerance = _HALF_ROUNDING if is_half else _ROUNDING
    own = np.sort(whole.astype(np.float64), axis=None)
    theirs = np.sort(np.concatenate(parts, axis=None).astype(np.float64))
    return _is_close(own, theirs, tolerance=tolerance)


def _is_close(x: Array, y: Array, scale: Array | None = None, tolerance: float = _ROUNDING) -> bool:
    x, y = x.astype(np.float64), y.astype(np.float64)
    sizes = abs(x if scale is None else scale)
    limit = tolerance * sizes.max(initial=0, where=np.isfinite(sizes))
    return x.shape == y.shape and np.allclose(x, y, 0, limit, equal_nan=True)


def _refusal(who: str, why: str, setting: str) -> ValueError:
    return ValueError(
        f"Trainer: {who} would not give the update of one whole batch, because {why}. "
        f"With {setting}, each batch stays whole"
    )
