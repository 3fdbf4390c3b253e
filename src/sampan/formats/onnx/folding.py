"""Operations on known values, done while tracing and without fixing a symbolic size.

An operator that only moves elements runs on their positions. Arithmetic has a rule for one element.
Any other operator runs eagerly on plain numbers, so it ties the trace to the sizes that it reads.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from sampan.core.context import untraced
from sampan.formats.onnx.analysis import FORM_ONLY
from sampan.formats.onnx.elements import dtype_numbered
from sampan.formats.onnx.graph import Operation
from sampan.formats.onnx.known import Known, Value, as_known
from sampan.formats.onnx.refusals import MAX_CONSTANT
from sampan.ir import dtypes
from sampan.ir.sizes import Dim

Run: TypeAlias = Callable[[Sequence["Value | None"]], list[Value]]

_INTEGERS = (dtypes.int32, dtypes.int64)
_FIRST = slice(0, 1)
# The inputs whose elements are moved
_MOVED = {
    **dict.fromkeys(("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"), _FIRST),
    **dict.fromkeys(("Gather", "Slice", "Split", "Transpose", "Expand", "Tile"), _FIRST),
    "Concat": slice(None),
    "Where": slice(1, None),
}
_GROWING = ("Expand", "Tile")


def _divide(a: Dim, b: Dim) -> Dim:
    """Rounds towards zero."""
    quotient = _magnitude(a) // _magnitude(b)
    return quotient if (a < 0) == (b < 0) else -quotient


def _magnitude(a: Dim) -> Dim:
    return -a if a < 0 else a


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _divide,
    "Mod": lambda a, b, fmod=0: a - _divide(a, b) * b if fmod else a % b,
    "Neg": operator.neg,
    "Abs": _magnitude,
    "Min": lambda *sizes: min(sizes),
    "Max": lambda *sizes: max(sizes),
}
_COMPARISONS: dict[str, Callable[..., Any]] = {
    "Equal": operator.eq,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
}


def folded(
    operation: Operation, inputs: Sequence[Value | None], run: Run, is_wanted: bool
) -> list[Value] | None:
    """The known results of an operation, or None if it should run on tensors.

    Unless the results are wanted, only what is cheap and assumes nothing about sizes is folded.
    """
    count = FORM_ONLY.get(operation.type, len(inputs))
    known = [x for x in inputs[:count] if isinstance(x, Known)]
    if not count or len(known) < sum(x is not None for x in inputs[:count]):
        return None
    is_cheap = operation.type not in (*_GROWING, *_COMPARISONS, "Min", "Max") and all(
        len(x.shape) <= 1 and len(x.elements) <= MAX_CONSTANT for x in known
    )
    if not (is_wanted or is_cheap):
        return None
    forms = [Known((0,), (), x.dtype) for x in inputs[count:] if x is not None]
    values: list[Known | None] = [x if isinstance(x, Known) else None for x in inputs[:count]]
    values += forms
    if operation.type in _MOVED and (is_wanted or not _is_chosen_by_size(operation, values)):
        return _moved(values, _MOVED[operation.type], run)
    if all(x.dtype in _INTEGERS for x in known) and (result := _computed(operation, values)):
        return [result]
    return _evaluated(values, run) if is_wanted else None


def _is_chosen_by_size(operation: Operation, inputs: Sequence[Known | None]) -> bool:
    moved = range(len(inputs))[_MOVED[operation.type]]
    return any(x and x.is_symbolic for n, x in enumerate(inputs) if n not in moved)


def _evaluated(inputs: Sequence[Known | None], run: Run) -> list[Value]:
    numbers = [x and x.fixed() for x in inputs]
    with untraced():
        return [as_known(result) for result in run(numbers)]


def _moved(inputs: Sequence[Known | None], moved: slice, run: Run) -> list[Value]:
    table: list[Any] = []
    numbered, types = list(inputs), set()
    for position in range(len(inputs))[moved]:
        source = inputs[position]
        assert source is not None
        places = tuple(range(len(table), len(table) + len(source.elements)))
        numbered[position] = Known(places, source.shape, dtypes.int64)
        table += source.elements
        types.add(source.dtype)
    if len(types) != 1:
        raise ValueError("its inputs must have one type")
    results = map(as_known, _evaluated(numbered, run))
    return [Known(tuple(table[n] for n in x.elements), x.shape, *types) for x in results]


def _computed(operation: Operation, inputs: Sequence[Known | None]) -> Known | None:
    """Integer arithmetic on sizes. Plain numbers are left to the operators, which can overflow."""
    kind, operands = operation.type, [x for x in inputs if x]
    if not operands:
        return None
    first = operands[0]
    if kind in ("Cast", "CastLike"):
        dtype = dtype_numbered(operation.attributes["to"]) if kind == "Cast" else operands[1].dtype
        return (
            first._replace(dtype=dtype)
            if dtype is dtypes.int64 or (dtype in _INTEGERS and first.is_symbolic)
            else None
        )
    if not any(x.is_symbolic for x in operands):
        return None
    if (
        kind == "ReduceProd"
        and len(first.shape) == 1
        and not operation.attributes.get("noop_with_empty_axes")
    ):
        shape = (1,) if operation.attributes.get("keepdims", 1) else ()
        return Known((math.prod(first.elements),), shape, first.dtype)
    rule = _ARITHMETIC.get(kind) or _COMPARISONS.get(kind)
    if rule is None:
        return None
    spread = np.broadcast(*(np.arange(len(x.elements)).reshape(x.shape) for x in operands), 0)
    apply = functools.partial(rule, **operation.attributes)
    elements = tuple(
        apply(*(x.elements[n] for x, n in zip(operands, places, strict=False))) for places in spread
    )
    return Known(elements, spread.shape, dtypes.bool_ if kind in _COMPARISONS else first.dtype)
