"""Which steps are timed, and for how long they are warmed up, on a clock that the steps advance."""

import itertools
import sys
from dataclasses import dataclass, field

import pytest

from benchmarks import machine, script
from benchmarks.loops import Loop
from benchmarks.service import Service
from benchmarks.target import CPU


@dataclass
class Clocked(Loop):
    cost: object  # the seconds of a step, from its number
    period: int = 1
    now: float = 0
    taken: list = field(default_factory=list)  # each step's place in the period

    def run(self, script):
        for step in itertools.count():
            self.now += self.cost(step)
            self.taken.append(step % self.period)
            yield


@pytest.fixture
def clocked(monkeypatch):
    def make(cost, period=1):
        loop = Clocked(cost, period)
        monkeypatch.setattr("time.perf_counter", lambda: loop.now)
        return loop

    return make


def warmed(loop):
    service = Service("sampan")
    service.build(loop, CPU)
    service.warm_up(seconds=5, turn_seconds=0.5)
    return service


@pytest.mark.parametrize("unit", [0.001, 0.03, 2])
def test_at_any_speed_a_turn_is_whole_periods_in_the_same_order(clocked, unit):
    loop = clocked(lambda step: unit * (1 + step % 7), period=7)
    service = warmed(loop)
    for _ in range(2):
        loop.taken.clear()
        assert service.take_turn() == pytest.approx(4 * unit)
        assert loop.taken == list(range(7)) * (len(loop.taken) // 7)


def test_warming_up_outlasts_a_steady_but_slow_start(clocked):
    loop = clocked(lambda step: {3000: 2}.get(step, 1e-3 if step < 3000 else 1e-4))
    service = warmed(loop)
    loop.taken.clear()
    assert service.take_turn() == pytest.approx(1e-4)
    assert len(loop.taken) == pytest.approx(5000, rel=0.01), "a turn is sized by the final speed"


def test_warming_up_ends_even_if_the_speed_never_settles(clocked):
    loop = clocked(lambda step: 1 + step % 2)
    warmed(loop)
    assert 10 < loop.now <= 12


def test_a_script_counts_the_whole_periods_that_fill_its_time(clocked):
    loop = clocked(lambda step: 1, period=7)
    assert script.take_steps("sampan", loop, None, seconds=60) == len(loop.taken) == 63


@pytest.mark.usefixtures("torch")
def test_both_scripts_take_pytorchs_number_of_steps(clocked, monkeypatch, capsys):
    clock, runs = clocked(None), []

    def run_cold(module, *arguments):
        runs.append(" ".join(arguments))
        clock.now += 40 if "--only=sampan" in arguments else 60
        return "63\n"

    monkeypatch.setattr(machine, "run_cold", run_cold)
    monkeypatch.setattr(sys, "argv", ["script", "gan", "--rounds=1"])
    script.main()
    assert runs == [
        "gan --only=torch --seconds=60",
        "gan --only=sampan --steps=63",
        "gan --only=torch --steps=63",
    ]
    assert capsys.readouterr().out == "gan: 63 steps, speed-up 1.50 (1.50 to 1.50)\n"
