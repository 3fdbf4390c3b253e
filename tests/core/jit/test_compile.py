"""A compiled function does what the eager one would, or says why it cannot."""

import dataclasses
import functools
import gc
import weakref
from collections import namedtuple

import numpy as np
import pytest
from helpers import arrays_in, assert_close, assert_same

import sampan as sp
from sampan import nn, optim
from sampan.ir.node import Node
from sampan.nn import functional as F


@pytest.fixture(params=[False, True], ids=["default", "static"])
def compile(request):
    return functools.partial(sp.compile, static=request.param)


def training(compile, dropout=0.0, device="cpu"):
    """A small model, its optimizer and its step, the same each time."""
    sp.manual_seed(1)
    model = nn.Sequential(nn.Embedding(10, 5), nn.Dropout(dropout), nn.Linear(5, 3))
    optimizer = optim.Adam(model.to(device).parameters(), lr=0.05)

    def step(tokens, labels):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(tokens), labels)
        loss.backward()
        optimizer.step()
        return loss

    return model, optimizer, compile(step)


def batch():
    return sp.tensor([1, 4, 4, 9]), sp.tensor([0, 2, 1, 2])


def state_of(model, optimizer):
    return arrays_in([model.state_dict(), optimizer.state_dict()["state"], sp.get_rng_state()])


class Recurrence(nn.Module):
    """Keeps its state in attributes between calls."""

    def __init__(self):
        self.linear = nn.Linear(3, 3)
        self.register_buffer("calls", sp.zeros(()))
        self.hidden = None

    def forward(self, x):
        hidden = (self.linear(x) + (0 if self.hidden is None else self.hidden)).tanh()
        self.hidden = hidden.detach()
        self.calls += 1
        return hidden


class TestResults:
    def test_earlier_results_are_not_overwritten(self, device, compile):
        double = compile(lambda x: x * 2)
        results = [double(sp.full((3,), float(n), device=device)) for n in range(3)]
        assert [result.tolist() for result in results] == [[0] * 3, [2] * 3, [4] * 3]

    def test_containers_and_python_values_come_through(self, compile):
        Pair = namedtuple("Pair", ["left", "right"])

        @dataclasses.dataclass
        class Record:
            value: sp.Tensor
            label: str

        @compile
        def function(pair, *, record):
            return {"pair": Pair(pair.right, None), "record": [Record(-record.value, "out")]}

        result = function(Pair(sp.tensor(1), sp.tensor(2)), record=Record(sp.tensor(3), "in"))
        assert result == {"pair": Pair(2, None), "record": [Record(-3, "out")]}
        assert type(result["pair"]) is Pair


class TestArguments:
    def test_views_are_read_and_written_in_place(self, mode, device):
        x = sp.arange(6.0).reshape(2, 3).to(device)
        total = mode(lambda view: view.mul_(10).sum())(x.T[1:])
        assert (x.tolist(), total.item()) == ([[0, 10, 20], [3, 40, 50]], 120)

    def test_one_tensor_passed_twice_is_one_tensor(self, mode):
        function = mode(lambda a, b: a.add_(1) * b)
        x = sp.ones(2)
        assert function(x, x).tolist() == [4, 4]
        assert function(x, sp.ones(2)).tolist() == [3, 3]

    def test_overlapping_ones_may_be_read(self, compile):
        x = sp.arange(4.0)
        assert compile(lambda a, b: a + b + x[1:])(x[1:], x[:-1]).tolist() == [2, 5, 8]

    def test_each_collects_its_own_gradient(self, mode):
        function = mode(lambda x: (x * x).sum().backward())
        first, second = (sp.tensor([value], requires_grad=True) for value in (1.0, 5.0))
        for x in (first, second, first):
            function(x)
        assert (first.grad.item(), second.grad.item()) == (4, 10)


