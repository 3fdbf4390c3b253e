import pytest

import sampan as sp
from sampan import nn, optim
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


def test_stepping_inside_a_compiled_function_is_refused():
    schedule = OneCycleLR(two_groups(sp, "Adam"), 0.1, total_steps=10)
    with pytest.raises(sp.TraceError, match="after the compiled function"):
        sp.compile(schedule.step)()


def test_the_cycle_holds_its_last_rate_and_then_ends():
    schedule = OneCycleLR(two_groups(sp, "Adam"), 1.0, total_steps=4, anneal_strategy="linear")
    for _ in range(4):
        schedule.step()
    assert schedule.get_last_lr() == pytest.approx([4e-6, 4e-6])
    with pytest.raises(ValueError, match="ended after 4 steps"):
        schedule.step()


def test_loading_the_state_restores_the_rate():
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
