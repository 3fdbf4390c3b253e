"""Accumulation and evaluation against whole batches, for losses of any kind."""

import math

import numpy as np
import pytest
from division_cases import (
    CASES,
    Case,
    Centred,
    assert_as_written_out,
    built,
    contrastive,
    ignoring,
    parts_of,
    trained,
    weights_of,
    written_out,
)
from helpers import assert_same
from training_cases import At

import sampan as sp
from sampan import nn, optim
from sampan.core.deferred.programs import Programs
from sampan.nn import functional as F
from sampan.training.replicas import Division
from sampan.training.state import saved

pytestmark = pytest.mark.on_numpy

both_modes = pytest.mark.parametrize("compile", [False, True])


def trainer_for(model, loss, lr=0.1, **options):
    return sp.Trainer(model, optim.SGD(model.parameters(), lr), loss, progress=False, **options)


@both_modes
@pytest.mark.parametrize("name", CASES)
def test_parts_give_the_update_and_the_loss_of_the_whole(name, compile):
    assert_as_written_out(trained(CASES[name], (4, 1, 3), compile=compile), CASES[name])


@both_modes
@pytest.mark.parametrize("name", ["ignore_index", "row weights", "by len", "time first"])
def test_the_training_loss_does_not_depend_on_the_batch_size(name, compile):
    model, _, loss, (first, second, _) = built(CASES[name])
    expected = trainer_for(model, loss, 0, compile=compile).fit([first, second])[0]["loss"]
    parts = [
        *parts_of(first, CASES[name].dims, (5, 3)),
        *parts_of(second, CASES[name].dims, (5, 3)),
    ]
    (record,) = trainer_for(model, loss, 0, compile=compile).fit(parts, parts)
    assert [record["loss"], record["valid_loss"]] == pytest.approx([expected] * 2, rel=1e-5)


@both_modes
@pytest.mark.parametrize("per_token", [False, True])
def test_accumulated_batches_may_differ_in_length(compile, per_token):
    def loss(output, target):
        errors = (output - target).square()
        return errors.mean() if per_token else errors.sum((1, 2)).mean()

    batches = [(sp.randn(n, time, 4), sp.randn(n, time, 4)) for n, time in [(2, 3), (3, 7)]]
    model = nn.Linear(4, 4)
    total = sum((model(x) - y).square().sum() for x, y in batches)
    (slope,) = sp.autograd.grad(total / ((6 + 21) * 4 if per_token else 5), model.weight)
    expected = (model.weight - 0.1 * slope).detach().numpy()
    trainer_for(model, loss, accumulation=2, compile=compile).fit(batches)
    np.testing.assert_allclose(model.weight.detach().numpy(), expected, atol=1e-6)


@both_modes
@pytest.mark.parametrize(
    ("kind", "loss", "options", "message"),
    [
        (nn.Linear, contrastive, {}, "as in a contrastive loss"),
        (nn.Linear, contrastive, {"count": len}, "as in a contrastive loss"),
        (nn.Linear, lambda o, t: (o @ t.T - 99).relu().sum(1).mean(), {}, "contrastive"),
        (nn.Linear, lambda o, t: (o - t).max(), {}, "not made of sums and means"),
        (nn.Linear, lambda o, t: (o[1:] - o[:-1]).abs().mean(), {}, "not made of sums"),
        (Centred, F.mse_loss, {}, "output for one example depends on the others"),
        (nn.Linear, F.mse_loss, {"count": lambda t: 1}, "count gives 1 .* but 2"),
        (nn.Linear, lambda o, t: (o - t).square().sum(), {"count": len}, "not a mean over"),
        (nn.Linear, F.mse_loss, {"batch_dim": 1}, "fails with"),
    ],
)
def test_what_cannot_be_divided_is_refused_before_any_step(kind, loss, options, message, compile):
    model, batches = kind(4, 4), [(sp.randn(5, 4), sp.randn(5, 4))] * 2
    before = weights_of(model)
    if "batch_dim" in options:  # a built-in loss needs no axis to be accumulated
        loss = lambda o, t: F.mse_loss(o @ sp.eye(4), t)  # noqa: E731
    with pytest.raises(ValueError, match=message):
        trainer_for(model, loss, accumulation=2, compile=compile, **options).fit(batches)
    np.testing.assert_array_equal(weights_of(model), before)
    trainer_for(model, loss, compile=compile).fit(batches, batches)  # whole, they all work


