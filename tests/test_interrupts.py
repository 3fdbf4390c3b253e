"""Signals wait for the end of an update, and Ctrl-C stops a long program that has written none."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import pytest

import sampan as sp
from sampan import nn
from sampan.core.deferred.programs import backend_at
from sampan.interrupts import held, interruptible


@pytest.fixture
def handle():
    """Sets signals' handlers for one test."""
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield signal.signal
    for number, handler in before.items():
        signal.signal(number, handler)


def test_ctrl_c_waits_for_the_end_of_the_outermost_block():
    events = []

    def update():
        with held():
            with held():
                signal.raise_signal(signal.SIGINT)
            events.append("finished")

    with pytest.raises(KeyboardInterrupt):
        update()
    assert events == ["finished"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_every_signal_reaches_the_users_handler_in_order(handle):
    events, sent = [], [signal.SIGINT, signal.SIGTERM, signal.SIGINT]
    for number in sent:
        handle(number, lambda number, frame: events.append(number))
    with held():
        for number in sent:
            signal.raise_signal(number)
        assert not events
    assert events == sent


def test_an_ignored_signal_stays_ignored(handle):
    handle(signal.SIGINT, signal.SIG_IGN)
    with held():
        assert signal.getsignal(signal.SIGINT) is signal.SIG_IGN


def test_another_thread_holds_nothing():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(held().__enter__).result()
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        pool.submit(held().__exit__, None, None, None).result()


def test_a_handler_that_runs_early_may_set_the_next_one(handle):
    events = []

    def second(number, frame):
        events.append("second")

    def first(number, frame):
        events.append("first")
        handle(number, second)

    handle(signal.SIGINT, first)
    with held():
        signal.raise_signal(signal.SIGINT)
        with interruptible():
            assert events == ["first"]
        signal.raise_signal(signal.SIGINT)
        assert events == ["first"]
    assert events == ["first", "second"]
    assert signal.getsignal(signal.SIGINT) is second


@contextmanager
def ctrl_c_soon():
    timer = threading.Timer(0.1, signal.raise_signal, [signal.SIGINT])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


def counting_loop(rows):
    """A step that updates state before a loop and after it, and takes len(turns) ** 2 turns."""
    calls, total = sp.zeros(()), sp.zeros(rows, 64)

    @sp.compile
    def step(turns):
        def turn(h, _):
            return sp.scan(lambda h, _: (h + calls, None), h, turns)[0], None

        calls.add_(1)
        total.copy_(sp.scan(turn, total, turns)[0])

    return step, calls, total


@pytest.mark.parametrize("block", [nullcontext, held])
@pytest.mark.parametrize(("threads", "rows"), [(1, 2), (3, 2), (3, 2000), (None, 2)])
def test_ctrl_c_stops_a_program_that_would_run_for_days(monkeypatch, block, threads, rows):
    backend = backend_at(None)
    monkeypatch.setattr(backend, "_has_warned", True)
    monkeypatch.setattr(backend, "threads" if threads else "toolchain", threads)
    step, calls, total = counting_loop(rows)
    step(sp.zeros(3))
    assert (calls.item(), total.mean().item()) == (1, 9)
    step.program(turns := sp.zeros(10**7))  # so that the signal finds it running
    with pytest.raises(KeyboardInterrupt), ctrl_c_soon(), block():
        step(turns)
    assert (calls.item(), total.mean().item()) == (1, 9)
    step(sp.zeros(3))
    assert (calls.item(), total.mean().item()) == (2, 27)


@pytest.mark.parametrize("block", [nullcontext, held])
def test_a_handler_that_does_not_raise_stops_nothing_and_may_run_a_program(
    monkeypatch, handle, block
):
    monkeypatch.setattr(backend_at(None), "threads", 2)
    double, x, seen = sp.compile(lambda x: x * 2), sp.ones(100_000), []
    double(x).sum().item()
    step, _, total = counting_loop(2)
    step.program(sp.zeros(3))
    step.program(sp.zeros(10**7))

    def handler(number, frame):
        seen.append(double(x).sum().item())
        if len(seen) == 1:
            threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
        else:
            raise TimeoutError

    handle(signal.SIGINT, handler)
    with pytest.raises(TimeoutError), ctrl_c_soon(), block():
        step(sp.zeros(10**7))
    assert seen == [200_000] * 2
    assert not total.any()


@pytest.mark.skipif(backend_at(None).toolchain is None, reason="there is no C compiler")
def test_a_long_step_writes_no_state_until_its_last_product_is_done():
    model = nn.Sequential(nn.Linear(512, 512), nn.BatchNorm1d(512), nn.Linear(512, 512))
    optimizer = sp.optim.SGD(model.parameters(), lr=0.1)

    def step(x):
        optimizer.zero_grad()
        model(x.expand(50_000, 512)).square().mean().backward()
        optimizer.step()

    lines = sp.compile(step).program(sp.ones(512)).splitlines()
    products = [n for n, line in enumerate(lines) if "matmul" in line]
    writes = [n for n, line in enumerate(lines) if " in" in line.partition("->")[2]]
    assert max(products) < min(writes)
