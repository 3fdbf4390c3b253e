"""Each function and method that PyTorch has too, on generated arguments: its result, or a refusal.

A result is its values, dtype and shape, whether it is contiguous, whether it shares the memory of
an argument, and its gradients.
"""

import math
import operator
import random
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import sweep
from helpers import assert_close, examples

import sampan as sp

FLOATS = ["float16", "bfloat16", "float32", "float64"]
DTYPES = ["bool", "uint8", "int32", "int64", *FLOATS]
TIED = [0.0, 1, -1, 2]
SPECIAL = [0.0, -0.0, 1, -1, 0.25, -2.5, 1e-4, 3, -10, 25, math.inf, -math.inf, math.nan]
REFUSALS = (TypeError, ValueError, IndexError, RuntimeError, ArithmeticError)


class Given(NamedTuple):
    """A tensor for either library, which lies in memory with its axes in `order`."""

    values: np.ndarray
    dtype: str
    order: list


class Named(str):
    """A dtype for either library."""


class Draw:
    """Makes the arguments of one call. Most suit `x`, the first of them."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.values = self.one("ordinary", "ordinary", "tied", "special")
        self.dtype = self.one(*DTYPES, "float32", "float32", "float64")
        self.shape = self.sizes(self.one(0, 1, 1, 2, 2, 2, 3, 3, 4))
        self.rank = len(self.shape)
        self.x = self.tensor()

    def one(self, *options):
        return self.rng.choice(options)

    def sizes(self, rank):
        return tuple(self.rng.choices([0, *[1, 2, 3, 4] * 4], k=rank))

    def tensor(self, shape=None, dtype=None, between=None):
        shape, dtype = self.shape if shape is None else shape, dtype or self.dtype
        rng = np.random.default_rng(self.rng.getrandbits(32))
        if between or dtype not in FLOATS:
            low, high = between or {"bool": (0, 2)}.get(dtype, (-9, 10))
            values = rng.integers(low, max(high, 1), shape)
            if "uint8" in (dtype, self.dtype):  # small, or close to wrapping round
                values %= 256
        elif self.values == "ordinary":
            values = rng.normal(0, 2, shape)
        else:
            values = rng.choice(SPECIAL if self.values == "special" else TIED, shape)
        axes = list(range(len(shape)))
        return Given(np.asarray(values), dtype, self.one(axes, self.rng.sample(axes, len(axes))))

    def narrower(self):
        """A shape that broadcasts to that of `x`."""
        return tuple(self.one(n, n, 1) for n in self.shape[self.rng.randint(0, self.rank) :])

    def other(self):
        return self.tensor(self.narrower(), self.one(self.dtype, self.one(*DTYPES)))

    def number(self):
        """A byte gets no negative one, which PyTorch would wrap round even to compare it."""
        signed = [] if self.dtype == "uint8" else [-1, -2]
        return self.one(0, 1, 2, 3, 0.5, -0.5, 0.1, 2.0, True, np.float64(2), np.int32(3), *signed)

    def operand(self):
        return self.one(self.other(), self.other(), self.number())

    def mask(self):
        return self.tensor(self.narrower(), "bool")

    def flag(self):
        return self.one(False, True)

    def type(self):
        return Named(self.one(*DTYPES))

    def wider_type(self):
        """One to which conversion is defined for all the values of `x`."""
        return Named(self.one("bool", *FLOATS) if self.dtype in FLOATS else self.one(*DTYPES))

    def dim(self, extra=0):
        return self.rng.randrange(-max(self.rank + extra, 1), max(self.rank + extra, 1))

    def dims(self):
        return tuple(self.rng.sample(range(self.rank), self.rng.randint(0, self.rank)))

    def size_at(self, dim):
        return self.shape[dim] if self.rank else 1

    def reshaped(self):
        return self.one((-1,), self.shape[::-1], (*self.shape[:1], -1), (1, *self.shape))

    def along(self, *, repeats):
        """A dimension, and an index for `gather` or `scatter`."""
        dim = self.dim()
        shape = tuple(self.rng.randint(min(n, 1), n) for n in self.shape)
        if self.rank and not repeats:
            shape = tuple(min(n, 1) if k == dim % self.rank else n for k, n in enumerate(shape))
        return dim, self.tensor(shape, "int64", between=(0, self.size_at(dim)))

    def factors(self, left, right):
        """Tensors with a size for each letter."""
        sizes = dict(zip("bijk", self.sizes(4), strict=True))
        return [self.tensor(tuple(sizes[n] for n in letters)) for letters in (left, right)]

    def einsum(self):
        equation = self.one(
            *("ij->ji", "ii->i", "ii", "ij->", "ij,jk", "bij,bjk->bik", "i,j", "ij,ij->i"),
            *("ij,jk,kb->ib", "...j,jk->...k", "ij,k->k", "bii->b"),
        )
        sizes = dict(zip("bijk", self.sizes(4), strict=True))
        terms = equation.partition("->")[0].replace("...", "bi").split(",")
        return equation, *(self.tensor(tuple(sizes[n] for n in term)) for term in terms)

    def data(self):
        """What `tensor` takes: numbers, NumPy's scalars and arrays, and lists that mix them."""

        def item():
            kind = self.one(bool, int, float, np.bool_, np.uint8, np.int32, np.int64, np.float16)
            return self.one(kind, kind, np.float32, np.float64)(self.one(0, 1, 100.1))

        return self.one(
            *(item(), [item(), item()], [[item()], [item()]], (item(),), [], [[]], range(3)),
            *([np.array([item()]), np.array([item()])], [2**62 + 1], [2**63, 1], [1e300, 1]),
            *(np.array(item()), np.arange(6.0).reshape(2, 3).T, [None], ["1"], [[1], [1, 2]]),
            [self.tensor((), "float64"), 1.5],
        )


