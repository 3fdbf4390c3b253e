"""What PyTorch programs commonly write, with one source for both libraries."""

import io
import math

import numpy as np
import pytest
from helpers import arrays_in, assert_close, assert_same
from twins import differentiated

import sampan as sp
from sampan.backends.interface import UnavailableError

X, Y = np.random.default_rng(0).normal(size=(2, 3, 4))
INDEX = [[2, 0], [1, 3], [0, 1]]


def overwritten(x, change):
    x = x.clone()
    change(x[1:])
    return x


def with_mask_assigned(x):
    x = x.clone()
    x[x < 0] = 7
    return x


# Functions of a library and of two (3, 4) tensors
IDIOMS = {
    "arithmetic": lambda t, x, y: t.div(t.mul(t.add(x, y, alpha=2), t.sub(x, 1)), t.neg(y)),
    "power of a number": lambda t, x, y: t.pow(100, x),
    "extremes of two": lambda t, x, y: t.max(x, y) + 2 * t.min(x, y),
    "bounds": lambda t, x, y: t.clip(x, -1, 1) + y.clamp_min(0) + x.clamp_max(0),
    "logarithms": lambda t, x, y: t.log2(x.abs()) + t.log10(y.abs()),
    "lerp": lambda t, x, y: t.lerp(x, y, 0.3) + x.lerp(y, y),
    "products": lambda t, x, y: [t.mm(x, y.mT), t.bmm(x[None], y[None].mT), t.dot(x[0], y[0])],
    "outer": lambda t, x, y: t.outer(x[0], y[:, 0]),
    "norm": lambda t, x, y: t.norm(x, p=2, dim=1),
    "variances": lambda t, x, y: x.var(1, unbiased=False) + y.std(1, False, True),
    "NumPy's names": lambda t, x, y: t.cat(
        [x.sum(axis=1, keepdims=True), y.cumsum(axis=0)], axis=1
    ),
    "topk": lambda t, x, y: x.topk(2, 1, True, True)[0],
    "index_select": lambda t, x, y: t.index_select(x, 1, t.tensor([3, 3, 0])),
    "scatter": lambda t, x, y: t.scatter(x, 1, t.tensor(INDEX), y[:, :2]),
    "scatter a value": lambda t, x, y: x.scatter(-1, t.tensor(INDEX[:2]), value=2),
    "scatter_add": lambda t, x, y: t.scatter_add(x, 0, t.tensor([[1, 0], [1, 2]]), y[:2, :2]),
    "concat and unbind": lambda t, x, y: t.concat(t.unbind(x, 1)[1:]),
    "roll": lambda t, x, y: [t.roll(x, 5), x.roll((-1, 4), (0, 1)), y.roll(1, dims=-1)],
    "repeats": lambda t, x, y: [t.repeat_interleave(x, 2, dim=0), y.repeat_interleave(3)],
    "views": lambda t, x, y: x.flatten().view_as(y).unflatten(1, (2, -1)),
    "meshgrid": lambda t, x, y: [*t.meshgrid(x[0], y[:, 0], indexing="xy")],
    "a mask's assignment": lambda t, x, y: with_mask_assigned(x),
    "exp_": lambda t, x, y: overwritten(x, lambda v: v.pow_(2).exp_()),
    "sqrt_": lambda t, x, y: overwritten(x.abs(), lambda v: v.sqrt_()),
    "lerp_": lambda t, x, y: overwritten(x, lambda v: v.lerp_(y[1:], 0.1)),
    "scatter_": lambda t, x, y: overwritten(x, lambda v: v.scatter_(1, t.tensor(INDEX[1:]), 1.0)),
    "scatter_add_": lambda t, x, y: x.clone().scatter_add_(1, t.tensor(INDEX), y[:, :2]),
}


@pytest.mark.parametrize("name", IDIOMS)
@pytest.mark.on_numpy
def test_values_and_gradients(name, mode, torch):
    idiom = IDIOMS[name]
    expected = differentiated(torch, lambda *xs: idiom(torch, *xs), [X, Y])
    assert_close(differentiated(sp, lambda *xs: idiom(sp, *xs), [X, Y], mode=mode), expected)


