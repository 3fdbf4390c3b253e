"""Operations on nodes as users know them: with broadcasting, promotion and clear errors.

NumPy's broadcasting and PyTorch's type promotion are written out as explicit nodes.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

from sampan.ir import dtypes
from sampan.ir.dtypes import DTYPES, DType
from sampan.ir.node import Node, Primitive
from sampan.ir.primitives import elementwise as ew
from sampan.ir.primitives import views
from sampan.ir.primitives.elementwise import cast
from sampan.ir.primitives.reductions import SUM
from sampan.ir.primitives.sources import CONSTANT, constant
from sampan.ir.primitives.views import broadcast, reshape
from sampan.ir.sizes import Dim, Shape, Size, describe, example, numel, same, same_shape

Value: TypeAlias = Node | bool | int | float | Size

_PYTHON_TYPES: dict[type, DType] = {bool: dtypes.bool_, int: dtypes.int64, float: dtypes.float64}

_ON_BOOLEANS = {ew.ADD: ew.OR, ew.MAXIMUM: ew.OR, ew.MULTIPLY: ew.AND, ew.MINIMUM: ew.AND}
_BITWISE = (ew.AND, ew.OR, ew.XOR, ew.NOT)
_DIVISIONS = (ew.FLOOR_DIVIDE, ew.REMAINDER)
_BY_ZERO = ew.Failure(ZeroDivisionError, "integers cannot be divided by zero")


class finfo:
    """A dtype's `bits`, finite `max` and `min`, gap above one `eps`, and least normal `tiny`."""

    def __init__(self, dtype: DType = dtypes.float32) -> None:
        if not dtype.is_floating_point:
            raise TypeError(f"finfo: {dtype.name} is not floating point")
        self.bits = 8 * dtype.itemsize
        highest_exponent = 2 ** (self.bits - dtype.digits - 1) - 1
        self.eps: float = 2.0 ** (1 - dtype.digits)
        self.max: float = (2 - self.eps) * 2.0**highest_exponent
        self.min = -self.max
        self.tiny: float = 2.0 ** (1 - highest_exponent)

    @property
    def smallest_normal(self) -> float:
        return self.tiny


class iinfo:
    """An integer dtype's `bits`, `min` and `max`."""

    def __init__(self, dtype: DType) -> None:
        if kind_of(dtype) != 1:
            raise TypeError(f"iinfo: {dtype.name} is not an integer type")
        self.bits = 8 * dtype.itemsize
        self.min, self.max = dtypes.bounds(dtype)


def dtype_of(value: Value) -> DType:
    if isinstance(value, Node):
        return value.dtype
    if isinstance(value, bool):
        return dtypes.bool_
    return dtypes.float32 if isinstance(value, float) else dtypes.int64


def as_dtype(dtype: Any) -> DType:
    """A dtype as users give it. As in PyTorch, Python's own number types stand for the widest."""
    if isinstance(dtype, DType):
        return dtype
    if not (isinstance(dtype, type) and dtype in _PYTHON_TYPES):
        raise TypeError(f"expected a dtype, such as sampan.float32, not {dtype!r}")
    return _PYTHON_TYPES[dtype]


def kind_of(dtype: DType) -> int:
    """0 for booleans, 1 for integers and 2 for floating point."""
    return 2 if dtype.is_floating_point else int(dtype is not dtypes.bool_)


def result_dtype(values: Sequence[Value]) -> DType:
    """The widest kind decides. Within it, tensors with axes outrank those without, then numbers."""

    def rank(value: Value) -> tuple[int, int, int]:
        dtype = dtype_of(value)
        standing = 1 + bool(value.shape) if isinstance(value, Node) else 0
        return kind_of(dtype), standing, DTYPES.index(dtype)

    first = max(values, key=rank)
    dtype = dtype_of(first)
    if dtype.is_half and any(
        rank(x)[:2] == rank(first)[:2] and dtype_of(x) is not dtype for x in values
    ):
        return dtypes.float32
    return dtype


def promoted_dtype(first: DType, second: DType) -> DType:
    """The type that holds the values of two tensors of equal standing."""
    if first.is_half and second.is_half and first is not second:
        return dtypes.float32
    return max(first, second, key=DTYPES.index)


