"""How a rank is doing, as another of its threads can tell from the main thread's activities."""

from __future__ import annotations

import enum
import sys
import threading
import traceback
from types import FrameType
from typing import NamedTuple

from sampan.activity import Activity, under_way
from sampan.distributed import waiting
from sampan.distributed.failures import Failure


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


# Time spent so counts for less. The ranks that wait for a hung one inside NCCL are on their
# device, so that factor also lets the hung one be found first.
_ALLOWANCES = {Activity.COMPILING: 20, Activity.STORING: 20, Activity.ON_DEVICE: 2}
_SHORT_WAIT = 1.0  # seconds; waits below this are part of working, and are not worth a report


class Condition:
    """Follows the main thread, one look at a time."""

    def __init__(self, is_server: bool) -> None:
        self._waiting = State.IDLE if is_server else State.WAITING
        self._progress = waiting.progress
        self._idle = 0.0  # seconds without progress, less the allowances
        self._waited = 0.0

    def look(self, elapsed: float, timeout: float) -> Report:
        """`elapsed` seconds have passed since the last look."""
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        if frame is None:  # between the script's end and its exit handlers
            return Report(State.WORKING)
        activities = under_way()
        if self._progress != waiting.progress:
            self._progress, self._idle, self._waited = waiting.progress, 0.0, 0.0
        elif Activity.WAITING in activities:
            self._waited += elapsed
            return Report(self._waiting if self._waited > _SHORT_WAIT else State.WORKING)
        else:
            self._idle += elapsed / max((_ALLOWANCES.get(x, 1) for x in activities), default=1)
        if self._idle > timeout:
            state = State.FAILED if Activity.TRAINING in activities else State.STALLED
            return Report(state, _hung(frame, timeout))
        return Report(State.SAVING if Activity.STORING in activities else State.WORKING)


def _hung(frame: FrameType, timeout: float) -> Failure:
    stack = "".join(traceback.format_stack(frame))
    summary = (
        f"hung, with no progress in {timeout:g} s; if it was only slow, raise hang_timeout "
        "(SAMPAN_HANG_TIMEOUT for a script)"
    )
    return Failure(summary, f"Stack of the hung rank (most recent call last):\n{stack}")