def maybe(d, **options):
    """Some of the keyword arguments."""
    return {name: value for name, value in options.items() if d.flag()}


def either(*signatures):
    return lambda d: d.one(*signatures)(d)


def alone(d):
    return (d.x,)


def reduction(**extras):
    def arguments(d):
        options = {name: make(d) for name, make in extras.items()}
        where = {"dim": d.one(d.dim(), d.dims(), list(d.dims()), None), "keepdim": d.flag()}
        return d.x, d.one({}, where, where) | maybe(d, **options)

    return arguments


def along_one(d):
    return d.x, d.dim(), d.flag()


def bounds(d):
    """Two tensors are never equal, since PyTorch then gives neither of them a gradient."""
    low, high = (d.one(None, d.number(), d.other()) for _ in range(2))
    return d.x, low, None if isinstance(low, Given) and d.values == "tied" else high


def interpolation(d):
    """With a tensor of weights, what is NaN in one library may be infinite in the other."""
    weight = d.number() if d.values == "special" else d.one(d.number(), d.tensor())
    return d.x, d.tensor(d.narrower()), weight


def without_ties(d):
    values = np.array(d.rng.sample(range(256), d.x.values.size)).reshape(d.shape)
    return d.x._replace(values=values, dtype=d.one(*DTYPES[1:]))