def promoted(nodes: Sequence[Node]) -> list[Node]:
    dtype = result_dtype(nodes)
    return [ew.cast(node, dtype) for node in nodes]


def floating(dtype: DType) -> DType:
    return dtype if dtype.is_floating_point else dtypes.float32


def broadcast_shape(operation: str, shapes: Sequence[Shape]) -> Shape:
    result = shapes[0]
    for shape in shapes[1:]:
        if same_shape(shape, result):
            continue
        rank = max(len(shape), len(result))
        pairs = zip(*((1,) * (rank - len(s)) + s for s in (result, shape)), strict=True)
        merged = [_broadcast_size(*pair) for pair in pairs]
        if any(size is None for size in merged):
            raise ValueError(
                f"{operation}: shapes {describe(result)} and {describe(shape)} "
                "cannot be broadcast together"
            )
        result = tuple(size for size in merged if size is not None)
    return result


def _broadcast_size(left: Dim, right: Dim) -> Dim | None:
    if same(left, 1):
        return right
    if same(right, 1) or left == right or right == 1:
        return left
    return right if left == 1 else None


def conform(value: Value, shape: Shape, dtype: DType) -> Node:
    """`value` as a node of `dtype` and of a `shape` that it is known to broadcast to."""
    if not isinstance(value, Node):
        return constant(_number_for(dtype, value), shape, dtype)
    node = cast(value, dtype)
    if same_shape(node.shape, shape):
        return node
    # A symbolic size that stretches has been assumed to be one, which the view must say.
    pairs = zip(node.shape, shape[len(shape) - node.ndim :], strict=True)
    own = tuple(size if example(size) == example(target) else 1 for size, target in pairs)
    return views.broadcast(views.reshape(node, own), shape)


def _number_for(dtype: DType, number: float | Size) -> float | Size:
    if dtype.is_floating_point or isinstance(number, Size):
        return number
    if dtype is dtypes.bool_:
        return bool(number)
    lowest, highest = dtypes.bounds(dtype)
    if not lowest <= number <= highest:
        raise OverflowError(f"{number} does not fit in {dtype.name}; convert the tensor first")
    return int(number)


def align(operation: str, values: Sequence[Value], dtype: DType | None = None) -> list[Node]:
    """`values` as nodes of one shape and one dtype, by default their promoted one."""
    dtype = dtype or result_dtype(values)
    shape = broadcast_shape(operation, [x.shape for x in values if isinstance(x, Node)] or [()])
    return [conform(value, shape, dtype) for value in values]


def fit(operation: str, value: Value, shape: Shape, dtype: DType) -> Node:
    """`value` broadcast to exactly `shape`."""
    if isinstance(value, Node) and broadcast_shape(operation, [shape, value.shape]) != shape:
        raise ValueError(
            f"{operation}: shape {describe(value.shape)} cannot be broadcast to {describe(shape)}"
        )
    return conform(value, shape, dtype)


def axis_of(operation: str, dim: int, ndim: int) -> int:
    """A dimension counted from the front. As in PyTorch, a scalar admits 0 and -1."""
    count = max(ndim, 1)
    if not -count <= operator.index(dim) < count:
        raise IndexError(f"{operation}: dimension {dim} is out of range for {ndim} dimensions")
    return operator.index(dim) % count


def as_size(size: Dim) -> Dim:
    """`size` as an `int`, unless it is symbolic."""
    return size if isinstance(size, Size) else operator.index(size)


def as_shape(sizes: Sequence[Dim | Sequence[Dim]], named: Sequence[Dim] | None = None) -> Shape:
    """The shape in `f(2, 3)`, `f((2, 3))` or `f(size=(2, 3))`."""
    if named is not None:
        if sizes:
            raise TypeError(f"{named} was given by name, and {tuple(sizes)} in its place too")
        sizes = [named]
    if len(sizes) == 1 and isinstance(sizes[0], Sequence):
        sizes = sizes[0]
    return tuple(as_size(size) for size in sizes)  # type: ignore[arg-type]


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
