"""The rules of autograd, which are the same eagerly and compiled."""

import gc
import weakref

import pytest
from helpers import assert_close, assert_same, in_threads

import sampan as sp


def leaf(values, device="cpu"):
    return sp.tensor(values, dtype=sp.float32, device=device, requires_grad=True)


@pytest.mark.parametrize(
    ("function", "values", "expected"),
    [
        (lambda x: x.max(), [5, 5, 1], [0.5, 0.5, 0]),
        (lambda x: x.max(0).values, [5, 5, 1], [1, 0, 0]),
        (lambda x: x[[1, 1, 2]].sum(), [1, 2, 3], [0, 2, 1]),
        (lambda x: (h := 2 * x) + h * h, [1], [10]),
        (lambda x: x[:2].sum() + x[1:].sum() + x[::2].sum() + x[2], [1, 2, 3], [2, 2, 3]),
        (lambda x: (x * x.detach()).sum(), [2, 3], [2, 3]),
    ],
    ids=["ties", "first of ties", "repeated index", "reused value", "overlapping slices", "detach"],
)
@pytest.mark.sampled(1, eager=False)
def test_known_gradients(function, values, expected, mode, device):
    x = leaf(values, device)
    mode(lambda: function(x).backward())()
    assert x.grad.tolist() == expected


def test_leaves_do_not_share_a_gradient_buffer(mode, device):
    a, b, seed = leaf([1, 2], device), leaf([3, 4], device), sp.ones(2, device=device)
    mode(lambda: (a + b).backward(seed))()
    a.grad.mul_(0.5)
    assert [a.grad.tolist(), b.grad.tolist(), seed.tolist()] == [[0.5, 0.5], [1, 1], [1, 1]]


def test_a_leaf_used_before_and_after_a_write_does_not_disturb_other_gradients(mode):
    a, b = leaf([1]), leaf([1])

    @mode
    def function():
        before = a + 0
        a.data.add_(1)
        ((before + a + b) * 3).backward()

    function()
    assert (a.grad.item(), b.grad.item()) == (6, 3)


def test_a_deep_graph_needs_no_recursion(mode):
    @mode
    def function(x):
        y = x
        for _ in range(5000):
            y = y + 1
        y.backward()
        return y

    x = leaf([0], "cpu")
    assert (function(x).item(), x.grad.item()) == (5000, 1)


@pytest.mark.parametrize(
    "overwrite",
    [
        lambda x, h, y: y.add_(1),
        lambda x, h, y: h[1:].zero_(),
        lambda x, h, y: x.data.mul_(2),
        lambda x, h, y: setattr(x, "data", x * 2),
    ],
    ids=["result", "part of an operand", "leaf", "data"],
)
def test_backward_through_an_overwritten_value_raises(overwrite, mode):
    @mode
    def function(x):
        h = x * x
        y = h.log().exp()
        overwrite(x, h, y)
        y.sum().backward()

    x = leaf([1, 2])
    with pytest.raises(RuntimeError, match="overwritten in place"):
        function(x)
    assert x.grad is None


def test_gradients_through_writes_match_pytorch(mode, torch):
    def function(lib, x, w):
        out = lib.zeros(3, 4)
        row = out[1]  # taken before anything in `out` needs a gradient
        out[:, 1:] = x.tanh()
        out[1:] *= w
        out.T[0].copy_(x[0])
        out[lib.tensor([0, 2]), lib.tensor([1, 3])] = w[:2]
        out[out > 0.5] = 2.0
        (out.sum() + (row * row).sum()).backward()
        return out, x.grad, w.grad

    arrays = sp.randn(3, 3).numpy(), sp.randn(4).numpy()
    ours, peers = ([lib.tensor(x, requires_grad=True) for x in arrays] for lib in (sp, torch))
    assert_close(mode(function)(sp, *ours), function(torch, *peers))


@pytest.mark.parametrize("write", [lambda x: x.add_(1), lambda x: x[0].zero_()])
def test_a_leaf_changes_in_place_only_without_gradients(write, mode):
    x = leaf([1, 2])
    with pytest.raises(RuntimeError, match="no_grad"):
        mode(write)(x)
    mode(sp.no_grad()(write))(x)
    assert x.tolist() != [1, 2]
    assert x.is_leaf
    assert x.requires_grad


