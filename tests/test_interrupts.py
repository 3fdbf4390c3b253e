"""Signals wait for the end of an update, and Ctrl-C stops a long program that has written none."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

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