def without_gradients(t, x):
    whole = t.tensor([-7, -6, 0, 7])
    strange = t.tensor([math.nan, math.inf, -math.inf, 1])
    return [
        [compare(whole, 0) for compare in (t.eq, t.ne, t.lt, t.le, t.gt, t.ge)],
        [t.logical_and(whole, x > 0), t.logical_or(whole, x > 0), t.logical_not(whole)],
        [t.div(y, 2, rounding_mode=way) for y in (whole, x * 5) for way in ("floor", "trunc")],
        [t.nan_to_num(strange) / 1e38, strange.nan_to_num(5, 6, 7)],
        [t.linspace(-1, 2, steps) for steps in (0, 1, 7)],
        [t.linspace(0, 10, 6, dtype=t.long), t.as_tensor([1, 2], dtype=t.float)],
        [x.new_zeros(2, 1), x.new_ones((2,)), whole.new_full((2,), 3), x.new_tensor([1, 2])],
        [t.ones(size=(2,), dtype=bool), t.arange(2, dtype=float), x.to(int), t.flip(x, dims=[1])],
        [x.float().softmax(1, dtype=t.double), t.log_softmax(x.half(), 0, dtype=t.double)],
        [whole.mean(dtype=t.double), x.sum(1, dtype=t.int), (x > 0).sum(dtype=t.float)],
        [whole.type_as(x), x.type(t.float), t.empty(2, dtype=t.int).zero_()],
        [t.tensor([t.numel(x), x.nelement(), t.is_tensor(x), x.size() == t.Size([3, 4])])],
        [x.masked_fill(x > 0, t.finfo(x.dtype).min) / 1e308],
    ]


@pytest.mark.on_numpy
def test_values(mode, torch):
    expected = without_gradients(torch, torch.tensor(X))
    assert_close(mode(lambda x: without_gradients(sp, x))(sp.tensor(X)), expected)


def test_shapes_that_depend_on_values_are_eager(torch):
    def shaped(t, x):
        counts = t.tensor([2, 0, 1])
        return t.nonzero(x > 0), x.relu().nonzero(as_tuple=True), x.repeat_interleave(counts, 0)

    assert_same(shaped(sp, sp.tensor(X)), shaped(torch, torch.tensor(X)))
    with pytest.raises(sp.TraceError, match="no fixed shape"):
        sp.compile(sp.nonzero, static=True)(sp.tensor(X))


@pytest.mark.on_numpy
def test_one_trace_serves_every_batch():
    def function(x):
        moved = x.repeat_interleave(2, 0).roll(1, 1) + x.new_ones(x.shape[0] * 2, 1)
        return moved.scatter(1, sp.multinomial(moved.exp(), 2), 0), sp.randperm(x.shape[0])

    compiled = sp.compile(function)
    for batch in (2, 3, 5, 4):
        x, state = sp.randn(batch, 4), sp.get_rng_state()
        expected = function(x)
        sp.set_rng_state(state)
        assert_close(compiled(x), expected)
    assert compiled.traces == 2


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_finfo(dtype, torch):
    ours, peer = (t.finfo(getattr(t, dtype)) for t in (sp, torch))
    assert vars(ours) == {key: getattr(peer, key) for key in ("bits", "eps", "max", "min", "tiny")}


def test_as_tensor_copies_only_to_convert():
    array = np.zeros((2, 2), np.float32)
    shared, strided, cast = sp.as_tensor(array), sp.as_tensor(array.T), sp.as_tensor(array, sp.int)
    array += 1
    assert [x.sum().item() for x in (shared, strided, cast)] == [4, 4, 0]
    assert sp.as_tensor(shared) is shared


def test_a_single_value_is_formatted_as_a_number():
    assert f"{sp.tensor(0.5)} {sp.tensor([1])}" == "0.5 tensor([1])"


def test_an_array_of_text_is_saved():
    sp.save(np.array(["cat", "horse"]), file := io.BytesIO())
    assert sp.load(io.BytesIO(file.getvalue())).tolist() == ["cat", "horse"]


def test_switches_of_autograd():
    with sp.set_grad_enabled(False):
        assert not sp.is_grad_enabled()
    assert not sp.set_grad_enabled(False)(sp.is_grad_enabled)()
    assert not sp.inference_mode()(sp.is_grad_enabled)()
    assert sp.is_grad_enabled()
    with sp.enable_grad():  # which puts things back
        sp.set_grad_enabled(False)
        assert not sp.is_grad_enabled()


def test_cuda_is_available_if_it_is_among_the_devices():
    found = [device for device in sp.devices() if device.type == "cuda"]
    assert (sp.cuda.is_available(), sp.cuda.device_count()) == (bool(found), len(found))
    assert sp.ones(1).device == sp.device("cpu")
    assert not sp.ones(1).is_cuda


def test_a_device_that_is_absent_has_a_name_and_holds_nothing():
    if sp.cuda.is_available():
        pytest.skip("this needs a machine without CUDA")
    any_gpu, second = sp.device("cuda"), sp.device("cuda", 1)
    assert (any_gpu.type, any_gpu.index, second.index) == ("cuda", None, 1)
    assert sp.device("cpu") != second == sp.device("cuda:1") == sp.device(second)
    for use in (sp.ones(1).to, lambda x: sp.tensor([1], device=x), sp.nn.Linear(1, 1).to):
        with pytest.raises(UnavailableError):
            use(any_gpu)