class TestState:
    def test_training_matches_eager_with_dropout_and_a_short_batch(self, device, compile):
        def run(compile, device):
            model, optimizer, step = training(compile, dropout=0.3, device=device)
            losses = [step(*(x[:rows] for x in batch())) for rows in (4, 4, 3, 4, 1)]
            return losses, [x.grad for x in model.parameters()], state_of(model, optimizer)

        assert_close(run(compile, device), run(lambda step: step, "cpu"))

    def test_runs_repeat_bit_for_bit(self, compile):
        def run():
            sp.manual_seed(5)
            normal = sp.eager()(sp.randn)  # plain code's last bits change once it is compiled
            weight = normal(130, 257, requires_grad=True)

            @compile
            def function(x, rows):
                loss = F.dropout(x @ weight + weight[rows]).tanh().sum()
                return loss, sp.autograd.grad(loss, weight)

            return [function(normal(300, 130), sp.randint(130, (300,))) for _ in range(3)]

        assert_same(run(), run())

    def test_state_keeps_its_address(self, compile):
        model, _, step = training(compile)
        shared = np.from_dlpack(model[2].weight)
        before = shared.copy()
        step(*batch())
        assert_same(shared, model[2].weight)
        assert (shared != before).all()

    def test_state_is_overwritten_only_after_its_last_reader(self, mode, device):
        a, b = sp.arange(9.0).reshape(3, 3).to(device), sp.ones(3, 3, device=device)

        @mode
        def function():
            old = a.clone()
            a.copy_(b + a.T)
            b.copy_(old)
            return old @ old

        square = np.arange(9, dtype=np.float32).reshape(3, 3)
        assert_same([function(), a, b], [square @ square, square.T + 1, square])

    def test_a_compiled_write_invalidates_an_eager_graph(self, compile):
        weight = sp.ones(2, requires_grad=True)
        loss = (weight * weight).sum()
        compile(lambda: weight.data.add_(1))()
        with pytest.raises(RuntimeError, match="overwritten in place"):
            loss.backward()

    def test_gradients_accumulate_between_calls(self, mode):
        weight = sp.ones(2, requires_grad=True)
        accumulate = mode(lambda x: (weight * x).sum().backward())
        for _ in range(2):
            for value in (1.0, 2.0, 4.0):
                accumulate(sp.full((2,), value))
            assert weight.grad.tolist() == [7, 7]
            weight.grad = None

    def test_attributes_are_carried_between_calls(self, compile):
        def run(compile):
            sp.manual_seed(0)
            model = Recurrence()

            @compile
            def step(x):
                model.zero_grad()  # which walks the model, as clipping would
                model.loss = model(x).sum()
                model.loss.backward()

            for number in range(12):
                if number == 8:
                    model.hidden = None
                step(sp.ones(2, 3) * number)
            return step, [model.hidden, model.loss, model.calls, model.linear.weight.grad]

        step, outcome = run(compile)
        assert_close(outcome, run(lambda step: step)[1])
        assert step.traces == 2

    def test_augmented_assignment_keeps_the_parameter(self, mode):
        model = nn.Linear(2, 1)
        weight, before = model.weight, model.weight.numpy()

        @mode
        def step():
            model.zero_grad()
            model(sp.ones(2)).sum().backward()
            with sp.no_grad():
                model.weight.grad *= 0.5
                model.weight -= model.weight.grad

        step()
        step()
        assert model.weight is weight
        assert_close(weight, before - 1)

    def test_a_deleted_attribute_is_deleted_by_each_call(self, mode):
        holder = nn.Module()

        @mode
        def forget():
            del holder.cache

        for _ in range(2):
            holder.cache = 1
            forget()
            assert not hasattr(holder, "cache")

    @pytest.mark.parametrize(
        ("tokens", "labels", "message"),
        [
            ([1, 10, 4, 9], [0, 2, 1, 2], "embedding: index 10 is out of range for size 10"),
            ([1, 4, -(2**40), 9], [0, 2, 1, 2], f"embedding: index -{2**40} is out of range"),
            ([1, 4, 4, 9], [0, 2, 1, 3], "cross_entropy: target 3 is out of range for size 3"),
        ],
    )
    def test_an_error_leaves_it_whole(self, tokens, labels, message, device, compile):
        model, optimizer, step = training(compile, dropout=0.3, device=device)
        step(*batch())
        before = state_of(model, optimizer)
        with pytest.raises(IndexError, match=message):
            step(sp.tensor(tokens), sp.tensor(labels))
        assert_same(state_of(model, optimizer), before)
        assert step(*batch()).isfinite()

    def test_an_error_while_tracing_leaves_it_whole(self, compile):
        model = Recurrence()

        @compile
        def failing(x):
            model(x).sum().backward()
            raise KeyError("halfway")

        with pytest.raises(KeyError, match="halfway"):
            failing(sp.ones(3))
        assert (model.hidden, model.linear.weight.grad, model.calls.item()) == (None, None, 0)
        assert model(sp.ones(3)).requires_grad

    def test_showing_a_program_runs_nothing(self, device, compile):
        model, _, step = training(compile, 0.3, device)
        before = arrays_in(model.state_dict())
        assert step.program(*batch()) in step.kernels(*batch())
        assert_same(model.state_dict(), before)


