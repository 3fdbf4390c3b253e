"""How a rank is doing, as another of its threads can tell from the main thread's stack.

Reading the stack costs a training step nothing, and needs no help from the layers below.
"""

from __future__ import annotations

import enum
import sys
import threading
import traceback
from types import FrameType
from typing import NamedTuple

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


_TRAINING = "sampan.training.loop"
_SAVING = "sampan.formats"
# Time in these modules counts for less. The ranks that wait for a hung one inside NCCL are in the
# GPU's backend, so its factor also lets the hung one be found first.
_ALLOWANCES = {
    "sampan.compiler": 20,
    "sampan.backends.cpu.toolchain": 20,
    "sampan.backends.gpu.programs": 20,
    _SAVING: 20,
    "sampan.backends.gpu": 2,
    "sampan.backends.cuda": 2,
}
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
        modules = {each.f_globals.get("__name__", "") for each, _ in traceback.walk_stack(frame)}

        def is_in(package: str) -> bool:
            return any(f"{module}.".startswith(f"{package}.") for module in modules)

        if self._progress != waiting.progress:
            self._progress, self._idle, self._waited = waiting.progress, 0.0, 0.0
        elif is_in(waiting.__name__):
            self._waited += elapsed
            return Report(self._waiting if self._waited > _SHORT_WAIT else State.WORKING)
        else:
            allowances = [factor for name, factor in _ALLOWANCES.items() if is_in(name)]
            self._idle += elapsed / max(allowances, default=1)
        if self._idle > timeout:
            return Report(
                State.FAILED if is_in(_TRAINING) else State.STALLED, _hung(frame, timeout)
            )
        return Report(State.SAVING if is_in(_SAVING) else State.WORKING)


def _hung(frame: FrameType, timeout: float) -> Failure:
    stack = "".join(traceback.format_stack(frame))
    summary = (
        f"hung, with no progress in {timeout:g} s; if it was only slow, raise hang_timeout "
        "(SAMPAN_HANG_TIMEOUT for a script)"
    )
    return Failure(summary, f"Stack of the hung rank (most recent call last):\n{stack}")
