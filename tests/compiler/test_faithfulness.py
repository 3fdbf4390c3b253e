"""Programs that tempt a pass to change their meaning."""

import pytest
from helpers import arrays_in, assert_close, assert_same

import sampan as sp
from sampan import nn
from sampan.core.functions import require_finite


def test_a_state_that_the_loss_never_uses_adds_no_nan(mode):
    weight = sp.ones(2, requires_grad=True)

    def cell(state, x):
        h, norms = state
        h = (h + x * weight).tanh()
        return (h, norms + h.square().sum().sqrt()), None  # whose gradient at zero is infinite

    def gradient(xs):
        return sp.autograd.grad(sp.scan(cell, (sp.zeros(2), sp.zeros(())), xs)[0][0].sum(), weight)

    xs = sp.tensor([[0.0, 0.0], [1.0, 2.0]])
    assert_close(mode(gradient)(xs), xs[1] / ((xs[1].exp() + (-xs[1]).exp()) / 2) ** 2)


def test_adding_zero_clears_the_sign_of_zero(mode):
    def function(x, rows):
        table = sp.ones(2, requires_grad=True)
        (scattered,) = sp.autograd.grad(table[rows].sum(), table)
        return x + 0, sp.zeros_like(x) + x, x + -0.0, x - 0, x + scattered

    results = mode(function)(sp.tensor([-0.0, -0.0]), sp.tensor([1]))
    expected = [[0.0, 0.0], [0.0, 0.0], [-0.0, -0.0], [-0.0, -0.0], [0.0, 1.0]]
    assert_same(results, list(sp.tensor(expected)))


def test_a_python_zero_keeps_its_sign():
    layer = nn.Identity()
    by_argument = sp.compile(lambda x, scale: x * scale)
    by_attribute = sp.compile(lambda x: x * layer.scale)
    for layer.scale in (0.0, -0.0, 0.0):
        results = by_argument(sp.ones(1), layer.scale), by_attribute(sp.ones(1))
        assert_same(results, [sp.tensor([layer.scale])] * 2)


def test_a_captured_sum_is_not_reassociated_into_a_running_total(mode):
    def total(a, b, xs):
        offset = a + b
        return sp.scan(lambda h, x: (h + offset + x, None), sp.zeros(()), xs)[0]

    assert mode(total)(sp.tensor(1e8), sp.tensor(-1e8), sp.ones(4)).item() == 4


def test_an_index_is_checked_even_if_it_selects_nothing(mode, device):
    with pytest.raises(IndexError, match="index 5 is out of range for size 3"):
        mode(lambda table, i: (table[i][:, :0], i + 1))(
            sp.ones(3, 2, device=device), sp.tensor([0, 5])
        )


def test_one_value_stored_many_times():
    compiled = sp.compile(lambda x: sp.stack([x.exp()] * 1100))
    for size in (3, 4):
        assert sp.equal(compiled(sp.zeros(size)), sp.ones(1100, size))


def test_a_sum_has_the_same_bits_before_and_after_its_axis_turns_symbolic():
    total = sp.compile(sp.sum)
    inputs = list(sp.randn(8, 65536))
    before = [total(x).item() for x in inputs]
    total(sp.ones(9))
    assert [total(x).item() for x in inputs] == before


def test_a_failed_step_leaves_running_statistics_and_weights_as_they_were(device):
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(8, 3))
    optimizer = sp.optim.Adam(model.to(device).parameters())

    @sp.compile
    def step(x, labels):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), labels)
        loss = require_finite(loss, loss, "the loss")
        loss.backward()
        optimizer.step()
        return loss

    x, labels = sp.randn(2, 1, 4, 4), sp.tensor([0, 2])
    step(x, labels)
    before = arrays_in([model.state_dict(), optimizer.state_dict()["state"]])
    with pytest.raises(IndexError):
        step(x, labels + 1)
    with pytest.raises(FloatingPointError):
        step(x * float("nan"), labels)
    assert_same([model.state_dict(), optimizer.state_dict()["state"]], before)


def test_a_table_row_that_nothing_looks_up_may_hold_anything():
    model = nn.Sequential(nn.Embedding(5, 6), nn.Linear(6, 8), nn.Tanh())
    model[0].weight.detach()[4] = float("nan")

    def gradients(tokens):
        output = model(tokens)
        return output, sp.autograd.grad(output.square().sum(), list(model.parameters()))

    compiled = sp.compile(gradients)
    for length in (30, 7, 1):
        tokens = sp.randint(4, (length, 3))
        assert all(grad.isfinite().all() for grad in compiled(tokens)[1])
        assert_close(compiled(tokens), gradients(tokens))
