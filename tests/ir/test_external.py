"""Starts and waits, with calls that note what happens to them. No other process takes part."""

import ctypes
import functools
import operator
import os
import signal

import numpy as np
import pytest
from helpers import assert_close, assert_same

import sampan as sp
from sampan.backends.cpu.runtime import Callback
from sampan.core.deferred.programs import backend_at
from sampan.core.deferred.tape import Tape
from sampan.core.tensor.base import node_of, wrap
from sampan.ir import external
from sampan.ir.node import per_input
from sampan.ir.primitives import views
from sampan.ir.primitives.views import CUSTOM

POISON = 77


class Doubling(external.ExternalCall):
    """Does its work in the wait, and checks there that nothing has touched its arrays."""

    def __init__(self, name, log, works_in_place=False):
        self.name, self.log, self.works_in_place = name, log, works_in_place

    def start(self, source, destination):
        self.log.append(("start", self.name, source.shape))
        assert source.flags.c_contiguous
        sent = source.copy()
        destination[...] = POISON
        return sent, source, destination

    def wait(self, handle):
        sent, source, destination = handle
        self.log.append(("wait", self.name, source.shape))
        assert (destination == POISON).all()
        assert self.works_in_place or np.array_equal(source, sent)
        destination[...] = sent + sent


def start(call, x):
    return external.start(call, node_of(x), x.shape, x.dtype)


def wait(started):
    return wrap(external.wait(started))


def doubled(x, name, log):
    """It has a gradient, which is another call."""

    def make(node, label):
        return external.wait(external.start(Doubling(label, log), node, node.shape, node.dtype))

    rule = per_input(None, lambda grad, *nodes, rule: make(grad, f"{name}'"))
    return wrap(CUSTOM(make(views.detach(node_of(x)), name), node_of(x), rule=rule))


@pytest.fixture(params=["NumPy", *sp.devices()], ids=str)
def place(request):
    """Each device, and the CPU without a C compiler."""
    return request.getfixturevalue("on_numpy") if request.param == "NumPy" else request.param


@pytest.fixture
def on_numpy(monkeypatch):
    monkeypatch.setattr(backend_at(None), "toolchain", None)
    monkeypatch.setattr(backend_at(None), "_has_warned", True)
    return sp.Device("cpu")


def assert_compiles_faithfully(function, *inputs):
    """Compiled, `function(log, x)` gives what it does eagerly, by the same calls."""
    log = []
    compiled = sp.compile(lambda x: function(log, x))
    for x in inputs:
        expected, expected_log = function(log, x), log.copy()
        log.clear()
        assert_close(compiled(x), expected)
        assert log == expected_log
        log.clear()
    return expected, expected_log


def test_calls_keep_their_order_and_none_is_merged_or_dropped(place):
    def function(log, x):
        same = Doubling("same", log)
        slow = start(Doubling("slow", log, works_in_place=True), (x.T @ x).T + 1)
        first, second = start(same, x), start(same, x)
        unused = start(Doubling("unused", log), sp.zeros(0))
        wait(unused)
        total = wait(second) - x
        total = total * wait(first)
        return total, wait(slow), wait(start(Doubling("constant", log), sp.ones(())))

    inputs = [sp.randn(rows, 3).to(place) for rows in (4, 2, 0, 5)]
    (total, slow, two), log = assert_compiles_faithfully(function, *inputs)
    x = inputs[-1].cpu().numpy()
    assert_close((total, slow, two), (2 * x * x, 2 * x.T @ x + 2, np.float32(2)))
    names = "slow same same unused unused same same slow constant constant"
    assert [name for _, name, _ in log] == names.split()


@pytest.mark.parametrize("works_in_place", [False, True])
def test_a_value_may_be_read_and_overwritten_while_it_is_in_flight(place, mode, works_in_place):
    state = sp.arange(4.0).to(place)

    @mode
    def step():
        shared = state * 3
        call = Doubling("a", [], works_in_place)
        started = start(call, sp.cat([state, shared, shared, state + 1]))
        state.add_(shared)
        return wait(started), shared

    sums, shared = step()
    x = np.arange(4, dtype=np.float32)
    expected = 2 * np.concatenate([x, 3 * x, 3 * x, x + 1]), 3 * x, 4 * x
    assert_same((sums, shared, state), expected)


def test_calls_in_a_scan_and_in_its_gradient_run_once_a_step(place):
    weight = (sp.randn(3, 3) / 3).to(place).requires_grad_()

    def function(log, xs):
        def cell(h, x):
            doubled(x.detach() @ weight.detach(), "unused, and ready before the loop", log)
            h = doubled(h @ weight, "state", log) + x
            return h, doubled(weight, "the same each step", log) * h[:1]

        first = doubled(weight[:2], "before", log)
        last, ys = sp.scan(cell, first, xs)
        loss = doubled(last, "after", log).sum() + ys.sum()
        return loss, sp.autograd.grad(loss, weight)

    is_slow = place.type != "cpu"  # to build kernels for
    inputs = [sp.randn(steps, 2, 3).to(place) for steps in (3, 1)[: 2 - is_slow]]
    _, log = assert_compiles_faithfully(function, *inputs)
    assert len(log) == 2 * (4 + 5 * len(inputs[-1]))


