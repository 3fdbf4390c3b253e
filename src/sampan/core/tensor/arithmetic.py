"""Elementwise methods, operators and the matrix product.

`Elementary` has the functions that are composed of the primitive ones, without losing digits.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import numpy as np

from sampan.core import operations
from sampan.core.operations import (
    Value,
    align,
    arithmetic,
    compare,
    finfo,
    fit,
    real,
    result_dtype,
    widened,
)
from sampan.core.tensor.base import TensorBase, node_of, operand, wrap
from sampan.core.tensor.decorators import in_float32
from sampan.core.tensor.recording import recorded_methods
from sampan.ir import dtypes
from sampan.ir.node import Node, Primitive
from sampan.ir.primitives import elementwise as ew
from sampan.ir.primitives.views import detach
from sampan.ir.sizes import Size, describe

if TYPE_CHECKING:
    from sampan.core.tensor import Tensor


Other: TypeAlias = "TensorBase | float"
Method: TypeAlias = "Callable[[Any, Any], Tensor]"

_OPERANDS = (TensorBase, int, float, Size, np.ndarray, np.generic)

_LARGE = 2.0**28  # adding one to the square of this changes nothing, even in float64
_STEEP = 2.0**60  # the arctangent of this is a right angle, even in float64


def _operator(function: Callable[[Value, Value], Node]) -> tuple[Method, Method]:
    """The method of a binary operator, and its reflection."""

    def apply(self: Any, other: Any, is_reflected: bool = False) -> Tensor:
        if not isinstance(other, _OPERANDS):
            return NotImplemented  # type: ignore[no-any-return]
        own, given = operand(self), operand(other)
        return wrap(function(given, own) if is_reflected else function(own, given), self, other)

    return apply, lambda self, other: apply(self, other, is_reflected=True)


def _function(op: Primitive) -> Callable[[Any], Tensor]:
    def method(self: TensorBase) -> Tensor:
        return wrap(real(op, node_of(self)), self)

    method.__name__ = op.name
    method.__doc__ = f"The elementwise {op.name}, in floating point."
    return method


@recorded_methods
class Arithmetic(TensorBase):
    __add__, __radd__ = _operator(partial(arithmetic, ew.ADD))
    __sub__, __rsub__ = _operator(partial(arithmetic, ew.SUBTRACT))
    __mul__, __rmul__ = _operator(partial(arithmetic, ew.MULTIPLY))
    __truediv__, __rtruediv__ = _operator(partial(real, ew.DIVIDE))
    __floordiv__, __rfloordiv__ = _operator(partial(arithmetic, ew.FLOOR_DIVIDE))
    __mod__, __rmod__ = _operator(partial(arithmetic, ew.REMAINDER))
    __pow__ = _operator(operations.power)[0]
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

    @in_float32
    def add(self, other: Other, *, alpha: Other = 1) -> Tensor:
        """`self + alpha * other`."""
        return wrap(scaled_sum(ew.ADD, self._read(), operand(other), operand(alpha)), self, other)

    @in_float32
    def sub(self, other: Other, *, alpha: Other = 1) -> Tensor:
        """`self - alpha * other`."""
        difference = scaled_sum(ew.SUBTRACT, self._read(), operand(other), operand(alpha))
        return wrap(difference, self, other)

    def mul(self, other: Other) -> Tensor:
        """`self * other`."""
        return self * other

    @in_float32
    def div(self, other: Other, *, rounding_mode: str | None = None) -> Tensor:
        """`self / other`, or that rounded down ("floor") or towards zero ("trunc")."""
        if rounding_mode is None:
            return self / other
        if rounding_mode == "floor":
            return self // other
        if rounding_mode != "trunc":
            raise ValueError(
                f"div: rounding_mode must be 'floor' or 'trunc', not {rounding_mode!r}"
            )
        x, floored = cast("Tensor", self), self // other
        return (x / other).trunc() if floored.is_floating_point() else (x - x.fmod(other)) // other

    def pow(self, exponent: Other) -> Tensor:
        """`self ** exponent`."""
        return self**exponent

    def eq(self, other: Other) -> Tensor:
        """`self == other`."""
        return wrap(compare(ew.EQUAL, self._read(), operand(other)), self, other)

    def ne(self, other: Other) -> Tensor:
        """`self != other`."""
        return ~self.eq(other)

    def lt(self, other: Other) -> Tensor:
        """`self < other`."""
        return self < other

    def le(self, other: Other) -> Tensor:
        """`self <= other`."""
        return self <= other

    def gt(self, other: Other) -> Tensor:
        """`self > other`."""
        return self > other

    def ge(self, other: Other) -> Tensor:
        """`self >= other`."""
        return self >= other

    def logical_not(self) -> Tensor:
        """Where the elements are zero or false."""
        return self.eq(0)

    def logical_and(self, other: Tensor) -> Tensor:
        """Where neither is zero or false."""
        return self.ne(0) & other.ne(0)

    def logical_or(self, other: Tensor) -> Tensor:
        """Where not both are zero or false."""
        return self.ne(0) | other.ne(0)

    @in_float32
    def lerp(self, end: Tensor, weight: Other) -> Tensor:
        """`self + weight * (end - self)`."""
        return wrap(interpolated(self._read(), node_of(end), operand(weight)), self, end, weight)

    def neg(self) -> Tensor:
        """`-self`."""
        return wrap(arithmetic(ew.NEGATE, self._read()), self)

    def abs(self) -> Tensor:
        """The magnitudes."""
        return wrap(arithmetic(ew.ABS, self._read()), self)

    __neg__ = neg
    __abs__ = abs

    def __rpow__(self, base: float) -> Tensor:
        return wrap(operations.power(operand(base), self._read()))  # contiguous, as PyTorch's is

    def __pos__(self) -> Tensor:
        return cast("Tensor", self)

    def __invert__(self) -> Tensor:
        return wrap(arithmetic(ew.NOT, self._read()), self)

    def matmul(self, other: TensorBase) -> Tensor:
        """`self @ other`. A vector gains and loses an axis, and leading axes broadcast."""
        if not isinstance(self, TensorBase):  # as a function, it may be given a sparse matrix
            return self @ other
        if getattr(other, "is_sparse", False):
            return other.__rmatmul__(self)  # type: ignore[attr-defined,no-any-return]
        return wrap(operations.matmul(self._read(), node_of(other)))

    __matmul__ = matmul

    def mm(self, mat2: TensorBase) -> Tensor:
        """`matmul` of two matrices."""
        _require_ranks("mm", 2, self, mat2)
        return self @ mat2

    def bmm(self, mat2: TensorBase) -> Tensor:
        """`matmul` of two batches of matrices."""
        _require_ranks("bmm", 3, self, mat2)
        return self @ mat2

    def dot(self, other: TensorBase) -> Tensor:
        """The sum of the products of two vectors' elements."""
        _require_ranks("dot", 1, self, other)
        return self @ other

    def outer(self, vec2: TensorBase) -> Tensor:
        """The matrix of the products of each element of this vector with each of `vec2`."""
        _require_ranks("outer", 1, self, vec2)
        return cast("Tensor", self).unsqueeze(1) * vec2

    def square(self) -> Tensor:
        """`self * self`."""
        return self**2

    @in_float32
    def rsqrt(self) -> Tensor:
        """One over the square root."""
        return 1 / self.sqrt()

    def floor(self) -> Tensor:
        """The elements rounded down."""
        x = self._read()
        return wrap(ew.FLOOR(x) if x.dtype.is_floating_point else x, self)

    def ceil(self) -> Tensor:
        """The elements rounded up."""
        x = self._read()
        return wrap(-ew.FLOOR(-x) if x.dtype.is_floating_point else x, self)

    def sign(self) -> Tensor:
        """-1, 0 or 1 for each element."""
        x = self._read()
        if x.dtype is dtypes.bool_:
            return wrap(x, self)
        return wrap(ew.cast(x > 0, x.dtype) - ew.cast(x < 0, x.dtype), self)

    def relu(self) -> Tensor:
        """Zeros in place of the negative elements."""
        return wrap(arithmetic(ew.RELU, self._read()), self)

    def maximum(self, other: Other) -> Tensor:
        """The larger of each pair. A tie shares the gradient."""
        return wrap(arithmetic(ew.MAXIMUM, self._read(), operand(other)), self, other)

    def minimum(self, other: Other) -> Tensor:
        """The smaller of each pair."""
        return wrap(arithmetic(ew.MINIMUM, self._read(), operand(other)), self, other)

    def clamp(self, min: Other | None = None, max: Other | None = None) -> Tensor:
        """The elements held between two bounds, of which one may be left out."""
        return wrap(clamped(self._read(), min, max), self, min, max)

    clip = clamp

    def clamp_min(self, min: Other) -> Tensor:
        return self.clamp(min=min)

    def clamp_max(self, max: Other) -> Tensor:
        return self.clamp(max=max)

    def isnan(self) -> Tensor:
        """Where the elements are NaN."""
        return wrap(ew.NOT(compare(ew.EQUAL, self._read(), self._read())), self)

    def isfinite(self) -> Tensor:
        """Where the elements are neither infinite nor NaN."""
        return wrap(real(ew.ABS, self._read()) < float("inf"), self)

    def masked_fill(self, mask: TensorBase, value: Other) -> Tensor:
        """A copy with `value` where the boolean `mask` holds."""
        return wrap(masked(self._read(), mask, value))

    def where(self, condition: TensorBase, other: Other) -> Tensor:
        """This tensor where `condition` holds, and `other` elsewhere."""
        chosen = operations.select(node_of(condition), self._read(), operand(other))
        return wrap(chosen, condition, self, other)


