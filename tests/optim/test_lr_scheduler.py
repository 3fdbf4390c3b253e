"""Schedules against PyTorch, and resuming them."""

import json
import math

import pytest

import sampan as sp
from sampan import nn, optim
from sampan.optim import lr_scheduler
from sampan.optim.lr_scheduler import OneCycleLR


def two_groups(library, algorithm):
    groups = [{"params": [library.zeros(1, requires_grad=True)]} for _ in range(2)]
    return getattr(library.optim, algorithm)(groups, lr=0.1)


def momenta(optimizer):
    groups = optimizer.param_groups
    return [group["betas"][0] if "betas" in group else group["momentum"] for group in groups]


@pytest.mark.parametrize("algorithm", ["Adam", "SGD"])
@pytest.mark.parametrize(
    "options",
    [
        {"max_lr": 0.01, "total_steps": 50},
        {"max_lr": [0.1, 0.5], "total_steps": 17, "anneal_strategy": "linear", "pct_start": 0.5},
        {"max_lr": 1.0, "total_steps": 10, "cycle_momentum": False, "div_factor": 4},
        {"max_lr": 1.0, "total_steps": 9, "base_momentum": 0.5, "final_div_factor": 10},
        {"max_lr": 1.0, "total_steps": 8, "pct_start": 1.0},
        {"max_lr": 1.0, "total_steps": 2},
        {"max_lr": 1.0, "total_steps": 1},
    ],
)
def test_one_cycle_matches_pytorch(torch, algorithm, options):
    ours, theirs = two_groups(sp, algorithm), two_groups(torch, algorithm)
    schedule = OneCycleLR(ours, **options)
    expected = torch.optim.lr_scheduler.OneCycleLR(theirs, **options)
    for step in range(options["total_steps"]):
        if step:
            theirs.step()
            expected.step()
            schedule.step()
        assert schedule.get_last_lr() == pytest.approx(expected.get_last_lr(), rel=1e-9)
        assert momenta(ours) == pytest.approx(momenta(theirs), rel=1e-9)


def test_a_compiled_step_follows_the_schedule_without_new_traces():
    weight = nn.Parameter(sp.zeros(1, dtype=sp.float64))
    optimizer = optim.SGD([weight])
    schedule = OneCycleLR(optimizer, 0.5, total_steps=10, cycle_momentum=False)

    @sp.compile
    def step():
        optimizer.zero_grad()
        weight.sum().backward()
        optimizer.step()

    rates, traces = [], []
    for _ in range(10):
        rates += schedule.get_last_lr()
        step()
        schedule.step()
        traces.append(step.traces)
    assert weight.item() == pytest.approx(-sum(rates), rel=1e-12)
    assert traces[-1] == traces[1]


def test_a_cycle_can_be_given_in_epochs():
    optimizer = optim.SGD([sp.zeros(1)], momentum=0.9)
    cycle = optim.lr_scheduler.OneCycleLR
    assert cycle(optimizer, 0.1, epochs=3, steps_per_epoch=4).total_steps == 12
    with pytest.raises(TypeError, match="either total_steps, or epochs"):
        cycle(optimizer, 0.1, 12, epochs=3)


def test_stepping_inside_a_static_function_is_refused():
    schedule = OneCycleLR(two_groups(sp, "Adam"), 0.1, total_steps=10)
    with pytest.raises(sp.TraceError, match="after the static function"):
        sp.compile(schedule.step, static=True)()


def test_the_cycle_holds_its_last_rate_and_then_ends():
    schedule = OneCycleLR(two_groups(sp, "Adam"), 1.0, total_steps=4, anneal_strategy="linear")
    for _ in range(4):
        schedule.step()
    assert schedule.get_last_lr() == pytest.approx([4e-6, 4e-6])
    with pytest.raises(ValueError, match="ended after 4 steps"):
        schedule.step()


