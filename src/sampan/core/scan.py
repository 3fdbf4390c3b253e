"""`scan`: any recurrence over time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from sampan.core import draws
from sampan.core.context import Scope, context
from sampan.core.functions import stack, where
from sampan.core.random import get_rng_state, set_rng_state
from sampan.core.recorded_scan import record_scan
from sampan.core.tensor import Tensor, creation
from sampan.core.tensor.base import adopt_node, node_of, wrap
from sampan.core.tensor.recording import recorded
from sampan.core.trees import Structure, fields_of, flatten, map_tensors, unflatten
from sampan.ir import dtypes
from sampan.ir.external import chained
from sampan.ir.node import mode
from sampan.ir.primitives.indexed import check_index
from sampan.ir.primitives.sources import arange, placeholder
from sampan.ir.primitives.views import broadcast
from sampan.ir.scan import Loop, State
from sampan.ir.sizes import describe, example, same

Cell: TypeAlias = Callable[[Any, Any], tuple[Any, Any]]


def scan(
    cell: Cell,
    state: Any,
    xs: Any,
    lengths: Tensor | Sequence[int] | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Run `state, y = cell(state, x)` for each step of `xs`; return the last state and all `y`.

    Time is axis 0 of `xs` and of the result. `state`, `xs` and `y` may be tensors, or tuples,
    lists and dicts of them; `state` and `y` may be None. The cell may use tensors from outside and
    draw random numbers, but may not write to anything outside itself.

    With `lengths`, one for each row of the batch (axis 1 of `xs`, axis 0 of the state and of `y`),
    a row's state stands still past its length and its `y` is zero there. The padding is never
    used, so it may hold anything. With `reverse`, each row runs from its last step to its first.
    """
    sequences = flatten(xs)[0]
    if not sequences or not all(sequence.ndim for sequence in sequences):
        raise ValueError("scan: xs must hold at least one tensor, and each must have a time axis")
    for sequence in sequences:
        if sequence.shape[0] != sequences[0].shape[0]:
            raise ValueError(
                f"scan: shapes {describe(sequences[0].shape)} and {describe(sequence.shape)} "
                "in xs differ in their number of steps"
            )
    step = _checked(cell)
    if lengths is not None:
        lengths = lengths if isinstance(lengths, Tensor) else creation.tensor(lengths)
        step, xs = _masked(step), _with_mask(xs, lengths)
    length = sequences[0].shape[0]
    if context.trace:
        return _trace(step, state, xs, length, reverse)
    if mode.eager or not length:
        return _iterate(step, state, xs, length, reverse)
    return record_scan(step, cell, state, xs, reverse)


def _iterate(cell: Cell, state: Any, xs: Any, length: int, reverse: bool) -> tuple[Any, Any]:
    if not length:
        return map_tensors(Tensor.clone, state), _no_outputs(cell, state, xs)
    sequences, structure = flatten(xs)
    outputs: list[Any] = [None] * length
    for time in reversed(range(length)) if reverse else range(length):
        x = unflatten(structure, [sequence[time] for sequence in sequences])
        with context.inside(Scope(is_cell=True), None):
            state, y = cell(state, x)
        outputs[time], y_structure = flatten(y)
    stacks = [stack(steps) for steps in zip(*outputs, strict=True)]
    return map_tensors(Tensor.clone, state), unflatten(y_structure, stacks)


def _no_outputs(cell: Cell, state: Any, xs: Any) -> Any:
    """Stacks of no steps. Only a call of the cell can tell their shapes."""
    random_state = get_rng_state()
    zeros = map_tensors(lambda x: creation.zeros(x.shape[1:], dtype=x.dtype), xs)
    with context.inside(Scope(is_cell=True), None):
        y = cell(state, zeros)[1]
    set_rng_state(random_state)
    return map_tensors(lambda step: step[None][:0].clone(), y)


def _trace(cell: Cell, state: Any, xs: Any, length: int, reverse: bool) -> tuple[Any, Any]:
    loop = Loop(length, reverse)
    initial, state_structure = flatten(state)
    sequences, xs_structure = flatten(xs)
    current = [placeholder(x.shape, x.dtype, mode.grad_enabled, node_of(x).place) for x in initial]
    elements = [loop.element_of(node_of(sequence)) for sequence in sequences]
    arguments = (
        unflatten(state_structure, [adopt_node(node) for node in current]),
        unflatten(xs_structure, [adopt_node(node) for node in elements]),
    )
    scope = Scope(is_cell=True, first_draw=placeholder((), dtypes.int64))
    with context.inside(scope, context.trace), chained(in_loop=True) as calls:
        new_state, y = cell(*arguments)
        ys, y_structure = flatten(y)
        following = [node_of(tensor) for tensor in flatten(new_state)[0]]
        stacked = [node_of(tensor) for tensor in ys]

    if not same(scope.draws, 0):  # number the draws as a Python loop would
        assert scope.first_draw is not None
        steps = (length - 1) - arange(length) if reverse else arange(length)
        loop.sequences[scope.first_draw] = steps * scope.draws + broadcast(
            draws.default._next_number(), (length,)
        )
        draws.default._advance(scope.draws * length)
    loop.states = list(map(State, current, map(node_of, initial), following))
    finals, stacks = loop.close_with_calls(stacked, calls)
    return (
        unflatten(state_structure, [wrap(node) for node in finals]),
        unflatten(y_structure, [wrap(node) for node in stacks]),
    )


