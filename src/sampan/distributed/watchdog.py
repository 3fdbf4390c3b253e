"""Ending the whole job when one rank fails, hangs or dies, and saying which it was.

Each rank has a `Watchdog` thread, whose `ProgressMonitor` follows the main thread. All report to
rank 0, whose `FailureDetector` decides. Rank 0 reports to all, so that its own silence is noticed
too. A report is sent when it changes, and otherwise ten times in a timeout. A rank that is killed
can report nothing, and its `Sentinel` speaks for it.
"""

from __future__ import annotations

import contextlib
import enum
import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Iterable, Mapping, Sequence
from types import FrameType
from typing import NamedTuple, NoReturn

import numpy as np

from sampan.activity import Activity, progress, under_way
from sampan.distributed.group import Group, Link, decode, encode
from sampan.distributed.polling import Pending

# The exit status of a failed job says whether to try again.
MISTAKE = 1  # it would happen again
MISHAP = 75  # it might not. This is EX_TEMPFAIL of sysexits.h

_MISTAKES = (ValueError, FloatingPointError, ImportError, OSError)
_MISHAPS = (ConnectionError, TimeoutError)
_FINAL_STATUSES = (0, MISTAKE, 2, 128 + signal.SIGINT, 128 + signal.SIGTERM)  # 2 is a bad flag
_MOST_NAMED = 8

# Time spent so counts for less. The ranks that wait for a hung one inside NCCL are on their
# device, so that factor also lets the hung one be found first.
_ALLOWANCES = {Activity.COMPILING: 20, Activity.STORING: 20, Activity.ON_DEVICE: 2}
_SHORT_WAIT = 1.0  # seconds; waits below this are part of working, and are not worth a report

_GRACE = 2.0  # seconds for other ranks to meet the same error
_ABANDONED = 10.0  # seconds in which nothing moves, after some rank has finished

_TICK = 0.25  # seconds between looks
_LAST_TICKS = 0.01  # once this rank has ended, when the user is waiting for the job to
_LONGEST_TICK = 1.0  # the clock skips the rest, so that a job can be suspended as a whole
_REPORTS_PER_TIMEOUT = 10
_PATIENCE = 20.0  # seconds for which a failed rank leaves it to rank 0 to say so


class Failure(NamedTuple):
    summary: str
    details: str = ""  # a traceback
    status: int = MISHAP

    @staticmethod
    def of(error: BaseException) -> Failure:
        summary = "".join(traceback.format_exception_only(error)).strip()
        return Failure(summary, "".join(traceback.format_exception(error)), status_for(error))


def status_for(error: BaseException) -> int:
    return MISTAKE if isinstance(error, _MISTAKES) and not isinstance(error, _MISHAPS) else MISHAP


def is_worth_a_restart(status: int) -> bool:
    return status not in _FINAL_STATUSES


def describe(failures: Mapping[int, Failure], hosts: list[str]) -> str:
    """Each distinct failure once, with the ranks that had it unless all did. `hosts` is by rank."""
    sharers: dict[str, list[int]] = {}
    summaries = sorted({failure.summary for failure in failures.values()}, key=len, reverse=True)
    for rank, failure in failures.items():  # rank 0 may have more to say of the same thing
        fullest = next(x for x in summaries if x.startswith(failure.summary))
        sharers.setdefault(fullest, []).append(rank)
    text = next(iter(failures.values())).details
    for summary, ranks in list(sharers.items())[:_MOST_NAMED]:
        who = "" if len(ranks) == len(hosts) else f"{_name(sorted(ranks), hosts)}: "
        text += f"sampan: {who}{summary}\n"
    return text


class State(enum.IntEnum):
    WORKING = enum.auto()
    SAVING = enum.auto()
    WAITING = enum.auto()  # for other ranks
    IDLE = enum.auto()  # a pserver, whose waiting is no sign that another rank is late
    STALLED = enum.auto()  # outside training, where that is no fault until another rank waits
    FAILED = enum.auto()
    FINISHED = enum.auto()
    LEAVING = enum.auto()  # all have finished, and this is the rank's last report


class Report(NamedTuple):
    state: State
    failure: Failure | None = None  # if it has failed, or is what a stall would be blamed on