# The names, and how to draw their arguments. A dict at the end holds those that go by keyword.
CALLS = {
    "abs acos acosh asin asinh atan atanh ceil cos cosh erf exp expm1 floor log log10 log1p log2 "
    "neg reciprocal relu round rsqrt sigmoid sign sin sinh sqrt square tan tanh trunc exp_ sqrt_ "
    "isfinite isinf isnan logical_not __neg__ __pos__ __abs__ __invert__ zero_ nonzero": alone,
    "clone contiguous detach data cpu T mT t bfloat16 bool double float half zeros_like "
    "ones_like is_contiguous is_floating_point is_tensor is_leaf is_cuda requires_grad shape ndim "
    "dim numel nelement item tolist __len__ __bool__ __float__ __int__ __index__": alone,
    "int long": lambda d: (d.tensor(between=(0, 100)),),
    "mul eq ne lt le gt ge fmod pow maximum minimum logical_and logical_or mul_ div_ pow_ __add__ "
    "__sub__ __mul__ __truediv__ __floordiv__ __mod__ __pow__ __and__ __or__ __xor__ __lt__ "
    "__le__ __gt__ __ge__ __eq__ __ne__ __iadd__ __isub__ __imul__ __itruediv__ __ifloordiv__ "
    "__imod__ __ipow__ __iand__ __ior__ __ixor__ clamp_min clamp_max": lambda d: (d.x, d.operand()),
    "__radd__ __rsub__ __rmul__ __rtruediv__ __rfloordiv__ __rmod__ __rpow__ __rand__ __ror__ "
    "__rxor__": lambda d: (d.x, d.one(1, 2, 3, 0.5, True)),
    "add sub add_ sub_": lambda d: (d.x, d.operand(), maybe(d, alpha=d.number())),
    "div": lambda d: (d.x, d.operand(), {"rounding_mode": d.one(None, "floor", "trunc")}),
    "lerp lerp_": interpolation,
    "clamp clip clamp_": bounds,
    "nan_to_num": lambda d: (d.x, maybe(d, nan=d.one(2.0, None), posinf=3, neginf=-4.0)),
    "where": lambda d: (d.mask(), d.one(d.x, d.number()), d.operand()),
    "masked_fill masked_fill_": lambda d: (d.x, d.mask(), d.one(d.number(), d.tensor(()))),
    "fill_": lambda d: (d.x, d.one(d.number(), d.tensor(()))),
    "copy_": lambda d: (d.tensor(dtype=d.wider_type()), d.tensor(d.narrower())),
    "to type": lambda d: (d.x, d.wider_type()),
    "type_as": lambda d: (d.x, d.tensor((), d.wider_type())),
    "equal allclose": lambda d: (d.x, d.one(d.x, d.tensor(), d.other())),
    "sum mean": reduction(dtype=Draw.wider_type),
    "amax amin any all logsumexp": reduction(),
    "var std": lambda d: (  # with no dimensions listed, PyTorch's gradient is wrong
        d.x,
        d.one(None, d.dim(), d.dims() or None),
        d.one({"unbiased": d.flag()}, {"correction": d.one(0, 2)}) | maybe(d, keepdim=True),
    ),
    "norm": reduction(p=lambda d: d.one(1, 2, 3, 0.5, math.inf, -math.inf, 0, "fro")),
    "prod argmax argmin": either(alone, along_one),
    "max min": either(alone, along_one, lambda d: (d.x, d.other())),
    "softmax log_softmax": lambda d: (
        d.tensor(dtype=d.one(*FLOATS)),
        d.dim(),
        maybe(d, dtype=Named(d.one(*FLOATS))),
    ),
    "cumsum cumprod unbind size": lambda d: (d.x, d.dim()),
    "sort argsort": lambda d: (d.x, maybe(d, dim=d.dim(), descending=d.flag())),
    "topk": lambda d: (without_ties(d), d.one(0, 1, 2), maybe(d, dim=d.dim(), largest=d.flag())),
    "tril triu": lambda d: (d.x, d.one(0, 1, -1, 5)),
    "reshape view": lambda d: (d.x, d.reshaped()),
    "reshape_as view_as": lambda d: (d.x, d.tensor(d.shape[::-1])),
    "flatten transpose": lambda d: (d.x, d.dim(), d.dim()),
    "unflatten": lambda d: (d.x, d.dim(), d.one((1, -1), (2, -1), (-1, 1))),
    "squeeze": either(alone, lambda d: (d.x, d.one(d.dim(), d.dims()))),
    "unsqueeze": lambda d: (d.x, d.dim(1)),
    "permute": lambda d: (d.x, d.tensor().order),
    "expand": lambda d: (d.tensor(d.narrower()), tuple(d.one(n, n, -1) for n in d.shape)),
    "expand_as": lambda d: (d.tensor(d.narrower()), d.x),
    "repeat": lambda d: (d.x, d.sizes(d.rank + d.one(0, 1))),
    "repeat_interleave": lambda d: (
        d.x,
        d.one(0, 2, d.tensor(d.one((), (1,), d.shape[:1]), "int64", between=(0, 3))),
        d.one(None, 0, d.dim()),
    ),
    "narrow": lambda d: (d.x, d.dim(), d.one(0, 1, -1, -2), d.one(0, 1, 2)),
    "split": lambda d: (d.x, d.one(1, 2, 5, [1, 1], [0, 2, 1]), d.dim()),
    "chunk": lambda d: (d.x, d.one(1, 2, 3), d.dim()),
    "flip": lambda d: (d.x, d.dims()),
    "roll": either(lambda d: (d.x, d.one(1, -5)), lambda d: (d.x, d.one(0, 1, -5), d.dim())),
    "cat concat stack": lambda d: (
        [d.x, d.tensor(d.one(d.shape, d.shape, (0,)), d.one(d.dtype, *DTYPES))],
        d.dim(),
    ),
    "meshgrid": lambda d: (*d.factors("i", "j"), {"indexing": d.one("ij", "xy")}),
    "index_select": lambda d: (
        d.x,
        dim := d.dim(),
        d.tensor(d.one((), (0,), (3,)), d.one("int32", "int64"), between=(0, d.size_at(dim))),
    ),
    "gather": lambda d: (d.x, *d.along(repeats=True)),
    "scatter scatter_": lambda d: (d.x, *d.along(repeats=False), d.one(d.tensor(), d.number())),
    "scatter_add scatter_add_": lambda d: (d.x, *d.along(repeats=True), d.tensor()),
    "matmul __matmul__": lambda d: d.factors(d.one("j", "ij", "bij"), d.one("j", "jk", "bjk")),
    "mm": lambda d: d.factors("ij", "jk"),
    "bmm": lambda d: d.factors("bij", "bjk"),
    "dot": lambda d: d.factors("i", "i"),
    "outer": lambda d: d.factors("i", "j"),
    "einsum": Draw.einsum,
    "frac deg2rad exp2 sinc logit lgamma erfc erfinv signbit isposinf ravel diag_embed "
    "diag diagonal trace msort abs_ neg_ floor_ sigmoid_ tanh_ relu_ log1p_ round_": alone,
    "remainder floor_divide true_divide copysign xlogy remainder_ fmod_ eq_": lambda d: (
        d.x,
        d.operand(),
    ),
    "atan2 hypot logaddexp fmax fmin logical_xor bitwise_and": lambda d: (d.x, d.other()),
    "isclose": lambda d: (d.x, d.tensor(d.narrower())),
    "addcmul addcdiv addcmul_": either(  # in PyTorch's gradient, `value` times a byte wraps round
        lambda d: (d.x, d.other(), d.other()),
        lambda d: (d.x, d.tensor(), d.tensor(), {"value": d.one(2, 0.5)}),
    ),
    "nansum nanmean": reduction(),
    "cummax cummin logcumsumexp count_nonzero cumsum_": lambda d: (d.x, d.dim()),
    "median mode": lambda d: (without_ties(d), d.dim(), d.flag()),
    "kthvalue": lambda d: (without_ties(d), d.one(1, 2), d.dim(), d.flag()),
    "movedim swapaxes": lambda d: (d.x, d.dim(), d.dim()),
    "tile": lambda d: (d.x, d.sizes(d.one(1, 3))),
    "masked_select": lambda d: (d.x, d.mask()),
    "tensor as_tensor": lambda d: (d.data(), maybe(d, dtype=Named(d.one("bool", *FLOATS)))),
    "new_tensor": lambda d: (d.tensor(dtype=d.one(*FLOATS)), d.data()),
    "zeros ones": lambda d: (d.shape, maybe(d, dtype=d.type())),
    "new_zeros new_ones": lambda d: (d.x, d.sizes(2), maybe(d, dtype=d.type())),
    "full": lambda d: (d.shape, d.number(), maybe(d, dtype=d.type())),
    "full_like": lambda d: (d.x, d.number(), maybe(d, dtype=d.type())),
    "new_full": lambda d: (d.x, d.sizes(2), d.number(), maybe(d, dtype=d.type())),
    "eye": lambda d: (*d.sizes(d.one(1, 2)), maybe(d, dtype=d.type())),
    "arange": lambda d: (*(d.number() for _ in range(d.one(1, 2, 3))), maybe(d, dtype=d.type())),
    "linspace": lambda d: (
        d.number(),
        d.number(),
        d.one(0, 1, 2, 7),
        maybe(d, dtype=Named(d.dtype)),
    ),
}
SIGNATURES = {name: draw for names, draw in CALLS.items() for name in names.split()}

