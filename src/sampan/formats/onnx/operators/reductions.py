"""Reductions, running totals and the choice of the largest elements."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from sampan.core.functions import cat, where
from sampan.core.operations import axis_of
from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import full
from sampan.core.tensor.decorators import in_float32
from sampan.formats.onnx.operators.arithmetic import divide
from sampan.formats.onnx.operators.axes import resized
from sampan.formats.onnx.registry import operator
from sampan.ir.dtypes import bounds
from sampan.ir.sizes import numel

Reduction: TypeAlias = Callable[[Tensor, list[int], bool], Tensor]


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


def _real(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.double()


def log_sum_exp_below_zero(shifted: Tensor, axes: list[int]) -> Tensor:
    """For values less their peak, whose own 1 stays out of the sum so as not to swamp it."""
    peaks = (shifted == 0).to(shifted.dtype)
    others = (shifted.exp() - peaks).sum(axes, keepdim=True) + (peaks.sum(axes, keepdim=True) - 1)
    return others.log1p()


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


def _declare_search(name: str, find: Callable[[Tensor, int, bool], Tensor]) -> None:
    @operator(name)
    def apply(
        x: Tensor, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False
    ) -> Tensor:
        if not select_last_index:
            return find(x, axis, bool(keepdims))
        return find(x.flip(axis), axis, bool(keepdims)) * -1 + (x.shape[axis] - 1)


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


for _name, _reduce in _REDUCTIONS.items():
    _declare_reduction(_name, _reduce)
_declare_search("ArgMax", Tensor.argmax)
_declare_search("ArgMin", Tensor.argmin)
_declare_running("CumSum", Tensor.cumsum, first=0)
_declare_running("CumProd", Tensor.cumprod, first=1)


@operator("TopK")
def top_k(
    x: Tensor, k: int, *, axis: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    """The result is always sorted, which is one of the orders that `sorted = 0` allows."""
    return x.topk(k, axis, bool(largest))
