import functools
import io
import math
import sys
from unittest.mock import Mock

import numpy as np
import pytest
from helpers import assert_close, assert_same
from training_cases import Scores, Shift, batch, difference, records_in, shifting_trainer

import sampan as sp
from sampan import nn, optim
from sampan.metrics import RMSE, Accuracy
from sampan.nn import functional as F
from sampan.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau, StepLR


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


def test_warm_steps_call_the_loss_once_each_and_build_nothing():
    model, loss = Shift(), Mock(wraps=difference)
    trainer = sp.Trainer(model, optim.Adam(model.parameters()), loss)
    trainer.fit([batch(1, 2)] * 2, [batch(3, 4)], epochs=2)
    loss.reset_mock()
    trainer.fit([batch(1, 2)] * 5, [batch(3, 4)], epochs=3)
    assert loss.call_count == 3 * (5 + 1)
    assert (trainer._steps.update.traces, trainer._steps.score.traces) == (1, 1)


@pytest.mark.parametrize("compile", [False, True])
def test_means_weigh_each_item_equally(compile):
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
    with pytest.raises(FloatingPointError, match="loss at step 3 is not finite"):
        shifting_trainer().fit([batch(1), batch(1), batch(value), batch(1)])
    with pytest.raises(FloatingPointError, match="validation loss after step 1 is not finite"):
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
    shifting_trainer().fit([batch(1)] * 100 + [batch(4)] * 50, [batch(3)], out=tmp_path)
    assert records_in(tmp_path) == [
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


@pytest.mark.parametrize("compile", [False, True])
def test_a_loss_that_is_not_finite_makes_no_update(compile):
    trainer = shifting_trainer(lr=1.0, compile=compile, accumulation=2)
    with pytest.raises(FloatingPointError, match="loss at step 2 "):
        trainer.fit([batch(1), batch(1), batch(1), batch(math.nan)])
    assert trainer.model.shift.item() == -1
    trainer.fit([batch(1), batch(1)])  # and leaves no gradient to spoil the next
    assert trainer.model.shift.item() == -2


def joined_and_accumulated(build, x, y, sizes, **options):
    """The weights and the loss after two steps on (x, y), whole and then in parts."""
    for batches in [(x, y)], list(zip(x.split(sizes), y.split(sizes), strict=True)):
        sp.manual_seed(1)
        model = build()
        optimizer = optim.SGD(model.parameters(), lr=0.5)
        trainer = sp.Trainer(model, optimizer, accumulation=len(batches), **options)
        record = trainer.fit(batches, steps=2)[-1]
        yield model.state_dict(), np.float32(record["loss"])


@pytest.mark.parametrize("compile", [False, True])
def test_unequal_micro_batches_make_the_update_of_one_batch(compile):
    x, y = sp.randn(10, 4), sp.randint(3, (10,))
    assert_close(*joined_and_accumulated(lambda: nn.Linear(4, 3), x, y, [1, 9], compile=compile))


@pytest.mark.parametrize(
    "options",
    [
        {"loss": functools.partial(F.cross_entropy, ignore_index=0)},
        {"loss": nn.CrossEntropyLoss(weight=sp.tensor([1.0, 5.0, 0.25]))},
        {
            "loss": lambda x, y: x[y == 2].sum() / (y == 2).sum().clamp(min=1),
            "count": lambda y: (y == 2).sum(),
        },
    ],
    ids=["ignored", "weighted", "counted"],
)
@pytest.mark.parametrize("sparse", [False, True])
def test_micro_batches_weigh_what_their_loss_averages_over(options, sparse):
    x, y = sp.randint(6, (10,)), sp.tensor([0, 0, 1, 2, 0, 2, 2, 1, 0, 2])
    build = functools.partial(nn.Embedding, 6, 3, sparse=sparse)
    options = {"compile": False, "max_grad_norm": 0.1, **options}
    assert_close(*joined_and_accumulated(build, x, y, [2, 3, 5], **options))


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize(("gradients", "update"), [((10, -9), 0.5), ((10, -4), 1)])
def test_clipping_comes_once_after_the_gradients_are_combined(compile, gradients, update):
    model = Shift()
    options = {"accumulation": 2, "max_grad_norm": 1, "compile": compile}
    optimizer = optim.SGD(model.parameters(), lr=1.0)
    trainer = sp.Trainer(model, optimizer, lambda x, y: (x * y).mean(), **options)
    trainer.fit([batch(gradient)[::-1] for gradient in gradients])
    assert model.shift.item() == pytest.approx(-update)


def test_the_batches_left_over_in_an_epoch_make_a_whole_step():
    trainer = shifting_trainer(lr=1.0, accumulation=2)
    assert [x["step"] for x in trainer.fit([batch(0)] * 3, epochs=2)] == [2, 4]
    assert trainer.model.shift.item() == -4


@pytest.mark.parametrize("compile", [False, True])
def test_metrics_cover_each_evaluation_and_no_other(compile):
    logits, targets = sp.eye(3), sp.tensor([0, 1, 0])
    trainer = sp.Trainer(Shift(), metrics=[Accuracy()], compile=compile)
    scores = trainer.evaluate(zip(logits.split(2), targets.split(2), strict=True))
    assert scores == pytest.approx(
        {"loss": F.cross_entropy(logits, targets).item(), "accuracy": 2 / 3}
    )
    assert trainer.evaluate([(logits[:2], targets[:2])])["accuracy"] == 1


@pytest.mark.parametrize("compile", [False, True])
def test_predict_gives_each_batchs_output_in_evaluation_mode(compile):
    model, x = nn.Sequential(Shift(), nn.Dropout(0.5)), sp.randn(3)
    outputs = sp.Trainer(model, compile=compile).predict([x, x[:2].numpy(), (x,)])
    assert_same(outputs, [x, x[:2], x])
    assert model.training
    assert not outputs[0].requires_grad


def test_inputs_and_targets_may_be_containers_of_arrays():
    class Pair(Shift):
        def forward(self, x):
            return x["a"] + self.shift, x["b"]

    def loss(outputs, targets):
        return sum(map(difference, outputs, targets))

    one = np.ones(2, np.float32)
    batches = [({"a": one, "b": 4 * one}, (one, one))]
    assert sp.Trainer(Pair(), loss=loss, compile=False).evaluate(batches) == {"loss": 3}


def scheduled(schedule, **options):
    model = Shift()
    optimizer = optim.SGD(model.parameters(), lr=1.0)
    scheduler = schedule(optimizer)
    return sp.Trainer(model, optimizer, difference, scheduler=scheduler, compile=False, **options)


@pytest.mark.parametrize(("unit", "moved"), [("step", 1.875), ("epoch", 3)])
def test_a_schedule_advances_by_step_or_by_epoch(unit, moved):
    trainer = scheduled(lambda optimizer: StepLR(optimizer, 1, 0.5), schedule_by=unit)
    trainer.fit([batch(0)] * 2, epochs=2)
    assert trainer.model.shift.item() == -moved


def test_a_plateau_schedule_follows_the_monitored_score_across_a_resumption(tmp_path):
    for epochs, loss, rate in [(1, 0, 1), (2, 10, 1), (3, 10, 0.5), (4, 10, 0.5), (5, 10, 0.25)]:
        trainer = scheduled(lambda optimizer: ReduceLROnPlateau(optimizer, factor=0.5, patience=1))
        trainer.fit([batch(0)] * 2, Scores(loss + 2), epochs=epochs, out=tmp_path, resume=True)
        assert trainer.scheduler.get_last_lr() == [rate]


@pytest.mark.parametrize(("steps", "scored"), [(6, [2, 4, 6]), (7, [2, 4, 6, 7])])
def test_validation_by_step_scores_the_last_weights_once(steps, scored):
    history = shifting_trainer().fit([batch(0)] * 3, [batch(0)], steps=steps, valid_every=2)
    assert [x["step"] for x in history if "valid_loss" in x] == scored


@pytest.mark.parametrize("compile", [False, True])
def test_statistics_describe_the_weights_and_the_gradients_before_clipping(compile, tmp_path):
    model = nn.Linear(4, 1, bias=False)
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    trainer = sp.Trainer(model, optimizer, difference, max_grad_norm=0.1, compile=compile)
    x = sp.tensor([[0.0, 2.0, -6.0, 0.0]])
    trainer.fit([(x, sp.zeros(1, 1))] * 4, out=tmp_path, statistics_every=2)
    first, last, _ = records_in(tmp_path)
    assert (first["event"], first["step"], last["step"]) == ("statistics", 2, 4)
    figures = [last[f"gradient/weight/{name}"] for name in ("mean", "std", "max_abs", "zeros")]
    assert figures == [-1, 3, 6, 0.5]
    assert last["parameter/weight/mean"] == pytest.approx(model.weight.mean().item())


def test_statistics_count_the_rows_that_a_sparse_gradient_leaves_out(tmp_path):
    model = nn.Embedding(4, 1, sparse=True)
    trainer = sp.Trainer(model, optim.SGD(model.parameters(), lr=0.1), difference, compile=False)
    trainer.fit([(sp.tensor([2, 2]), sp.zeros(2, 1))], out=tmp_path, statistics_every=1)
    assert records_in(tmp_path)[0]["gradient/weight/zeros"] == 0.75


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"accumulation": 0}, {}, "accumulation must be a positive"),
        ({"schedule_by": "batch"}, {}, "'step' or 'epoch'"),
        ({"monitor": "valid_accuracy"}, {}, "Give maximize=True or False"),
        (
            {"monitor": "valid_f1", "maximize": True},
            {"valid": [batch(1)]},
            "there are: loss, valid_loss",
        ),
        ({"metrics": [RMSE(), RMSE()]}, {"valid": [batch(1)]}, "two results are called 'rmse'"),
        ({}, {"resume": True}, "need a directory"),
        ({}, {"keep": 0}, "keep must be a positive"),
        ({}, {"valid_every": 5}, "needs validation batches"),
    ],
)
def test_options_that_cannot_work_are_refused(options, arguments, message):
    with pytest.raises(ValueError, match=message):
        shifting_trainer(**options).fit([batch(1)], **arguments)


