"""The table of operations that every mode and device must agree on.

An entry's function takes a library, `sampan` or `torch`, and then its tensors. Where PyTorch lacks
the operation or refuses some of its inputs, `numpy` is the oracle instead.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

FLOATS = ("float32", "float64")
INTEGERS = ("uint8", "int32", "int64")
NUMBERS = FLOATS + INTEGERS
EXACT = (*INTEGERS, "bool")
ALL = (*NUMBERS, "bool")
SOME = ("float32", "float64", "int32")  # for compositions of what other entries cover in full

INF, NAN = math.inf, math.nan
SPECIAL_FLOATS = [0.0, -0.0, 1, -1, 0.5, -2.5, 2, 3, 1e-12, 88, -100, 100, 1e15, INF, -INF, NAN]


def special_values(dtype):
    if dtype in FLOATS:
        return np.array(SPECIAL_FLOATS, dtype)
    if dtype == "bool":
        return np.array([False, True])
    limits = np.iinfo(dtype)
    small = [n for n in (0, 1, -1, 2, -2, 3, 7, -7) if n >= limits.min]
    return np.array([*small, limits.min, limits.max], dtype)


def ordinary_values(rng, shape, dtype):
    if dtype in FLOATS:
        return np.asarray(rng.standard_normal(shape) * 2, dtype)
    if dtype == "bool":
        return np.asarray(rng.random(shape) < 0.5)
    return np.asarray(rng.integers(0 if dtype == "uint8" else -9, 10, shape), dtype)


def specials(count):
    """Vectors with each combination of special values in whole lanes, and again up to the tail."""

    def make(rng, dtype):
        columns = np.array(list(itertools.product(special_values(dtype), repeat=count))).T
        middle = 128 + (15 - 2 * columns.shape[1]) % 64
        return [np.concatenate([x, ordinary_values(rng, middle, dtype), x]) for x in columns]

    return make


def shaped(*shapes):
    return lambda rng, dtype: [ordinary_values(rng, shape, dtype) for shape in shapes]


def within(low, high, *shapes):
    return lambda rng, dtype: [rng.uniform(low, high, shape).astype(dtype) for shape in shapes]


def tied(rng, dtype):
    """A matrix with ties everywhere, and infinities and NaN in some rows, early and late."""
    x = rng.integers(0, 4, (9, 37)).astype(dtype)
    if dtype in FLOATS:
        x[1, 3] = x[2, 36] = x[3, 5] = x[3, 20] = NAN
        x[4, 7] = x[5, 35] = x[6, 1] = INF
        x[6, 2] = x[7] = -INF
    return [x]


def indexed(*shapes, bound, indices, low=0):
    """Values, and last an array of indices with repeats among them."""
    return lambda rng, dtype: [*shaped(*shapes)(rng, dtype), rng.integers(low, bound, indices)]


class Operation(NamedTuple):
    name: str
    function: Callable
    inputs: Callable  # (generator, dtype name) -> arrays
    dtypes: tuple[str, ...] = SOME
    smooth: Callable | None = None  # inputs on which differences give the gradient, if it has one
    numpy: Callable | None = None
    rounding: str = "summed"  # or "relative" to each element, or "none"


def elementwise(name, function, dtypes, rounding="none", domain=(-3, 3), numpy=None):
    count = function.__code__.co_argcount - 1
    smooth = domain and within(*domain, *[(37,)] * count)
    return Operation(name, function, specials(count), dtypes, smooth, numpy, rounding)


def division(name, function, numpy):
    """An integer divisor of zero is an error, so it becomes 5."""

    def inputs(rng, dtype):
        x, y = specials(2)(rng, dtype)
        return [x, y if dtype in FLOATS else np.where(y == 0, 5, y).astype(dtype)]

    return elementwise(name, function, NUMBERS, "relative", POSITIVE, numpy)._replace(inputs=inputs)


def real(name, domain=(-3, 3)):
    return elementwise(name, lambda lib, x: getattr(x, name)(), SOME, "relative", domain)


def moving(name, function, inputs, dtypes=("float32", "int64", "uint8"), numpy=None):
    """An operation that only moves elements."""
    return Operation(name, function, inputs, dtypes, inputs, numpy, "none")


def summing(name, function, inputs, dtypes=SOME):
    return Operation(name, function, inputs, dtypes, inputs)


def along_each_axis(method):
    def function(lib, x):
        reduce = getattr(x, method)
        return [reduce(dim) for dim in range(x.ndim)]

    return function


def written(write):
    """The function that returns a copy of its first tensor after `write` has changed it."""

    def function(lib, x, *others):
        x = x.clone()
        write(x, *others)
        return x

    return function


def _integer_power(base, exponent):
    def one(b, e):
        return pow(b, e, 2**64) if e >= 0 else pow(b, e % 2, 2**64) * (abs(b) == 1)

    powers = map(one, base.tolist(), exponent.tolist())
    return np.array(list(powers), np.uint64).astype(base.dtype)


def _assign_slices(x, y):
    x[1:4, ::2] = y
    x[0] = 7


def _assign_rows(x, rows, indices):
    x[indices] = rows


def _write_through_views(x, y):
    x.T[::2, 1:4].mul_(y.T)
    x.reshape(-1)[3:40].add_(1)


def _assign_last_wins(x, rows, indices):
    x = x.copy()
    for index, row in zip(indices, rows, strict=True):
        x[index] = row
    return x


def _distinct_rows(rng, dtype):
    return [*shaped((7, 19), (4, 19))(rng, dtype), rng.permutation(7)[:4]]


POSITIVE = (0.3, 3)
CUBE = shaped((5, 3, 37))
MATRIX = shaped((9, 37))

ELEMENTWISE = [
    elementwise("negate", lambda lib, x: -x, NUMBERS),
    elementwise("abs", lambda lib, x: x.abs(), NUMBERS),
    elementwise("floor", lambda lib, x: (x.floor(), x.ceil()), SOME),
    elementwise("sign", lambda lib, x: x.sign(), ALL, "relative", None),
    elementwise("relu", lambda lib, x: x.relu(), NUMBERS, "relative"),
    elementwise("clamp", lambda lib, x: (x.clamp(-1, 2), x.clamp(max=0.5)), SOME),
    elementwise("classify", lambda lib, x: (x.isnan(), x.isfinite()), ALL, domain=None),
    elementwise("clone", lambda lib, x: x.clone(), ALL),
    *(real(name) for name in ("exp", "expm1", "tanh", "sigmoid", "erf", "sin", "cos")),
    *(real(name, POSITIVE) for name in ("sqrt", "rsqrt", "log", "log1p")),
    elementwise("add", lambda lib, x, y: x + y, ALL),
    elementwise("subtract", lambda lib, x, y: x - y, NUMBERS),
    elementwise("multiply", lambda lib, x, y: x * y, ALL),
    elementwise("divide", lambda lib, x, y: x / y, ALL, "relative", POSITIVE),
    division("floor_divide", lambda lib, x, y: x // y, np.floor_divide),
    division("remainder", lambda lib, x, y: x % y, np.remainder),
    elementwise("power", lambda lib, x, y: x**y, FLOATS, "relative", POSITIVE),
    elementwise("integer power", lambda lib, x, y: x**y, INTEGERS, "none", None, _integer_power),
    elementwise(
        "common powers",
        lambda lib, x: (x**2, x**3, x**0.5, x**-0.5, x**0, x**1.5, 2**x),
        FLOATS,
        "relative",
        POSITIVE,
    ),
    elementwise("numbers", lambda lib, x: (2 - x, x * 0.5, 3 / x, x + True), SOME, "relative"),
    # Simplifying these to 0, 0 and 1 would lose their NaNs.
    elementwise("identities", lambda lib, x: (x * 0, x - x, x / x), FLOATS, "relative", None),
    elementwise("extremes", lambda lib, x, y: (x.maximum(y), x.minimum(y)), ALL, "relative"),
    elementwise(
        "compare",
        lambda lib, x, y: (x < y, x <= y, x > y, x >= y, x == y, x != y),
        ALL,
        domain=None,
    ),
    elementwise("bitwise", lambda lib, x, y: (x & y, x | y, x ^ y, ~x), EXACT, domain=None),
    elementwise("where", lambda lib, x, y: lib.where(x > y, x, y), ALL),
    elementwise("masked_fill", lambda lib, x, y: x.masked_fill(y > 0, 1), ALL, domain=None),
    elementwise("to bool and float", lambda lib, x: (x.bool(), x.double()), ALL),
    elementwise("to float32", lambda lib, x: x.float(), ALL, domain=None),
    elementwise(
        "between integers", lambda lib, x: (x.to(lib.uint8), x.int(), x.long()), EXACT, domain=None
    ),
    Operation(
        "truncate",
        lambda lib, x: (x.abs().to(lib.uint8), x.int(), x.long()),
        within(-200, 200, (79,)),
        FLOATS,
    ),
    summing(
        "broadcast", lambda lib, x, y, z, w: x * y + z * w, shaped((5, 1, 37), (3, 1), (37,), ())
    ),
]

VIEWS = [
    moving("reshape", lambda lib, x: (x.reshape(-1, 5), x.T.flatten()), shaped((15, 37))),
    moving("permute", lambda lib, x: (x.permute(2, 0, 1), x.transpose(0, 1)), CUBE, ALL),
    moving("expand", lambda lib, x: x.expand(2, 5, 3, 37), shaped((5, 1, 37))),
    moving("repeat", lambda lib, x: x.repeat(2, 1, 3), shaped((3, 19))),
    moving("slice", lambda lib, x: (x[1:, None, ::3], x[-2], x[:, 5:30], x[4:4]), MATRIX),
    moving("chunk", lambda lib, x: (*x.chunk(4, 1), *x.split([2, 7])), MATRIX),
    moving("flip", lambda lib, x: (x.flip([1]), x.flip([0, 1])), MATRIX),
    moving(
        "negative step",
        lambda lib, x: x[::-2, 30:2:-3],
        MATRIX,
        numpy=lambda x: x[::-2, 30:2:-3],
    ),
    moving(
        "cat",
        lambda lib, x, y, z: (lib.cat([x, y, z, x], 1), lib.stack([x, x], 1), lib.cat([z, z])),
        shaped((3, 19), (3, 0), (3, 1)),
        ALL,
    ),
    moving("assign slices", written(_assign_slices), shaped((5, 37), (3, 19)), ALL),
    summing("write through views", written(_write_through_views), shaped((5, 37), (3, 19))),
    Operation("detach", lambda lib, x: x.detach() * x, MATRIX),
    summing("arange", lambda lib, x: x * lib.arange(37) + lib.arange(3, 40, dtype=x.dtype), MATRIX),
    summing("literal", lambda lib, x: x * lib.tensor([[2], [-3], [5]]), CUBE),
]

INDEXED = [
    moving("rows", lambda lib, x, i: x[i], indexed((7, 19), bound=7, indices=(3, 6), low=-7), ALL),
    moving("columns", lambda lib, x, i: x[:, i], indexed((5, 7), bound=7, indices=21, low=-7)),
    moving(
        "two indices", lambda lib, x, i: x[i, :, i.T], indexed((4, 3, 5), bound=4, indices=(6, 6))
    ),
    moving("gather", lambda lib, x, i: x.gather(1, i), indexed((5, 7), bound=7, indices=(4, 19))),
    moving("assign rows", written(_assign_rows), _distinct_rows, ALL),
    Operation(
        "assign repeated rows",
        written(_assign_rows),
        indexed((7, 19), (40, 19), bound=7, indices=40),
        numpy=_assign_last_wins,
    ),
    Operation("sort", lambda lib, x: x.sort(dim=1), tied, ALL, MATRIX, lambda x: _sorted(x, 1)),
    moving("topk", lambda lib, x: (x.topk(3, 0), x.topk(5, largest=False)), MATRIX, FLOATS),
]

REDUCTIONS = [
    summing("sum", lambda lib, x: (x.sum(), x.sum((0, 2), True), x.sum(1), x.sum(2)), CUBE, ALL),
    summing("long sum", along_each_axis("sum"), shaped((1031, 67)), FLOATS),
    summing("empty sum", along_each_axis("sum"), shaped((0, 19))),
    Operation("special sum", along_each_axis("sum"), tied, FLOATS),
    summing("prod", along_each_axis("prod"), shaped((3, 19)), NUMBERS),
    summing("mean", lambda lib, x: (x.mean(), x.mean(0), x.mean(-1, True)), CUBE, FLOATS),
    summing("variance", lambda lib, x: (x.var(), x.std(0), x.var(1, correction=0)), MATRIX, FLOATS),
    summing("norm", lambda lib, x: (x.norm(), x.norm(1, 0), x.norm(INF, 1)), MATRIX, FLOATS),
    *(
        Operation(name, along_each_axis(name), tied, dtypes, MATRIX)
        for name, dtypes in [("amax", ALL), ("amin", ALL), ("max", SOME), ("min", SOME)]
    ),
    Operation("argmax", lambda lib, x: (x.argmax(), x.argmax(1), x.argmin(0, True)), tied),
    Operation("any and all", lambda lib, x: (x.any(), x.any(0), x.all(1)), tied, (*SOME, "bool")),
    *(
        Operation(name, along_each_axis(name), tied, FLOATS, MATRIX)
        for name in ("softmax", "log_softmax", "logsumexp")
    ),
]

PRODUCTS = [
    summing(name, lambda lib, x, y: x @ y, shaped(*shapes), dtypes)
    for name, shapes, dtypes in [
        ("matmul", [(13, 29), (29, 83)], NUMBERS),
        ("matmul in whole tiles", [(48, 64), (64, 128)], FLOATS),
        ("deep matmul", [(7, 1100), (1100, 19)], FLOATS),
        ("outer product", [(9, 1), (1, 37)], FLOATS),
        ("matmul without depth", [(3, 0), (0, 5)], FLOATS),
        ("matmul without rows", [(0, 3), (3, 5)], FLOATS),
        ("dot product", [(37,), (37,)], SOME),
        ("matrix by vector", [(5, 9, 37), (37,)], FLOATS),
        ("vector by matrices", [(9,), (2, 9, 37)], FLOATS),
        ("batched matmul", [(2, 1, 7, 5), (3, 5, 19)], SOME),
    ]
] + [
    summing("transposed matmul", lambda lib, x, y: x.T @ y.T, shaped((29, 13), (35, 29)), FLOATS),
    summing("strided matmul", lambda lib, x: x[::2, 1:19:2] @ x[:, ::3], MATRIX, FLOATS),
]


def sliding(name, shapes, **options):
    def function(lib, *inputs):
        return getattr(lib.nn.functional, name)(*inputs, **options)

    return summing(name, function, shaped(*shapes), FLOATS)


def _convolution_gradients(lib, x, weight, grad):
    """The adjoints as results, so that their own gradients are checked."""
    with lib.enable_grad():
        leaves = [
            each if each.requires_grad else each.clone().requires_grad_() for each in (x, weight)
        ]
        y = lib.nn.functional.max_pool2d(lib.nn.functional.conv2d(*leaves, stride=2), 2, 1)
        return lib.autograd.grad(y, leaves, grad, create_graph=x.requires_grad)


IMAGES = (2, 4, 7, 9)
WINDOWS = [
    sliding("conv2d", [IMAGES, (6, 2, 3, 2)], stride=(2, 1), padding=1, dilation=(1, 2), groups=2),
    sliding("conv_transpose2d", [IMAGES, (4, 3, 2, 3)], stride=2, padding=1, output_padding=1),
    sliding("max_pool2d", [IMAGES], kernel_size=3, stride=2, padding=1, ceil_mode=True),
    sliding("adaptive_avg_pool2d", [IMAGES], output_size=(3, 4)),
    summing("adjoints", _convolution_gradients, shaped(IMAGES, (5, 4, 3, 3), (2, 5, 2, 3)), FLOATS),
]


def _sorted(x, axis):
    return np.sort(x, axis), np.argsort(x, axis, kind="stable")


OPERATIONS = ELEMENTWISE + VIEWS + INDEXED + REDUCTIONS + PRODUCTS + WINDOWS
