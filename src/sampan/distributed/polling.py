"""Waiting for MPI's operations, without taking the cores that other ranks need.

MPI's blocking calls spin, and Python handles no signal during one. So every operation is started
and then polled from here.
"""

from __future__ import annotations

import atexit
import functools
import os
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from sampan.activity import Activity, doing, note_progress
from sampan.ir.node import Array

T = TypeVar("T")

_NAP_SHARE = 0.05  # of the wait so far, which bounds what sleeping adds to it
_LONGEST_NAP = 0.002
_POLLER_NAP = 0.0005  # seconds; at this pace, two local ranks summed 16 MB within 40 ms
_yield_core = getattr(os, "sched_yield", lambda: None)

is_crowded = False  # whether this machine has more ranks than cores
_interrupted: list[Pending] = []  # kept for good, since MPI may yet write to their arrays


class Pending:
    """An operation under way. Leave its arrays alone until it is done."""

    def __init__(self, request: Any = None, *arrays: Array) -> None:
        self._request = request
        self._arrays = arrays  # MPI has only their addresses

    def is_done(self) -> bool:
        """Asking also moves the operation along."""
        return self._request is None or bool(self._request.Test())

    def wait(self) -> None:
        try:
            wait_for(self.is_done)
        except BaseException:
            _interrupted.append(self)
            raise


@doing(Activity.WAITING)
def wait_for(poll: Callable[[], T | None]) -> T:
    """Call `poll` until its result is true: at once while the wait is short, then between naps."""
    started = time.perf_counter()
    while not (result := poll()):
        waited = time.perf_counter() - started
        if waited < (0.0005 if is_crowded else 0.05):
            _yield_core()
        else:
            time.sleep(min(waited * _NAP_SHARE, _LONGEST_NAP))
    note_progress()
    return result


@functools.cache
def poller() -> Poller | None:
    """This process's, if its MPI allows threads."""
    from mpi4py import MPI

    return Poller() if MPI.Query_thread() == MPI.THREAD_MULTIPLE else None


class Poller:
    """A thread that moves operations along while the rank computes.

    MPICH does nothing for a nonblocking collective between calls to MPI: a sum that is left alone
    takes as long to wait for as one that has just started. Native kernels and devices release the
    GIL, so a thread can poll meanwhile. It naps between polls, and so needs no core of its own.
    """

    def __init__(self) -> None:
        self._lock = threading.Condition()  # MPI lets only one thread at a time ask about a request
        self._adopted: list[Pending] = []
        self._errors: dict[Pending, Exception] = {}
        threading.Thread(target=self._poll, name="sampan-poller", daemon=True).start()
        atexit.register(self._close)  # which comes before the end of MPI

    def adopt(self, pending: Pending) -> None:
        with self._lock:
            self._adopted.append(pending)
            self._lock.notify()

    def wait(self, pending: Pending) -> None:
        """Take an operation back, and finish it on this thread."""
        with self._lock:
            if pending in self._adopted:
                self._adopted.remove(pending)
        if pending in self._errors:
            raise self._errors.pop(pending)
        pending.wait()

    def _poll(self) -> None:
        while True:
            with self._lock:
                self._lock.wait_for(lambda: self._adopted)
            time.sleep(
                _POLLER_NAP
            )  # first, so as to keep out of the way of a wait that comes at once
            with self._lock:
                self._adopted = [x for x in self._adopted if not self._has_ended(x)]

    def _has_ended(self, pending: Pending) -> bool:
        try:
            return pending.is_done()
        except Exception as error:
            self._errors[pending] = error
            return True

    def _close(self) -> None:
        """Give up on those that an error has left."""
        with self._lock:
            self._adopted.clear()