def test_a_loss_or_a_plateau_that_would_mislead_is_refused():
    with pytest.raises(ValueError, match="must be one number"):
        sp.Trainer(Shift(), loss=nn.CrossEntropyLoss(reduction="none"))
    with pytest.raises(ValueError, match="mode is 'min', but maximize is True"):
        scheduled(ReduceLROnPlateau, maximize=True)


def test_a_part_in_evaluation_mode_stays_so():
    model = nn.Sequential(nn.Dropout(0.9).eval(), Shift())
    trainer = sp.Trainer(model, optim.SGD(model.parameters(), lr=0.0), difference, compile=False)
    assert trainer.fit([batch(1, 1, 1)])[0]["loss"] == 1


@pytest.mark.parametrize("compile", [False, True])
def test_the_optimizer_of_another_model_is_refused(compile):
    optimizer = optim.SGD(Shift().parameters(), lr=1.0)
    with pytest.raises(ValueError, match="none of the optimizer's parameters"):
        sp.Trainer(Shift(), optimizer, difference, compile=compile).fit([batch(1)])


def test_metrics_read_a_batch_as_the_loss_does():
    logits = sp.eye(3)[sp.tensor([1, 1, 2])].T[None]  # (batch, classes, time)
    loss = nn.CrossEntropyLoss(ignore_index=0)
    trainer = sp.Trainer(Shift(), loss=loss, metrics=[Accuracy()], compile=False)
    assert trainer.evaluate([(logits, sp.tensor([[1, 0, 2]]))])["accuracy"] == 1