class TestTracing:
    def test_a_nested_function_is_inlined_with_its_gradient(self, compile):
        inner = compile(lambda x: x * x)
        outer = compile(lambda x: sp.autograd.grad(inner(x), x))
        assert outer(sp.tensor(3.0, requires_grad=True))[0].item() == 6
        assert inner.traces == 0

    def test_a_method_is_compiled_for_each_instance(self, compile):
        class Scaled(nn.Module):
            def __init__(self, factor):
                self.factor = factor

            @compile
            def forward(self, x):
                return x * self.factor

        modules = [Scaled(2), Scaled(3)] * 2
        assert [module(sp.ones(())).item() for module in modules] == [2, 3, 2, 3]
        assert Scaled.forward.traces == 2

    def test_a_warm_call_builds_no_nodes(self, monkeypatch, compile):
        _, _, step = training(compile, dropout=0.3)
        arguments = batch()
        step(*arguments)
        monkeypatch.setattr(Node, "__init__", lambda *args: pytest.fail("a node was built"))
        step(*arguments)
        assert step.traces == 1

    def test_a_call_keeps_neither_its_arguments_nor_its_results(self, compile):
        function = compile(lambda x: x + 1)
        for _ in range(2):
            array = np.ones(3, np.float32)
            result = function(sp.from_numpy(array))
            references = [weakref.ref(array), weakref.ref(result._storage.array)]
            del array, result
            gc.collect()
            assert [reference() for reference in references] == [None, None]


class TestCheckMode:
    def test_a_step_takes_effect_once(self, device, compile):
        def run(compile):
            model, optimizer, step = training(compile, dropout=0.3, device=device)
            return [step(*batch()) for _ in range(3)], state_of(model, optimizer)

        assert_same(run(compile(check=True)), run(compile))


def test_a_write_shows_through_an_overlapping_array():
    array = np.arange(4, dtype=np.float32)
    copy = sp.compile(lambda target, source: target.copy_(source) + source)
    assert copy(sp.from_numpy(array[1:]), sp.from_numpy(array[:3])).tolist() == [0, 1, 3]


def test_a_static_function_refuses_to_read_one_after_the_other_is_written():
    array = np.arange(41, dtype=np.float32)
    copy = sp.compile(lambda target, source: target.copy_(source) + source, static=True)
    with pytest.raises(sp.TraceError, match=r"shares? memory"):
        copy(sp.from_numpy(array[1:21]), sp.from_numpy(array[:20]))
    copy(sp.from_numpy(array[20:40]), sp.from_numpy(array[:20]))
    assert array.tolist() == [*range(20), *range(20), 40]


@pytest.mark.parametrize("is_enabled", [True, False])
def test_a_failed_trace_leaves_the_garbage_collector_as_it_was(is_enabled, compile):
    (gc.enable if is_enabled else gc.disable)()
    try:
        with pytest.raises(ZeroDivisionError):
            compile(lambda: 1 / 0)()
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()


@sp.no_grad()
def test_a_row_has_the_same_bits_in_any_batch():
    layer, x = nn.Linear(300, 70), sp.randn(12, 300)
    forward = sp.compile(layer.forward)
    usual = forward(x[:1])
    with sp.batch_invariant():
        whole = forward(x)
        for rows in (1, 2, 8, 9):
            assert_same(forward(x[:rows]), whole[:rows])
    assert_close(usual, whole[:1])
    assert not sp.equal(usual, whole[:1])  # the quicker method is still the default
    assert_same(forward(x[:1]), usual)
