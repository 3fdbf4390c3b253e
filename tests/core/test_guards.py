"""Whatever changes after a function is compiled, its next call obeys."""

import argparse
import dataclasses
import functools
import random
import sys
import types

import numpy as np
import pytest
from helpers import assert_close

import sampan as sp
from sampan import nn, optim

SCALE = 2


def scaled_by_a_global(x):
    return x * SCALE


class UsesAGlobal(nn.Module):
    def forward(self, x):
        return x * SCALE


class Scaler:
    def __init__(self):
        self.factor = 2

    def apply(self, x):
        return x * self.factor

    __call__ = apply


@dataclasses.dataclass
class Settings:
    factor: int


def assert_follows(function, change):
    """`function` doubles, and after `change` it triples, at the cost of one more trace."""
    compiled, x = sp.compile(function), sp.ones(())
    assert [compiled(x).item() for _ in range(2)] == [2, 2]
    change()
    assert [compiled(x).item() for _ in range(2)] == [3, 3]
    assert compiled.traces == 2


def test_dtypes_and_python_arguments():
    function = sp.compile(lambda x, n: x * n)
    calls = [(sp.tensor(1), 2), (sp.tensor(1), 2.0), (sp.tensor(1), 3), (sp.tensor(1).int(), 3)]
    for x, n in calls * 2:
        assert_close(function(x, n), x * n)
    assert function.traces == len(calls)


def test_grad_mode():
    function = sp.compile(lambda x: (x * 2).requires_grad)
    x = sp.ones(1, requires_grad=True)
    assert (function(x), sp.no_grad()(function)(x), function(x.detach())) == (True, False, False)


def test_an_enclosing_variable():
    factor = 2

    def change():
        nonlocal factor
        factor = 3

    assert_follows(lambda x: x * factor, change)


@pytest.mark.parametrize(
    "function",
    [
        scaled_by_a_global,
        lambda x: scaled_by_a_global(x),
        sp.no_grad()(scaled_by_a_global),
        sp.compile(scaled_by_a_global),
        functools.partial(scaled_by_a_global),
        nn.Sequential(UsesAGlobal()),
    ],
    ids=["itself", "helper", "decorated", "nested", "partial", "module"],
)
def test_a_global_variable(function, monkeypatch):
    assert_follows(function, lambda: monkeypatch.setitem(globals(), "SCALE", 3))


@pytest.mark.parametrize(
    "make",
    [
        nn.Module,
        Scaler,
        argparse.Namespace,
        types.SimpleNamespace,
        lambda: Settings(2),
        lambda: types.ModuleType("settings"),
        lambda: type("Settings", (), {}),
    ],
    ids=["module", "object", "arguments", "namespace", "dataclass", "python module", "class"],
)
def test_an_attribute(make):
    settings = make()
    settings.factor = 2
    assert_follows(lambda x: x * settings.factor, lambda: setattr(settings, "factor", 3))


@pytest.mark.parametrize(
    "reach",
    [lambda s: s, lambda s: s.apply, lambda s: lambda x: s.apply(x), lambda s: lambda x: s(x)],
    ids=["callable", "bound method", "method call", "object call"],
)
def test_an_attribute_that_a_method_reads(reach):
    scaler = Scaler()
    assert_follows(reach(scaler), lambda: setattr(scaler, "factor", 3))


def test_an_attribute_of_an_argument():
    function, scaler = sp.compile(lambda x, settings: x * settings.factor), Scaler()
    assert function(sp.ones(()), scaler).item() == 2
    scaler.factor = 3
    assert function(sp.ones(()), scaler).item() == 3


def test_an_attribute_of_an_object_in_a_module():
    class Configured(nn.Module):
        def forward(self, x):
            return x * self.config.factor

    model = Configured()
    model.config = Scaler()
    assert_follows(model, lambda: setattr(model.config, "factor", 3))


@pytest.mark.parametrize("make", [list, np.array, lambda items: dict(enumerate(items))])
def test_the_contents_of_a_container(make):
    factors = make([2])
    assert_follows(lambda x: x * factors[0], lambda: factors.__setitem__(0, 3))


def test_what_the_function_does_not_read_costs_no_trace():
    class Model(nn.Module):
        @classmethod
        def scaler(cls):
            return scaler

        def forward(self, x):
            return self.scaler().apply(x) + len(list(self.parameters())) + sys.maxsize * 0

    scaler, model = Scaler(), Model()
    compiled = sp.compile(model)
    for epoch in range(3):
        scaler.epoch = model.epoch = epoch
        assert compiled(sp.ones(())).item() == 2
    assert compiled.traces == 1