@pytest.mark.usefixtures("on_numpy")
@pytest.mark.parametrize("steps", [1, 3])
def test_calls_in_nested_scans(steps):
    weight = sp.randn(2).requires_grad_()

    def function(log, xs):
        def inner(h, x):
            return doubled(h * x, "inner", log).tanh(), None

        def outer(h, x):
            return doubled(sp.scan(inner, h, x, reverse=True)[0], "outer", log) * weight, None

        return sp.autograd.grad(sp.scan(outer, weight, xs)[0].sum(), weight)

    _, log = assert_compiles_faithfully(function, sp.randn(steps, 2, 2))
    assert len(log) == 2 * 2 * 3 * steps


class Failing(Doubling):
    fault = None  # when it comes, and a function that causes it

    def start(self, source, destination):
        self._fail("start")
        self.arrays = source, destination
        return super().start(source, destination)

    def wait(self, handle):
        self._fail("wait")
        super().wait(handle)

    def _fail(self, moment):
        if self.fault and self.fault[0] == moment:
            self.fault[1]()


def interrupt():
    os.kill(os.getpid(), signal.SIGINT)
    for _ in range(10**8):  # as a wait for a rank that never comes would
        pass


@pytest.mark.parametrize("moment", ["start", "wait"])
@pytest.mark.parametrize(
    ("cause", "error"), [(lambda: 1 / 0, ZeroDivisionError), (interrupt, KeyboardInterrupt)]
)
def test_an_error_in_a_call_is_raised_and_leaves_state_whole(place, moment, cause, error):
    log = []
    calls = [Failing(name, log) for name in ("first", "failing", "last")]
    count, total = sp.zeros(2).to(place), sp.zeros(2).to(place)

    @sp.compile
    def step(x):
        count.add_(1)
        first, second = start(calls[0], x), start(calls[1], x)
        total.add_(wait(second))
        total.add_(wait(start(calls[2], x)) + wait(first))

    calls[1].fault = moment, cause
    with pytest.raises(error):
        step(sp.ones(2))
    assert count.tolist() == total.tolist() == [0, 0]
    assert "last" not in [name for _, name, _ in log]

    abandoned = calls[0].arrays
    calls[1].fault = None
    step(sp.ones(2) * 2)
    assert (count.tolist(), total.tolist()) == ([1, 1], [12, 12])
    assert [x.tolist() for x in abandoned] == [[1, 1], [POISON, POISON]]  # still the call's own


@pytest.mark.skipif(os.name != "posix", reason="it calls the C library")
def test_a_signal_that_came_during_native_code_is_not_lost_on_the_way_into_python():
    events = []
    callback = Callback(stop=lambda: events.append("stop"))
    callback.action = events.append
    kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(callback.address)
    launch = functools.partial(kernel, (ctypes.c_int64 * 1)(5), None)
    send = functools.partial(ctypes.CDLL(None)["raise"], int(signal.SIGINT))
    list(map(operator.call, [launch, send, launch, launch]))  # no bytecode runs between these
    assert events == [5, "stop"]
    assert isinstance(callback.error, KeyboardInterrupt)


def test_threads_finish_a_source_before_its_start_and_read_no_result_before_its_wait(monkeypatch):
    monkeypatch.setattr(backend_at(None), "threads", 3)

    def function(log, xs):
        def cell(h, x):
            return doubled((h + x).tanh(), "a", log).exp(), None

        return sp.scan(cell, xs[0], xs)[0]

    assert_compiles_faithfully(function, sp.randn(6, 64, 512))


def test_a_bad_index_does_not_cut_off_calls_that_others_wait_for(device, monkeypatch):
    monkeypatch.setattr(Tape, "has_peers", True)
    if backend_at(None).toolchain is None:
        pytest.skip("NumPy raises at once")
    log, table = [], sp.ones(3).to(device)
    step = sp.compile(lambda at: table.add_(doubled(table[at], "a", log).sum()))
    with pytest.raises(IndexError):
        step(sp.tensor([1, 3]))
    assert ([event for event, *_ in log], table.tolist()) == (["start", "wait"], [1, 1, 1])


@pytest.mark.usefixtures("on_numpy")
def test_a_start_takes_one_wait_in_its_own_function_or_cell():
    call = Doubling("a", [])

    def twice(x):
        started = start(call, x)
        return wait(started), wait(started)

    def in_a_cell(x):
        started = start(call, x)
        return sp.scan(lambda h, _: (wait(started), None), x, x)

    eager = start(call, sp.ones(2))
    forgotten, foreign = lambda x: start(call, x) and None, lambda x: wait(eager)
    static = map(sp.compile(static=True), (twice, in_a_cell, forgotten, foreign))
    for function in (twice, *map(sp.compile, (twice, in_a_cell, forgotten)), *static):
        with pytest.raises(RuntimeError, match="Doubling must be waited for once"):
            function(sp.ones(2))
