"""Functions that are composed of primitives, against PyTorch's own."""

import numpy as np
import pytest
from helpers import assert_close, assert_same, examples

import sampan as sp
from sampan.nn import functional as F

TINY_TO_HUGE = np.geomspace(1e-18, 1e18, 73)
UNIT = np.concatenate([np.geomspace(1e-18, 0.5, 30), 1 - np.geomspace(1e-6, 0.5, 30)])
ELEMENTARY = {
    "tan": np.geomspace(1e-18, 100, 60),
    "asin": UNIT,
    "acos": UNIT,
    "atanh": UNIT,
    "atan": TINY_TO_HUGE,
    "asinh": TINY_TO_HUGE,
    "acosh": 1 + np.geomspace(1e-6, 1e18, 60),
    "sinh": np.geomspace(1e-18, 89, 60),
    "cosh": np.geomspace(1e-18, 89, 60),
    "reciprocal": TINY_TO_HUGE,
}
EDGES = [0.0, 1.0, -1.0, 3e38, -3e38, np.inf, -np.inf, np.nan]


def random(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def with_gradients(library, function, arrays, mode=lambda function: function):
    def run(*inputs):
        y = function(*inputs)
        weights = (library.arange(y.numel()) % 7 + 1).reshape(y.shape)
        return y, library.autograd.grad((y * weights).sum(), inputs)

    return mode(run)(*(library.tensor(array).requires_grad_() for array in arrays))


@pytest.mark.parametrize("name", ELEMENTARY)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float64", 1e-14)])
def test_elementary_functions_keep_their_digits(name, dtype, tolerance, torch):
    x = np.concatenate([ELEMENTARY[name], -ELEMENTARY[name], EDGES]).astype(dtype)
    expected = getattr(torch, name)(torch.tensor(x).double()).to(getattr(torch, dtype))
    assert_close(getattr(sp, name)(sp.tensor(x)), expected, tolerance, scale=0)


@pytest.mark.parametrize("name", ELEMENTARY)
def test_elementary_functions_have_two_derivatives(name, torch):
    x = np.linspace(1.1, 9, 9) if name == "acosh" else np.linspace(-0.9, 0.9, 9)

    def slope(library):
        function = getattr(library, name)
        return lambda x: library.autograd.grad(function(x).sum(), [x], create_graph=True)[0]

    x = x + 2 if name == "reciprocal" else x
    assert_close(with_gradients(sp, slope(sp), [x]), with_gradients(torch, slope(torch), [x]))


def test_compiled_elementary_functions_keep_their_digits(torch):
    x = np.concatenate([UNIT, -UNIT]).astype("float32")
    names = [name for name in ELEMENTARY if name != "acosh"]
    results = sp.compile(lambda x: [getattr(sp, name)(x) for name in names])(sp.tensor(x))
    expected = [getattr(torch, name)(torch.tensor(x).double()).float() for name in names]
    assert_close(results, expected, 1e-6, scale=0)


@pytest.mark.parametrize("name", ["round", "trunc", "isinf"])
def test_rounding(name, mode, torch):
    x = np.array([*np.arange(-3, 3, 0.25), 0.49999997, -0.49999997, 8388609, *EDGES], "float32")
    assert_same(mode(getattr(sp, name))(sp.tensor(x)), getattr(torch, name)(torch.tensor(x)))


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_fmod_takes_the_sign_of_the_dividend(dtype):
    a = np.array([-(2**31), -7, -6, 0, 6, 7], dtype)[:, None]
    b = np.array([-3, 3, 2**30], dtype)
    assert_close(sp.fmod(sp.tensor(a), sp.tensor(b)), np.fmod(a, b), scale=0)


def functional(name, *args, **kwargs):
    return lambda library, x: getattr(library.nn.functional, name)(x, *args, **kwargs)


CASES = {
    "cumsum": (lambda library, x: library.cumsum(x, -2), (2, 9, 3)),
    "cumsum of a number": (lambda library, x: x.cumsum(0), ()),
    "cumsum of nothing": (lambda library, x: x.cumsum(1), (2, 0)),
    "cumprod with zeros": (lambda library, x: library.cumprod(x.relu(), 1), (6, 5)),
    "tril": (lambda library, x: library.tril(x, -1), (2, 4, 3)),
    "triu": (lambda library, x: x.triu(), (3, 5)),
    "fmod": (lambda library, a, b: a.fmod(b), (4, 3), (3,)),
    "celu": (functional("celu", 0.5), (20,)),
    "mish": (functional("mish"), (20,)),
    "hardswish": (lambda library, x: library.nn.functional.hardswish(x * 4), (20,)),
    "normalize": (functional("normalize", 1), (3, 4, 2)),
    "rms_norm": (lambda library, x, w: library.nn.functional.rms_norm(x, [4], w), (3, 4), (4,)),
    "group_norm": (
        lambda library, x, *rest: library.nn.functional.group_norm(x, 2, *rest),
        *[(2, 6, 3, 2), (6,), (6,)],
    ),
}
EQUATIONS = {
    "bij,bjk->bik": [(2, 3, 4), (2, 4, 5)],
    "ij,jk,kl": [(2, 3), (3, 4), (4, 2)],
    "Ba,aA": [(2, 3), (3, 4)],
    "...ii->...i": [(2, 3, 3)],
    "iji,i->": [(3, 2, 3), (3,)],
    "i, j -> ji": [(2,), (3,)],
    "...qd,...kd->...qk": [(2, 1, 3, 4), (5, 2, 4)],
    "a...b,b->a": [(2, 3, 1), (4,)],
    ",i,i,i": [(), (3,), (3,), (3,)],
}
for text, shapes in EQUATIONS.items():
    CASES[text] = (lambda library, *xs, text=text: library.einsum(text, *xs), *shapes)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.on_numpy
def test_values_and_gradients(name, mode, torch):
    function, *shapes = CASES[name]
    arrays = [random(*shape) for shape in shapes]
    expected = with_gradients(torch, lambda *xs: function(torch, *xs), arrays)
    assert_close(with_gradients(sp, lambda *xs: function(sp, *xs), arrays, mode), expected)


@pytest.mark.parametrize("seed", range(examples(40)))
def test_interpolate(seed, torch):
    rng = np.random.default_rng(seed)
    axes = int(rng.choice([1, 2, 2, 3]))
    smooth = [["linear"], ["bilinear", "bicubic"], ["trilinear"]][axes - 1]
    options = {"mode": str(rng.choice(["nearest", "nearest-exact", *smooth, *smooth]))}
    if options["mode"] in smooth:
        options[str(rng.choice(["align_corners", "antialias"][: 1 + (axes == 2)]))] = seed % 3 > 0
    if rng.random() < 0.5:
        options["size"] = rng.integers(2, 12, axes).tolist()
    else:
        options["scale_factor"] = rng.choice([0.5, 0.73, 1.5, 2, 3], axes).tolist()
    function, x = functional("interpolate", **options), random(2, 2, *rng.integers(3, 9, axes))
    expected = with_gradients(torch, lambda x: function(torch, x), [x])
    assert_close(with_gradients(sp, lambda x: function(sp, x), [x]), expected)


@pytest.mark.on_numpy
def test_one_trace_serves_every_length():
    def function(x):
        longer = F.interpolate(F.group_norm(x, 2).cumsum(2), scale_factor=1.5, mode="linear")
        return sp.einsum("bct,bcs->bts", longer, x).tril()

    compiled = sp.compile(function)
    inputs = [sp.tensor(random(n, 4, length)) for n, length in [(2, 5), (3, 8), (5, 13), (4, 7)]]
    results = [compiled(x) for x in inputs]
    assert compiled.traces == 2
    assert_close(results, [function(x) for x in inputs])


def test_running_sums_of_booleans_are_counts(mode):
    counts = mode(sp.cumsum)(sp.tensor([True, False, True]), 0)
    assert_same(counts, np.array([1, 1, 2]))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: sp.einsum("ij,jk", x), "names 2 operands, not 1"),
        (lambda x: sp.einsum("ij", x), "does not fit an operand of 3 dimensions"),
        (lambda x: sp.einsum("i1k", x), "must be letters"),
        (lambda x: sp.einsum("ijk->il", x), "must use letters of the operands"),
        (lambda x: sp.einsum("iik", x), "i names two sizes"),
        (lambda x: sp.einsum("ijk,jik", x, x), "einsum: j: shapes"),
        (lambda x: x[0, 0].tril(), "not that of a matrix"),
        (lambda x: F.group_norm(x, 2), "that 2 groups divide"),
        (lambda x: F.interpolate(x), "either size or scale_factor"),
        (lambda x: F.interpolate(x, [2, 2]), "each of the last 1 dimensions"),
        (lambda x: F.interpolate(x, 2, mode="bilinear"), "one of nearest, nearest-exact, linear"),
        (lambda x: F.interpolate(x, 2, align_corners=True), "takes neither"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake(sp.ones(2, 3, 4))