@recorded_methods
class Elementary(TensorBase):
    def reciprocal(self) -> Tensor:
        """One over each element."""
        return wrap(1 / self._real(), self)

    @in_float32
    def log2(self) -> Tensor:
        """The elementwise logarithm to base 2."""
        return wrap(ew.LOG(self._real()) / math.log(2), self)

    @in_float32
    def log10(self) -> Tensor:
        """The elementwise logarithm to base 10."""
        return wrap(ew.LOG(self._real()) / math.log(10), self)

    def nan_to_num(
        self, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
    ) -> Tensor:
        """With `nan` for each NaN, and by default the extreme finite values for the infinities."""
        x = self._read()
        if not x.dtype.is_floating_point:
            return wrap(x, self)
        largest = finfo(x.dtype).max
        y = ew.where(ew.equal(x, x), x, 0.0 if nan is None else nan)
        y = ew.where(ew.equal(x, math.inf), largest if posinf is None else posinf, y)
        return wrap(
            ew.where(ew.equal(x, -math.inf), -largest if neginf is None else neginf, y), self
        )

    def isinf(self) -> Tensor:
        """Where the elements are infinite."""
        return wrap(ew.equal(ew.ABS(self._real()), math.inf), self)

    def trunc(self) -> Tensor:
        """The elements rounded towards zero."""
        x = self._read()
        if not x.dtype.is_floating_point:
            return wrap(x, self)
        return wrap(ew.where(x < 0, -ew.FLOOR(-x), ew.FLOOR(x)), self)

    @in_float32
    def round(self, *, decimals: int = 0) -> Tensor:
        """The nearest numbers with so many `decimals`. A half goes to the even one."""
        if decimals:
            own, scale = cast("Tensor", self), 10.0 ** abs(int(decimals))
            return (own * scale).round() / scale if decimals > 0 else (own / scale).round() * scale
        x = self._read()
        if not x.dtype.is_floating_point:
            return wrap(x, self)
        below = ew.FLOOR(x)
        is_odd = ew.FLOOR(below * 0.5) * 2 < below
        goes_up = (x - below > 0.5) | (ew.equal(x - below, 0.5) & is_odd)
        return wrap(ew.where(goes_up, -ew.FLOOR(-x), below), self)

    def fmod(self, other: TensorBase | float) -> Tensor:
        """The remainder that has this tensor's sign, where that of `%` has the divisor's."""
        a, b = align("fmod", [self._read(), operand(other)])
        if a.dtype.is_floating_point:
            magnitude = ew.REMAINDER(ew.where(a < 0, -a, a), ew.ABS(b))  # `abs` has no slope at 0
            return wrap(ew.where(a < 0, -magnitude, magnitude), self, other)
        rest = operations.arithmetic(ew.REMAINDER, a, b)  # the lowest integer has no magnitude
        return wrap(
            ew.where(ew.equal(rest, 0) | ew.equal(a < 0, b < 0), rest, rest - b), self, other
        )

    @in_float32
    def tan(self) -> Tensor:
        """The elementwise tangent."""
        x = self._real()
        return wrap(ew.SIN(x) / ew.COS(x), self)

    @in_float32
    def asin(self) -> Tensor:
        """The elementwise arcsine."""
        x = self._real()
        return wrap(angle(x, ew.SQRT((1 - x) * (1 + x))), self)

    @in_float32
    def acos(self) -> Tensor:
        """The elementwise arccosine."""
        x = self._real()
        return wrap(angle(ew.SQRT((1 - x) * (1 + x)), x), self)

    @in_float32
    def atan(self) -> Tensor:
        """The elementwise arctangent."""
        x = self._real()
        finite = ew.where(x > _STEEP, _STEEP, ew.where(x < -_STEEP, -_STEEP, x))
        return wrap(angle(finite, x.like(1)), self)

    @in_float32
    def sinh(self) -> Tensor:
        """The elementwise hyperbolic sine."""
        half = self._real() * 0.5  # so that nothing overflows before the result does
        up, down = ew.EXPM1(half), ew.EXPM1(-half)
        return wrap((up - down) * (1 + (up + down) * 0.5), self)

    @in_float32
    def cosh(self) -> Tensor:
        """The elementwise hyperbolic cosine."""
        half = self._real() * 0.5
        twice_sinh = ew.EXPM1(half) - ew.EXPM1(-half)
        return wrap(1 + twice_sinh * (twice_sinh * 0.5), self)

    @in_float32
    def asinh(self) -> Tensor:
        """The inverse of `sinh`."""
        x = self._real()
        near, beyond = _split_large(ew.where(x < 0, -x, x))  # `abs` would lose the slope at zero
        square = near * near
        magnitude = ew.LOG1P(near + square / (1 + ew.SQRT(1 + square))) + beyond
        return wrap(ew.where(x < 0, -magnitude, magnitude), self)

    @in_float32
    def acosh(self) -> Tensor:
        """The inverse of `cosh`."""
        near, beyond = _split_large(self._real())
        return wrap(ew.LOG1P((near - 1) + ew.SQRT(near - 1) * ew.SQRT(near + 1)) + beyond, self)

    @in_float32
    def atanh(self) -> Tensor:
        """The inverse of `tanh`."""
        x = self._real()
        return wrap((ew.LOG1P(x) - ew.LOG1P(-x)) * 0.5, self)


