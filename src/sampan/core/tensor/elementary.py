"""Elementwise functions that are composed of the primitive ones, without losing digits."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from sampan.core import operations
from sampan.core.promotion import align, floating
from sampan.core.tensor.base import TensorBase, operand, wrap
from sampan.core.tensor.reducing import in_float32
from sampan.ir.node import Node
from sampan.ir.primitives import elementwise as ew
from sampan.ir.primitives.views import detach

if TYPE_CHECKING:
    from sampan.core.tensor import Tensor

_LARGE = 2.0**28  # adding one to the square of this changes nothing, even in float64
_STEEP = 2.0**60  # the arctangent of this is a right angle, even in float64


class Elementary(TensorBase):
    def reciprocal(self) -> Tensor:
        return wrap(1 / _real(self))

    def isinf(self) -> Tensor:
        return wrap(ew.equal(ew.ABS(_real(self)), math.inf))

    def trunc(self) -> Tensor:
        x = self._read()
        if not x.dtype.is_floating_point:
            return wrap(x)
        return wrap(ew.where(x < 0, -ew.FLOOR(-x), ew.FLOOR(x)))

    @in_float32
    def round(self) -> Tensor:
        """The nearest whole numbers. A half goes to the even one."""
        x = self._read()
        if not x.dtype.is_floating_point:
            return wrap(x)
        below = ew.FLOOR(x)
        is_odd = ew.FLOOR(below * 0.5) * 2 < below
        goes_up = (x - below > 0.5) | (ew.equal(x - below, 0.5) & is_odd)
        return wrap(ew.where(goes_up, -ew.FLOOR(-x), below))

    def fmod(self, other: TensorBase | float) -> Tensor:
        """The remainder that has this tensor's sign, where that of `%` has the divisor's."""
        a, b = align("fmod", [self._read(), operand(other)])
        if a.dtype.is_floating_point:
            magnitude = ew.REMAINDER(ew.ABS(a), ew.ABS(b))
            return wrap(ew.where(a < 0, -magnitude, magnitude))
        rest = operations.arithmetic(ew.REMAINDER, a, b)  # the lowest integer has no magnitude
        return wrap(ew.where(ew.equal(rest, 0) | ew.equal(a < 0, b < 0), rest, rest - b))

    @in_float32
    def tan(self) -> Tensor:
        x = _real(self)
        return wrap(ew.SIN(x) / ew.COS(x))

    @in_float32
    def asin(self) -> Tensor:
        x = _real(self)
        return wrap(_angle(x, ew.SQRT((1 - x) * (1 + x))))

    @in_float32
    def acos(self) -> Tensor:
        x = _real(self)
        return wrap(_angle(ew.SQRT((1 - x) * (1 + x)), x))

    @in_float32
    def atan(self) -> Tensor:
        x = _real(self)
        finite = ew.where(x > _STEEP, _STEEP, ew.where(x < -_STEEP, -_STEEP, x))
        return wrap(_angle(finite, x.like(1)))

    @in_float32
    def sinh(self) -> Tensor:
        half = _real(self) * 0.5  # so that nothing overflows before the result does
        up, down = ew.EXPM1(half), ew.EXPM1(-half)
        return wrap((up - down) * (1 + (up + down) * 0.5))

    @in_float32
    def cosh(self) -> Tensor:
        half = _real(self) * 0.5
        twice_sinh = ew.EXPM1(half) - ew.EXPM1(-half)
        return wrap(1 + twice_sinh * (twice_sinh * 0.5))

    @in_float32
    def asinh(self) -> Tensor:
        x = _real(self)
        near, beyond = _split_large(ew.where(x < 0, -x, x))  # `abs` would lose the slope at zero
        square = near * near
        magnitude = ew.LOG1P(near + square / (1 + ew.SQRT(1 + square))) + beyond
        return wrap(ew.where(x < 0, -magnitude, magnitude))

    @in_float32
    def acosh(self) -> Tensor:
        near, beyond = _split_large(_real(self))
        return wrap(ew.LOG1P((near - 1) + ew.SQRT(near - 1) * ew.SQRT(near + 1)) + beyond)

    @in_float32
    def atanh(self) -> Tensor:
        x = _real(self)
        return wrap((ew.LOG1P(x) - ew.LOG1P(-x)) * 0.5)


def _real(x: TensorBase) -> Node:
    return ew.cast(x._read(), floating(x.dtype))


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
