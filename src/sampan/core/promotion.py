"""NumPy's broadcasting and PyTorch's type promotion, written out as explicit nodes."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

from sampan.ir import dtypes
from sampan.ir.dtypes import DTYPES, DType
from sampan.ir.node import Node
from sampan.ir.primitives import views
from sampan.ir.primitives.elementwise import cast
from sampan.ir.primitives.sources import constant
from sampan.ir.sizes import Dim, Shape, Size, describe, example, same, same_shape

Value: TypeAlias = Node | bool | int | float | Size

_PYTHON_TYPES: dict[type, DType] = {bool: dtypes.bool_, int: dtypes.int64, float: dtypes.float64}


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