@pytest.mark.on_numpy
def test_a_generator_has_its_own_stream(mode):
    def draw(generator):
        return [
            sp.rand(2, generator=generator),
            sp.normal(0, 1, (2,), generator=generator),
            sp.randint(high=99, size=(2,), generator=generator),
            sp.bernoulli(sp.full((9,), 0.5), generator=generator),
            sp.randperm(9, generator=generator),
            sp.multinomial(sp.ones(9), 3, generator=generator),
        ]

    sp.manual_seed(7)
    expected, state = [draw(None), draw(None)], sp.get_rng_state()
    own, function = sp.Generator().manual_seed(7), mode(draw)
    assert_close([function(own), function(own)], expected)
    assert_same(sp.get_rng_state(), state)
    with pytest.raises(RuntimeError, match="only from the global generator"):
        mode(sp.scan)(lambda state, x: (state, sp.rand(1, generator=own)), None, sp.ones(2))


def test_draws_follow_their_distributions(mode):
    weights, count = np.array([0, 1, 0, 2, 5, 0]), 4000

    @mode
    def draw(weights):
        rows = weights.expand(count, -1)
        return (
            sp.multinomial(rows, 1),
            sp.multinomial(weights, count, True),
            sp.multinomial(rows, 3),
        )

    single, replaced, triples = arrays_in(draw(sp.tensor(weights / 2)))
    shares = weights / weights.sum()
    second = sum(p * np.where(np.arange(6) == n, 0, shares) / (1 - p) for n, p in enumerate(shares))
    for found, expected in [(single[:, 0], shares), (replaced, shares), (triples[:, 1], second)]:
        error = np.bincount(found, minlength=6) / count - expected
        assert (abs(error) <= 4 * np.sqrt(expected * (1 - expected) / count)).all()
    assert (np.sort(triples) == [1, 3, 4]).all()


def test_composed_draws():
    assert sorted(order := sp.randperm(50).tolist()) == list(range(50)) != order
    assert set(sp.randint_like(sp.ones(99), 2, 5).tolist()) == {2.0, 3.0, 4.0}
    mean, state = sp.tensor(X, requires_grad=True), sp.get_rng_state()
    drawn = sp.normal(mean, 3)
    sp.set_rng_state(state)
    assert_close(drawn, mean + 3 * sp.randn_like(mean))
    assert not drawn.requires_grad


@pytest.mark.parametrize(
    ("weights", "message"),
    [([1, -1, 1], "negative"), ([1, math.nan, 1], "NaN"), ([0, 0, 1], "too few positive")],
)
@pytest.mark.on_numpy
def test_multinomial_checks_its_weights(weights, message, mode):
    with pytest.raises(ValueError, match=message):
        mode(sp.multinomial)(sp.tensor(weights).float(), 2)


@pytest.mark.parametrize(
    ("function", "good", "bad", "kind"),
    [
        (lambda x: 7 // x, 2, 0, ZeroDivisionError),
        (lambda x: (x + 3) % x, 2, 0, ZeroDivisionError),
        (lambda x: x.fmod(x), 2, 0, ZeroDivisionError),
        (lambda x: x.div(x, rounding_mode="trunc"), 2, 0, ZeroDivisionError),
        (sp.bernoulli, 1.0, 1.5, ValueError),
        (lambda x: sp.ones(2).bernoulli_(x), 0.0, sp.nan, ValueError),
    ],
)
@pytest.mark.on_numpy
def test_an_element_that_has_no_result_is_an_error(function, good, bad, kind, mode):
    function = mode(function)
    function(sp.tensor([good, good]))
    with pytest.raises(kind):
        function(sp.tensor([good, bad]))


@pytest.mark.parametrize(
    ("mistake", "kind", "message"),
    [
        (lambda x: x.bmm(x), ValueError, "must both be 3-D"),
        (lambda x: x.scatter(1, sp.tensor([[4]]), 1), IndexError, "index 4 is out of range"),
        (lambda x: x.scatter(1, sp.tensor(INDEX), x[:1]), ValueError, "does not cover"),
        (lambda x: x.index_select(0, x[:, 0] > 0), TypeError, "must be an integer"),
        (lambda x: x.roll((1, 2), 0), ValueError, "do not pair"),
        (lambda x: x.div(2, rounding_mode="up"), ValueError, "'floor' or 'trunc'"),
        (lambda x: x.sum(dim=0, axis=1), TypeError, "not both"),
        (lambda x: x.var(False), TypeError, "by its name"),
        (lambda x: x.type("float"), TypeError, "expected a dtype"),
        (lambda x: sp.ones(2, devise="cpu"), TypeError, "no option 'devise'"),
        (lambda x: sp.ones(2, size=[2]), TypeError, "given by name"),
        (lambda x: sp.normal(0, 1), TypeError, "give a size"),
        (lambda x: sp.randint(0, 10), TypeError, "give a shape"),
        (lambda x: sp.profiler, AttributeError, "a compiled function"),
        (lambda x: sp.save(sp.nn.ReLU(), io.BytesIO()), TypeError, "state_dict"),
    ],
)
def test_mistakes_are_named(mistake, kind, message):
    with pytest.raises(kind, match=message):
        mistake(sp.tensor(X))
