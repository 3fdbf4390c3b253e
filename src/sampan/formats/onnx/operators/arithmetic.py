"""Elementwise arithmetic, comparisons and logic; matrix products; and reductions."""

from __future__ import annotations

import functools
import math
import operator as python
from collections.abc import Callable
from typing import TypeAlias

from sampan.core.einsum import contract
from sampan.core.functions import cat, where
from sampan.core.operations import axis_of, broadcast_shape
from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import full
from sampan.core.tensor.decorators import in_float32
from sampan.formats.onnx.limits import require_room
from sampan.formats.onnx.registry import operator
from sampan.ir.dtypes import bounds
from sampan.ir.sizes import describe, numel
from sampan.nn.functional.resize import resized

Reduction: TypeAlias = Callable[[Tensor, list[int], bool], Tensor]


def divide(a: Tensor, b: Tensor) -> Tensor:
    """Integers round towards zero."""
    return a / b if a.is_floating_point() else (a - a.fmod(b)) // b


_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "Abs": Tensor.abs,
    "Acos": Tensor.acos,
    "Acosh": Tensor.acosh,
    "Asin": Tensor.asin,
    "Asinh": Tensor.asinh,
    "Atan": Tensor.atan,
    "Atanh": Tensor.atanh,
    "BitwiseNot": python.invert,
    "Ceil": Tensor.ceil,
    "Cos": Tensor.cos,
    "Cosh": Tensor.cosh,
    "Erf": Tensor.erf,
    "Exp": Tensor.exp,
    "Expm1": Tensor.expm1,
    "Floor": Tensor.floor,
    "IsNaN": Tensor.isnan,
    "Log": Tensor.log,
    "Log1p": Tensor.log1p,
    "Neg": Tensor.neg,
    "Not": python.invert,
    "Reciprocal": Tensor.reciprocal,
    "Round": Tensor.round,
    "Sign": lambda x: where(x.isnan(), x, x.sign()),
    "Sin": Tensor.sin,
    "Sinh": Tensor.sinh,
    "Sqrt": Tensor.sqrt,
    "Tan": Tensor.tan,
}


_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": python.add,
    "Sub": python.sub,
    "Mul": python.mul,
    "Div": divide,
    "Equal": python.eq,
    "Less": python.lt,
    "LessOrEqual": python.le,
    "Greater": python.gt,
    "GreaterOrEqual": python.ge,
    "And": python.and_,
    "Or": python.or_,
    "Xor": python.xor,
    "BitwiseAnd": python.and_,
    "BitwiseOr": python.or_,
    "BitwiseXor": python.xor,
}


def declare_unary(name: str, function: Callable[[Tensor], Tensor]) -> None:
    @operator(name)
    def apply(x: Tensor) -> Tensor:
        return function(x)