# The shared names that have no result to compare, by where they are tested
ELSEWHERE = {
    "test_random, test_idioms": "bernoulli bernoulli_ multinomial normal normal_ uniform_ rand "
    "rand_like randint randint_like randn randn_like randperm manual_seed get_rng_state "
    "set_rng_state empty empty_like",
    "test_composed": "exponential_ log_normal_ random_ initial_seed set_printoptions "
    "set_default_dtype pin_memory",
    "test_autograd": "backward grad requires_grad_ no_grad enable_grad inference_mode "
    "set_grad_enabled is_grad_enabled",
    "test_aliasing, test_tensor": "from_numpy from_dlpack numpy __getitem__ __setitem__ __iter__ "
    "__array__ __dlpack__ __dlpack_device__ __deepcopy__ __reduce__ __format__ __repr__ __hash__ "
    "__init__",
    "the backends": "compile cuda device get_num_threads set_num_threads "
    "set_float32_matmul_precision",
    "test_hooks": "register_hook register_post_accumulate_grad_hook retain_grad retains_grad "
    "grad_fn is_autocast_enabled get_autocast_dtype",
    "the formats": "load save",
}


def test_every_shared_name_is_swept(torch):
    functions = {name for name in sp.__all__ if callable(getattr(sp, name))}
    functions -= {name for name in functions if isinstance(getattr(sp, name), type)}
    own = {name for kind in sp.Tensor.__mro__[:-1] for name in vars(kind)}
    methods = {
        name for name in own if not name.startswith("_") or callable(getattr(sp.Tensor, name))
    }
    shared = functions & set(dir(torch)) | methods & set(dir(torch.Tensor))
    shared = {name for name in shared if name.startswith("__") or not name.startswith("_")}
    tables = " ".join(x.read_text() for x in Path(sweep.__file__).parent.glob("*_cases.py"))
    swept = {*SIGNATURES, *" ".join(ELSEWHERE.values()).split(), *re.findall(r"\.(\w+)", tables)}
    same = {getattr(x, name, None) for x in (sp, sp.Tensor) for name in swept & shared}
    # Other names and in-place forms come from tables, of which the sweep tries a sample.
    left = {x.removesuffix("_") for x in shared - swept} - swept
    assert {x for x in left if (getattr(sp.Tensor, x, None) or getattr(sp, x)) not in same} == set()