class Watchdog:
    """Making one is a collective. `timeout` may be changed at any time."""

    def __init__(
        self, everyone: Group, sentinel: Sentinel, timeout: float, is_server: bool
    ) -> None:
        self.timeout = timeout
        self._monitor = ProgressMonitor(is_server)
        self._everyone = everyone
        self._sentinel = sentinel
        self._link = Link.among(everyone)
        self._hosts = self._link.gather_values(socket.gethostname())
        self._peers = [0] if everyone.rank else range(1, everyone.size)
        self._detector = FailureDetector([0] if everyone.rank else range(everyone.size), timeout)
        self._now = 0.0
        self._told, self._told_at = (State.WORKING, timeout), 0.0
        self._deadline = math.inf  # by when rank 0 should have acted on this rank's failure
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
        while report.state != State.LEAVING or not self._detector.are_all(State.LEAVING):
            self._wake.wait(_LAST_TICKS if self._ending else _TICK)
            self._wake.clear()
            elapsed, before = min(time.monotonic() - before, _LONGEST_TICK), time.monotonic()
            self._now += elapsed
            self._listen()
            if report.state not in (State.FAILED, State.LEAVING):
                report = self._last_report() or self._monitor.look(elapsed, self.timeout)
                self._deadline = self._now + _PATIENCE
            self._tell(report, self.timeout)
            if culprits := self._culprits(report):
                self._abort(culprits)
        for send in self._sends:
            send.wait()

    def _last_report(self) -> Report | None:
        """Rank 0 leaves first, and each rank answers in kind. So no message is left in flight."""
        awaited = State.LEAVING if self._link.rank else State.FINISHED
        return Report(State.LEAVING) if self._detector.are_all(awaited) else self._ending

    def _listen(self) -> None:
        while message := self._link.probe():
            text = np.empty(message.nbytes, np.uint8)
            arrival = self._link.start_receive(text, message.source)
            while not arrival.is_done():  # `wait` would pass for the main thread's progress
                time.sleep(0.001)
            state, failure, timeout = decode(text)
            report = Report(State(state), failure and Failure(*failure))
            self._detector.record(message.source, report, self._now, timeout)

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
            self._detector.record(0, own, self._now, self.timeout)
            return self._detector.culprits(self._now, self.timeout)
        now = self._now - _turn(rank)
        if own.failure and now > self._deadline and not self._detector.are_all(State.SAVING):
            return {rank: own.failure}
        return self._detector.silent(now)

    def _abort(self, culprits: Mapping[int, Failure]) -> NoReturn:
        status = next(iter(culprits.values())).status
        with contextlib.suppress(OSError):  # not `print`, whose lock a hung thread may hold
            os.write(2, describe(culprits, self._hosts).encode(errors="backslashreplace"))
        self._sentinel.dismiss()
        time.sleep(0.2)  # a launcher drops the output that it has not yet passed on
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # MPI would name this rank as the cause
        self._everyone.communicator.Abort(status)
        os._exit(status)


class ProgressMonitor:
    """Tells how a rank is doing from the activities of its main thread, one look at a time."""

    def __init__(self, is_server: bool) -> None:
        self._waiting = State.IDLE if is_server else State.WAITING
        self._progress = progress()
        self._idle = 0.0  # seconds without progress, less the allowances
        self._waited = 0.0

    def look(self, elapsed: float, timeout: float) -> Report:
        """`elapsed` seconds have passed since the last look."""
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        if frame is None:  # between the script's end and its exit handlers
            return Report(State.WORKING)
        activities = under_way()
        if self._progress != progress():
            self._progress, self._idle, self._waited = progress(), 0.0, 0.0
        elif Activity.WAITING in activities:
            self._waited += elapsed
            return Report(self._waiting if self._waited > _SHORT_WAIT else State.WORKING)
        else:
            self._idle += elapsed / max((_ALLOWANCES.get(x, 1) for x in activities), default=1)
        if self._idle > timeout:
            state = State.FAILED if Activity.TRAINING in activities else State.STALLED
            return Report(state, _hung(frame, timeout))
        return Report(State.SAVING if Activity.STORING in activities else State.WORKING)


