import errno
import functools
import math
import os
import random
import shutil
import tempfile
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same
from training_cases import (
    At,
    Crash,
    Scores,
    Shift,
    Shuffled,
    batch,
    crash,
    difference,
    fit_stateful,
    records_in,
    saved_steps,
    shifting_trainer,
)

import sampan as sp
from sampan import nn, optim
from sampan.nn import functional as F
from sampan.optim.lr_scheduler import LinearLR, ReduceLROnPlateau, SequentialLR, StepLR
from sampan.training import Callback, EarlyStopping

OPTIONS = {"statistics_every": 2, "steps": 18}  # two epochs and a part


@pytest.fixture(scope="module", autouse=True)
def _without_syncing():
    """Only a power cut could tell, and it is much of a save's time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


def ending(out, data, trainer, **options):
    weights = fit_stateful(out, data, trainer=trainer, **OPTIONS, **options)
    return weights, records_in(out), (out / "best.safetensors").read_bytes()


@functools.cache
def unbroken(data, **trainer):
    with tempfile.TemporaryDirectory() as folder:
        return ending(Path(folder), data, trainer)


def assert_resumes_exactly(out, stop, data=Shuffled, save_every=1, **trainer):
    with pytest.raises(Crash):
        ending(out, data, {**trainer, "callbacks": [At(stop, crash)]}, save_every=save_every)
    assert saved_steps(out)
    weights, *files = ending(out, data, trainer, resume=True)
    expected_weights, *expected_files = unbroken(data, **trainer)
    assert_same(weights, expected_weights)
    assert files == expected_files


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("saved", [3, 7, 8, 11], ids=["inside", "short-next", "between", "later"])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, saved, compile):
    assert_resumes_exactly(tmp_path, saved + 1, compile=compile)


def test_records_made_after_the_checkpoint_are_not_repeated(tmp_path):
    assert_resumes_exactly(tmp_path, 14, save_every=5)


def test_a_run_that_accumulates_resumes_exactly(tmp_path):
    assert_resumes_exactly(tmp_path, 5, accumulation=3)


def shuffled_by_numpy():
    np.random.seed(0)
    return Shuffled(np.random.permutation)


def shuffled_by_python():
    random.seed(0)
    return Shuffled(lambda n: random.sample(range(n), n))


class ShuffledByEpoch(Shuffled):
    def __init__(self):
        super().__init__(lambda n: np.random.default_rng(self.epoch).permutation(n))
        self.epoch = 0

    def __iter__(self):
        yield from super().__iter__()
        self.epoch += 1

    def state_dict(self):
        return {"epoch": self.epoch}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]


@pytest.mark.parametrize("data", [shuffled_by_numpy, shuffled_by_python, ShuffledByEpoch])
@pytest.mark.parametrize("saved", [11, 16])
def test_other_sources_of_shuffling_resume_exactly(tmp_path, data, saved):
    assert_resumes_exactly(tmp_path, saved + 1, data)


def test_shuffling_that_cannot_be_repeated_is_refused(tmp_path):
    def data():
        return Shuffled(np.random.default_rng(0).permutation)

    with pytest.raises(Crash):
        fit_stateful(tmp_path, data, save_every=1, trainer={"callbacks": [At(12, crash)]})
    with pytest.raises(ValueError, match=r"data differ: batch 3 .* state_dict"):
        fit_stateful(tmp_path, data, resume=True)


def test_the_mean_over_a_hundred_steps_spans_a_resumption(tmp_path):
    batches = [batch(1)] * 50 + [batch(3)] * 50
    with pytest.raises(Crash):
        shifting_trainer(callbacks=[At(51, crash)]).fit(batches, out=tmp_path, save_every=50)
    shifting_trainer().fit(batches, out=tmp_path, resume=True)
    assert [(x["event"], x["loss"]) for x in records_in(tmp_path)] == [("step", 2), ("epoch", 2)]


def test_the_best_weights_and_the_patience_survive_a_resumption(tmp_path):
    def fit(epochs, *losses):
        trainer = shifting_trainer(callbacks=[EarlyStopping(2)])
        return trainer.fit([batch(0)], Scores(*losses), epochs=epochs, out=tmp_path, resume=True)

    fit(2, 0.25, 0.75)
    best = (tmp_path / "best.safetensors").read_bytes()
    history = fit(9, 0.5, 0.125)
    assert [x["valid_loss"] for x in history] == [0.25, 0.75, 0.5]
    assert (tmp_path / "best.safetensors").read_bytes() == best
    assert fit(9) == history  # a run that stopped early stays stopped


@pytest.mark.parametrize(("maximize", "step", "score"), [(False, 4, -3), (True, 2, 7)])
def test_the_best_weights_and_the_last_checkpoints_are_kept(tmp_path, maximize, step, score):
    options = {"steps": 6, "valid_every": 2, "out": tmp_path, "save_every": 2, "keep": 3}
    shifting_trainer(lr=1.0, maximize=maximize).fit([batch(0)] * 5, Scores(9, 1, 9), **options)
    best = sp.Snapshot.load(tmp_path / "best.safetensors")
    assert best.metadata["best"] == {"step": step, "valid_loss": score}
    assert best.tensors["shift"].item() == -step
    assert saved_steps(tmp_path) == [4, 5, 6]


def contents(out):
    return {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}


def fit_linear(out, width=3, kind=optim.SGD, batches=(1, 2), **options):
    model = nn.Linear(1, width)
    trainer = sp.Trainer(model, kind(model.parameters(), lr=0.1), difference, compile=False)
    trainer.fit([batch(x) for x in batches], out=out, **{"metadata": {"labels": ["a"]}, **options})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"width": 4}, r"model.weight was float32 \(3, 1\), and is now float32 \(4, 1\)"),
        ({"kind": optim.Adam}, "optimizer was SGD, and is now Adam"),
        ({"batches": (1, 2, 3)}, "batches_per_epoch was 2, and is now 3"),
        ({"batches": (1, 5)}, "the data differ: batch 2"),
        ({"metadata": {"labels": ["b"]}}, r"labels was \['a'\], and is now \['b'\]"),
    ],
)
def test_resuming_another_run_is_refused_and_the_change_named(tmp_path, change, message):
    fit_linear(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=message):
        fit_linear(tmp_path, resume=True, epochs=2, **change)
    assert contents(tmp_path) == before


def test_a_run_is_not_overwritten_unasked(tmp_path):
    fit_linear(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="already holds a run"):
        fit_linear(tmp_path)
    assert contents(tmp_path) == before


def test_resuming_without_a_checkpoint_starts_afresh(tmp_path):
    with pytest.raises(Crash):
        fit_stateful(tmp_path / "a", statistics_every=1, trainer={"callbacks": [At(3, crash)]})
    assert_same(fit_stateful(tmp_path / "a", resume=True), fit_stateful(tmp_path / "b"))
    assert records_in(tmp_path / "a") == records_in(tmp_path / "b")


def test_a_truncated_checkpoint_is_refused_and_the_one_before_it_serves(tmp_path):
    expected = fit_stateful(tmp_path)
    latest = tmp_path / "checkpoints/step-00000020.safetensors"
    latest.write_bytes(latest.read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"00020\.safetensors is truncated.*remove it"):
        fit_stateful(tmp_path, resume=True)
    latest.unlink()
    assert_same(fit_stateful(tmp_path, resume=True), expected)


def test_a_checkpoint_whose_state_is_damaged_is_refused(tmp_path):
    fit_linear(tmp_path)
    (path,) = (tmp_path / "checkpoints").iterdir()
    sp.Snapshot({}, sp.Snapshot.load(path).metadata).save(path)
    with pytest.raises(ValueError, match="its state is damaged; remove it"):
        fit_linear(tmp_path, resume=True)


@pytest.mark.parametrize(("version", "message"), [(2, "upgrade it"), (None, "not a checkpoint")])
def test_a_checkpoint_of_another_format_is_refused(tmp_path, version, message):
    (tmp_path / "checkpoints").mkdir()
    sp.Snapshot({}, {"checkpoint_version": version}).save(
        tmp_path / "checkpoints/step-1.safetensors"
    )
    with pytest.raises(ValueError, match=message):
        fit_linear(tmp_path, resume=True)


@pytest.mark.parametrize(
    ("call", "code", "name"),
    [("fsync", errno.ENOSPC, "metrics.jsonl"), ("replace", errno.EROFS, "00004.safetensors")],
)
def test_a_failed_save_is_reported_and_spares_the_last(tmp_path, monkeypatch, call, code, name):
    def fail(*arguments):
        raise OSError(code, os.strerror(code))

    breaking = {"callbacks": [At(3, lambda run: monkeypatch.setattr(os, call, fail))]}
    with pytest.raises(OSError, match=f"{os.strerror(code)}.*{name}"):
        fit_stateful(tmp_path, trainer=breaking, save_every=2, keep=1)
    monkeypatch.undo()
    assert os.listdir(tmp_path / "checkpoints") == ["step-00000002.safetensors"]
    assert_same(fit_stateful(tmp_path, resume=True), fit_stateful(None))


@pytest.mark.parametrize("compile", [False, True])
def test_a_loss_that_turns_nan_leaves_the_last_good_checkpoint(tmp_path, compile):
    options = {"out": tmp_path, "save_every": 1, "keep": 1}
    with pytest.raises(FloatingPointError, match=r"at step 3 .*step-00000002\.safetensors"):
        shifting_trainer(1.0, compile=compile).fit([batch(1), batch(2), batch(math.nan)], **options)
    mended = shifting_trainer(1.0, compile=compile)
    mended.fit([batch(1), batch(2), batch(3)], resume=True, **options)
    assert mended.model.shift.item() == -3


def test_weights_that_overflow_under_a_finite_gradient_are_not_saved(tmp_path):
    model = Shift()
    optimizer = optim.SGD(model.parameters(), lr=1e30)
    trainer = sp.Trainer(model, optimizer, lambda x, y: (x * y).mean(), compile=False)
    with pytest.raises(FloatingPointError, match="shift after step 2 is not finite"):
        trainer.fit([batch(0), batch(1e30)[::-1]], out=tmp_path, save_every=1, keep=1)
    assert saved_steps(tmp_path) == [1]


def test_a_parameter_that_only_the_optimizer_has_is_saved(tmp_path):
    for epochs in (1, 2):
        loose = nn.Parameter(sp.zeros(()))
        optimizer = optim.SGD([loose], lr=1.0)
        trainer = sp.Trainer(Shift(), optimizer, lambda x, _, p=loose: (x + p).mean())
        trainer.fit([batch(0)], epochs=epochs, out=tmp_path, resume=True)
    assert loose.item() == -2


def test_what_a_callback_froze_stays_frozen(tmp_path):
    modes = []
    freeze = At(1, lambda run: run.model[0].requires_grad_(False).eval())
    look = At(2, lambda run: modes.extend(x.training for x in run.model))
    for epochs in (1, 2):
        model = nn.Sequential(Shift(), Shift())
        optimizer = optim.SGD(model.parameters(), lr=1.0)
        trainer = sp.Trainer(model, optimizer, difference, callbacks=[freeze, look])
        trainer.fit([batch(0)], epochs=epochs, out=tmp_path, resume=True)
    assert ([x.shift.item() for x in model], modes) == ([-1, -2], [False, True])


def test_results_whose_checkpoints_were_removed_are_not_overwritten(tmp_path):
    fit_linear(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="no checkpoint to resume from"):
        fit_linear(tmp_path, resume=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("stop", "resume"), [(1, False), (2, True)], ids=["nothing", "the-best"])
def test_a_run_that_failed_before_its_first_checkpoint_can_start_again(tmp_path, stop, resume):
    data, options = ([batch(0)] * 3, [batch(0)]), {"valid_every": 1, "out": tmp_path}
    with pytest.raises(Crash):
        shifting_trainer(callbacks=[At(stop, crash)]).fit(*data, **options)
    assert (tmp_path / "best.safetensors").exists() == resume
    assert len(shifting_trainer().fit(*data, resume=resume, **options)) == 4


def test_a_buffer_that_is_not_finite_is_not_saved(tmp_path):
    trainer = shifting_trainer(callbacks=[At(2, lambda run: run.model.scale.add_(math.inf))])
    trainer.model.register_buffer("scale", sp.ones(1))
    with pytest.raises(FloatingPointError, match="scale after step 2 is not finite"):
        trainer.fit([batch(0)], epochs=2, out=tmp_path)
    assert saved_steps(tmp_path) == [1]


class Noisy(Shuffled):
    def __iter__(self):
        for x, y in super().__iter__():
            yield x + sp.randn(*x.shape), y


@pytest.mark.parametrize(("stop", "accumulation"), [(12, 1), (5, 3), (4, 3)])
def test_batches_may_share_the_generator_with_dropout(tmp_path, stop, accumulation):
    assert_resumes_exactly(tmp_path, stop, Noisy, accumulation=accumulation)


def test_a_stream_goes_on_through_several_extensions(tmp_path):
    for steps in (3, 6, 9):
        stream = (batch(x) for x in range(30))
        history = shifting_trainer().fit(stream, steps=steps, out=tmp_path, resume=True)
    assert [x["loss"] for x in history] == [1, 4, 7]


def test_a_failure_at_the_end_of_an_epoch_costs_no_step(tmp_path):
    class Failing(Callback):
        def on_score(self, run, score):
            raise Crash

    with pytest.raises(Crash):
        fit_stateful(tmp_path / "a", trainer={"callbacks": [Failing()]})
    assert saved_steps(tmp_path / "a") == [8]
    assert_same(fit_stateful(tmp_path / "a", resume=True), fit_stateful(tmp_path / "b"))
    assert records_in(tmp_path / "a") == records_in(tmp_path / "b")


@pytest.mark.parametrize(
    ("options", "metadata", "message"),
    [({}, {"n": np.int64(3)}, "plain JSON"), ({"monitor": "f1", "maximize": True}, {}, "monitor")],
)
def test_mistakes_are_found_before_the_first_step(tmp_path, options, metadata, message):
    trainer = shifting_trainer(lr=1.0, **options)
    with pytest.raises((TypeError, ValueError), match=message):
        trainer.fit([batch(0)], [batch(0)], out=tmp_path, metadata=metadata)
    assert trainer.model.shift.item() == 0


def test_state_that_cannot_be_saved_is_found_at_the_first_step(tmp_path):
    class Odd(Callback):
        def state_dict(self):
            return {"pair": namedtuple("Pair", "a b")(1, 2)}

    trainer = shifting_trainer(lr=1.0, callbacks=[Odd()])
    with pytest.raises(TypeError, match="cannot save"):
        trainer.fit([batch(0)] * 3, out=tmp_path)
    assert trainer.model.shift.item() == -1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"p": 0.5}, r"was Dropout\(p=0.0\), and is now Dropout\(p=0.5\)"),
        ({"max_grad_norm": 2}, "max_grad_norm was absent, and is now 2"),
        ({"maximize": True}, "maximize was False, and is now True"),
    ],
)
def test_changed_settings_are_refused(tmp_path, change, message):
    def fit(p=0.0, **options):
        model = nn.Sequential(Shift(), nn.Dropout(p))
        optimizer = optim.SGD(model.parameters(), lr=0.0)
        trainer = sp.Trainer(model, optimizer, difference, compile=False, **options)
        trainer.fit([batch(0)], out=tmp_path, resume=True)

    fit()
    with pytest.raises(ValueError, match=message):
        fit(**change)


def test_a_run_that_stopped_early_goes_on_when_asked_for_more(tmp_path):
    shifting_trainer(callbacks=[EarlyStopping(1)]).fit([batch(0)], epochs=4, out=tmp_path)
    for epochs, made in [(4, 2), (5, 5)]:
        history = shifting_trainer().fit([batch(0)], epochs=epochs, out=tmp_path, resume=True)
        assert len(history) == made


def two_layers(groups=((0, 1),), lr=0.1, schedule=None, frozen=(), loss=F.cross_entropy, **options):
    sp.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    for number in frozen:
        model[number].requires_grad_(False)
    listed = [{"params": [x for n in group for x in model[n].parameters()]} for group in groups]
    optimizer = optim.Adam(listed, lr, weight_decay=options.pop("weight_decay", 0))
    scheduler = schedule and schedule(optimizer)
    return sp.Trainer(model, optimizer, loss, scheduler=scheduler, compile=False, **options)


def go_on(trainer, out, epochs):
    batches = [(sp.tensor([[1.0, -2], [0.5, 3], [-1, 0]]), sp.tensor([0, 1, 1]))]
    trainer.fit(batches, epochs=epochs, out=out, resume=out is not None)
    return trainer.model.state_dict()


def set_rate(rate):
    return lambda run: run.optimizer.param_groups[0].__setitem__("lr", rate)


def warm_then_fall(start, gamma):
    return lambda x: SequentialLR(x, [LinearLR(x, start), StepLR(x, 1, gamma)], [2])


def test_optimizer_state_goes_to_the_parameter_of_its_name(tmp_path):
    go_on(two_layers(), tmp_path, 3)
    assert_same(go_on(two_layers([(1, 0)]), tmp_path, 6), go_on(two_layers(), None, 6))


def forget_settings(out):
    """As the first release saved a checkpoint."""
    for path in (out / "checkpoints").iterdir():
        saved = sp.Snapshot.load(path)
        del saved.metadata["state"]["settings"]
        saved.save(path)


def test_without_names_the_saved_models_order_says_whose_the_state_is(tmp_path):
    go_on(two_layers([(1, 0)]), tmp_path, 3)
    forget_settings(tmp_path)
    path = tmp_path / "checkpoints/step-00000003.safetensors"
    saved = sp.Snapshot.load(path)
    state = saved.metadata["state"]
    state["model"] = dict(sorted(state["model"].items(), key=lambda x: x[0][0] == "0"))
    saved.save(path)
    assert_same(go_on(two_layers(), tmp_path, 6), go_on(two_layers(), None, 6))


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize(
    ("change", "by_callback"),
    [
        ({"lr": 0.01}, set_rate(0.01)),
        ({"frozen": [0]}, lambda run: run.model[0].requires_grad_(False)),
        (
            {"weight_decay": 0.5},
            lambda run: run.optimizer.param_groups[0].__setitem__("weight_decay", 0.5),
        ),
    ],
)
def test_a_changed_setting_holds_from_the_resumption_on(tmp_path, change, by_callback, is_old):
    go_on(two_layers(), tmp_path, 2)
    if is_old:
        forget_settings(tmp_path)
    go_on(two_layers(**change), tmp_path, 3)
    expected = go_on(two_layers(callbacks=[At(2, by_callback)]), None, 5)
    assert_same(go_on(two_layers(**change), tmp_path, 5), expected)


def test_a_rate_may_be_changed_under_a_plateau_schedule(tmp_path):
    go_on(two_layers(schedule=ReduceLROnPlateau), tmp_path, 2)
    resumed = two_layers(lr=0.01, schedule=ReduceLROnPlateau)
    assert_same(
        go_on(resumed, tmp_path, 4), go_on(two_layers(callbacks=[At(2, set_rate(0.01))]), None, 4)
    )


@pytest.mark.parametrize(
    "options",
    [
        {"callbacks": [At(1, set_rate(0.5))]},
        {"schedule": warm_then_fall(0.5, 0.9)},
        {
            "groups": [(1,)],
            "callbacks": [
                At(1, lambda run: run.optimizer.add_param_group({"params": run.model[0].weight}))
            ],
        },
    ],
    ids=["callback", "schedule", "new group"],
)
def test_what_the_run_itself_changed_is_no_change(tmp_path, options):
    expected = go_on(two_layers(**options), None, 7)
    go_on(two_layers(**options), tmp_path, 3)
    again = two_layers(**options)
    again._options.callbacks.append(At(6, crash))
    with pytest.raises(Crash):  # which leaves the objects ahead of the last checkpoint
        go_on(again, tmp_path, 7)
    again._options.callbacks.pop()
    assert_same(go_on(again, tmp_path, 7), expected)


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ({}, {"groups": [(0,), (1,)]}, "1.weight was in the optimizer's group 0, and is now in"),
        ({}, {"loss": F.nll_loss}, r"loss.kind was cross_entropy\(\), and is now nll_loss"),
        ({}, {"loss": functools.partial(F.cross_entropy, ignore_index=0)}, "ignore_index=0"),
        (
            {"loss": nn.CrossEntropyLoss(sp.ones(2))},
            {"loss": nn.CrossEntropyLoss(sp.tensor([1.0, 2]))},
            "loss.weight was the values",
        ),
        ({"schedule": LinearLR}, {"schedule": LinearLR, "lr": 0.3}, "optimizer.0.lr was 0.03"),
        (
            {"schedule": warm_then_fall(0.5, 0.9)},
            {"schedule": warm_then_fall(0.5, 0.8)},
            "1.gamma was 0.9, and is now 0.8",
        ),
    ],
)
def test_a_change_that_cannot_be_honoured_is_refused_by_name(tmp_path, before, after, message):
    go_on(two_layers(**before), tmp_path, 3)
    with pytest.raises(ValueError, match=message):
        go_on(two_layers(**after), tmp_path, 4)


def test_a_checkpoint_holds_no_path_of_a_loss(tmp_path):
    loss = nn.CrossEntropyLoss()
    loss.source = str(tmp_path)
    go_on(two_layers(loss=loss), tmp_path, 1)
    assert not any(str(tmp_path).encode() in x for x in contents(tmp_path).values())


def test_an_attribute_that_a_callback_changed_is_restored(tmp_path):
    for epochs in (1, 2):
        model = nn.Sequential(Shift(), nn.Dropout(0.5))
        anneal = At(1, lambda run: setattr(run.model[1], "p", 0.25))
        trainer = sp.Trainer(
            model, optim.SGD(model.parameters()), difference, callbacks=[anneal], compile=False
        )
        trainer.fit([batch(0)], epochs=epochs, out=tmp_path, resume=True)
    assert model[1].p == 0.25


def test_parameters_outside_the_model_may_not_change_places(tmp_path):
    def fit(*values):
        loose = [nn.Parameter(sp.tensor(x)) for x in values]
        trainer = sp.Trainer(
            Shift(), optim.SGD(loose), lambda x, _: (x + sum(loose)).mean(), compile=False
        )
        trainer.fit([batch(0)], out=tmp_path, resume=True)

    fit(1.0, 2.0)
    with pytest.raises(ValueError, match="have changed their order"):
        fit(2.0, 1.0)
