"""Every function of `F` on generated calls: against PyTorch, and in 16 bits against float64."""

import itertools
import math
import random
import warnings
from typing import NamedTuple

import numpy as np
import pytest
from helpers import assert_close, examples
from sweep.layer_cases import is_swept

import sampan as sp
from sampan import nn
from sampan.nn import functional as F


class Data(NamedTuple):
    """A tensor argument. One that is `fixed` gets no gradient."""

    array: np.ndarray
    fixed: bool = False


class Draws(random.Random):
    """The arguments of a call, from the ordinary to the empty and the mistaken."""

    def one(self, *choices):
        return self.choice(choices)

    def flag(self):
        return self.one(False, True)

    def shape(self, *ranks):
        return tuple(self.choices(range(6), [1, 8, 8, 8, 8, 8], k=self.choice(ranks or range(4))))

    def numbers(self, shape, draw, dtype=np.float64):
        return np.array([draw() for _ in range(math.prod(shape))], dtype).reshape(shape)

    def real(self, shape, fixed=False):
        """A quarter are where functions have their corners, and so tie with each other."""

        def draw():
            return self.gauss(0, 2) if self.random() < 0.75 else self.one(0, 1, -1, 3, -3, 6, 25)

        return Data(self.numbers(shape, draw), fixed)

    def share(self, shape, fixed=False):
        return Data(self.numbers(shape, lambda: self.uniform(0.01, 0.99)), fixed)

    def whole(self, shape, *choices):
        return Data(self.numbers(shape, lambda: self.choice(choices or [0]), np.int64))

    def maybe(self, value):
        return self.one(None, value)

    def ints(self, axes, *choices):
        return self.one(self.choice(choices), tuple(self.choices(choices, k=axes)))

    def dim(self):
        return self.one(0, 0, -1, -1, 1, -2)

    def image(self, axes, channels=None):
        sides = [self.randint(1, 8) for _ in range(axes)]
        return self.real((*self.shape(0, 1, 1), channels or self.randint(1, 3), *sides))

    def some(self, **options):
        """Options that are left out test the defaults."""
        return {name: value for name, value in options.items() if self.random() < 0.6}

    def reduction(self, *others):
        return self.some(reduction=self.one("mean", "sum", "none", *others))


def elementwise(**choices):
    return lambda d: ([d.real(d.shape())], d.some(**{k: d.choice(x) for k, x in choices.items()}))


def prelu(d):
    shape = d.shape()
    return [d.real(shape), d.real(d.one((), (1,), shape[1:2]))], {}


def along_a_dimension(d):
    return [d.real(d.shape()), d.dim()], {}


def linear(d):
    shape, outputs = d.shape(1, 2, 3), d.shape(0, 1, 1, 1)
    return [d.real(shape), d.real((*outputs, shape[-1])), d.maybe(d.real(outputs))], {}


def convolution(axes, is_transposed=False):
    def call(d):
        groups, inputs, outputs = (d.randint(1, 2) for _ in range(3))
        first, second = (inputs, outputs) if is_transposed else (outputs, inputs)
        weight = d.real((first * groups, second, *(d.randint(1, 3) for _ in range(axes))))
        options = {"stride": d.ints(axes, 1, 2, 3), "dilation": d.ints(axes, 1, 2)}
        options["padding"] = d.ints(axes, 0, 1, 2)
        if is_transposed:
            options["output_padding"] = d.ints(axes, 0, 1)
        elif d.flag():
            options["padding"] = d.one("same", "valid")
        args = [d.image(axes, inputs * groups), weight, d.maybe(d.real((outputs * groups,)))]
        return args, {"groups": groups, **d.some(**options)}

    return call


def pooling(axes, **choices):
    def call(d):
        options = {name: d.choice(x) for name, x in choices.items()}
        options |= {"stride": d.ints(axes, 1, 2, 3), "padding": d.ints(axes, 0, 1)}
        return [d.image(axes), d.ints(axes, 1, 2, 3, 4)], d.some(ceil_mode=d.flag(), **options)

    return call


