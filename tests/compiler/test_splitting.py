"""Loops whose rows threads divide among themselves, and loops in which they must not."""

import numpy as np
import pytest
from helpers import assert_close

import sampan as sp
from sampan import nn
from sampan.core.deferred.programs import backend_at
from sampan.nn import functional as F

pytestmark = pytest.mark.skipif(backend_at(None).toolchain is None, reason="there is no C compiler")

WIDTH = 24


def normalised(h, x, weight, memory):
    return F.layer_norm(x + h @ weight, [WIDTH], weight[0], weight[1]).tanh()


def attending(h, x, weight, memory):
    scores = (memory @ (x + h @ weight)[:, :, None]).softmax(1)
    return (scores.transpose(1, 2) @ memory)[:, 0].tanh()


def nested(h, x, weight, memory):
    return sp.scan(lambda s, w: ((s @ weight + w + x).tanh(), None), h, weight[:3])[0]


def centred(h, x, weight, memory):
    return (x + h @ weight - h.mean(0)).tanh()


def reversed_rows(h, x, weight, memory):
    return (x + h.flip(0) @ weight).tanh()


def rolled(h, x, weight, memory):
    return (x + sp.cat([h[1:], h[:1]]) @ weight).tanh()


def mixed_rows(h, x, weight, memory):
    return (x + (x @ h.T / WIDTH) @ h @ weight).tanh()


def looked_up(h, x, weight, memory):
    return (x + h[x.argmax(1)] @ weight).tanh()


def transposed(h, x, weight, memory):
    return (x + h.T @ weight).tanh()


INDEPENDENT = [normalised, attending]


@pytest.mark.parametrize(
    "cell",
    [*INDEPENDENT, nested, centred, reversed_rows, rolled, mixed_rows, looked_up, transposed],
)
def test_results_do_not_depend_on_the_threads(monkeypatch, cell):
    def function(xs, weight, memory):
        weight = weight.detach().requires_grad_()
        _, ys = sp.scan(lambda h, x: (cell(h, x, weight, memory),) * 2, xs[0], xs)
        return ys, *sp.autograd.grad(ys.sum(), [weight])

    # As many rows as columns, so that sizes alone cannot tell them apart
    inputs = sp.randn(9, WIDTH, WIDTH), sp.randn(WIDTH, WIDTH) / 9, sp.randn(WIDTH, 5, WIDTH) / 3
    compiled, backend = sp.compile(function), backend_at(None)
    forward = next(x for x in compiled.program(*inputs).splitlines() if x.startswith("for"))
    assert ("on any of 24 rows" in forward) == (cell in INDEPENDENT)

    monkeypatch.setattr(backend, "threads", 1)
    alone = compiled(*inputs)
    for result, expected in zip(alone, function(*inputs), strict=True):
        np.testing.assert_allclose(result.numpy(), expected.numpy(), rtol=1e-4, atol=1e-4)
    for backend.threads in (2, 5, 32):
        assert all(map(sp.equal, compiled(*inputs), alone))


def test_threads_take_their_rows_through_an_inner_loop_too(monkeypatch):
    def function(xs, weight):
        return sp.scan(lambda h, x: (nested(h, x, weight, None),) * 2, xs[0], xs)

    monkeypatch.setattr(backend_at(None), "threads", 5)
    inputs = sp.randn(9, WIDTH, WIDTH), sp.randn(WIDTH, WIDTH) / 9
    compiled = sp.compile(function)
    assert "in range(9), on any of 24 rows" in compiled.program(*inputs)
    assert_close(compiled(*inputs), function(*inputs))


def test_a_weight_for_each_step_gives_the_same_bits_on_any_threads(monkeypatch):
    compiled = sp.compile(lambda h, ws: sp.scan(lambda h, w: (h @ w.T, None), h, ws)[0])
    inputs, backend = (sp.randn(24, 256), sp.randn(3, 256, 256)), backend_at(None)
    monkeypatch.setattr(backend, "threads", 1)
    alone = compiled(*inputs)
    backend.threads = 4  # so that each would have few enough rows for dot products
    assert sp.equal(compiled(*inputs), alone)


def test_two_biases_share_their_totals_by_row():
    def function(xs, *biases):
        h, _ = sp.scan(lambda h, x: ((h * x + biases[0] + biases[1]).tanh(), None), xs[0], xs)
        return sp.autograd.grad(h.sum(), biases)

    inputs = sp.randn(5, 4, 3), *(sp.randn(3, requires_grad=True) for _ in range(2))
    assert_close(sp.compile(function)(*inputs), function(*inputs))


def test_a_padded_batch_of_any_size_is_divided(monkeypatch):
    monkeypatch.setattr(backend_at(None), "threads", 3)
    model = nn.LSTM(5, 40, bidirectional=True)

    def function(xs, lengths):
        ys = model(xs, lengths=lengths)[0]
        return ys, *sp.autograd.grad(ys.sum(), list(model.parameters()))

    compiled = sp.compile(function)
    for steps, batch in [(7, 11), (9, 13), (12, 2), (30, 1), (8, 17)]:
        inputs = sp.randn(steps, batch, 5), sp.randint(steps + 1, (batch,))
        for result, expected in zip(compiled(*inputs), function(*inputs), strict=True):
            np.testing.assert_allclose(result.numpy(), expected.numpy(), rtol=1e-4, atol=1e-5)
    loops = [line for line in compiled.program(*inputs).splitlines() if line.startswith("for")]
    assert len(loops) == 4
    assert all("on any of" in line for line in loops)
