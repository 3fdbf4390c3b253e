"""Elementwise arithmetic, comparisons and logic."""

from __future__ import annotations

import functools
import math
import operator as python
from collections.abc import Callable

from sampan.core.functions import where
from sampan.core.operations import broadcast_shape
from sampan.core.tensor import Tensor
from sampan.formats.onnx.refusals import require_room
from sampan.formats.onnx.registry import operator
from sampan.ir.sizes import describe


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