def adaptive(axes):
    return lambda d: ([d.image(axes), d.one(d.ints(axes, 1, 2, 3, 7), (None, 3)[-axes:])], {})


def embedding(d):
    args = [d.whole(d.shape(), 0, 1, 2, 3), d.real((4, *d.shape(1)))]
    return args, d.some(padding_idx=d.one(0, 2, -1), sparse=d.flag())


def embedding_bag(d):
    shape, mode = d.shape(1, 2), d.one("sum", "mean", "max")
    offsets = np.array([0, *sorted(d.choices(range(shape[0] + 1), k=d.randint(0, 3)))])
    args = [d.whole(shape, 0, 1, 2, 3), d.real((4, 3)), Data(offsets) if len(shape) == 1 else None]
    weights = d.real(shape) if mode == "sum" else None
    options = d.some(padding_idx=d.one(0, -1), per_sample_weights=weights, sparse=d.flag())
    return args, {"mode": mode, **options}


def one_hot(d):
    return [d.whole(d.shape(), 0, 1, 3)], d.some(num_classes=d.one(-1, 0, 3, 4, 6))


def class_loss(takes_logits):
    def call(d):
        shape = d.shape(1, 2, 2, 3, 4)
        axis = min(len(shape) - 1, 1)
        ignored = d.one(-100, 0)
        target = d.whole(shape[:axis] + shape[axis + 1 :], ignored, *range(shape[axis]))
        options = {"ignore_index": ignored, **d.some(weight=d.share((shape[axis],), fixed=True))}
        if takes_logits:
            options |= d.some(label_smoothing=d.one(0.0, 0.2, 1.0))
            target = d.one(target, target, d.share(shape))
        return [d.real(shape), target], options | d.reduction()

    return call


def binary_loss(takes_logits):
    def call(d):
        shape = d.shape()
        weights = {"weight": d.share(shape[d.randint(0, 2) :], fixed=True)}
        if takes_logits:
            weights["pos_weight"] = d.share(shape[-1:], fixed=True)
        ends = Data(d.numbers(shape, lambda: d.one(0, 1, 1e-20, 0.5)))
        input = d.real(shape) if takes_logits else d.one(d.share(shape), ends)
        return [input, d.share(shape, fixed=input is ends)], d.some(**weights) | d.reduction()

    return call


def distance(**choices):
    def call(d):
        shape, options = d.shape(), {name: d.choice(x) for name, x in choices.items()}
        target = d.one(d.real(shape), d.real(shape), d.whole(shape, 0, 1, 3))
        return [d.real(shape), target], d.some(**options) | d.reduction()

    return call


def kl_div(d):
    shape = d.shape()
    target = d.one(d.share(shape), Data(d.numbers(shape, lambda: d.one(0, 0.5, 1)), fixed=True))
    return [d.real(shape), target], d.some(log_target=d.flag()) | d.reduction("batchmean")


def without_chance(*ranks):
    """Other rates are tested by their statistics, since the libraries draw other numbers."""

    def call(d):
        p, training = d.one((0.0, True), (1.0, True), (0.3, False))
        return [d.real(d.shape(*ranks)), p, training], d.some(inplace=d.flag())

    return call


def norm_of_last(*names):
    def call(d):
        shape = d.shape(1, 2, 3)
        last = shape[d.randrange(len(shape)) :]
        parameters = {name: d.real(last) for name in names}
        return [d.real(shape), last], d.some(eps=0.1, **parameters)

    return call


def group_norm(d):
    x = d.real((*d.shape(1), 6, *d.one((), (1,), (3,), (2, 4))))
    return [x, d.one(1, 2, 3, 4, 6)], d.some(weight=d.real((6,)), bias=d.real((6,)), eps=0.1)


def batch_norm(d):
    shape = d.shape(2, 3, 4)
    running = [d.real(shape[1:2], fixed=True), d.share(shape[1:2], fixed=True)]
    affine = {"weight": d.real(shape[1:2]), "bias": d.real(shape[1:2])}
    options = d.some(training=d.flag(), momentum=d.one(0.0, 0.3, 1.0), eps=0.1, **affine)
    return [d.real(shape), *d.one(running, running, [None, None])], options


