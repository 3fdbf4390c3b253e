"""A static function skips Python, follows modules, and refuses what it cannot replay."""

import functools
import sys

import numpy as np
import pytest
from helpers import assert_close, assert_same

import sampan as sp
from sampan import nn, optim

static = functools.partial(sp.compile, static=True)


class Scaler:
    def __init__(self):
        self.factor = 2

    def apply(self, x):
        return x * self.factor

    __call__ = apply


def assert_follows(function, change):
    """`function` doubles, and after `change` it triples, at the cost of one more trace."""
    compiled, x = static(function), sp.ones(())
    assert [compiled(x).item() for _ in range(2)] == [2, 2]
    change()
    assert [compiled(x).item() for _ in range(2)] == [3, 3]
    assert compiled.traces == 2


def test_dtypes_and_python_arguments():
    function = static(lambda x, n: x * n)
    calls = [(sp.tensor(1), 2), (sp.tensor(1), 2.0), (sp.tensor(1), 3), (sp.tensor(1).int(), 3)]
    for x, n in calls * 2:
        assert_close(function(x, n), x * n)
    assert function.traces == len(calls)


def test_grad_mode():
    function = static(lambda x: (x * 2).requires_grad)
    x = sp.ones(1, requires_grad=True)
    assert (function(x), sp.no_grad()(function)(x), function(x.detach())) == (True, False, False)


def test_what_the_function_does_not_read_costs_no_trace():
    class Model(nn.Module):
        @classmethod
        def scaler(cls):
            return scaler

        def forward(self, x):
            return self.scaler().apply(x) + len(list(self.parameters())) + sys.maxsize * 0

    scaler, model = Scaler(), Model()
    compiled = static(model)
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
@sp.no_grad()
def test_a_change_to_a_model(change, traces):
    model, x = nn.Sequential(nn.Linear(3, 3)), sp.randn(2, 3)
    compiled = static(model)
    before = compiled(x).tolist()
    change(model)
    assert_close(compiled(x), model(x))
    assert compiled(x).tolist() != before
    assert compiled.traces == traces


def test_a_parameter_that_is_only_read_detached_follows_a_conversion():
    model = nn.Linear(2, 2)
    function = static(lambda: model.state_dict())
    function()
    model.double().weight.data.fill_(7)
    assert_close(function(), model.state_dict())


def test_switching_to_evaluation_and_back(device):
    model, x = nn.Sequential(nn.Dropout(0.5)), sp.ones(100, device=device)
    compiled = static(model)
    for training in (True, False, True, False):
        model.train(training)
        assert set(compiled(x).tolist()) == ({0, 2} if training else {1})
    assert compiled.traces == 2


def test_freezing_and_thawing_a_layer(device):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)).to(device)
    optimizer = optim.SGD(model.parameters(), lr=0.1)

    @static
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
    function = static(lambda: model.epoch)
    for model.epoch in range(9):
        function()
    model.epoch = 9
    with pytest.warns(RuntimeWarning, match=r"traced 10 times.* Module\.epoch changed"):
        assert function() == 9


def test_a_changing_python_argument_warns():
    function = static(lambda n: n)
    with pytest.warns(RuntimeWarning, match="pass changing values as tensors"):
        assert [function(n) for n in range(10)] == list(range(10))


def test_keywords_are_told_apart_by_name():
    subtract, one, two = static(lambda x, y: x - y), sp.tensor(1), sp.tensor(2)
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

    @static
    def patch(x):
        layer.forward = sp.tanh
        raise KeyError

    with pytest.raises(KeyError):
        patch(sp.ones(1))
    assert layer(sp.tensor([-1.0, 2.0])).tolist() == [0, 2]


def test_results_share_memory_with_nothing(device):
    x, kept = sp.ones(2, 2, device=device), sp.ones(2, device=device)

    @static
    def function(x):
        y = x + 0
        return x, x[0], kept, y, y, sp.ones(2), sp.tensor([1.0, 1.0])

    for _ in range(2):
        for result in function(x):
            assert (result == 1).all()
            result.zero_()
    assert_same([x, kept], [sp.ones(2, 2), sp.ones(2)])


def test_a_write_to_an_alias_is_refused():
    x = sp.ones(3)
    with pytest.raises(sp.TraceError, match="shares memory"):
        static(lambda a, b: a.add_(1) * b)(x[1:], x[:-1])
    with pytest.raises(sp.TraceError, match="shares memory"):
        static(lambda a: a.add_(1) * x)(x)
    assert x.tolist() == [1, 1, 1]


