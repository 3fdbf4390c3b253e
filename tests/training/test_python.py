"""The Python of a model and a loss runs on every step, against the loop written out."""

import math
import random

import numpy as np
import pytest
from division_cases import CASES, Square, assert_as_written_out, built, trained, weights_of
from helpers import assert_same
from training_cases import At, Crash, batch, crash, shifting_trainer

import sampan as sp
from sampan import nn, optim
from sampan.core.deferred import programs
from sampan.nn import functional as F
from sampan.training import Callback

pytestmark = pytest.mark.on_numpy


class Wilful(nn.Linear):
    """It counts, tosses coins, looks at values, and overwrites what its last call has read."""

    def __init__(self):
        super().__init__(4, 4)
        self.calls, self.peaks, self.scale = 0, [], sp.ones(4)

    def forward(self, x):
        self.calls += 1
        output = super().forward(x * np.random.beta(2, 2)) * self.scale.mul_(0.9)
        self.peaks.append(output.max().item())
        return (output.tanh() if random.random() < 0.5 else output) * min(self.calls / 5, 1)


def positive_errors(output, target):
    return (output - target)[target > 0].square()


def wilful():
    sp.manual_seed(0)
    batches = [(sp.randn(n, 4), sp.randn(n, 4)) for n in (5, 3) * 4]
    model = Wilful()
    random.seed(0)
    np.random.seed(0)
    return model, optim.SGD(model.parameters(), 0.1), batches


@pytest.mark.parametrize("accumulation", [1, 2])
def test_each_batch_runs_the_python_once(accumulation):
    expected, optimizer, batches = wilful()
    with sp.eager():
        for start in range(0, len(batches), accumulation):
            group = batches[start : start + accumulation]
            count = sum((y > 0).sum() for _, y in group)
            optimizer.zero_grad()
            for x, y in group:
                (positive_errors(expected(x), y).sum() / count).backward()
            optimizer.step()

    model, optimizer, batches = wilful()
    loss = lambda output, target: positive_errors(output, target).mean()  # noqa: E731
    sp.Trainer(model, optimizer, loss, accumulation=accumulation, progress=False).fit(batches)
    assert model.calls == len(batches)
    np.testing.assert_allclose(model.peaks, expected.peaks, atol=1e-5)
    np.testing.assert_allclose(weights_of(model), weights_of(expected), atol=1e-6)


@pytest.mark.parametrize("compile", [False, True])
def test_a_loss_that_branches_repeats_no_step_and_is_still_weighed_by_its_count(compile):
    class Loss:
        calls = 0

        def __call__(self, output, target):
            self.calls += 1
            value = (output - target).sum() / len(target)
            return value.sqrt() if value > 10 else value

    trainer, loss = shifting_trainer(compile=compile), Loss()
    trainer = sp.Trainer(trainer.model, trainer.optimizer, loss, compile=compile)
    batches = [(sp.full((n, 2), x / 2), sp.zeros(n, 2)) for n, x in [(4, 1), (2, 16), (4, 2)]]
    (record,) = trainer.fit(batches)
    assert (loss.calls, record["loss"]) == (3, (4 * 1 + 2 * 4 + 4 * 2) / 10)


def test_a_function_of_a_sum_is_divided_only_eagerly():
    case = CASES["sum"]._replace(loss=lambda m, o, t: Square.apply(F.l1_loss(o, t)))
    assert_as_written_out(trained(case), case)
    assert_as_written_out(trained(case, (5, 3), compile=False), case)
    with pytest.raises(ValueError, match="compile=False"):
        trained(case, (5, 3))


def test_a_total_that_stays_zero_is_analysed_once():
    model, optimizer, _, batches = built(CASES["sum"])
    calls = []

    def loss(output, target):
        calls.append(len(target))
        return F.mse_loss(output, target) + (output - 99).relu().mean()

    trainer = sp.Trainer(model, optimizer, loss, accumulation=3, progress=False)
    trainer.fit(batches)
    calls.clear()
    trainer.fit(batches)
    assert len(calls) == 3


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize("is_built_in", [False, True])
def test_a_step_whose_python_fails_changes_no_tensor(compile, accumulation, is_built_in):
    class Checked(nn.Sequential):
        def forward(self, x):
            output = super().forward(x)
            if output.isnan().any():
                raise Crash
            return output

    model = Checked(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))
    loss = F.mse_loss if is_built_in else lambda o, t: (o - t).square().mean()
    options = {"accumulation": accumulation, "compile": compile, "progress": False}
    trainer = sp.Trainer(model, optim.SGD(model.parameters(), 0.1), loss, **options)
    good = sp.randn(4, 4), sp.randn(4, 4)
    trainer.fit([good] * accumulation)
    before = {name: x.clone() for name, x in model.state_dict().items()}, sp.get_rng_state()
    with pytest.raises(Crash):
        trainer.fit([good, good, (good[0] * math.nan, good[1])][-accumulation:])
    assert_same((dict(model.state_dict()), sp.get_rng_state()), before)
    assert all(x.grad is None for x in model.parameters())


def test_a_divergence_is_told_in_one_line():
    with pytest.raises(FloatingPointError, match=r"\Athe loss at step 1 is not finite[^\n]*\Z"):
        shifting_trainer(compile=True).fit([batch(math.nan)])


@pytest.mark.parametrize("compile", [False, True])
def test_between_steps_only_compiled_functions_wait_on_a_tape(compile, monkeypatch):
    """The rounding of plain code would depend on how often it had run before."""
    weight, double = sp.ones(300, 300), sp.compile(lambda x: x * 2)
    sp.Device("cpu").synchronize()
    monkeypatch.setattr(programs.plain, "prepare", None)

    def batches():
        yield (weight @ weight)[0], sp.zeros(300)

    action = At(1, lambda run: double(weight @ weight).sum().item())
    shifting_trainer(compile=compile, callbacks=[action]).fit(batches())
    assert double.traces == compile


@pytest.mark.slow
@pytest.mark.parametrize("accumulation", [1, 2])
def test_numbers_that_python_changes_resume_bit_for_bit(accumulation, tmp_path):
    class Annealed(nn.Linear):
        heat, _calls = 1.0, 0

        def forward(self, x):
            self._calls += 1
            scores = super().forward(x) / self.heat
            return scores.softmax(1) * random.uniform(1, 2) + scores / self._calls

    class Cooling(Callback):
        def on_step(self, run, loss):
            run.model.heat = 1 + 0.37 * run.step

    def ending(out, *callbacks):
        sp.manual_seed(0)
        random.seed(0)
        model, batches = Annealed(16, 16), [(sp.randn(9, 16), sp.randn(9, 16)) for _ in range(12)]
        options = {"accumulation": accumulation, "callbacks": [Cooling(), *callbacks]}
        loss = lambda o, t: (o - t).square().mean()  # noqa: E731
        trainer = sp.Trainer(model, optim.Adam(model.parameters()), loss, **options)
        trainer.fit(batches, out=tmp_path / out, resume=True, save_every=1)
        return weights_of(model)

    with pytest.raises(Crash):
        ending("broken", At(4, crash))
    np.testing.assert_array_equal(ending("broken", At(0, crash)), ending("whole"))
