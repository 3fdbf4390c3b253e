"""Elementwise methods, operators and the matrix product."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from sampan.core import operations
from sampan.core.operations import arithmetic, compare, real
from sampan.core.promotion import Value, fit
from sampan.core.tensor.base import TensorBase, node_of, operand, wrap
from sampan.ir import dtypes
from sampan.ir.node import Node, Primitive
from sampan.ir.primitives import elementwise as ew
from sampan.ir.sizes import Size

if TYPE_CHECKING:
    from sampan.core.tensor import Tensor

Other: TypeAlias = "TensorBase | float"
Method: TypeAlias = "Callable[[Any, Any], Tensor]"


def _operator(function: Callable[[Value, Value], Node]) -> tuple[Method, Method]:
    """The method of a binary operator, and its reflection."""

    def apply(left: Any, right: Any) -> Tensor:
        accepted = TensorBase | int | float | Size | np.ndarray | np.generic
        if not (isinstance(left, accepted) and isinstance(right, accepted)):
            return NotImplemented  # type: ignore[no-any-return]
        return wrap(function(operand(left), operand(right)))

    return apply, lambda right, left: apply(left, right)


def _function(op: Primitive) -> Callable[[Any], Tensor]:
    def method(self: TensorBase) -> Tensor:
        return wrap(real(op, node_of(self)))

    method.__name__ = op.name
    method.__doc__ = f"The elementwise {op.name}, in floating point."
    return method


def scaled(value: Other, alpha: Other) -> Value:
    """`alpha * value`, for the `alpha` of add and sub."""
    factor, term = operand(alpha), operand(value)
    if isinstance(factor, int) and factor == 1:
        return term
    if isinstance(factor, Node) or isinstance(term, Node):
        return arithmetic(ew.MULTIPLY, term, factor)
    return factor * term


class Arithmetic(TensorBase):
    __add__, __radd__ = _operator(partial(arithmetic, ew.ADD))
    __sub__, __rsub__ = _operator(partial(arithmetic, ew.SUBTRACT))
    __mul__, __rmul__ = _operator(partial(arithmetic, ew.MULTIPLY))
    __truediv__, __rtruediv__ = _operator(partial(real, ew.DIVIDE))
    __floordiv__, __rfloordiv__ = _operator(partial(arithmetic, ew.FLOOR_DIVIDE))
    __mod__, __rmod__ = _operator(partial(arithmetic, ew.REMAINDER))
    __pow__, __rpow__ = _operator(operations.power)
    __and__, __rand__ = _operator(partial(arithmetic, ew.AND))
    __or__, __ror__ = _operator(partial(arithmetic, ew.OR))
    __xor__, __rxor__ = _operator(partial(arithmetic, ew.XOR))
    __lt__, __gt__ = _operator(partial(compare, ew.LESS))
    __le__, __ge__ = _operator(partial(compare, ew.LESS_EQUAL))
    __eq__ = _operator(partial(compare, ew.EQUAL))[0]  # type: ignore[assignment]
    __ne__ = _operator(lambda a, b: ew.NOT(compare(ew.EQUAL, a, b)))[0]  # type: ignore[assignment]
    __hash__ = object.__hash__

    exp = _function(ew.EXP)
    expm1 = _function(ew.EXPM1)
    log = _function(ew.LOG)
    log1p = _function(ew.LOG1P)
    sqrt = _function(ew.SQRT)
    tanh = _function(ew.TANH)
    sigmoid = _function(ew.SIGMOID)
    erf = _function(ew.ERF)
    sin = _function(ew.SIN)
    cos = _function(ew.COS)

    def add(self, other: Other, *, alpha: Other = 1) -> Tensor:
        return wrap(arithmetic(ew.ADD, self._read(), scaled(other, alpha)))

    def sub(self, other: Other, *, alpha: Other = 1) -> Tensor:
        return wrap(arithmetic(ew.SUBTRACT, self._read(), scaled(other, alpha)))

    def mul(self, other: Other) -> Tensor:
        return self * other

    def div(self, other: Other) -> Tensor:
        return self / other

    def pow(self, exponent: Other) -> Tensor:
        return self**exponent

    def eq(self, other: Other) -> Tensor:
        return wrap(compare(ew.EQUAL, self._read(), operand(other)))

    def neg(self) -> Tensor:
        return wrap(arithmetic(ew.NEGATE, self._read()))

    def abs(self) -> Tensor:
        return wrap(arithmetic(ew.ABS, self._read()))

    __neg__ = neg
    __abs__ = abs

    def __invert__(self) -> Tensor:
        return wrap(arithmetic(ew.NOT, self._read()))

    def matmul(self, other: TensorBase) -> Tensor:
        return wrap(operations.matmul(self._read(), node_of(other)))

    __matmul__ = matmul

    def square(self) -> Tensor:
        return self * self

    def rsqrt(self) -> Tensor:
        return 1 / wrap(real(ew.SQRT, self._read()))

    def floor(self) -> Tensor:
        x = self._read()
        return wrap(ew.FLOOR(x) if x.dtype.is_floating_point else x)

    def ceil(self) -> Tensor:
        x = self._read()
        return wrap(-ew.FLOOR(-x) if x.dtype.is_floating_point else x)

    def sign(self) -> Tensor:
        x = self._read()
        if x.dtype is dtypes.bool_:
            return wrap(x)
        return wrap(ew.cast(x > 0, x.dtype) - ew.cast(x < 0, x.dtype))

    def relu(self) -> Tensor:
        return wrap(arithmetic(ew.RELU, self._read()))

    def maximum(self, other: Other) -> Tensor:
        return wrap(arithmetic(ew.MAXIMUM, self._read(), operand(other)))

    def minimum(self, other: Other) -> Tensor:
        return wrap(arithmetic(ew.MINIMUM, self._read(), operand(other)))

    def clamp(self, min: Other | None = None, max: Other | None = None) -> Tensor:
        return wrap(clamped(self._read(), min, max))

    def isnan(self) -> Tensor:
        return wrap(ew.NOT(compare(ew.EQUAL, self._read(), self._read())))

    def isfinite(self) -> Tensor:
        return wrap(real(ew.ABS, self._read()) < float("inf"))

    def masked_fill(self, mask: TensorBase, value: Other) -> Tensor:
        return wrap(masked(self._read(), mask, value))


def clamped(x: Node, lowest: Other | None, highest: Other | None) -> Node:
    """As in PyTorch, a value that equals a bound keeps its whole gradient."""
    if lowest is None and highest is None:
        raise ValueError("clamp: give min, max or both")
    if lowest is not None:
        x = operations.select(compare(ew.LESS, x, operand(lowest)), operand(lowest), x)
    if highest is not None:
        x = operations.select(compare(ew.LESS, operand(highest), x), operand(highest), x)
    return x


def masked(x: Node, mask: TensorBase, value: Other) -> Node:
    condition = node_of(mask)
    if condition.dtype is not dtypes.bool_:
        raise TypeError(f"masked_fill: the mask must be boolean, not {condition.dtype.name}")
    condition = fit("masked_fill", condition, x.shape, dtypes.bool_)
    return ew.WHERE(condition, fit("masked_fill", operand(value), x.shape, x.dtype), x)