def test_a_graph_is_used_up_unless_it_is_retained(mode):
    @mode
    def twice(x, retain_graph):
        loss = (x * x).sum()
        loss.backward(retain_graph=retain_graph)
        loss.backward()

    x = leaf([3])
    twice(x, True)
    assert x.grad.item() == 12
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        twice(x, False)


def test_backward_can_build_a_graph(mode):
    @mode
    def function(x):
        (x**3).sum().backward(create_graph=True)
        return sp.autograd.grad(x.grad.sum(), x)[0]

    assert function(leaf([1, 2])).tolist() == [6, 12]


def test_grad_takes_intermediate_and_unused_inputs_and_leaves_no_trace(mode):
    @mode
    def function(x, unused):
        h = x * 2
        return sp.autograd.grad(h * h, [h, x, unused], sp.full((1,), 10.0), allow_unused=True)

    x, unused = leaf([3]), leaf([0])
    assert_same(function(x, unused), [sp.tensor([120.0]), sp.tensor([240.0]), None])
    assert x.grad is None
    with pytest.raises(RuntimeError, match="allow_unused=True"):
        sp.autograd.grad(x * 2, unused)


def test_grad_modes_nest_and_survive_an_exception():
    x = leaf([1])
    with sp.no_grad():
        with pytest.raises(KeyError), sp.enable_grad():
            raise KeyError
        assert not (x * 2).requires_grad
        assert sp.enable_grad()(lambda: x * 2)().requires_grad
    assert sp.is_grad_enabled()


@pytest.mark.parametrize("decorate", [sp.no_grad(), sp.no_grad, sp.inference_mode])
def test_a_generator_has_its_grad_mode_only_while_it_runs(decorate):
    seen = []

    @decorate
    def echo():
        try:
            seen.append((yield sp.is_grad_enabled()))
            yield sp.is_grad_enabled()
        except KeyError:
            return sp.is_grad_enabled()
        finally:
            seen.append(sp.is_grad_enabled())

    first, second = echo(), echo()
    assert (next(first), sp.is_grad_enabled(), first.send("sent")) == (False, True, False)
    with pytest.raises(StopIteration, match="False"):
        first.throw(KeyError())
    next(second)
    second.close()
    assert seen == ["sent", False, False]
    assert (decorate(sp.is_grad_enabled)(), sp.is_grad_enabled()) == (False, True)


def test_threads_lose_none_of_a_shared_gradient():
    x = leaf([0] * 2000)
    in_threads([lambda: x.sum().backward()] * 4, repeats=100)
    assert set(x.grad.tolist()) == {400}


@pytest.mark.parametrize("is_eager", [False, True])
def test_backward_frees_the_graph_without_the_cycle_collector(is_eager):
    gc.disable()
    try:
        with sp.eager(is_eager):
            hidden = leaf([1, 2]).exp()
            saved = weakref.ref(hidden._storage.array)
            loss = hidden[None].tanh().sum()
            del hidden
            assert saved() is not None
            loss.backward()
            loss.item()
        assert saved() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda x: (x * 2).backward(), ValueError, r"shape \(2,\) is not a single value"),
        (lambda x: x.backward(sp.ones(3)), ValueError, r"shape \(3,\), but the tensor has \(2,\)"),
        (lambda x: x.detach().sum().backward(), RuntimeError, "does not depend on any"),
        (lambda x: (x * 2).requires_grad_(False), RuntimeError, "use detach"),
        (lambda x: x.long().requires_grad_(), TypeError, "int64 cannot require a gradient"),
        (lambda x: setattr(x, "grad", sp.ones(3)), ValueError, r"grad: .*\(3,\).*\(2,\)"),
        (lambda x: setattr(x, "data", x.long()), TypeError, "int64 cannot require a gradient"),
        (lambda x: setattr(x * 2, "data", sp.ones(1)), ValueError, r"data: .*\(1,\).*\(2,\)"),
    ],
)
def test_mistakes_are_named(mistake, error, message, mode):
    with pytest.raises(error, match=message):
        mode(mistake)(leaf([1, 2]))