def made(library, argument, leaves):
    if isinstance(argument, Given):
        values, dtype, order = argument
        stored = library.tensor(values.transpose(order).copy()).to(getattr(library, dtype))
        leaves.append(stored.requires_grad_(dtype in FLOATS))
        return stored.clone().permute(np.argsort(order).tolist())
    if isinstance(argument, dict):
        return {name: made(library, x, leaves) for name, x in argument.items()}
    if isinstance(argument, tuple | list):
        return type(argument)(made(library, x, leaves) for x in argument)
    return getattr(library, argument) if isinstance(argument, Named) else argument


def leaves_of(tree):
    if isinstance(tree, tuple | list):
        return [leaf for item in tree for leaf in leaves_of(item)]
    return [tree]


def described(library, value):
    if not library.is_tensor(value):
        return type(value).__name__, np.array(value, float)
    return str(value.dtype).partition(".")[2], value.detach().double().numpy().copy()


def observe(library, name, arguments, as_method, differentiates):
    """What a call gives and does, as pairs of a dtype and values by their labels."""
    leaves = []
    args = list(made(library, arguments, leaves))
    kwargs = args.pop() if isinstance(args[-1], dict) else {}
    tensors = [x for x in leaves_of(args) if library.is_tensor(x)]
    if name.startswith("__r") and hasattr(operator, name.replace("r", "", 1)):
        result = getattr(operator, name.replace("r", "", 1))(*args[::-1])
    elif name.startswith("__") and hasattr(operator, name):
        result = getattr(operator, name)(*args)
    elif as_method:
        found = getattr(args[0], name)
        result = found(*args[1:], **kwargs) if callable(found) else found
    else:
        result = getattr(library, name)(*args, **kwargs)

    results = leaves_of(result)
    outputs = [y for y in results if library.is_tensor(y)]
    seen = {f"result {n}": y for n, y in enumerate(results)}
    seen |= {f"argument {n}": x for n, x in enumerate(tensors)}
    if name != "einsum":  # whose layout follows the order in which it multiplies
        seen |= {f"is {n} contiguous": y.is_contiguous() for n, y in enumerate(outputs)}
    if differentiates and all(y.isfinite().all() for y in outputs):
        total = sum((x.double() * 0).sum() for x in leaves if x.requires_grad)
        for y in outputs:
            total = total + (y.double() * (library.arange(y.numel()) % 5 - 1.5).view(y.shape)).sum()
        if library.is_tensor(total) and total.requires_grad:
            total.backward()
            seen |= {f"gradient {n}": x.grad for n, x in enumerate(leaves) if x.requires_grad}
    seen = {label: described(library, value) for label, value in seen.items()}
    for x in tensors:
        x.detach().fill_(1)
    return seen | {
        f"result {n} after a write": described(library, y) for n, y in enumerate(outputs)
    }


