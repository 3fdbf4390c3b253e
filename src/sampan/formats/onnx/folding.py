"""Constant folding: operations on known values, done while tracing without fixing a symbolic size.

Shapes, constants and what follows from them are `Known`. An operator that only moves elements runs
on their positions. Arithmetic has a rule for one element. Any other operator runs eagerly on plain
numbers, so it ties the trace to the sizes that it reads.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from sampan.core.context import untraced
from sampan.core.functions import stack
from sampan.core.tensor import Tensor, creation
from sampan.core.tensor.base import array_of
from sampan.formats.onnx.graph import Operation, dtype_numbered
from sampan.formats.onnx.limits import MAX_CONSTANT, MAX_KNOWN, room_for
from sampan.ir import dtypes
from sampan.ir.dtypes import DType
from sampan.ir.node import Array
from sampan.ir.sizes import Dim, Size, describe, same

Value: TypeAlias = "Tensor | Known"
Run: TypeAlias = Callable[[Sequence["Value | None"]], list[Value]]

# The inputs, from this position on, of which an operator reads only the shape and the type
FORM_ONLY = {"Shape": 0, "Size": 0, "CastLike": 1}
_INTEGERS = (dtypes.int32, dtypes.int64)
_FLOATS = (dtypes.float32, dtypes.float64)
_FIRST = slice(0, 1)
# The inputs whose elements are moved
_MOVED = {
    **dict.fromkeys(("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"), _FIRST),
    **dict.fromkeys(("Gather", "Slice", "Split", "Transpose", "Expand", "Tile"), _FIRST),
    "Concat": slice(None),
    "Where": slice(1, None),
}
_EXACT = 2**24  # float32 holds every whole number up to this
_MOST_TERMS = 64
_LONGEST_FORMULA = 2000  # characters


class Known(NamedTuple):
    """Python numbers in C order. Integers may be symbolic sizes, and floats their `Ratio`s."""

    elements: tuple[Any, ...]
    shape: tuple[int, ...]
    dtype: DType

    @staticmethod
    def of_array(array: Array) -> Known:
        return Known(tuple(array.ravel().tolist()), array.shape, dtypes.from_numpy(array.dtype))

    @staticmethod
    def of_sizes(sizes: Sequence[Dim]) -> Known:
        return Known(tuple(sizes), (len(sizes),), dtypes.int64)

    @property
    def is_symbolic(self) -> bool:
        return any(isinstance(x, Size | Ratio) for x in self.elements)

    def fixed(self) -> Known:
        """With each size read as an integer, which ties a trace to it."""
        numbers = tuple(
            int(x) if isinstance(x, Size) else float(x) if isinstance(x, Ratio) else x
            for x in self.elements
        )
        return self._replace(elements=numbers)


class Ratio(NamedTuple):
    """A float as a size over a power of two, so that `floor(height * 0.5)` can stay symbolic."""

    top: Dim
    bottom: int

    @staticmethod
    def of(number: Ratio | Dim | float) -> Ratio | None:
        """None unless float32 holds the number exactly."""
        if isinstance(number, float):
            return Ratio.of(Ratio(*number.as_integer_ratio())) if math.isfinite(number) else None
        top, bottom = ratio = number if isinstance(number, Ratio) else Ratio(number, 1)
        is_exact = bottom.bit_count() == 1 and bottom <= _EXACT and -_EXACT <= top <= _EXACT
        return ratio if is_exact else None

    @property
    def element(self) -> Any:
        """A plain float, if no size is left in it."""
        return self if isinstance(self.top, Size) else float(self)

    def __float__(self) -> float:
        """This ties a trace to the size."""
        return int(self.top) / self.bottom


def as_known(value: Value) -> Known:
    """A tensor can be read only when running eagerly."""
    if isinstance(value, Known):  # operators take symbolic integers, but only plain floats
        return value.fixed() if value.dtype.is_floating_point else value
    array = array_of(value, "a shape or a choice that depends on an ONNX network's data")
    if array.size > MAX_KNOWN:
        raise ValueError(
            f"a value of shape {describe(value.shape)} is used as a shape or a setting, "
            f"which may have {MAX_KNOWN} elements at most"
        )
    return Known.of_array(array)


def as_tensor(value: Value) -> Tensor:
    if isinstance(value, Tensor):
        return value
    elements, shape, dtype = value
    if len(elements) == 1:  # a kernel holds it as a constant
        return _filled(shape, elements[0], dtype)
    if not value.is_symbolic:
        return creation.tensor(np.array(elements, dtype.numpy).reshape(shape))
    if not dtype.is_floating_point and all(same(x, elements[0]) for x in elements):
        return creation.full(shape, elements[0], dtype=dtype)
    return stack([_filled((), x, dtype) for x in elements]).reshape(shape)


def folded(
    operation: Operation, inputs: Sequence[Value | None], run: Run, is_wanted: bool
) -> list[Value] | None:
    """The known results of an operation, or None if it should run on tensors.

    Unless the results are wanted, only what is cheap and assumes nothing about sizes is folded.
    """
    kind = operation.type
    count = FORM_ONLY.get(kind, len(inputs))
    if not count or any(isinstance(x, Tensor) for x in inputs[:count]):
        return None
    values = [Known((0,), (), x.dtype) if isinstance(x, Tensor) else x for x in inputs]
    if not (is_wanted or _is_cheap(kind, values)):
        return None
    if kind in _MOVED:
        return _moved(values, _MOVED[kind], run)
    operands = [x for x in values if x]
    if result := _computed(operation, operands) or (is_wanted and _scaled(operation, operands)):
        return [result]
    return _evaluated(values, run) if is_wanted else None


def _filled(shape: tuple[int, ...], element: Any, dtype: DType) -> Tensor:
    top, bottom = element if isinstance(element, Ratio) else (element, 1)
    filled = creation.full(shape, top, dtype=dtype)  # type: ignore[arg-type]
    return filled if bottom == 1 else filled / bottom


def _divide_ratios(a: Ratio, b: Ratio) -> Ratio | None:
    if isinstance(b.top, Size) or b.top <= 0:
        return None
    return Ratio(a.top * b.bottom, a.bottom * b.top)


def _truncated(a: Ratio) -> Dim:
    return a.top // a.bottom if a.top >= 0 else -(-a.top // a.bottom)


_RATIO_RULES: dict[str, Callable[..., Ratio | None]] = {
    "Cast": lambda a: a,
    "Add": lambda a, b: Ratio(a.top * b.bottom + b.top * a.bottom, a.bottom * b.bottom),
    "Sub": lambda a, b: Ratio(a.top * b.bottom - b.top * a.bottom, a.bottom * b.bottom),
    "Mul": lambda a, b: Ratio(a.top * b.top, a.bottom * b.bottom),
    "Div": _divide_ratios,
    "Floor": lambda a: Ratio(a.top // a.bottom, 1),
    "Ceil": lambda a: Ratio((a.top + a.bottom - 1) // a.bottom, 1),
}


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


def _is_cheap(kind: str, inputs: Sequence[Known | None]) -> bool:
    known = {position: x for position, x in enumerate(inputs) if x}
    moved = range(len(inputs))[_MOVED.get(kind, slice(None))]
    return (
        kind not in ("Expand", "Tile", "Min", "Max", *_COMPARISONS)
        and sum(len(x.elements) for x in known.values()) <= MAX_CONSTANT
        and all(len(x.shape) <= 1 and (n in moved or not x.is_symbolic) for n, x in known.items())
    )


def _evaluated(inputs: Sequence[Known | None], run: Run) -> list[Value]:
    numbers = [x and x.fixed() for x in inputs]
    with untraced(), room_for(MAX_KNOWN):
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


def _computed(operation: Operation, operands: Sequence[Known]) -> Known | None:
    """Arithmetic on symbolic sizes. Plain numbers are left to the operators."""
    kind, attributes = operation.type, operation.attributes
    if not any(x.is_symbolic for x in operands) or operands[0].dtype not in _INTEGERS:
        return None
    first = operands[0]
    if kind in ("Cast", "CastLike"):
        dtype = dtype_numbered(attributes["to"]) if kind == "Cast" else operands[1].dtype
        if dtype is dtypes.bool_:
            return Known(tuple(map(bool, first.elements)), first.shape, dtype)
        return first._replace(dtype=dtype) if dtype in _INTEGERS else None
    if kind == "ReduceProd" and len(operands) == len(first.shape) == 1:
        if attributes.get("noop_with_empty_axes") or not _are_simple(first.elements):
            return None
        shape = (1,) if attributes.get("keepdims", 1) else ()
        return Known((math.prod(first.elements),), shape, first.dtype)
    rule = _ARITHMETIC.get(kind) or _COMPARISONS.get(kind)
    if (
        not rule
        or attributes.keys() - {"fmod"}
        or any(x.dtype is not first.dtype for x in operands)
    ):
        return None
    dtype = dtypes.bool_ if kind in _COMPARISONS else first.dtype
    return _mapped(functools.partial(rule, **attributes), operands, dtype)


def _scaled(operation: Operation, operands: Sequence[Known]) -> Known | None:
    """Arithmetic on sizes that are, or become, floats."""
    kind, source = operation.type, operands[0].dtype
    dtype = dtype_numbered(operation.attributes["to"]) if kind == "Cast" else source
    if (
        kind not in _RATIO_RULES
        or not any(x.is_symbolic for x in operands)
        or any(x.dtype is not source for x in operands)
        or "axis" in operation.attributes
        or not (dtype in _FLOATS or (dtype in _INTEGERS and source in _FLOATS))
    ):
        return None

    def rule(*numbers: Any) -> Any:
        given = list(map(Ratio.of, numbers))
        result = _RATIO_RULES[kind](*given) if all(given) else None
        if not (result and Ratio.of(result)):
            return None
        return result.element if dtype in _FLOATS else _truncated(result)

    return _mapped(rule, operands, dtype)


def _mapped(rule: Callable[..., Any], operands: Sequence[Known], dtype: DType) -> Known | None:
    """A rule for one element, with broadcasting. It gives None for what it cannot compute."""
    places = np.broadcast_arrays(*(np.arange(len(x.elements)).reshape(x.shape) for x in operands))
    if places[0].size > MAX_CONSTANT:
        return None
    spread = [[x.elements[n] for n in own.flat] for x, own in zip(operands, places, strict=True)]
    groups = list(zip(*spread, strict=True))
    if not all(map(_are_simple, groups)):
        return None
    elements = tuple(rule(*group) for group in groups)
    return None if any(x is None for x in elements) else Known(elements, places[0].shape, dtype)


def _are_simple(numbers: Sequence[Dim | Ratio]) -> bool:
    """A file that keeps squaring a size must not build a polynomial without end."""
    sizes = [x.top if isinstance(x, Ratio) else x for x in numbers]
    terms = math.prod(len(size.terms) for size in sizes if isinstance(size, Size))
    return terms <= _MOST_TERMS and len(repr(sizes)) <= _LONGEST_FORMULA
