"""Operations on nodes as users know them: with broadcasting, promotion and clear errors."""

from __future__ import annotations

from collections.abc import Sequence

from sampan.core.promotion import (
    Value,
    align,
    broadcast_shape,
    conform,
    floating,
    result_dtype,
)
from sampan.ir import dtypes
from sampan.ir.dtypes import DType
from sampan.ir.node import Node, Primitive
from sampan.ir.primitives import elementwise as ew
from sampan.ir.primitives.reductions import SUM
from sampan.ir.primitives.sources import CONSTANT
from sampan.ir.primitives.views import broadcast, reshape
from sampan.ir.sizes import describe, numel

_ON_BOOLEANS = {ew.ADD: ew.OR, ew.MAXIMUM: ew.OR, ew.MULTIPLY: ew.AND, ew.MINIMUM: ew.AND}
_BITWISE = (ew.AND, ew.OR, ew.XOR, ew.NOT)
_DIVISIONS = (ew.FLOOR_DIVIDE, ew.REMAINDER)
_BY_ZERO = ew.Failure(ZeroDivisionError, "integers cannot be divided by zero")


def arithmetic(op: Primitive, *values: Value) -> Node:
    """An elementwise primitive whose result has its operands' promoted dtype."""
    dtype = result_dtype(values)
    if op in _DIVISIONS and not dtype.is_floating_point and dtype is not dtypes.bool_:
        values = values[0], _nonzero(values[1], dtype)
    if op in _BITWISE:
        if dtype.is_floating_point:
            raise TypeError(f"bitwise {op}: needs integers or booleans, not {dtype.name}")
    elif dtype is dtypes.bool_:
        if op not in _ON_BOOLEANS:
            raise TypeError(f"{op}: is not defined for booleans; use ~, & and |, or convert them")
        op = _ON_BOOLEANS[op]
    if op is ew.REMAINDER:
        return op(*_as_stored(op, values, dtype))
    return _rounded_to(dtype, op, values)


def _nonzero(divisor: Value, dtype: DType) -> Value:
    if isinstance(divisor, Node):
        divisor = ew.cast(divisor, dtype)
        return ew.checked(divisor, ew.equal(divisor, 0), _BY_ZERO)
    if divisor == 0:
        raise _BY_ZERO.error(0, 0)
    return divisor


def real(op: Primitive, *values: Value) -> Node:
    """An elementwise primitive whose result is floating point whatever its operands are."""
    return _rounded_to(floating(result_dtype(values)), op, values)


def _rounded_to(dtype: DType, op: Primitive, values: Sequence[Value]) -> Node:
    """An operand such as a loss scale may be too large for 16 bits when the result is not."""
    if dtype.is_half:
        return ew.cast(op(*align(op.name, values, dtypes.float32)), dtype)
    return op(*align(op.name, values, dtype))


def widened(value: Value) -> Value:
    """For several steps on 16-bit floats, of which only the last should round."""
    is_half = isinstance(value, Node) and value.dtype.is_half
    return ew.cast(value, dtypes.float32) if is_half else value  # type: ignore[arg-type]


def compare(op: Primitive, left: Value, right: Value) -> Node:
    dtype = result_dtype([left, right])
    if dtype in (dtypes.bool_, dtypes.uint8):  # room for any number that they are compared with
        dtype = dtypes.int32
    return op(*_as_stored(op, [left, right], dtype))


def _as_stored(op: Primitive, values: Sequence[Value], dtype: DType) -> list[Node]:
    """Where a result jumps, a number is rounded as the tensor was, to equal its elements."""
    operands = align(op.name, values, dtype)
    return [ew.COPY(x) if x.op is CONSTANT else x for x in operands] if dtype.is_half else operands


def power(base: Value, exponent: Value) -> Node:
    """Common exponents avoid the general power function, which is slow."""
    if isinstance(base, Node) and isinstance(exponent, int | float):
        x = ew.cast(base, result_dtype([base, exponent]))
        if x.dtype.is_half:
            return ew.cast(power(widened(x), exponent), x.dtype)
        if exponent in (2, 3):
            return x * x if exponent == 2 else x * x * x
        if exponent in (0.5, -0.5):
            return ew.SQRT(x) if exponent > 0 else 1 / ew.SQRT(x)
    return arithmetic(ew.POWER, base, exponent)


def select(condition: Node, if_true: Value, if_false: Value) -> Node:
    if condition.dtype is not dtypes.bool_:
        raise TypeError(f"where: the condition must be boolean, not {condition.dtype.name}")
    values = [if_true, if_false]
    shapes = [x.shape for x in (condition, *values) if isinstance(x, Node)]
    shape, dtype = broadcast_shape("where", shapes), result_dtype(values)
    return ew.WHERE(
        conform(condition, shape, dtypes.bool_), *(conform(x, shape, dtype) for x in values)
    )


def matmul(left: Node, right: Node) -> Node:
    """NumPy's matmul: vectors gain and lose an axis, and leading axes broadcast."""
    shapes = f"shapes {describe(left.shape)} and {describe(right.shape)}"
    if not left.ndim or not right.ndim:
        raise ValueError(f"matmul: {shapes} must each have at least one dimension")
    depth, other_depth = left.shape[-1], right.shape[max(right.ndim - 2, 0)]
    if depth != other_depth:
        raise ValueError(f"matmul: {shapes} do not match; the inner sizes must be equal")
    dtype = result_dtype([left, right])
    if dtype is dtypes.bool_:
        raise TypeError("matmul: is not defined for booleans; convert them")
    left, right = ew.cast(left, dtype), ew.cast(right, dtype)

    columns = right.shape[-1:] if right.ndim > 1 else ()
    if right.ndim <= 2:  # one large product, rather than a batch of small ones
        rows = left.shape[:-1]
        product = _product(
            reshape(left, (numel(rows), depth)), reshape(right, (depth, numel(columns)))
        )
        return reshape(product, rows + columns)
    rows = left.shape[-2:-1]
    batch = broadcast_shape(
        f"matmul: the leading axes of {shapes}", [left.shape[:-2], right.shape[:-2]]
    )
    left = conform(left, (*batch, numel(rows), depth), dtype)
    product = _product(left, conform(right, batch + right.shape[-2:], dtype))
    return reshape(product, batch + rows + columns)


def _product(left: Node, right: Node) -> Node:
    if left.dtype.is_floating_point:
        return left @ right
    *batch, rows, depth = left.shape
    shape = (*batch, rows, depth, right.shape[-1])
    left = broadcast(reshape(left, (*batch, rows, depth, 1)), shape)
    right = broadcast(reshape(right, (*batch, 1, depth, shape[-1])), shape)
    return reshape(SUM(left * right, axes=(len(shape) - 2,)), (*batch, rows, shape[-1]))


def promoted(nodes: Sequence[Node]) -> list[Node]:
    dtype = result_dtype(nodes)
    return [ew.cast(node, dtype) for node in nodes]