def local_response_norm(d):
    return [d.real(d.shape(3, 4, 5)), d.randint(1, 5)], d.some(alpha=0.3, beta=0.5, k=2.0)


def normalize(d):
    options = d.some(p=d.one(0.5, 1, 2, 3, math.inf), dim=d.one(d.dim(), (0, 1)), eps=0.7)
    return [d.real(d.shape())], options


def cosine_similarity(d):
    shape = d.shape()
    other = tuple(d.one(size, size, 1) for size in shape)[d.one(0, 0, 1) :]
    return [d.real(shape), d.real(other)], d.some(dim=d.dim(), eps=1e-4)


def pad(d):
    axes, mode = d.one(0, 1, 1, 2, 2, 3), d.one("constant", "reflect", "replicate", "circular")
    amounts = d.choices([0, 1, 2, 3, -1], [4, 4, 2, 1, 1], k=2 * axes)
    value = d.some(value=d.one(0, -2.5, math.inf)) if mode == "constant" else {}
    return [d.image(axes), amounts, mode], value


def interpolate(d):
    axes = d.one(1, 2, 2, 3)
    smooth = [["linear"], ["bilinear", "bicubic"], ["trilinear"]][axes - 1]
    options = {"mode": d.one("nearest", "nearest-exact", *smooth, *smooth)}
    if options["mode"] in smooth:
        options |= d.some(align_corners=d.flag(), antialias=axes == 2 and d.flag())
    if d.flag():
        options["size"] = d.ints(axes, 1, 2, 3, 5, 8, 13)
    else:
        options["scale_factor"] = d.ints(axes, 0.5, 0.7, 1.0, 1.2, 1.4, 2.0, 2.2, 3.0)
    sides = [d.randint(1, 8) for _ in range(axes)]
    # For many of these, PyTorch's own gradient is that of other elements than it read.
    is_fixed = "scale_factor" in options and (options["mode"], axes) not in _CONSISTENT_MODES
    return [d.real((*d.shape(1), 2, *sides), fixed=is_fixed)], options


_CONSISTENT_MODES = [("nearest", 2), ("linear", 1), ("trilinear", 3)]


def attention(d):
    batch, (queries, keys, width, out) = d.shape(0, 1, 2), d.shape(4)
    shared = tuple(d.one(size, size, 1) for size in batch)
    args = [(*batch, queries, width), (*shared, keys, width), (*shared, keys, out)]
    mask_shape = d.one((queries, keys), (*batch, 1, keys))
    seen = d.numbers(mask_shape, d.flag, np.bool_)
    masks = Data(seen), d.real(mask_shape), Data(np.where(seen, 0, -np.inf), fixed=True)
    options = d.one({}, {"is_causal": True}, *({"attn_mask": mask} for mask in masks))
    return list(map(d.real, args)), options | d.some(scale=0.3)


def sequence_pool(d):
    time, batch, width = (d.randint(1, 4) for _ in range(3))
    lengths, mode = d.whole((batch,), *range(1, time + 1)), d.one("mean", "sum", "first", "last")
    return [d.real((time, batch, width)), lengths, d.one(mode, "max")], {}


def sequence_pool_in_pytorch(input, lengths, mode):
    import torch

    pool = {"max": torch.amax, "mean": torch.mean, "sum": torch.sum}.get(mode)
    rows = [input[:length, n] for n, length in enumerate(lengths)]
    return torch.stack([pool(x, 0) if pool else x[0 if mode == "first" else -1] for x in rows])