@both_modes
def test_a_mask_may_depend_on_the_whole_batch(compile):
    def loss(model, output, target):
        return (output - target["y"]).square().sum(1) @ (target["w"] >= target["w"].mean()).float()

    case = CASES["row weights"]._replace(loss=loss)
    weights, _ = trained(case, (5, 3), compile=compile)
    np.testing.assert_allclose(weights, written_out(case)[0], rtol=1e-5, atol=1e-5)


def test_a_wrong_batch_dim_is_refused():
    with pytest.raises(ValueError, match=r"depends on the others.* with batch_dim=0"):
        trained(CASES["time first"], (4, 4), batch_dim=0)


@both_modes
def test_a_count_that_only_suits_the_first_batch_does_no_harm(compile):
    case = CASES["ignore_index"]
    model, _, loss, batches = built(case)
    trainer = trainer_for(model, loss, accumulation=2, count=len, compile=compile)
    trainer.fit([part for batch in batches for part in parts_of(batch, (0, 0), (5, 3))])
    np.testing.assert_allclose(weights_of(model), written_out(case)[0], atol=2e-6)


@both_modes
def test_count_settles_a_mean_whose_graph_is_hidden(compile):
    class Mean(sp.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.shape = x.shape
            return x.mean()

        @staticmethod
        def backward(ctx, grad):
            return grad.expand(ctx.shape) / math.prod(ctx.shape)

    case = CASES["sum"]._replace(loss=lambda m, o, t: Mean.apply((o - t).square()))
    with pytest.raises(ValueError, match="give count="):
        trained(case, (5, 3), compile=compile)
    assert_as_written_out(trained(case, (5, 3), compile=compile, count=len), case)


@both_modes
def test_a_model_of_a_fixed_batch_can_accumulate(compile):
    class Fixed(nn.Linear):
        def forward(self, x):
            return super().forward(x.reshape(5, 4))

    x, y = sp.randn(10, 4), sp.tensor([1, 2, 3, 1, 2, 0, 0, 0, 0, 3])
    fixed, free = Fixed(4, 4), nn.Linear(4, 4)
    free.load_state_dict(fixed.state_dict())
    parts = parts_of((x, y), (0, 0), (5, 5))
    trainer_for(fixed, ignoring, accumulation=2, compile=compile).fit(parts)
    trainer_for(free, ignoring, compile=compile).fit([(x, y)])
    np.testing.assert_allclose(weights_of(fixed), weights_of(free), atol=1e-6)


@both_modes
def test_a_term_that_a_callback_switches_on_is_divided_too(compile):
    def ending(sizes):
        model, optimizer, _, batches = built(CASES["ignore_index"])
        model.is_on = False

        def loss(output, target):
            return ignoring(output, target) + (output.square().mean() if model.is_on else 0)

        options = {"accumulation": len(sizes), "compile": compile, "progress": False}
        switch = At(1, lambda run: setattr(model, "is_on", True))
        trainer = sp.Trainer(model, optimizer, loss, callbacks=[switch], **options)
        trainer.fit([part for batch in batches for part in parts_of(batch, (0, 0), sizes)])
        return weights_of(model)

    np.testing.assert_allclose(ending((5, 3)), ending((8,)), atol=1e-6)


@both_modes
def test_trials_and_measuring_leave_no_mark_on_draws_or_statistics(compile):
    def build():
        sp.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))

    batches = [(sp.randn(n, 4), sp.randn(n, 4)) for n in (5, 3)]
    expected = build()
    errors = sp.cat([expected(x) - y for x, y in batches])
    errors.square().mean().sqrt().backward()
    optim.SGD(expected.parameters(), 0.1).step()
    generator, model = sp.get_rng_state(), build()
    root = lambda o, t: F.mse_loss(o, t).sqrt()  # noqa: E731
    trainer_for(model, root, accumulation=2, compile=compile).fit(batches)
    assert_same(sp.get_rng_state(), generator)
    for name, x in expected.state_dict().items():
        np.testing.assert_allclose(model.state_dict()[name].numpy(), x.numpy(), atol=1e-6)