def test_a_write_to_a_carried_attribute_that_is_also_an_argument_is_refused():
    holder = nn.Module()
    holder.value = sp.ones(2)

    @static
    def function(x):
        x.add_(1)
        holder.value = holder.value * 2

    for _ in range(2):
        function(sp.ones(2))
    with pytest.raises(sp.TraceError, match="shares memory"):
        function(holder.value)


def test_a_parameter_that_is_also_an_argument_does_not_lose_a_gradient():
    weight = sp.ones(2, requires_grad=True)
    with pytest.raises(sp.TraceError, match="two gradients"):
        static(lambda same: (same * weight).sum().backward())(weight)


def test_a_change_to_a_container_is_refused_rather_than_lost():
    @static
    def function(state):
        state["total"] = state["total"] + 1

    with pytest.raises(sp.TraceError, match="cannot change a list, dict or record"):
        function({"total": sp.ones(1)})


def test_a_write_that_an_eager_graph_would_miss_is_refused():
    computed = sp.ones(2, requires_grad=True) * 2
    with pytest.raises(sp.TraceError, match="computed outside it"):
        static(lambda x: x.mul_(3))(computed)
    with pytest.raises(sp.TraceError, match="computed outside it"):
        static(lambda: computed[0].zero_())()


def test_an_array_is_refused():
    with pytest.raises(TypeError, match=r"convert arrays with sampan\.tensor"):
        static(lambda x: x)(np.ones(2))


@pytest.mark.parametrize(
    "read",
    [bool, float, int, np.asarray, sp.Tensor.item, sp.Tensor.tolist, lambda x: x[x > 0]],
)
def test_reading_a_value_says_what_to_do(read):
    with pytest.raises(sp.TraceError, match="return the tensor and read it outside"):
        static(lambda x: read(x))(sp.ones(1))


def test_an_escaped_tensor_cannot_be_used():
    class Box:
        pass

    box = Box()
    static(lambda x: setattr(box, "value", x + 1))(sp.ones(2))
    with pytest.raises(sp.TraceError, match="made while tracing"):
        box.value + 1
    with pytest.raises(sp.TraceError, match="made while tracing"):
        static(lambda x: x)(box.value)


def test_backward_cannot_leave_the_function():
    computed = sp.ones(2, requires_grad=True) * 2
    with pytest.raises(sp.TraceError, match="computed outside"):
        static(lambda x: x.sum().backward())(computed)
    with pytest.raises(sp.TraceError, match="computed outside"):
        static(lambda: computed.sum().backward())()


def test_parameters_are_made_and_assigned_outside():
    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    with pytest.raises(sp.TraceError, match="create parameters before"):
        static(lambda: nn.Linear(2, 2))()
    with pytest.raises(sp.TraceError, match=r"Linear\.weight; assign it before the call"):
        static(lambda: setattr(first, "weight", second.weight))()


def test_a_different_result_is_reported():
    offsets = iter([0.0, 1.0])
    function = static(lambda x: (x, x + next(offsets) * x), check=True)
    message = r"result 1, of shape \(2,\), differs at \(1,\): 5.0 compiled, but 10.0 eagerly"
    with pytest.raises(AssertionError, match=message):
        function(sp.tensor([0.0, 5.0]))


def test_a_different_update_is_reported():
    offsets, state = iter([1, 2]), sp.zeros(2)

    @static(check=True)
    def function():
        state.add_(next(offsets))

    with pytest.raises(AssertionError, match="an updated tensor"):
        function()


def test_python_is_skipped_and_other_values_are_fixed():
    calls, factor = [], [2]
    function = static(lambda x: x * (calls.append(x) or factor[0]))
    assert function(sp.ones(())).item() == 2
    factor[0] = 3
    assert (function(sp.ones(())).item(), len(calls)) == (2, 1)


def test_python_runs_after_all_if_gradients_must_flow_through_the_results():
    first, second = nn.Linear(2, 2), static(nn.Linear(2, 1))
    for _ in range(2):
        second(first(sp.ones(2))).backward()
    assert_close(first.bias.grad, 2 * second.weight[0])


def test_it_sees_pending_writes_and_spares_pending_readers():
    state = sp.ones(2)
    double = static(lambda: state.mul_(2))
    double()
    weight = sp.ones(2, requires_grad=True)
    product = (state + weight).exp()
    state.add_(1)
    double()
    product.sum().backward()
    assert_close([state, weight.grad], [sp.full((2,), 6.0), sp.full((2,), 3.0).exp()])
