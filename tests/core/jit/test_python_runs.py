"""However Python reaches, changes or passes a value, compiled code sees it as it is now."""

import argparse
import collections
import copy
import dataclasses
import functools
import itertools
import pickle
import random
import types

import numpy as np
import pytest
from helpers import assert_close, assert_same

import sampan as sp
from sampan import nn, optim

pytestmark = pytest.mark.on_numpy

SCALE = 2


class Slotted:
    __slots__ = ("factor",)


class Computed:
    factor = property(lambda self: self.hidden, lambda self, value: setattr(self, "hidden", value))


@dataclasses.dataclass
class Record:
    other: int = 0


class Base(nn.Module):
    def forward(self, x):
        return x * SCALE


class Child(Base):
    def forward(self, x):
        return super().forward(x)


class Scaled(sp.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: grad * SCALE)


def slope(x):
    x = x.detach().requires_grad_()
    return sp.autograd.grad(Scaled.apply(x), x)[0]


def in_a_cell(x):
    return sp.scan(lambda state, row: (state, row * SCALE), None, x.expand(3))[1][-1]


def assert_follows(function, change):
    compiled, x = sp.compile(function), sp.ones(())
    for factor in (2, 2, 3, 4, 5, 2):
        change(factor)
        assert compiled(x).item() == factor
    assert compiled.traces <= 2


@pytest.mark.parametrize(
    "function",
    [Child(), lambda x: Base()(x), sp.compile(Base()), functools.partial(Base()), slope, in_a_cell],
    ids=["super", "made inside", "nested", "partial", "backward", "cell"],
)
def test_a_global(function, monkeypatch):
    assert_follows(function, lambda factor: monkeypatch.setitem(globals(), "SCALE", factor))


@pytest.mark.parametrize(
    "make",
    [
        nn.Module,
        Slotted,
        Computed,
        Record,
        argparse.Namespace,
        lambda: types.ModuleType("settings"),
    ],
)
def test_an_attribute(make):
    settings = make()
    assert_follows(
        lambda x: x * getattr(settings, "FACTOR".lower()),
        lambda factor: setattr(settings, "factor", factor),
    )


@pytest.mark.parametrize("make", [list, np.array, collections.deque, bytearray])
def test_the_contents_of_a_container(make):
    factors = make([0])
    assert_follows(lambda x: x * factors[0], lambda factor: factors.__setitem__(0, factor))


def test_counters_iterators_and_draws_move_on():
    def run(compile):
        count, tensors = itertools.count(1), iter(sp.arange(9.0))
        own, numpy, log = random.Random(0), np.random.default_rng(0), []

        @compile
        def function(x):
            log.append(x.sum())
            return x * next(count) + next(tensors) * own.random() + numpy.beta(1, 1)

        return [function(sp.ones(2) * n) for n in range(6)], log

    assert_close(run(sp.compile), run(sp.eager()))


def test_an_optimizer_that_counts_its_steps_in_python():
    def run(compile):
        weight, mean, steps = nn.Parameter(sp.ones(3)), sp.zeros(3), itertools.count(1)

        @compile
        def step(x):
            (weight * x).square().sum().backward()
            with sp.no_grad():
                weight.sub_(mean.lerp_(weight.grad, 0.1) / (1 - 0.9 ** next(steps)), alpha=0.05)
            weight.grad = None

        for n in range(8):
            step(sp.arange(3.0) + n % 2)
        return weight, getattr(step, "traces", 2)

    (weight, traces), (expected, _) = run(sp.compile), run(sp.eager())
    assert_close(weight, expected)
    assert traces == 2


def test_a_size_stays_an_int():
    function = sp.compile(lambda x: x.sum() * {2: 1.0, 3: 10.0, 4: 0.5}[x.shape[0]])
    assert [function(sp.ones(n)).item() for n in (2, 3, 4)] == [2, 30, 2]


def test_values_can_be_read_and_arguments_changed():
    @sp.compile
    def function(state, x, array):
        state["total"] = state["total"] + x[x > 1].sum() + sp.from_numpy(array).sum()
        return x.mul_(2) if state["total"] > 6 else x

    state, x = {"total": 0}, sp.arange(3.0)
    assert [function(state, x, np.ones(1)) is x for _ in range(3)] == [True] * 3
    assert (state["total"].item(), x.tolist()) == (9, [0, 2, 4])


def test_gradients_flow_through_a_compiled_part():
    def run(compile):
        sp.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), compile(nn.BatchNorm1d(4)), nn.Linear(4, 2))
        activation = compile(lambda x: x * x.sigmoid())
        activation(model(sp.randn(3, 4))).square().sum().backward()
        return [x.grad for x in model.parameters()][2:], model[0].weight.grad, model.state_dict()

    assert_close(run(sp.compile), run(lambda part: part), 1e-4)


def test_results_are_detached_only_if_the_function_has_used_up_their_graph():
    weight = nn.Parameter(sp.ones(2))

    @sp.compile
    def function():
        used = (weight * 2).sum()
        used.backward()
        return used, (weight * 3).sum()

    used, fresh = function()
    fresh.backward()
    assert (used.requires_grad, weight.grad.tolist()) == (False, [5, 5])


class TestModules:
    def test_a_compiled_one_is_the_module_in_all_but_its_calls(self):
        body = nn.Sequential(nn.Linear(2, 2), nn.Dropout())
        model = nn.Sequential(sp.compile(body), nn.Linear(2, 2))
        assert isinstance(model[0], nn.Sequential)
        assert list(model.state_dict()) == ["0.0.weight", "0.0.bias", "1.weight", "1.bias"]
        model.eval()
        assert not body.training
        assert not body[1].training
        optimizer, before = optim.SGD(model.parameters(), lr=1), body[0].bias.tolist()
        model(sp.ones(2)).sum().backward()
        optimizer.step()
        assert body[0].bias.tolist() != before
        assert model[0].traces == 1

    @pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
    def test_a_copy_is_compiled_and_has_its_own_weights(self, clone):
        model, x = sp.compile(nn.Linear(2, 2)), sp.ones(2)
        twin, expected = clone(model), model(x).detach()
        nn.init.zeros_(model.weight)
        assert_same(twin(x), expected)
        assert twin.traces == 1


def test_check_mode_runs_python_once_and_finds_a_wrong_program(monkeypatch):
    calls = []
    function = sp.compile(lambda x: calls.append(x) or x + 1, check=True)
    assert (function(sp.ones(2)).tolist(), len(calls)) == ([2, 2], 1)

    [family] = function._programs.tracer.families.values()
    program = family.known[0].made
    wrong = types.SimpleNamespace(run=lambda *arguments: [np.float32([2, 3])])
    monkeypatch.setattr(program, "compiled", wrong)
    with pytest.raises(AssertionError, match=r"differs at \(1,\): 3.0 compiled, but 2.0 eagerly"):
        function(sp.ones(2))
