import io
import json
import math
import sys
from unittest.mock import Mock

import numpy as np
import pytest

import sampan as sp
from sampan import nn, optim
from sampan.nn import functional as F
from sampan.optim.lr_scheduler import OneCycleLR


class Shift(nn.Module):
    def __init__(self):
        self.shift = nn.Parameter(sp.zeros(()))

    def forward(self, x):
        return x + self.shift


def difference(output, target):
    return (output - target).mean()


def batch(*losses):
    """A batch whose items have these losses under a `Shift` of zero."""
    return sp.tensor(losses, dtype=sp.float32), sp.zeros(len(losses))


def shifting_trainer(lr=0.0, **options):
    model = Shift()
    options = {"compile": False, **options}
    return sp.Trainer(model, optim.SGD(model.parameters(), lr=lr), difference, **options)


@pytest.mark.parametrize("compile", [False, True])
def test_fit_equals_the_loop_written_out(compile):
    def parts():
        sp.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.25), nn.Linear(8, 3))
        optimizer = optim.Adam(model.parameters())
        return model, optimizer, OneCycleLR(optimizer, 0.05, total_steps=6)

    batches = [(sp.randn(5, 4), sp.randint(3, (5,))) for _ in range(3)]
    expected, optimizer, schedule = parts()
    for x, y in batches * 2:
        optimizer.zero_grad()
        F.cross_entropy(expected(x), y).backward()
        assert nn.utils.clip_grad_norm_(expected.parameters(), 0.1) > 0.1
        optimizer.step()
        schedule.step()

    model, optimizer, schedule = parts()
    trainer = sp.Trainer(model, optimizer, scheduler=schedule, max_grad_norm=0.1, compile=compile)
    trainer.fit(batches, epochs=2)
    for ours, theirs in zip(model.parameters(), expected.parameters(), strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-5, atol=1e-6)


def test_warm_steps_trace_nothing():
    model, loss = Shift(), Mock(wraps=difference)
    trainer = sp.Trainer(model, optim.Adam(model.parameters()), loss)
    trainer.fit([batch(1, 2)] * 2, [batch(3, 4)], epochs=2)
    traces = loss.call_count
    trainer.fit([batch(1, 2)] * 5, [batch(3, 4)], epochs=3)
    assert loss.call_count == traces


@pytest.mark.parametrize("compile", [False, True])
def test_k3_means_weigh_each_item_equally(compile):
    batches = [batch(1, 1), batch(4)]
    (record,) = shifting_trainer(compile=compile).fit(batches, batches)
    assert (record["loss"], record["valid_loss"]) == (2, 2)


@pytest.mark.parametrize(
    ("loss", "ignored"), [(F.cross_entropy, -100), (nn.CrossEntropyLoss(ignore_index=0), 0)]
)
def test_ignored_targets_carry_no_weight(loss, ignored):
    logits, targets = sp.randn(6, 3), sp.tensor([1, ignored, ignored, 2, 1, 2])
    trainer = sp.Trainer(Shift(), loss=loss, compile=False)
    scores = trainer.evaluate(zip(logits.split(3), targets.split(3), strict=True))
    assert scores["loss"] == pytest.approx(loss(logits, targets).item(), rel=1e-6)


@pytest.mark.parametrize("compile", [False, True])
def test_state_is_carried_within_a_pass_but_its_gradient_is_not(compile):
    class RunningSum(Shift):
        def forward(self, x, state):
            total = x + self.shift + (0 if state is None else state)
            return total, total

    model = RunningSum()
    optimizer = optim.SGD(model.parameters(), lr=0.0)
    trainer = sp.Trainer(model, optimizer, difference, stateful=True, compile=compile)
    history = trainer.fit([batch(1)] * 3, [batch(10)] * 2, epochs=2)
    assert [(x["loss"], x["valid_loss"]) for x in history] == [(2, 15), (2, 15)]

    optimizer.param_groups[0]["lr"] = 1.0
    trainer.fit([batch(1)] * 3)
    assert model.shift.item() == -3  # through the state too, it would be -(1 + 2 + 3)