def _checked(cell: Cell) -> Cell:
    """`cell`, made to refuse a next state that differs in form from the last."""

    def step(state: Any, x: Any) -> tuple[Any, Any]:
        before, structure = flatten(state)
        result = cell(state, x)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError("scan: the cell must return a pair, (state, y)")
        after = _tensors_as_in(structure, result[0])
        for old, new in zip(before, after, strict=True):
            if new.shape != old.shape or new.dtype is not old.dtype:
                raise ValueError(
                    f"scan: the cell turned a state of {old.dtype.name} {describe(old.shape)} "
                    f"into {new.dtype.name} {describe(new.shape)}; it must stay the same"
                )
        return unflatten(structure, after), result[1]

    return step


def _tensors_as_in(structure: Structure, state: Any) -> list[Tensor]:
    """The tensors of `state`, matched by key: a list may stand for a tuple, and keys may move."""
    fields = fields_of(state)
    if structure.children is None:
        tensors, found = flatten(state)
        if found == structure:
            return tensors
    elif fields is not None and fields.keys() == set(structure.detail):
        children = zip(structure.detail, structure.children, strict=True)
        return [x for key, child in children for x in _tensors_as_in(child, fields[key])]
    raise TypeError(
        "scan: the cell must return a state with the structure of the one it was given, "
        "and only the tensors in it may change"
    )


def _with_mask(xs: Any, lengths: Tensor) -> tuple[Any, Tensor]:
    """`xs` with real values in place of its padding, and the (time, batch) mask of real steps.

    The cell still runs on padding, and a NaN there would reach the weights' gradients as 0 * NaN.
    Zeros are no safer than the user's padding (think of log), so the longest row lends its first.
    """
    sequences, structure = flatten(xs)
    cleaned, mask = _without_padding(sequences, lengths)
    return unflatten(structure, cleaned), mask


@recorded
def _without_padding(sequences: list[Tensor], lengths: Tensor) -> tuple[list[Tensor], Tensor]:
    for sequence in sequences:
        if lengths.ndim != 1 or sequence.shape[1:2] != lengths.shape:
            raise ValueError(
                f"scan: lengths of shape {describe(lengths.shape)} must have one entry for each "
                f"row of xs, whose shape {describe(sequence.shape)} is (time, batch, ...)"
            )
    steps = sequences[0].shape[0]
    lengths = wrap(check_index(node_of(lengths), steps + 1, "scan: length"))
    mask = creation.arange(steps)[:, None] < lengths
    if lengths.shape[0] == 0 or steps == 0:
        return sequences, mask
    longest, row = lengths.max(0)
    cleaned = []
    for sequence in sequences:
        spare = sequence.detach()[0][row].masked_fill(longest == 0, 0)
        cleaned.append(where(_for_rows(mask, sequence), sequence, spare))
    return cleaned, mask


def _masked(cell: Cell) -> Cell:
    def step(state: Any, x_and_mask: tuple[Any, Tensor]) -> tuple[Any, Any]:
        x, is_real = x_and_mask
        new_state, y = cell(state, x)
        (old, structure), new = flatten(state), flatten(new_state)[0]
        kept = [where(_for_rows(is_real, a), a, b) for a, b in zip(new, old, strict=True)]
        y = map_tensors(lambda each: each.masked_fill(~_for_rows(is_real, each), 0), y)
        return unflatten(structure, kept), y

    return step


def _for_rows(mask: Tensor, values: Tensor) -> Tensor:
    """`mask` shaped to broadcast over the trailing axes of `values`."""
    if values.shape[: mask.ndim] != mask.shape:
        raise ValueError(
            f"scan: with lengths, the state and y must begin with the batch of "
            f"{example(mask.shape[-1])} rows, but one has shape {describe(values.shape)}"
        )
    return mask.reshape(*mask.shape, *[1] * (values.ndim - mask.ndim))