def scaled_sum(op: Primitive, x: Value, term: Value, alpha: Value) -> Node:
    """`x + alpha * term`, or the difference. The product has the room that the result has."""
    if isinstance(alpha, int) and alpha == 1:
        return arithmetic(op, x, term)
    dtype = result_dtype([x, term])
    if isinstance(term, Node):
        term = ew.cast(term, dtypes.float32 if dtype.is_half else dtype)
    if dtype is dtypes.bool_ and isinstance(alpha, int):
        return arithmetic(op, x, arithmetic(ew.AND, term, bool(alpha)))
    if isinstance(term, Node) or isinstance(alpha, Node):
        return arithmetic(op, x, arithmetic(ew.MULTIPLY, term, alpha))
    return arithmetic(op, x, alpha * term)


def interpolated(start: Node, end: Node, weight: Value) -> Node:
    """As in PyTorch, a large weight counts back from the end, so that 1 gives exactly that."""
    first, last, weight = map(widened, (start, end, weight))
    gap = arithmetic(ew.SUBTRACT, last, first)
    if isinstance(weight, int | float) and abs(weight) >= 0.5:
        first, weight = last, weight - 1
    return arithmetic(ew.ADD, first, arithmetic(ew.MULTIPLY, gap, weight))


def clamped(x: Node, lowest: Other | None, highest: Other | None) -> Node:
    """As in PyTorch, a value that equals a bound keeps its whole gradient."""
    if lowest is None and highest is None:
        raise ValueError("clamp: give min, max or both")
    for given, is_lowest in ((lowest, True), (highest, False)):
        if given is not None:
            bound = operand(given)
            is_beyond = compare(ew.LESS, x, bound) if is_lowest else compare(ew.LESS, bound, x)
            if isinstance(bound, Node) or (isinstance(bound, float) and bound != bound):
                is_nan = ew.NOT(compare(ew.EQUAL, bound, bound))
                is_beyond = arithmetic(ew.OR, is_beyond, is_nan)
            x = operations.select(is_beyond, bound, x)
    return x