@pytest.mark.parametrize(
    ("change", "traces"),
    [
        (lambda model: model[0].weight.data.mul_(2), 1),
        (lambda model: setattr(model[0].weight, "data", sp.ones(3, 3)), 2),
        (lambda model: model.load_state_dict(nn.Sequential(nn.Linear(3, 3)).state_dict()), 1),
        (lambda model: setattr(model[0], "weight", nn.Parameter(sp.ones(3, 3))), 2),
        (lambda model: setattr(model[0], "bias", None), 2),
        (lambda model: model.__setitem__(0, nn.Linear(3, 2)), 2),
        (lambda model: model.append(nn.ReLU()).append(nn.Tanh()), 2),
        (lambda model: model.double(), 2),
    ],
    ids=["write", "data", "load", "parameter", "no bias", "replace", "append", "dtype"],
)
def test_a_change_to_a_model(change, traces):
    model, x = nn.Sequential(nn.Linear(3, 3)), sp.randn(2, 3)
    compiled = sp.compile(model)
    before = compiled(x).tolist()
    change(model)
    assert_close(compiled(x), model(x))
    assert compiled(x).tolist() != before
    assert compiled.traces == traces


def test_a_parameter_that_is_only_read_detached_follows_a_conversion():
    model = nn.Linear(2, 2)
    function = sp.compile(lambda: model.state_dict())
    function()
    model.double().weight.data.fill_(7)
    assert_close(function(), model.state_dict())


def test_switching_to_evaluation_and_back(device):
    model, x = nn.Sequential(nn.Dropout(0.5)), sp.ones(100, device=device)
    compiled = sp.compile(model)
    for training in (True, False, True, False):
        model.train(training)
        assert set(compiled(x).tolist()) == ({0, 2} if training else {1})
    assert compiled.traces == 2


def test_freezing_and_thawing_a_layer(device):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)).to(device)
    optimizer = optim.SGD(model.parameters(), lr=0.1)

    @sp.compile
    def step(x):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    for learns in (True, False, True):
        model[0].requires_grad_(learns)
        before = [layer.weight.tolist() for layer in model]
        step(sp.ones(2))
        changed = [layer.weight.tolist() != old for layer, old in zip(model, before, strict=True)]
        assert changed == [learns, True]
        assert (model[0].weight.grad is not None) == learns
    assert step.traces == 2


def test_constant_retracing_warns_with_its_cause():
    model = nn.Module()
    function = sp.compile(lambda: model.epoch)
    for model.epoch in range(9):
        function()
    model.epoch = 9
    with pytest.warns(RuntimeWarning, match=r"traced 10 times.* Module\.epoch changed"):
        assert function() == 9


def test_a_changing_python_argument_warns():
    function = sp.compile(lambda n: n)
    with pytest.warns(RuntimeWarning, match="pass changing values as tensors"):
        assert [function(n) for n in range(10)] == list(range(10))


def test_keywords_are_told_apart_by_name():
    subtract, one, two = sp.compile(lambda x, y: x - y), sp.tensor(1), sp.tensor(2)
    results = [subtract(one, two), subtract(y=one, x=two), subtract(x=one, y=two)]
    assert [result.item() for result in results] == [-1, 1, -1]


def test_one_of_two_modules_that_share_a_class_attribute():
    class Scaled(nn.Module):
        factor = 1

        def forward(self, x):
            return x * self.factor

    model = nn.Sequential(Scaled(), Scaled())
    assert_follows(lambda x: model(x) + 1, lambda: setattr(model[1], "factor", 2))


def test_a_failed_trace_leaves_a_replaced_method_to_its_class():
    layer = nn.ReLU()

    @sp.compile
    def patch(x):
        layer.forward = sp.tanh
        raise KeyError

    with pytest.raises(KeyError):
        patch(sp.ones(1))
    assert layer(sp.tensor([-1.0, 2.0])).tolist() == [0, 2]


@pytest.mark.on_numpy
def test_draws_that_a_trace_would_fix_are_warned_of():
    rng, own = np.random.default_rng(0), types.SimpleNamespace(source=random.Random(0))
    for name, function in {
        "np.random.rand": lambda x: x + np.random.rand(),
        "random.random": lambda x: x + random.random(),
        "rng.normal": lambda x: x + rng.normal(),
        "own.source.gauss": lambda x: x + own.source.gauss(),
    }.items():
        with pytest.warns(RuntimeWarning, match=f"{name} draws only while it is traced"):
            sp.compile(function)(sp.ones(1))


@pytest.mark.on_numpy
def test_an_object_inside_a_record_is_followed():
    config = types.SimpleNamespace(scaler=Scaler())
    function = sp.compile(lambda x: x * config.scaler.factor)
    assert function(sp.ones(())).item() == 2
    config.scaler.factor = 3
    assert function(sp.ones(())).item() == 3
