"""Waiting for other ranks without taking the cores that they need.

MPI's blocking calls spin, and Python handles no signal during one. So every operation is started
and then polled from here.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import TypeVar

from sampan.activity import Activity, doing

T = TypeVar("T")

_NAP_SHARE = 0.05  # of the wait so far, which bounds what sleeping adds to it
_LONGEST_NAP = 0.002
_yield_core = getattr(os, "sched_yield", lambda: None)

is_crowded = False  # whether this machine has more ranks than cores
progress = 0  # grows for as long as this rank is getting on with its work


def note_progress() -> None:
    """Show that this rank has not hung. Every exchange with other ranks does so by itself."""
    global progress
    progress += 1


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
