"""Primitives that ONNX or its runtimes lack, rewritten with those that they have."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from sampan.ir import dtypes
from sampan.ir.graph import Graph, rewrite
from sampan.ir.node import Fusion, Node, Primitive
from sampan.ir.primitives import elementwise as ew
from sampan.ir.primitives import views
from sampan.ir.primitives.convolution import ADAPTIVE, POOL, Windows
from sampan.ir.primitives.indexed import ARGSORT, GATHER, SCATTER
from sampan.ir.primitives.reductions import MAX, SUM, identity
from sampan.ir.primitives.sources import arange
from sampan.ir.scan import SCAN
from sampan.ir.sizes import Dim, Shape, same

# ONNX defines these only for numbers, and its runtimes often only for wider ones.
_NUMERIC = {ew.ADD, ew.SUBTRACT, ew.MULTIPLY, ew.NEGATE, ew.ABS, ew.POWER, ew.REMAINDER}
_NUMERIC |= {ew.MAXIMUM, ew.MINIMUM, ew.LESS, ew.LESS_EQUAL, ew.FLOOR_DIVIDE, ARGSORT}


def decompose(graph: Graph) -> Graph:
    def rule(node: Node, inputs: Sequence[Node]) -> Node:
        attrs = node.attrs
        if node.op is SCAN:
            attrs = {**attrs, "body": decompose(attrs["body"])}
        return _make(node.op, *inputs, **attrs)

    return rewrite(graph, rule)


def _make(op: Primitive, *inputs: Node, **attrs: Any) -> Node:
    node = op.build(*inputs, **attrs)
    is_numeric = op in _NUMERIC or op.fusion is Fusion.REDUCE
    if is_numeric and inputs[0].dtype in (dtypes.bool_, dtypes.uint8):
        return ew.cast(_make(op, *(ew.cast(x, dtypes.int32) for x in inputs), **attrs), node.dtype)
    return (_RULES[op](*inputs, **attrs) if op in _RULES else None) or node


def _log1p(x: Node) -> Node:
    """For a small `x`, the second term makes up for the rounding of `1 + x`."""
    small = ew.where(ew.ABS(x) < 0.5, x, 0)
    return ew.LOG(x + 1) - ((small + 1) - 1 - small) / (small + 1)


def _expm1(x: Node) -> Node:
    is_small = ew.ABS(x) < 0.5
    half = ew.TANH(ew.where(is_small, x * 0.5, 0))
    return ew.where(is_small, half * 2 / (1 - half), ew.EXP(x) - 1)


def _floor_divide(a: Node, b: Node) -> Node:
    """The floor of a rounded quotient may be one too large, as for 1 // 0.1."""
    whole = (a - ew.REMAINDER(a, b)) / b
    return ew.FLOOR(whole + 0.5) if a.dtype.is_floating_point else whole


def _relu(x: Node) -> Node | None:
    return None if x.dtype.is_floating_point else _make(ew.MAXIMUM, x, x.like(0))


def _floor(x: Node) -> Node | None:
    return None if x.dtype.is_floating_point else x


def _where(condition: Node, a: Node, b: Node) -> Node | None:
    return (condition & a) | (ew.NOT(condition) & b) if a.dtype is dtypes.bool_ else None


def _update(base: Node, part: Node, axis: int, start: Dim, step: int) -> Node:
    count, length = part.shape[axis], base.shape[axis]
    if same(count, 0):
        return base
    if step == 1:
        before = views.narrow(base, axis, 0, start)
        after = views.narrow(base, axis, start + count, length - start - count)
        return views.concat([x for x in (before, part, after) if not same(x.shape[axis], 0)], axis)
    order = _axis_first(axis, base.ndim)
    positions = arange(count) * step + start
    rows = SCATTER(views.permute(base, order), positions, views.permute(part, order), add=False)
    return views.permute(rows, views.inverse_order(order))


def _adaptive_pool(x: Node, *guide: Node, size: Shape, windows: Windows) -> Node | None:
    if ADAPTIVE not in windows or guide not in ((), (x,)):
        return None
    for axis, count in enumerate(size, 2):
        if not same(count, x.shape[axis]):
            x = _pool_axis(MAX if guide else SUM, x, axis, count)
    return x


def _pool_axis(reduction: Primitive, x: Node, axis: int, count: Dim) -> Node:
    """Gathers as many elements for each window as the longest has, and masks the excess."""
    if same(count, 1):
        return reduction(x, axes=(axis,))
    length = x.shape[axis]
    grid = count, length // count + 2
    numbers, taps = views.along(arange(count), 0, grid), views.along(arange(grid[1]), 1, grid)
    positions = numbers * length / count + taps  # ONNX's division of integers rounds these down
    is_inside = positions * count < (numbers + 1) * length
    order = _axis_first(axis, x.ndim)
    taken = GATHER(views.permute(x, order), ew.where(is_inside, positions, 0))
    mask = views.broadcast(views.reshape(is_inside, (*grid, 1, 1, 1)), taken.shape)
    pooled = reduction(ew.where(mask, taken, identity(reduction, x.dtype)), axes=(1,))
    pooled = views.reshape(pooled, (count, *taken.shape[2:]))
    return views.permute(pooled, views.inverse_order(order))


def _axis_first(axis: int, ndim: int) -> list[int]:
    return [axis, *(other for other in range(ndim) if other != axis)]


# Each takes a node's inputs and attributes, and gives None to keep it.
_RULES: dict[Primitive, Callable[..., Node | None]] = {
    ew.LOG1P: _log1p,
    ew.EXPM1: _expm1,
    ew.FLOOR_DIVIDE: _floor_divide,
    ew.RELU: _relu,
    ew.FLOOR: _floor,
    ew.WHERE: _where,
    views.UPDATE: _update,
    POOL: _adaptive_pool,
}