def test_each_phase_has_its_mode_and_the_callers_is_restored():
    class Mode(Shift):
        def forward(self, x):
            return super().forward(x) + float(self.training)

    model = nn.Sequential(Mode(), nn.Dropout(0.0)).eval()
    model[1].train()
    trainer = sp.Trainer(model, optim.SGD(model.parameters(), lr=0.0), difference, compile=False)
    history = trainer.fit([batch(0)], [batch(0)], epochs=2)
    assert [(x["loss"], x["valid_loss"]) for x in history] == [(1, 0), (1, 0)]
    assert [module.training for module in model.modules()] == [False, False, True]


def test_steps_may_span_passes_and_end_inside_one():
    trainer = shifting_trainer(lr=1.0)
    history = trainer.fit([batch(0)] * 3, steps=7)
    assert [(x["epoch"], x["step"]) for x in history] == [(1, 3), (2, 6), (3, 7)]
    assert trainer.model.shift.item() == -7


def test_an_endless_generator_of_arrays_will_do():
    def endless():
        while True:
            yield np.ones(2, np.float32), np.zeros(2, np.float32)

    (record,) = shifting_trainer().fit(endless(), steps=4)
    assert (record["step"], record["loss"]) == (4, 1)


def test_a_spent_generator_is_an_error_rather_than_an_empty_epoch():
    with pytest.raises(ValueError, match=r"no training batches.*generator"):
        shifting_trainer().fit(iter([batch(1)]), epochs=2)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_loss_that_is_not_finite_stops_the_run(value):
    with pytest.raises(FloatingPointError, match=f"loss at step 3 is {value}"):
        shifting_trainer().fit([batch(1), batch(1), batch(value), batch(1)])
    with pytest.raises(FloatingPointError, match=f"validation loss after step 1 is {value}"):
        shifting_trainer().fit([batch(1)], [batch(value)])


@pytest.mark.parametrize(
    "length", [{"epochs": 0}, {"epochs": 1.5}, {"steps": -1}, {"epochs": 1, "steps": 1}]
)
def test_the_length_of_a_run_must_make_sense(length):
    with pytest.raises(ValueError, match="either epochs or steps"):
        shifting_trainer().fit([batch(1)], **length)


def test_misuse_is_explained():
    with pytest.raises(ValueError, match="needs an optimizer"):
        sp.Trainer(Shift()).fit([batch(1)])
    with pytest.raises(TypeError, match=r"\(\*inputs, target\), not Tensor"):
        shifting_trainer().fit([sp.zeros(2, 2)])


def test_records_go_to_the_metrics_file_and_as_plain_lines_to_a_log(tmp_path, capsys):
    path = tmp_path / "metrics.jsonl"
    shifting_trainer(metrics_file=path).fit([batch(1)] * 100 + [batch(4)] * 50, [batch(3)])
    records = [json.loads(line) for line in path.read_text().splitlines()]
    assert all(record.pop("seconds") >= 0 for record in records)
    assert records == [
        {"event": "step", "epoch": 1, "step": 100, "loss": 1, "lr": 0},
        {"event": "epoch", "epoch": 1, "step": 150, "loss": 2, "valid_loss": 3},
    ]
    out, err = capsys.readouterr()
    assert out == ""
    assert [line.rsplit("  ", 1)[0] for line in err.splitlines()] == [
        "epoch 1  step 100/150  loss 1.0000",
        "epoch 1  step 150/150  loss 2.0000  valid_loss 3.0000",
    ]


def test_a_terminal_gets_a_bar_and_only_the_summaries(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    terminal = Terminal()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    shifting_trainer().fit([batch(1)] * 101)
    assert "━" in terminal.getvalue()
    assert "step 101/101" in terminal.getvalue()
    assert "step 100/101" not in terminal.getvalue()


def test_progress_can_be_turned_off(capsys):
    shifting_trainer(progress=False).fit([batch(1)])
    assert capsys.readouterr() == ("", "")
