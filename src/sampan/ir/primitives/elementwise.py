"""Elementwise primitives. Their inputs have one shape: broadcasts and casts are explicit."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sampan.ir import dtypes
from sampan.ir.dtypes import DType
from sampan.ir.node import Array, Fusion, Node, Operand, Place, Primitive, mode, per_input
from sampan.ir.sizes import Shape

CHEAP, COSTLY = Fusion.CHEAP, Fusion.COSTLY

_THREEFRY_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_THREEFRY_PARITY = np.uint32(0x1BD11BDA)
_THREEFRY_BLOCK = 1 << 15  # elements mixed at a time, so that the hundred passes stay in cache


def _elementwise(
    name: str,
    fusion: Fusion,
    evaluate: Callable[..., Any],
    *rules: Callable[..., Node] | None,
    result: DType | None = None,
    only_moves: bool = False,
) -> Primitive:
    """Declare a primitive whose dtype is `result`, or else that of its last input."""

    def infer(*inputs: Node, **attrs: Any) -> tuple[Shape, DType]:
        return inputs[-1].shape, attrs.get("dtype") or result or inputs[-1].dtype

    return Primitive(
        name, fusion, infer, evaluate, per_input(*rules) if rules else None, only_moves
    )


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def _erf(x: Array) -> Array:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), x.dtype)


def _power(base: Array, exponent: Array) -> Any:
    if base.dtype.kind == "f":
        return np.power(base, exponent)
    # A negative power of an integer truncates to zero, unless the base is 1 or -1.
    power = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, power)


def _random_bits(seed: Array, draw: Array, position: Array) -> Array:
    """Threefry-2x32 with 20 rounds: the counter-based generator of Salmon and others (SC 2011).

    Gives the first word of the block that `seed` keys and (`position`, `draw`) counts, as int32.
    """
    bits = np.empty(position.size, np.uint32)
    operands = [operand.reshape(-1) for operand in (seed, draw, position)]
    for start in range(0, bits.size, _THREEFRY_BLOCK):
        block = slice(start, start + _THREEFRY_BLOCK)
        bits[block] = _threefry(*(operand[block] for operand in operands))
    return bits.view(np.int32).reshape(position.shape)


def _threefry(seed: Array, draw: Array, position: Array) -> Array:
    low_key = seed.astype(np.uint32)
    # A draw's high half does not fit the counter, so it goes into the key.
    high_key = ((seed ^ draw) >> 32).astype(np.uint32)
    keys = (low_key, high_key, low_key ^ high_key ^ _THREEFRY_PARITY)
    first: Array = position.astype(np.uint32) + keys[0]
    second = draw.astype(np.uint32) + keys[1]
    for turn in range(20):
        rotation = _THREEFRY_ROTATIONS[turn % 8]
        first += second
        second = (second << rotation | second >> (32 - rotation)) ^ first
        if turn % 4 == 3:
            injection = turn // 4 + 1
            first += keys[injection % 3]
            second += keys[(injection + 1) % 3] + np.uint32(injection)
    return first


class Failure(NamedTuple):
    """What a failed check raises. Its message may name the `{index}` and the `{bound}`."""

    kind: type[Exception]
    message: str
    origin: int | None = None  # which entry of a tape makes the check

    @staticmethod
    def out_of_range(what: str) -> Failure:
        return Failure(IndexError, what + " {index} is out of range for size {bound}")

    def error(self, index: int, bound: int) -> Exception:
        error = self.kind(self.message.format(index=index, bound=bound))
        if self.origin is not None:
            vars(error)["origin"] = self.origin
        return error


class _Check(Primitive):
    def build(self, *inputs: Node, **attrs: Any) -> Node:
        if mode.origin is not None and attrs["failure"].origin is None:
            attrs["failure"] = attrs["failure"]._replace(origin=mode.origin)
        return super().build(*inputs, **attrs)


def _check_index(index: Array, bound: int, wrap: bool, failure: Failure) -> Array:
    if index.size and np.maximum.reduce(index.view(np.uint64), None) < bound:  # none is negative
        return index.copy()
    if wrap and index.size == 1 and -bound <= index.item() < 0:  # as in `x[:, [-1]]`
        return np.asarray(index + bound)
    outside = (index >= bound) | (index < (-bound if wrap else 0))
    if outside.any():
        raise failure.error(index[outside][0], bound)
    return np.where(index < 0, index + bound, index)


def _winner_share(grad: Node, wins: Node, ties: Node) -> Node:
    return where(ties, grad * 0.5, where(wins, grad, 0))


NEGATE = _elementwise("negate", CHEAP, np.negative, lambda grad, y, x: -grad)
ABS = _elementwise(
    "abs", CHEAP, np.abs, lambda grad, y, x: where(x > 0, grad, where(x < 0, -grad, 0))
)
RELU = _elementwise(
    "relu", CHEAP, lambda x: np.where(x <= 0, 0, x), lambda grad, y, x: where(y <= 0, 0, grad)
)
FLOOR = _elementwise("floor", CHEAP, np.floor, lambda grad, y, x: grad.like(0))
SQRT = _elementwise("sqrt", COSTLY, np.sqrt, lambda grad, y, x: grad * 0.5 / y)
EXP = _elementwise("exp", COSTLY, np.exp, lambda grad, y, x: grad * y)
EXPM1 = _elementwise("expm1", COSTLY, np.expm1, lambda grad, y, x: grad * (y + 1))
LOG = _elementwise("log", COSTLY, np.log, lambda grad, y, x: grad / x)
LOG1P = _elementwise("log1p", COSTLY, np.log1p, lambda grad, y, x: grad / (x + 1))
TANH = _elementwise("tanh", COSTLY, np.tanh, lambda grad, y, x: grad * (1 - y * y))
SIGMOID = _elementwise("sigmoid", COSTLY, _sigmoid, lambda grad, y, x: grad * (y * (1 - y)))
ERF = _elementwise(
    "erf", COSTLY, _erf, lambda grad, y, x: grad * (EXP(-(x * x)) * (2 / math.sqrt(math.pi)))
)
SIN: Primitive = _elementwise("sin", COSTLY, np.sin, lambda grad, y, x: grad * COS(x))
COS: Primitive = _elementwise("cos", COSTLY, np.cos, lambda grad, y, x: -grad * SIN(x))

ADD = _elementwise("add", CHEAP, np.add, lambda grad, *_: grad, lambda grad, *_: grad)
SUBTRACT = _elementwise(
    "subtract", CHEAP, np.subtract, lambda grad, *_: grad, lambda grad, *_: -grad
)
MULTIPLY = _elementwise(
    "multiply", CHEAP, np.multiply, lambda grad, y, a, b: grad * b, lambda grad, y, a, b: grad * a
)
DIVIDE = _elementwise(
    "divide",
    COSTLY,
    np.divide,
    lambda grad, y, a, b: grad / b,
    lambda grad, y, a, b: -(grad / b) * (a / b),
)
FLOOR_DIVIDE = _elementwise(
    "floor_divide",
    COSTLY,
    np.floor_divide,
    lambda grad, *_: grad.like(0),
    lambda grad, *_: grad.like(0),
)
REMAINDER = _elementwise(
    "remainder",
    COSTLY,
    np.remainder,
    lambda grad, *_: grad,
    lambda grad, y, a, b: -grad * FLOOR_DIVIDE(a, b),
)
POWER: Primitive = _elementwise(
    "power",
    COSTLY,
    _power,
    lambda grad, y, a, b: where(equal(b, 0), 0, grad * b * POWER(a, b - 1)),
    lambda grad, y, a, b: where(equal(a, 0) & (b >= 0), 0, grad * y * LOG(a)),
)
MAXIMUM = _elementwise(
    "maximum",
    CHEAP,
    np.maximum,
    lambda grad, y, a, b: _winner_share(grad, a > b, equal(a, b)),
    lambda grad, y, a, b: _winner_share(grad, b > a, equal(a, b)),
)
MINIMUM = _elementwise(
    "minimum",
    CHEAP,
    np.minimum,
    lambda grad, y, a, b: _winner_share(grad, a < b, equal(a, b)),
    lambda grad, y, a, b: _winner_share(grad, b < a, equal(a, b)),
)

LESS = _elementwise("less", CHEAP, np.less, result=dtypes.bool_)
LESS_EQUAL = _elementwise("less_equal", CHEAP, np.less_equal, result=dtypes.bool_)
EQUAL = _elementwise("equal", CHEAP, np.equal, result=dtypes.bool_)
AND = _elementwise("and", CHEAP, np.bitwise_and)
OR = _elementwise("or", CHEAP, np.bitwise_or)
XOR = _elementwise("xor", CHEAP, np.bitwise_xor)
NOT = _elementwise("not", CHEAP, np.invert)

WHERE = _elementwise(
    "where",
    CHEAP,
    np.where,
    None,
    lambda grad, y, condition, a, b: where(condition, grad, 0),
    lambda grad, y, condition, a, b: where(condition, 0, grad),
    only_moves=True,
)
CAST = _elementwise(
    "cast",
    CHEAP,
    lambda x, dtype: x.astype(dtype.numpy),
    lambda grad, y, x, dtype: cast(grad, x.dtype),
    only_moves=True,
)
COPY = _elementwise("copy", CHEAP, lambda x: x.copy(), lambda grad, y, x: grad, only_moves=True)
TRANSFER = _elementwise(
    "transfer",
    CHEAP,
    lambda x, place: x.copy(),
    lambda grad, y, x, place: moved(grad, x.place),
    only_moves=True,
)
# Indices within [0, bound), or a `failure`. With `wrap`, negative ones count from the end.
CHECK_INDEX = _Check("check_index", COSTLY, lambda x, **attrs: (x.shape, x.dtype), _check_index)
# (int64 seed, int64 draw, int32 position) -> 32 random bits
RANDOM_BITS = _elementwise("random_bits", COSTLY, _random_bits)


def where(condition: Node, if_true: Operand, if_false: Operand) -> Node:
    model = if_true if isinstance(if_true, Node) else if_false
    assert isinstance(model, Node)
    return WHERE(condition, model.like(if_true), model.like(if_false))


def equal(left: Node, right: Operand) -> Node:
    return EQUAL(left, left.like(right))


def checked(x: Node, is_bad: Node, failure: Failure) -> Node:
    """The numbers `x`, or `failure` if any element `is_bad`."""
    zeros = CHECK_INDEX(cast(is_bad, dtypes.int64), bound=1, wrap=False, failure=failure)
    return x - cast(zeros, x.dtype)


def moved(x: Node, place: Place) -> Node:
    return x if x.place is place else TRANSFER(x, place=place)


def cast(x: Node, dtype: DType) -> Node:
    if x.dtype is dtype:
        return x
    if (x.dtype.is_half or dtype.is_half) and dtypes.float32 not in (x.dtype, dtype):
        x = CAST(x, dtype=dtypes.float32)  # the only type that kernels convert them from and to
    return CAST(x, dtype=dtype)