def _declare_binary(name: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    @operator(name)
    def apply(a: Tensor, b: Tensor, *, broadcast: bool = False, axis: int | None = None) -> Tensor:
        return function(*_checked(name, a, _aligned(a, b, broadcast, axis)))


for _name, _unary in _UNARY.items():
    declare_unary(_name, _unary)
for _name, _binary in _BINARY.items():
    _declare_binary(_name, _binary)


@operator("Pow")
def power(
    x: Tensor, y: Tensor | float, *, broadcast: bool = False, axis: int | None = None
) -> Tensor:
    """The result has the type of `x`, whatever that of `y` is."""
    if isinstance(y, Tensor):
        x, y = _checked("Pow", x, _aligned(x, y, broadcast, axis))
    is_fractional = y.is_floating_point() if isinstance(y, Tensor) else isinstance(y, float)
    base = x.double() if is_fractional and not x.is_floating_point() else x
    return (base**y).to(x.dtype)


@operator("Mod", since=10)
def modulo(a: Tensor, b: Tensor, *, fmod: bool = False) -> Tensor:
    _checked("Mod", a, b)
    return a.fmod(b) if fmod else a % b


@operator("Clip")
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    if min is None and max is None:
        return x
    return x.clamp(
        *(bound.reshape(()) if isinstance(bound, Tensor) else bound for bound in (min, max))
    )


@operator("IsInf", since=10)
def is_infinite(x: Tensor, *, detect_negative: bool = True, detect_positive: bool = True) -> Tensor:
    return (x == -math.inf) & bool(detect_negative) | (x == math.inf) & bool(detect_positive)


@operator("Sum")
def total(*terms: Tensor) -> Tensor:
    return functools.reduce(Tensor.add, _checked("Sum", *terms))


@operator("Mean")
def mean(*terms: Tensor) -> Tensor:
    return total(*terms) / len(terms)


@operator("Max")
def maximum(*values: Tensor) -> Tensor:
    return functools.reduce(Tensor.maximum, _checked("Max", *values))


@operator("Min")
def minimum(*values: Tensor) -> Tensor:
    return functools.reduce(Tensor.minimum, _checked("Min", *values))


@operator("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    batch = broadcast_shape("matmul", [a.shape[:-2], b.shape[:-2]])
    require_room((*batch, *a.shape[-2:-1], *b.shape[1:][-1:]))
    return a @ b


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: bool = False,
    transB: bool = False,
    broadcast: bool = False,  # before opset 7, `c` needed this to broadcast
) -> Tensor:
    if b.ndim != 2:
        raise ValueError(f"its second input {describe(b.shape)} must be a matrix")
    left = a.transpose(-2, -1) if transA and a.ndim > 1 else a
    y = _scaled(matmul(left, b.T if transB else b), alpha)
    if c is not None and beta:
        y = y + _scaled(c, beta).expand(y.shape)
    return y.to(a.dtype)


@operator("Einsum", since=12)
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return contract(equation, operands, require_room)


def log_sum_exp_below_zero(shifted: Tensor, axes: list[int]) -> Tensor:
    """For values less their peak, whose own 1 stays out of the sum so as not to swamp it."""
    peaks = (shifted == 0).to(shifted.dtype)
    others = (shifted.exp() - peaks).sum(axes, keepdim=True) + (peaks.sum(axes, keepdim=True) - 1)
    return others.log1p()


def _mean(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    if x.is_floating_point():
        return x.mean(axes, keep)
    return divide(x.sum(axes, keep), full((), numel(x.shape[axis] for axis in axes)))  # type: ignore[arg-type]


def _extreme(reduce: Reduction, end: int) -> Reduction:
    """The largest of nothing is the lowest value of the type, and the smallest is the highest."""

    def apply(x: Tensor, axes: list[int], keep: bool) -> Tensor:
        if all(x.shape[axis] > 0 for axis in axes):
            return reduce(x, axes, keep)
        return full(x.sum(axes, keep).shape, bounds(x.dtype)[end], dtype=x.dtype)

    return apply


@in_float32
def _log_sum_exp(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    x = _real(x)
    peak = _extreme(Tensor.amax, 0)(x.detach(), axes, True)
    peak = where(peak.isinf(), 0.0, peak)  # infinity less itself would be NaN
    total = log_sum_exp_below_zero(x - peak, axes) + peak
    return total if keep else total.reshape([n for k, n in enumerate(x.shape) if k not in axes])


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceSum": Tensor.sum,
    "ReduceProd": Tensor.prod,
    "ReduceMean": _mean,
    "ReduceMax": _extreme(Tensor.amax, 0),
    "ReduceMin": _extreme(Tensor.amin, 1),
    "ReduceL1": lambda x, axes, keep: x.abs().sum(axes, keep),
    "ReduceL2": lambda x, axes, keep: _real(x).norm(2, axes, keep),
    "ReduceSumSquare": in_float32(lambda x, axes, keep: x.square().sum(axes, keep)),
    "ReduceLogSum": in_float32(lambda x, axes, keep: _real(x).sum(axes, keep).log()),
    "ReduceLogSumExp": _log_sum_exp,
}


def _declare_reduction(name: str, reduce: Reduction) -> None:
    @operator(name)
    def apply(
        x: Tensor,
        axes: list[int] | None = None,
        *,
        keepdims: bool = True,
        noop_with_empty_axes: bool = False,
    ) -> Tensor:
        chosen = axes or ([] if noop_with_empty_axes else range(x.ndim))
        distinct = sorted({axis_of(name, axis, x.ndim) for axis in chosen})
        if not distinct:  # which to a tensor's methods would mean all axes
            return reduce(x[None], [0], False).to(x.dtype)
        return reduce(x, distinct, bool(keepdims)).to(x.dtype)


for _name, _reduce in _REDUCTIONS.items():
    _declare_reduction(_name, _reduce)


def _declare_search(name: str, find: Callable[[Tensor, int, bool], Tensor]) -> None:
    @operator(name)
    def apply(
        x: Tensor, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False
    ) -> Tensor:
        if not select_last_index:
            return find(x, axis, bool(keepdims))
        return find(x.flip(axis), axis, bool(keepdims)) * -1 + (x.shape[axis] - 1)


_declare_search("ArgMax", Tensor.argmax)
_declare_search("ArgMin", Tensor.argmin)


def _declare_running(name: str, accumulate: Callable[[Tensor, int], Tensor], first: int) -> None:
    @operator(name)
    def apply(x: Tensor, axis: int, *, exclusive: bool = False, reverse: bool = False) -> Tensor:
        axis = axis_of(name, axis, x.ndim)
        terms = x.flip(axis) if reverse else x
        if exclusive:
            start = full(resized(x, axis, 1), first, dtype=x.dtype)
            terms = cat([start, terms], axis).narrow(axis, 0, x.shape[axis])
        totals = accumulate(terms, axis).to(x.dtype)
        return totals.flip(axis) if reverse else totals


_declare_running("CumSum", Tensor.cumsum, first=0)
_declare_running("CumProd", Tensor.cumprod, first=1)


@operator("TopK")
def top_k(
    x: Tensor, k: int, *, axis: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    """The result is always sorted, which is one of the orders that `sorted = 0` allows."""
    return x.topk(k, axis, bool(largest))


def _checked(name: str, *operands: Tensor) -> tuple[Tensor, ...]:
    """Two small operands can broadcast to a vast result."""
    if not operands:
        raise ValueError("it has no inputs")
    require_room(broadcast_shape(name, [x.shape for x in operands]))
    return operands


def _aligned(a: Tensor, b: Tensor, broadcast: bool, axis: int | None) -> Tensor:
    """Before opset 7, the shape of `b` could be matched with that of `a` from any axis."""
    if axis is None or not broadcast:
        return b
    if not 0 <= axis <= a.ndim - b.ndim:
        raise ValueError(f"{describe(b.shape)} is no part of {describe(a.shape)} at axis {axis}")
    return b.reshape(*b.shape, *[1] * (a.ndim - b.ndim - axis))


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


def _real(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.double()
