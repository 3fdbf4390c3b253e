"""`autograd.Function` against PyTorch's, and `gradcheck`."""

import numpy as np
import pytest
from helpers import arrays_in, assert_close, assert_same
from twins import differentiated

import sampan as sp
from sampan.autograd import Function, grad, gradcheck


def function(forward, backward, lib=sp):
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Custom", (lib.autograd.Function,), methods).apply


def mixer(lib):
    """Several arguments and results, and a backward pass that is not the true derivative."""

    def forward(ctx, x, scale, w):
        y = (x * w).tanh()
        ctx.save_for_backward(x, None, w, y)
        ctx.scale, ctx.is_negative = scale, x < 0
        return y, x + scale, x.argmax(-1), w * 2

    def backward(ctx, grad_y, grad_shifted, _, grad_doubled):
        x, _, w, y = ctx.saved_tensors
        grad_x = grad_y * w * y + grad_shifted * ctx.scale
        grad_x[ctx.is_negative] = 0.5
        grad_w = (grad_y * x).sum(0) + grad_doubled if ctx.needs_input_grad[2] else None
        return grad_x, None, grad_w

    return function(forward, backward, lib)


def reversed_gradient(lib):
    return function(lambda ctx, x: x, lambda ctx, grad: -3 * grad, lib)


def scaled_exp(lib):
    def forward(ctx, x, w):
        y = (x * w).exp()
        ctx.save_for_backward(x, w, y)
        return y

    def backward(ctx, grad):
        x, w, y = ctx.saved_tensors
        return grad * y * w, (grad * y * x).sum(0)

    return function(forward, backward, lib)


def loop(lib, cell, state, xs):
    if lib is sp:
        return sp.scan(cell, state, xs)
    ys = []
    for x in xs:
        state, y = cell(state, x)
        ys.append(y)
    return state, lib.stack(ys)


def arrays(*shapes):
    rng = np.random.default_rng(0)
    return [rng.uniform(-1, 1, shape) for shape in shapes]


def several_results(lib, x, w):
    y, shifted, best, _ = mixer(lib)(x[0], 2.0, w)
    assert not best.requires_grad
    return [y, shifted * best[:, None], mixer(lib)(x[1], 3.0, w.detach())[0]]


def in_a_cell(lib, xs, w):
    def cell(h, x):
        y, shifted, _, _ = mixer(lib)(h * x, 0.5, reversed_gradient(lib)(w))
        return reversed_gradient(lib)(y) * shifted, y * y

    return list(loop(lib, cell, xs[0], xs))


def second_derivative(lib, xs, w):
    def cell(h, x):
        y = scaled_exp(lib)(h * x, w)
        return (y * y).sin(), y

    total = loop(lib, cell, xs[0], xs)[1].sum() + scaled_exp(lib)(xs[1], w).sum()
    return list(lib.autograd.grad(total, [xs, w], create_graph=True))


@pytest.mark.parametrize("use", [several_results, in_a_cell, second_derivative])
def test_values_and_gradients_match_pytorch(use, mode, torch):
    inputs = arrays((4, 3, 5), (5,))
    ours = differentiated(sp, lambda *xs: use(sp, *xs), inputs, mode=mode)
    assert_close(ours, differentiated(torch, lambda *xs: use(torch, *xs), inputs))


def test_new_lengths_and_batches_share_a_trace():
    def slope(xs, w):
        return grad(sum(y.sum() for y in in_a_cell(sp, xs, w)), [xs, w])

    compiled = sp.compile(slope, static=True)  # otherwise the cell's `backward` runs at each step
    for shape in [(4, 3, 5), (6, 2, 5), (5, 7, 5)]:
        inputs = [sp.tensor(x, requires_grad=True) for x in arrays(shape, (5,))]
        assert_close(compiled(*inputs), slope(*inputs))
    assert compiled.traces == 2


def test_a_draw_made_in_a_cell_is_the_one_that_backward_sees(mode):
    def forward(ctx, w):
        ctx.noise = sp.rand(5)
        return w * ctx.noise

    noisy = function(forward, lambda ctx, grad: grad * ctx.noise)

    @mode
    def run(w):
        ys = sp.scan(lambda state, x: (None, noisy(w)), None, sp.zeros(4))[1]
        return ys.sum(0), grad(ys.sum(), w)[0]

    assert_close(*run(sp.ones(5, requires_grad=True)))