def assert_agree(found, expected):
    assert found.keys() == expected.keys()
    dtypes = [getattr(sp, dtype) for dtype, _ in expected.values() if dtype in FLOATS]
    tolerance = max([min(8 * sp.finfo(x).eps, 0.04) for x in dtypes], default=0)
    for label, (dtype, values) in expected.items():
        assert (found[label][0], found[label][1].shape) == (dtype, values.shape), label
        if label.startswith("gradient"):  # at a pole there is none, and in 16 bits it may overflow
            values = np.where(np.isfinite(values), values, found[label][1])
        scale = np.abs(values[np.isfinite(values)]).max(initial=1)
        allowed = tolerance * (dtype in FLOATS)
        np.testing.assert_allclose(found[label][1], values, allowed, allowed * scale, err_msg=label)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SIGNATURES)
def test_a_result_is_pytorchs(name, torch):
    compared = 0
    for case in range(examples(12)):
        d = Draw(f"{name} {case}")
        arguments = SIGNATURES[name](d)
        ways = [x is sp.Tensor for x in (sp, sp.Tensor) if callable(getattr(x, name, None))]
        call = name, tuple(arguments), d.one(*ways or [True]), d.values != "special"
        try:
            expected = observe(torch, *call)
            found = observe(sp, *call)
        except REFUSALS:
            continue
        try:
            assert_agree(found, expected)
        except AssertionError as error:
            error.add_note(f"case {case}: {name}{arguments}")
            raise
        compared += 1
    assert compared


# Each result fits float16, and some sum, square or product on the way to it does not.
NEAR_OVERFLOW = {
    "mean": lambda t, x: x.repeat(1, 50).mean(1),
    "sum": lambda t, x: t.cat([x, x, -x, -x / 2]).sum(0),
    "cumsum": lambda t, x: t.cat([x, x, -x]).cumsum(0)[-1],
    "prod": lambda t, x: t.cat([x, x.detach(), t.full_like(x, 2**-14), t.full_like(x, 0.25)]).prod(
        0
    ),
    "norm": lambda t, x: (x / 2).norm(dim=1) / 2 + (x / 2).norm(3) / 2,
    "std": lambda t, x: x.std(),
    "var": lambda t, x: (x / 256).repeat(1, 50).var(),
    "logsumexp": lambda t, x: x.logsumexp(1),
    "lerp": lambda t, x: x.lerp(-x, 0.25),
    "lerp_": lambda t, x: x.clone().lerp_(-x, 0.75),
    "alpha": lambda t, x: x.add(x, alpha=-1.75),
    "alpha in place": lambda t, x: x.clone().sub_(x, alpha=1.75),
    "a large scale": lambda t, x: x / t.tensor(2.0**17) * t.tensor(2.0**15),
    "einsum of three": lambda t, x: t.einsum("ij,ij,ij->i", x, x, t.full_like(x, 2**-17)),
    "einsum with a sum": lambda t, x: t.einsum("ij,k->k", x.abs(), t.full_like(x[0], 0.125)),
    "matmul": lambda t, x: x.repeat(1, 2) @ t.tensor([2.0, 0, 0, -1.5, 0, 0], dtype=x.dtype),
    "inverse root": lambda t, x: (x.abs() / 2**24).rsqrt() + (x.abs() / 2**24) ** -0.5,
}


@pytest.mark.parametrize("name", NEAR_OVERFLOW)
@pytest.mark.on_numpy
def test_float16_does_not_overflow_inside(name, mode, torch):
    def with_gradient(t, x):
        y = NEAR_OVERFLOW[name](t, x)
        return y.double(), t.autograd.grad(y.sum(), x)[0].double()

    values = [[40000.0, -50016, 60000]]
    exact = with_gradient(torch, torch.tensor(values, dtype=torch.double, requires_grad=True))
    found = mode(with_gradient)(sp, sp.tensor(values, dtype=sp.half, requires_grad=True))
    assert_close(found[0], exact[0], 0.01)
    assert_close(found[1], exact[1], 0.01)


def test_a_number_is_rounded_before_it_meets_a_16_bit_element(mode, torch):
    def jumps(x):
        return x == 0.1, x < 0.1, x % 0.1

    ours, peer = (t.tensor([0.1, 3], dtype=t.half) for t in (sp, torch))
    assert_close(mode(jumps)(ours), jumps(peer), 1e-3)
