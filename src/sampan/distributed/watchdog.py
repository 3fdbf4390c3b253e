"""The thread in each rank that ends the whole job when one rank fails or hangs.

Every rank reports to rank 0, which judges. Rank 0 reports to all, so that its own silence is
noticed too. A report is sent when it changes, and otherwise ten times in a timeout.
"""

from __future__ import annotations

import contextlib
import math
import os
import socket
import sys
import threading
import time
from collections.abc import Mapping
from typing import NoReturn

import numpy as np

from sampan.distributed.condition import Condition, Report, State
from sampan.distributed.failures import Failure, describe
from sampan.distributed.group import Group, Pending, decode, encode
from sampan.distributed.judge import Judge
from sampan.distributed.link import Link
from sampan.distributed.sentinel import Sentinel

_TICK = 0.25  # seconds between looks
_LAST_TICKS = 0.01  # once this rank has ended, when the user is waiting for the job to
_LONGEST_TICK = 1.0  # the clock skips the rest, so that a job can be suspended as a whole
_REPORTS_PER_TIMEOUT = 10
_PATIENCE = 20.0  # seconds for which a failed rank leaves it to rank 0 to say so


class Watchdog:
    """Making one is a collective. `timeout` may be changed at any time."""

    def __init__(
        self, everyone: Group, sentinel: Sentinel, timeout: float, is_server: bool
    ) -> None:
        self.timeout = timeout
        self._condition = Condition(is_server)
        self._everyone = everyone
        self._sentinel = sentinel
        self._link = Link.among(everyone)
        self._hosts = self._link.gather_values(socket.gethostname())
        self._peers = [0] if everyone.rank else range(1, everyone.size)
        self._judge = Judge([0] if everyone.rank else range(everyone.size), timeout)
        self._now = 0.0
        self._told, self._told_at = (State.WORKING, timeout), 0.0
        self._judged_at = math.inf  # by when rank 0 should have acted on this rank's failure
        self._ending: Report | None = None  # set by the main thread, as its last act
        self._sends: list[Pending] = []
        self._thread = threading.Thread(target=self._watch, name="sampan-watchdog", daemon=True)
        self._wake = threading.Event()

    def start(self) -> None:
        self._thread.start()

    def finish(self) -> None:
        """Return once all ranks have finished."""
        self._end_with(Report(State.FINISHED))
        self._sentinel.dismiss()

    def fail(self, failure: Failure) -> NoReturn:
        self._end_with(Report(State.FAILED, failure))
        self._abort({self._link.rank: failure})  # there was no thread to do it

    def _end_with(self, report: Report) -> None:
        for stream in (sys.stdout, sys.stderr):  # the process may be killed from now on
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        self._ending = report
        self._wake.set()
        if self._thread.is_alive():
            self._thread.join()

    def _watch(self) -> None:
        report, before = Report(State.WORKING), time.monotonic()
        while report.state != State.LEAVING or not self._judge.are_all(State.LEAVING):
            self._wake.wait(_LAST_TICKS if self._ending else _TICK)
            self._wake.clear()
            elapsed, before = min(time.monotonic() - before, _LONGEST_TICK), time.monotonic()
            self._now += elapsed
            self._listen()
            if report.state not in (State.FAILED, State.LEAVING):
                report = self._last_report() or self._condition.look(elapsed, self.timeout)
                self._judged_at = self._now + _PATIENCE
            self._tell(report, self.timeout)
            if culprits := self._culprits(report):
                self._abort(culprits)
        for send in self._sends:
            send.wait()

    def _last_report(self) -> Report | None:
        """Rank 0 leaves first, and each rank answers in kind. So no message is left in flight."""
        awaited = State.LEAVING if self._link.rank else State.FINISHED
        return Report(State.LEAVING) if self._judge.are_all(awaited) else self._ending

    def _listen(self) -> None:
        while message := self._link.probe():
            text = np.empty(message.nbytes, np.uint8)
            arrival = self._link.start_receive(text, message.source)
            while not arrival.is_done():  # `wait` would pass for the main thread's progress
                time.sleep(0.001)
            state, failure, timeout = decode(text)
            report = Report(State(state), failure and Failure(*failure))
            self._judge.hear(message.source, report, self._now, timeout)

    def _tell(self, report: Report, timeout: float) -> None:
        self._sends = [send for send in self._sends if not send.is_done()]
        is_due = self._now - self._told_at > timeout / _REPORTS_PER_TIMEOUT
        if self._told == (report.state, timeout) and (report.state == State.LEAVING or not is_due):
            return
        self._told, self._told_at = (report.state, timeout), self._now
        text = encode([*report, timeout])
        self._sends += [self._link.start_send(text, peer) for peer in self._peers]

    def _culprits(self, own: Report) -> dict[int, Failure]:
        rank = self._link.rank
        if rank == 0:
            self._judge.hear(0, own, self._now, self.timeout)
            return self._judge.verdict(self._now, self.timeout)
        now = self._now - _turn(rank)
        if own.failure and now > self._judged_at and not self._judge.are_all(State.SAVING):
            return {rank: own.failure}
        return self._judge.silent(now)

    def _abort(self, culprits: Mapping[int, Failure]) -> NoReturn:
        status = next(iter(culprits.values())).status
        with contextlib.suppress(OSError):  # not `print`, whose lock a hung thread may hold
            os.write(2, describe(culprits, self._hosts).encode(errors="backslashreplace"))
        self._sentinel.dismiss()
        time.sleep(0.2)  # a launcher drops the output that it has not yet passed on
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # MPI would name this rank as the cause
        self._everyone.communicator.Abort(status)
        os._exit(status)


def _turn(rank: int) -> float:
    """Seconds to let lower ranks speak first, so that what rank 0 fails to say is said once."""
    return 2.0 * min(rank - 1, 5)