def masked(x: Node, mask: TensorBase, value: Other) -> Node:
    condition = node_of(mask)
    if condition.dtype is not dtypes.bool_:
        raise TypeError(f"masked_fill: the mask must be boolean, not {condition.dtype.name}")
    condition = fit("masked_fill", condition, x.shape, dtypes.bool_)
    return ew.WHERE(condition, fit("masked_fill", operand(value), x.shape, x.dtype), x)


def _require_ranks(operation: str, ndim: int, left: TensorBase, right: TensorBase) -> None:
    second = right if getattr(right, "is_sparse", False) else node_of(right)
    if not left.ndim == second.ndim == ndim:
        raise ValueError(
            f"{operation}: shapes {describe(left.shape)} and {describe(right.shape)} must both be "
            f"{ndim}-D; matmul takes any"
        )


def _split_large(x: Node) -> tuple[Node, Node]:
    """`x` held to a size that can be squared, and the logarithm of the factor that this removed."""
    is_large = x > _LARGE
    return ew.where(is_large, _LARGE, x), ew.LOG(ew.where(is_large, x * (1 / _LARGE), 1))


def angle(y: Node, x: Node) -> Node:
    """The direction of (x, y). Turning back by a guess leaves an angle that a short series gives.

    The guess is a constant, so every derivative comes from the series.
    """
    rise, run = ew.ABS(detach(y)), ew.ABS(detach(x))
    guess = rise / (rise + run) * (math.pi / 2)  # within 0.072, so each term gives 7 more bits
    guess = ew.where(x < 0, math.pi - guess, guess)
    guess = ew.where(y < 0, -guess, guess)
    sine, cosine = ew.SIN(guess), ew.COS(guess)
    tangent = (y * cosine - x * sine) / (x * cosine + y * sine)
    series = tangent.like(0)
    for term in reversed(range(x.dtype.digits // 7)):
        series = 1 / (2 * term + 1) - series * (tangent * tangent)
    return guess + tangent * series