IN_PLACE = [False, True]
CALLS = {
    **dict.fromkeys(["sigmoid", "tanh", "mish", "logsigmoid", "softsign"], elementwise()),
    **dict.fromkeys(["hardsigmoid", "hardswish"], elementwise()),
    **dict.fromkeys(["relu", "relu6", "selu", "silu"], elementwise(inplace=IN_PLACE)),
    "hardtanh": elementwise(min_val=[-3, 0.0], max_val=[0.0, 2.5], inplace=IN_PLACE),
    "leaky_relu": elementwise(negative_slope=[0.0, 0.3, -2], inplace=IN_PLACE),
    "elu": elementwise(alpha=[0.3, -2], inplace=IN_PLACE),
    "celu": elementwise(alpha=[0.3, -2]),
    "gelu": elementwise(approximate=["none", "tanh"]),
    "softplus": elementwise(beta=[0.5, -1, 3], threshold=[1, 30]),
    "prelu": prelu,
    **dict.fromkeys(["softmax", "log_softmax"], along_a_dimension),
    "linear": linear,
    **{f"conv{n}d": convolution(n) for n in (1, 2)},
    **{f"conv_transpose{n}d": convolution(n, is_transposed=True) for n in (1, 2)},
    **{f"max_pool{n}d": pooling(n, dilation=[1, 2]) for n in (1, 2)},
    **{f"avg_pool{n}d": pooling(n, count_include_pad=[False, True]) for n in (1, 2)},
    **{f"adaptive_{kind}_pool{n}d": adaptive(n) for kind in ("avg", "max") for n in (1, 2)},
    "embedding": embedding,
    "embedding_bag": embedding_bag,
    "one_hot": one_hot,
    "cross_entropy": class_loss(takes_logits=True),
    "nll_loss": class_loss(takes_logits=False),
    "binary_cross_entropy": binary_loss(takes_logits=False),
    "binary_cross_entropy_with_logits": binary_loss(takes_logits=True),
    **dict.fromkeys(["mse_loss", "l1_loss"], distance()),
    "smooth_l1_loss": distance(beta=[0.0, 0.3, 2.0]),
    "kl_div": kl_div,
    "dropout": without_chance(),
    "dropout2d": without_chance(3, 4, 4, 4),
    "layer_norm": norm_of_last("weight", "bias"),
    "rms_norm": norm_of_last("weight"),
    "group_norm": group_norm,
    "batch_norm": batch_norm,
    "local_response_norm": local_response_norm,
    "normalize": normalize,
    "cosine_similarity": cosine_similarity,
    "pad": pad,
    "interpolate": interpolate,
    "scaled_dot_product_attention": attention,
    "sequence_pool": sequence_pool,
}


def outcome(lib, function, call, dtype, mode=lambda function: function, upstream=None):
    """The result's dtype; and in float64 the result, the arguments afterwards and the gradients."""
    leaves, tensors = [], []

    def made(value):
        if not isinstance(value, Data):
            return value
        x = lib.tensor(value.array)
        if x.is_floating_point():
            x = x.to(getattr(lib, dtype))
            if not value.fixed and x.is_floating_point():
                leaves.append(x.requires_grad_())
                x = x.clone() if call[1].get("inplace") else x
            tensors.append(x)
        return x

    @mode
    def run(args, kwargs):
        result = function(*args, **kwargs)
        if result.requires_grad:
            weights = (lib.arange(result.numel()) * 7 % 11 - 4.5).reshape(result.shape) / 4
            result.backward((weights if upstream is None else weights * 0 + upstream).to(result))
        return result

    result = run([made(x) for x in call[0]], {name: made(x) for name, x in call[1].items()})
    grads = [lib.zeros_like(x) if x.grad is None else x.grad for x in leaves]
    values = [result, *tensors, *(x.to_dense() if hasattr(x, "to_dense") else x for x in grads)]
    return str(result.dtype).split(".")[-1], [x.detach().double().numpy() for x in values]


OTHERWISE_TESTED = {"gumbel_softmax", "instance_norm"}


def test_every_function_is_swept():
    """Here, or in the sweep of all names, where a function may be called by its layer."""
    layers = {name.lower(): name for name in nn.__all__}
    for name in set(F.__all__) - CALLS.keys() - OTHERWISE_TESTED:
        assert is_swept(name) or is_swept(layers[name.replace("_", "")]), name
    assert EXTREMES.keys() <= CALLS.keys()