def test_a_count_of_targets_is_measured_without_running_the_model(monkeypatch):
    def noting(self, listing, found, executable):
        has_products.append("matmul" in executable.describe(False))
        return run(self, listing, found, executable)

    has_products, run = [], Programs.run
    monkeypatch.setattr(Programs, "run", noting)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))
    trainer_for(model, ignoring, accumulation=2).fit([built(CASES["ignore_index"])[3][0]] * 2)
    assert has_products == [False, False, True, True]


@pytest.mark.slow
def test_the_check_of_the_gradients_comes_before_an_update_in_place():
    model = nn.Linear(4, 4)
    trainer = sp.Trainer(model, optim.Adam(model.parameters()), F.mse_loss)
    portions = [Division().portion((sp.randn(3, 4), sp.randn(3, 4)), None)]
    program = trainer._steps.update.program(trainer.optimizer, portions, None, None, None, False)
    assert "copy" not in program


@both_modes
@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("fault", ["the loss", "a gradient"])
@pytest.mark.parametrize("sparse", [False, True])
def test_what_is_not_finite_changes_nothing(compile, accumulation, fault, sparse):
    def loss(output, target):  # a target of 0 has a finite root with an infinite slope
        return (output.square() * target).sqrt().mean()

    def everything():
        moments = {
            f"{n}.{k}": x for n, s in enumerate(optimizer.state.values()) for k, x in s.items()
        }
        return {name: x.clone() for name, x in (model.state_dict() | moments).items()}

    model = nn.Sequential(nn.Embedding(5, 4, sparse=sparse), nn.BatchNorm1d(4, affine=False))
    optimizer, good = optim.Adagrad(model.parameters()), (sp.arange(4), sp.ones(4, 4))
    trainer = sp.Trainer(model, optimizer, loss, accumulation=accumulation, compile=compile)
    trainer.fit([good] * accumulation)
    before, bad = everything(), (good[0], good[1] * (-1 if fault == "the loss" else 0))
    with pytest.raises(FloatingPointError, match=f"{fault} at step 1 is not finite"):
        trainer.fit([good, bad][-accumulation:])
    assert_same(everything(), before)


class Marked(nn.Linear):
    """Each call leaves a mark of every kind, and its output shows them all."""

    def __init__(self):
        super().__init__(4, 4)
        self.seen, self.scale, self.generator = [], sp.ones(4), sp.Generator()
        self.register_buffer("calls", sp.zeros(()))

    def forward(self, x):
        if not self.seen:
            self.bias.data = self.bias.data + 1
            self.weight.data.mul_(2)
        self.seen.append(len(x))
        self.calls = self.calls + 1
        noise = sp.rand(4, generator=self.generator)
        return super().forward(x) * self.scale.mul_(0.9) + noise * self.calls / len(self.seen)


class Annealed:
    calls = 0

    def __call__(self, output, target):
        self.calls += 1
        return F.mse_loss(output, target) / self.calls


@both_modes
def test_trials_leave_no_mark_on_a_model_or_a_loss_that_keeps_state(compile):
    case = CASES["sum"]._replace(model=Marked)
    (model, _, _, batches), (expected, optimizer, _, _) = built(case), built(case)
    trainer_for(model, Annealed(), compile=compile).fit(batches)
    loss = Annealed()
    for x, y in batches:
        optimizer.zero_grad()
        loss(expected(x), y).backward()
        optimizer.step()
    assert model.seen == expected.seen
    np.testing.assert_allclose(weights_of(model), weights_of(expected), atol=1e-6)


class Pooled(nn.Linear):
    """It takes only whole batches, but sequences of any length."""

    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x, names, labels=None):
        output = super().forward(x.mean(1)).reshape(len(names), 4)
        return output if labels is None else ignoring(output, labels)