def test_loading_the_state_restores_the_last_rate():
    first, second = (OneCycleLR(two_groups(sp, "Adam"), 0.1, total_steps=10) for _ in range(2))
    first.step()
    second.load_state_dict(first.state_dict())
    assert (second.last_epoch, second.get_last_lr()) == (1, first.get_last_lr())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_lr": [0.1]}, "1 rates for 2 groups"),
        ({"total_steps": 0}, "total_steps"),
        ({"pct_start": 1.5}, "pct_start"),
        ({"anneal_strategy": "step"}, "'cos' or 'linear'"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        OneCycleLR(two_groups(sp, "Adam"), **{"max_lr": 0.1, "total_steps": 5, **options})


def warm_up_then(s, o, *others, milestones):
    return [s.SequentialLR(o, [s.LinearLR(o, 0.1, total_iters=4), *others], milestones)]


# Each makes the schedules that step together, from the module `s` and the optimizer `o`.
SCHEDULES = {
    "linear": lambda s, o: [s.LinearLR(o)],
    "linear to zero": lambda s, o: [s.LinearLR(o, 1.0, 0.0, 9)],
    "step": lambda s, o: [s.StepLR(o, 3)],
    "multi-step": lambda s, o: [s.MultiStepLR(o, [9, 0, 4, 4], 0.5)],
    "exponential": lambda s, o: [s.ExponentialLR(o, 0.9)],
    "cosine": lambda s, o: [s.CosineAnnealingLR(o, 5, 0.01)],
    "lambda": lambda s, o: [s.LambdaLR(o, [lambda n: 1 / (n + 1), lambda n: n % 3])],
    "one cycle": lambda s, o: [s.OneCycleLR(o, 0.5, total_steps=30)],
    "warm cosine": lambda s, o: warm_up_then(s, o, s.CosineAnnealingLR(o, 12), milestones=[4]),
    "three in turn": lambda s, o: warm_up_then(
        s, o, s.StepLR(o, 2), s.LambdaLR(o, lambda n: 0.5**n), milestones=[3, 11]
    ),
    "compounded": lambda s, o: [s.LinearLR(o, 0.2), s.ExponentialLR(o, 0.9), s.StepLR(o, 4)],
    "plateau": lambda s, o: [s.ReduceLROnPlateau(o, patience=1, threshold=0.1, eps=1e-4)],
    "plateau of a score": lambda s, o: [
        s.ReduceLROnPlateau(o, "max", 0.5, 2, 0.3, "abs", cooldown=2, min_lr=[0.03, 0.0])
    ],
    "warm plateau": lambda s, o: [s.LinearLR(o), s.ReduceLROnPlateau(o, patience=1)],
}
METRICS = [math.nan, 5, 4, 3.9, 4.2, 5.2, 3, 3, 6, 2.9, math.nan, 2.8, *[2, 6.1] * 6]


def scheduled(library, name, rate=0.4):
    optimizer = two_groups(library, "Adam")
    optimizer.param_groups[1]["lr"] = rate
    return optimizer, SCHEDULES[name](library.optim.lr_scheduler, optimizer)


def follow(optimizer, schedules, metrics):
    """The rates and momenta before each step."""
    history = []
    for metric in metrics:
        history += [group["lr"] for group in optimizer.param_groups] + momenta(optimizer)
        optimizer.step()
        for schedule in schedules:
            schedule.step(*[metric] * (type(schedule).__name__ == "ReduceLROnPlateau"))
    return history


@pytest.mark.parametrize("name", SCHEDULES)
def test_schedules_match_pytorch(name, torch):
    expected = follow(*scheduled(torch, name), METRICS)
    assert follow(*scheduled(sp, name), METRICS) == pytest.approx(expected, rel=1e-9, abs=1e-15)


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_resumes_exactly_from_json_at_any_step(name):
    for stop in range(14):
        optimizer, schedules = scheduled(sp, name)
        follow(optimizer, schedules, METRICS[:stop])
        saved = json.dumps([schedule.state_dict() for schedule in schedules], allow_nan=False)
        other = two_groups(sp, "Adam")
        other.load_state_dict(optimizer.state_dict())
        resumed = SCHEDULES[name](lr_scheduler, other)  # whose first steps replace those rates
        for schedule, state in zip(resumed, json.loads(saved), strict=True):
            schedule.load_state_dict(state)
        rest = METRICS[stop:]
        assert follow(other, resumed, rest) == follow(optimizer, schedules, rest)


def as_in_version_1(schedule):
    """Its checkpoints have a schedule's progress alone, and its first rates with that."""
    state = schedule.state_dict()
    names = "last_epoch", "settings", "best", "num_bad_epochs", "cooldown_counter"
    return {name: state[name] for name in names if name in state} | {"initial_lrs": [0.1, 0.4]}


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_state_of_version_1_resumes_at_any_step(name):
    for stop in range(14):
        optimizer, schedules = scheduled(sp, name)
        follow(optimizer, schedules, METRICS[:stop])
        other, resumed = scheduled(sp, name, rate=7.0)
        for schedule, source in zip(resumed, schedules, strict=True):
            schedule.load_state_dict(as_in_version_1(source))
        rest = METRICS[stop:]
        assert follow(other, resumed, rest) == follow(optimizer, schedules, rest)


def test_a_schedule_of_several_settings_starts_its_turn_from_the_first_rate():
    class Halving(lr_scheduler.LRScheduler):
        def settings_at(self, step, group):
            rate = self.optimizer.param_groups[group]["lr"]
            return {"lr": rate / 2 if step else rate, "momentum": step / 10}

    optimizer = optim.SGD([sp.zeros(1)], lr=1.0)
    turns = [lr_scheduler.ExponentialLR(optimizer, 0.1), Halving(optimizer)]
    schedule = lr_scheduler.SequentialLR(optimizer, turns, [2])
    assert follow(optimizer, [schedule], range(4)) == [1, 0, 0.1, 0, 1, 0, 0.5, 0.1]


def test_a_sequence_may_hold_another():
    optimizer = optim.SGD([sp.zeros(1)], lr=1.0)
    first, second, third = (lr_scheduler.StepLR(optimizer, 1, x) for x in (2, 3, 5))
    inner = lr_scheduler.SequentialLR(optimizer, [second, third], [2])
    outer = lr_scheduler.SequentialLR(optimizer, [first, inner], [2])
    assert follow(optimizer, [outer], range(6))[::2] == [1, 2, 1, 3, 1, 5]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda s, o: s.LinearLR(o, 0.0), "start_factor must be above 0"),
        (lambda s, o: s.StepLR(o, 0), "step_size must be a whole number, at least 1"),
        (lambda s, o: s.MultiStepLR(o, [2.5]), "a milestone must be a whole number"),
        (lambda s, o: s.CosineAnnealingLR(o, 0), "T_max"),
        (lambda s, o: s.LambdaLR(o, [abs]), "1 functions for 2 groups"),
        (lambda s, o: s.SequentialLR(o, [s.LinearLR(o)], [3]), "one milestone between"),
        (lambda s, o: s.SequentialLR(o, [s.ReduceLROnPlateau(o)], []), "needs a metric"),
        (lambda s, o: s.SequentialLR(two_groups(sp, "SGD"), [s.LinearLR(o)], []), "same optimizer"),
        (lambda s, o: s.ReduceLROnPlateau(o, "least"), "'min' or 'max'"),
        (lambda s, o: s.ReduceLROnPlateau(o, factor=1), "factor"),
        (
            lambda s, o: s.ReduceLROnPlateau(o).load_state_dict(s.LinearLR(o).state_dict()),
            "another kind of schedule",
        ),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake(lr_scheduler, two_groups(sp, "Adam"))