@pytest.mark.parametrize("name", CALLS)
def test_a_call_gives_what_pytorch_gives_or_is_refused(name, torch):
    peer = getattr(torch.nn.functional, name, sequence_pool_in_pytorch)
    compared = 0
    for seed in range(count := examples(20)):
        d = Draws(f"{name} {seed}")
        call, dtype = CALLS[name](d), d.one(*["float64"] * 5, *["float32"] * 4, "int64")
        try:
            with warnings.catch_warnings(action="ignore"):
                wanted_dtype, wanted = outcome(torch, peer, call, dtype)
        except (RuntimeError, ValueError, IndexError, TypeError, AssertionError):
            continue
        try:
            found_dtype, found = outcome(sp, getattr(F, name), call, dtype)
        except (ValueError, IndexError, TypeError):
            continue
        if name.endswith(("loss", "entropy", "logits", "kl_div")):
            wanted[0] = np.nan_to_num(wanted[0])  # a mean over nothing is zero
        try:
            assert found_dtype == wanted_dtype or not found[0].size
            assert_close(found, wanted, 1e-7 if dtype == "float64" else 1e-4, scale=1)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}, {dtype}: {call}") from error
        compared += 1
    assert compared >= count // 4


def full(shape, value, fixed=False):
    return Data(np.full(shape, float(value)), fixed)


def zeros(*shape):
    return Data(np.zeros(shape, np.int64))


def waves(shape, size):
    return Data(np.sin(np.arange(math.prod(shape))).reshape(shape) * size)


LONG = 70_000  # more than float16 can count

# Sums that are longer, or products that are larger, than the generated calls have
EXTREMES = {
    "prelu": [([Data(np.array([-300.0, -300, 1])), full((1,), 0.25)], {})],
    "softmax": [([waves((LONG,), 0.1), 0], {})],
    "log_softmax": [([waves((LONG,), 0.1), 0], {})],
    "linear": [([full((1, 1), 300), full((1, 1), 300), full((1,), -6e4)], {})],
    "conv1d": [([full((1, 1, 1), 300), full((1, 1, 1), 300), full((1,), -6e4)], {})],
    "avg_pool1d": [([full((1, 1, 700), 100), 700], {})],
    "avg_pool2d": [([full((1, 1, 32, 32), 100), 32], {})],
    "adaptive_avg_pool1d": [([full((1, 1, LONG), 100), 1], {}), ([full((1, 1, 1400), 100), 2], {})],
    "adaptive_avg_pool2d": [([full((1, 1, 60, 60), 100), n], {}) for n in (1, 2)],
    "embedding": [([zeros(5000), full((1, 1), 1)], {"sparse": x}) for x in (False, True)],
    "embedding_bag": [
        ([zeros(1, LONG), full((1, 1), 100)], {}),
        ([zeros(5000), full((1, 1), 100), zeros(1)], {}),
    ],
    "cross_entropy": [
        ([waves((LONG, 3), 1), zeros(LONG)], {}),
        ([waves((LONG, 2), 1), zeros(LONG), full((2,), 3, fixed=True)], {"label_smoothing": 0.1}),
        ([waves((1, LONG), 0.1), zeros(1)], {}),
    ],
    "nll_loss": [([full((LONG, 1), -3), zeros(LONG)], {})],
    "binary_cross_entropy": [([Data(np.array([0, 1e-7, 1e-4, 1])), full((4,), 0)], {})],
    "kl_div": [([full((LONG, 1), -3), full((LONG, 1), 1)], {"reduction": "batchmean"})],
    "mse_loss": [([Data(np.array([300.0, 0, 0])), full((3,), 0)], {})],
    "l1_loss": [([Data(np.array([6e4, 0])), Data(np.array([-6e4, 0]))], {})],
    "layer_norm": [([waves((LONG,), 300), (LONG,)], {})],
    "rms_norm": [([waves((LONG,), 300), (LONG,)], {})],
    "group_norm": [([waves((1, 1, LONG), 300), 1], {})],
    "batch_norm": [
        ([waves((LONG, 1), 300), full((1,), 0, True), full((1,), 1, True)], {"training": True}),
        ([waves((3, 1), 1e-3), full((1,), 0, True), full((1,), 0, True)], {"eps": 1e-8}),
    ],
    "normalize": [([waves((1, LONG), 300)], {})],
    "cosine_similarity": [([waves((1, LONG), 300), waves((1, LONG), 1e-3)], {})],
    "interpolate": [
        ([full((1, 1, 1, 1), 1), (70, 70)], {"mode": x}) for x in ("nearest", "bicubic")
    ],
    "scaled_dot_product_attention": [
        ([full((2, 64), 40)] * 3, {}),
        ([full((1, 1), 1), waves((LONG, 1), 0.1), full((LONG, 1), 1)], {"is_causal": False}),
    ],
    "sequence_pool": [([full((LONG, 1, 1), 100), Data(np.array([LONG])), "mean"], {})],
}