@both_modes
def test_a_mean_over_time_is_not_taken_for_one_over_examples(compile):
    x, y, names = sp.randn(8, 5, 4), sp.tensor([1, 2, 3, 1, 0, 0, 2, 0]), list("abcdefgh")
    whole, divided = Pooled(), Pooled()
    divided.load_state_dict(whole.state_dict())
    parts = [(x[rows], names[rows], y[rows]) for rows in (slice(4), slice(4, 8))]
    trainer_for(whole, ignoring, compile=compile).fit([(x, names, y)])
    trainer_for(divided, ignoring, accumulation=2, compile=compile).fit(parts)
    np.testing.assert_allclose(weights_of(divided), weights_of(whole), atol=1e-6)
    returning = trainer_for(divided, lambda o, t: o, accumulation=2, compile=compile)
    with pytest.raises(ValueError, match="give count="):
        returning.fit([(*part, sp.zeros(())) for part in parts])


@both_modes
def test_a_model_may_trim_its_output_to_the_longest_example(compile):
    class Trimmed(nn.Linear):
        def forward(self, x, lengths):
            return super().forward(x[:, : int(lengths.max())])

    def batch(random, is_first):
        lengths = sp.tensor([5, 5, 4, 3, 3, 2, 2, 1])
        return sp.ones(8, 5, 4).cumsum(0) / 8, lengths, (sp.arange(5) < lengths[:, None]).long()

    def loss(model, output, target):
        return ignoring(output.transpose(1, 2), target[:, : output.shape[1]])

    case = Case(loss, batch, lambda: Trimmed(4, 4), (0, 0, 0))
    assert_as_written_out(trained(case, (4, 4), compile=compile), case)


def hardest(output, target):
    return (output - target).square().sum(1).topk(max(len(target) // 2, 1)).values.mean()


def by_largest(output, target):
    return F.mse_loss(output, target) / target.max().item()


@pytest.mark.parametrize("loss", [hardest, by_largest])
@pytest.mark.parametrize("sizes", [(4, 4), (1, 4)])
def test_rows_that_happen_to_suit_a_loss_do_not_hide_that_it_compares_them(loss, sizes):
    target = sp.tensor([[8.0], [1], [2], [9]])  # each half has one of the two hardest
    batches = [(sp.zeros(n, 1), target[:n]) for n in sizes]
    with pytest.raises(ValueError, match="would not give the update of one whole batch"):
        trainer_for(nn.Linear(1, 1), loss, accumulation=2, compile=False).fit(batches)


@pytest.mark.parametrize("sparse", [False, True])
def test_all_but_a_sparse_table_is_put_back(sparse):
    table, norm = nn.Embedding(1, 1, sparse=sparse), nn.BatchNorm1d(1)
    tensors = table.weight.detach().fill_(1), norm.weight.detach(), norm.running_var
    with sp.eager():
        restore = saved([table, norm])
    for x in tensors:
        x.zero_()
    restore()
    assert [x.item() for x in tensors] == [not sparse, 1, 1]


@pytest.mark.on_numpy
@pytest.mark.parametrize(("compile", "accumulation"), [(False, 1), (True, 1), (True, 2)])
def test_a_refused_step_puts_back_a_parameter_that_forward_wrote(compile, accumulation):
    class Centred(nn.Linear):
        def forward(self, x):
            self.bias.data.lerp_(x.mean(0), 0.1)
            return F.linear(x, self.weight)

    model, y = Centred(2, 2), sp.tensor([0, 1, 0, 1])
    before = model.bias.detach().clone()
    options = {"compile": compile, "accumulation": accumulation, "progress": False}
    trainer = sp.Trainer(model, optim.SGD(model.parameters(), lr=0.1), **options)
    batches = [(sp.randn(4, 2), y), (sp.full((4, 2), sp.nan), y)]
    with pytest.raises(FloatingPointError):
        trainer.fit(batches[-accumulation:])
    assert sp.equal(model.bias, before)