class FailureDetector:
    """Decides from the ranks' reports whether the job has failed, and which ranks are to blame.

    Times are in seconds, on any one clock that starts at 0.
    """

    def __init__(self, ranks: Iterable[int], timeout: float) -> None:
        self._reports = dict.fromkeys(ranks, Report(State.WORKING))
        self._since = dict.fromkeys(self._reports, 0.0)  # when each came to its present state
        self._heard = dict.fromkeys(self._reports, (0.0, timeout))  # when, and with what timeout

    def record(self, rank: int, report: Report, now: float, timeout: float) -> None:
        """`timeout` is the rank's own, within which it promises to report again."""
        if report.state != self._reports[rank].state:
            self._since[rank] = now
        self._reports[rank], self._heard[rank] = report, (now, timeout)

    def are_all(self, *states: State) -> bool:
        return all(report.state in states for report in self._reports.values())

    def culprits(self, now: float, timeout: float) -> dict[int, Failure]:
        """The ranks to blame, the earliest first. It is empty while the job should go on."""
        if failed := self._in(State.FAILED):
            is_late = now - self._since[failed[0]] > _GRACE and not self._in(State.SAVING)
            if is_late or self.are_all(State.FAILED, State.FINISHED):
                return self._failures_of(failed)
        if silent := self.silent(now):
            return self._failures_of(failed) | silent
        waiting = self._in(State.WAITING)
        if not waiting:
            return {}
        if now - self._since[waiting[0]] > timeout and (stalled := self._in(State.STALLED)):
            return self._failures_of(stalled)
        if not self.are_all(State.WAITING, State.IDLE, State.FINISHED):
            return {}
        still, finished = now - max(self._since.values()), self._in(State.FINISHED)
        if finished and still > min(timeout, _ABANDONED):
            return dict.fromkeys(finished, Failure("exited while other ranks were waiting for it"))
        if still > timeout:
            summary = (
                f"all ranks have waited for each other for {timeout:g} s; they must make the same "
                "calls in the same order, and the network must connect them"
            )
            return dict.fromkeys(waiting, Failure(summary))
        return {}

    def silent(self, now: float) -> dict[int, Failure]:
        return {
            rank: Failure(
                f"hung, with no answer in {timeout:g} s; its process is stopped or frozen, "
                "or its machine cannot be reached"
            )
            for rank, (heard, timeout) in self._heard.items()
            if now - heard > timeout and self._reports[rank].state != State.LEAVING
        }

    def _in(self, state: State) -> list[int]:
        ranks = (rank for rank, report in self._reports.items() if report.state == state)
        return sorted(ranks, key=self._since.__getitem__)

    def _failures_of(self, ranks: list[int]) -> dict[int, Failure]:
        return {rank: failure for rank in ranks if (failure := self._reports[rank].failure)}


class Sentinel:
    """A shell that runs `script` on `arguments` if this process ends without dismissing it.

    It sleeps on a pipe that the system closes however the process ends, SIGKILL included.
    """

    def __init__(
        self, script: str, *arguments: str, holding: Sequence[int] = (), detached: bool = False
    ) -> None:
        """It keeps the descriptors `holding` open. If `detached`, it outlives the process group."""
        self._shell = None
        if os.name == "posix":
            self._shell = subprocess.Popen(
                [
                    "/bin/sh",
                    "-c",
                    f"read -r line || {{ {script}; }}",
                    "sampan-sentinel",
                    *arguments,
                ],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=holding,
                start_new_session=detached,
            )
            os.register_at_fork(after_in_child=self._let_go)

    def dismiss(self) -> None:
        if self._shell:
            shell, self._shell = self._shell, None
            shell.communicate(b"\n")

    def _let_go(self) -> None:
        """A forked child's copy of the pipe would hide its parent's end."""
        if self._shell and self._shell.stdin:
            with contextlib.suppress(OSError):
                self._shell.stdin.close()


def _name(ranks: list[int], hosts: list[str]) -> str:
    names = ", ".join(f"rank {rank} on {hosts[rank]}" for rank in ranks[:_MOST_NAMED])
    return names + (f" and {len(ranks) - _MOST_NAMED} more" if len(ranks) > _MOST_NAMED else "")


def _hung(frame: FrameType, timeout: float) -> Failure:
    stack = "".join(traceback.format_stack(frame))
    summary = (
        f"hung, with no progress in {timeout:g} s; if it was only slow, raise hang_timeout "
        "(SAMPAN_HANG_TIMEOUT for a script)"
    )
    return Failure(summary, f"Stack of the hung rank (most recent call last):\n{stack}")


def _turn(rank: int) -> float:
    """Seconds to let lower ranks speak first, so that what rank 0 fails to say is said once."""
    return 2.0 * min(rank - 1, 5)
