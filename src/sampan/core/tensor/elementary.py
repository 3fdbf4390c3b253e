"""Elementwise functions that are composed of the primitive ones, without losing digits."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from sampan.core import operations
from sampan.core.deferred.calls import recorded_methods
from sampan.core.finfo import finfo
from sampan.core.promotion import align
from sampan.core.tensor.base import TensorBase, operand, wrap
from sampan.core.tensor.halves import in_float32
from sampan.ir.node import Node
from sampan.ir.primitives import elementwise as ew
from sampan.ir.primitives.views import detach

if TYPE_CHECKING:
    from sampan.core.tensor import Tensor

_LARGE = 2.0**28  # adding one to the square of this changes nothing, even in float64
_STEEP = 2.0**60  # the arctangent of this is a right angle, even in float64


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
    def round(self) -> Tensor:
        """The nearest whole numbers. A half goes to the even one."""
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
        return wrap(_angle(x, ew.SQRT((1 - x) * (1 + x))), self)

    @in_float32
    def acos(self) -> Tensor:
        """The elementwise arccosine."""
        x = self._real()
        return wrap(_angle(ew.SQRT((1 - x) * (1 + x)), x), self)

    @in_float32
    def atan(self) -> Tensor:
        """The elementwise arctangent."""
        x = self._real()
        finite = ew.where(x > _STEEP, _STEEP, ew.where(x < -_STEEP, -_STEEP, x))
        return wrap(_angle(finite, x.like(1)), self)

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


def _split_large(x: Node) -> tuple[Node, Node]:
    """`x` held to a size that can be squared, and the logarithm of the factor that this removed."""
    is_large = x > _LARGE
    return ew.where(is_large, _LARGE, x), ew.LOG(ew.where(is_large, x * (1 / _LARGE), 1))


def _angle(y: Node, x: Node) -> Node:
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