def test_backward_may_recompute_and_differentiate(mode):
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    def backward(ctx, grad_output):
        with sp.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            return grad(x.sin(), x, grad_output)

    x = sp.randn(5, requires_grad=True)
    assert_close(mode(lambda x: grad(function(forward, backward)(x).sum(), x)[0])(x), x.cos())


def test_a_shared_gradient_may_be_changed_in_place(mode):
    doubling = function(lambda ctx, x: x, lambda ctx, grad: grad.mul_(2))
    slope = mode(lambda x: grad(((x + doubling(x)) * sp.arange(2.0)).sum(), x)[0])
    assert slope(sp.ones(2, requires_grad=True)).tolist() == [0, 3]


def test_nothing_is_recorded_without_gradients():
    with sp.no_grad():
        assert not reversed_gradient(sp)(sp.ones(2, requires_grad=True)).requires_grad


def overwriting_what_was_saved(x):
    h = x * 2
    y = scaled_exp(sp)(h[None], x)
    h.add_(1)
    return y


def writing_outside_a_cell(x):
    seen = sp.zeros(())
    counting = function(lambda ctx, x: x, lambda ctx, grad: grad * seen.add_(1))
    return sp.scan(lambda state, each: (None, counting(each)), None, x)[1]


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (overwriting_what_was_saved, RuntimeError, "overwritten in place"),
        (writing_outside_a_cell, RuntimeError, "cannot write to a tensor from outside"),
        (Function.apply, NotImplementedError, "static method forward"),
        (function(lambda ctx, x: x, lambda ctx, g: (g, g)), RuntimeError, "2 gradients for 1"),
        (function(lambda ctx, x: x, lambda ctx, g: g[:1]), RuntimeError, r"shape \(1,\) for"),
        (function(lambda ctx, x: x.mul_(2), None), RuntimeError, "wrote to an argument"),
        (function(lambda ctx, x: [x], None), TypeError, "flat tuple"),
        (lambda x: function(None, None)([x]), TypeError, "inside argument 0"),
    ],
)
def test_mistakes_are_named(mistake, error, message, mode):
    with pytest.raises(error, match=message):
        mode(lambda x: mistake(x).sum().backward())(sp.ones(2, requires_grad=True))


def test_gradcheck_passes_true_gradients_and_restores_its_inputs():
    layer = sp.nn.Linear(3, 2).double()
    inputs = [sp.tensor(x, requires_grad=True) for x in arrays((2, 3), (3,))]
    inputs += [0.5, *layer.parameters()]
    before = arrays_in(inputs)
    assert gradcheck(lambda x, w, k, *_: (layer(scaled_exp(sp)(x, w)) * k, x.argmax(), w), inputs)
    assert_same(inputs, before)
    assert layer.weight.grad is None


def test_gradcheck_locates_a_wrong_gradient():
    x = sp.tensor([1.0, 2.0], dtype=sp.float64, requires_grad=True)
    wrong = function(lambda ctx, x: x * 2, lambda ctx, g: g * sp.tensor([2, 3]))
    with pytest.raises(RuntimeError, match=r"output 1 at \(1,\) .* input 0 at \(1,\) is 3, .* 2$"):
        gradcheck(lambda x: (x, wrong(x)), x)
    assert not gradcheck(wrong, x, raise_exception=False)
    assert not gradcheck(lambda x: x.detach() * 2, x, raise_exception=False)
    assert not gradcheck(lambda x: (x - 1).sqrt(), x, raise_exception=False)


def test_gradcheck_refuses_a_check_that_would_mean_nothing():
    with pytest.raises(TypeError, match="input 0 is float32"):
        gradcheck(sp.sin, sp.ones(2, requires_grad=True))
    with pytest.raises(ValueError, match="no input requires a gradient"):
        gradcheck(sp.sin, sp.ones(2).double())
    with pytest.raises(ValueError, match="no floating-point tensor"):
        gradcheck(lambda x: x > 0, sp.ones(2).double().requires_grad_())