def mapped(function, call):
    """`call` with `function` applied to its floating-point arrays."""

    def each(x):
        is_float = isinstance(x, Data) and x.array.dtype.kind == "f"
        return x._replace(array=function(x.array)) if is_float else x

    return [each(x) for x in call[0]], {name: each(x) for name, x in call[1].items()}


def assert_rounded_once(name, call, dtype, wide, scale, **options):
    """In 16 bits, a call gives the neighbours of what it gives for the same values in `wide`."""

    def rounded(array):
        return sp.tensor(array).to(dtype).double().numpy()

    call, function = mapped(rounded, call), getattr(F, name)
    found_dtype, found = outcome(sp, function, call, dtype.name, **options)
    _, wanted = outcome(sp, function, call, wide, upstream=options.get("upstream"))
    assert found_dtype == (dtype.name if name != "one_hot" else "int64")
    if dtype is sp.bfloat16 and name.startswith(("linear", "conv")):
        scale = None  # the device's own product is rounded before the bias is added
    assert_close(found, list(map(rounded, wanted)), sp.finfo(dtype).eps, scale)


@pytest.mark.parametrize("dtype", [sp.float16, sp.bfloat16], ids=repr)
@pytest.mark.parametrize("name", CALLS)
def test_16_bit_results_and_gradients_are_those_of_float32_rounded(name, dtype):
    sizes = [1, 1e-4] if name == "binary_cross_entropy" else [1, 1e-4, 100, 2000]
    compared = 0
    for seed, size in zip(range(examples(4)), itertools.cycle(sizes)):
        call = mapped(lambda x, size=size: x * size, CALLS[name](Draws(f"{name} {seed}")))
        try:
            outcome(sp, getattr(F, name), call, "float32")
        except (ValueError, IndexError):
            continue
        assert_rounded_once(name, call, dtype, "float32", scale=0)
        compared += 1
    assert compared


@pytest.mark.parametrize(
    ("dtype", "mode"),
    [
        pytest.param(sp.float16, lambda function: function, id="float16"),
        pytest.param(sp.float16, sp.compile, id="float16-compiled", marks=pytest.mark.slow),
        pytest.param(sp.bfloat16, lambda function: function, id="bfloat16", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("name", EXTREMES)
def test_long_sums_and_large_products_in_16_bits_match_float64(name, dtype, mode):
    for call, upstream in itertools.product(EXTREMES[name], [None, 1]):
        scale = 2.0**-22 / sp.finfo(dtype).eps  # what float32 loses where terms near one cancel
        assert_rounded_once(name, call, dtype, "float64", scale, mode=mode, upstream=upstream)


def test_a_window_that_holds_only_padding_is_refused():
    with pytest.raises(ValueError, match="only padding"):
        F.max_pool1d(sp.ones(1, 1, 1), 2, padding=1, dilation=2)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_picks_the_elements_that_pytorch_picks(mode, torch):
    calls = [{"size": (2, size)} for size in (4, 22, 46, 82, 94, 130)]
    calls += [{"scale_factor": (tall, x)} for tall in (1, 70) for x in (0.7, 1.1, 1.4, 2.1, 3.3)]
    for length, options in itertools.product([2, 6, 14, 26, 33], calls):
        x = np.arange(2 * length, dtype=np.float32).reshape(1, 1, 2, length)
        wanted = torch.nn.functional.interpolate(torch.tensor(x), mode=mode, **options)
        assert F.interpolate(sp.tensor(x), mode=mode, **options).tolist() == wanted.tolist()
