"""What the main thread is doing, so that another thread can tell slow work from a hang."""

from __future__ import annotations

import enum
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Activity(enum.Enum):
    TRAINING = enum.auto()
    WAITING = enum.auto()  # for other ranks
    COMPILING = enum.auto()
    STORING = enum.auto()  # reading or writing a model
    ON_DEVICE = enum.auto()


_under_way: tuple[Activity, ...] = ()  # replaced whole, so that another thread may read it
_progress = 0


@contextmanager
def doing(activity: Activity) -> Iterator[None]:
    """Marks a block, or as a decorator a function. Marks nest."""
    global _under_way
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = _under_way
    try:
        _under_way = (*before, activity)
        yield
    finally:
        _under_way = before


def under_way() -> tuple[Activity, ...]:
    return _under_way


def note_progress() -> None:
    """Show that this process has not hung. Every exchange with other ranks does so by itself."""
    global _progress
    _progress += 1


def progress() -> int:
    """It grows for as long as this process is getting on with its work."""
    return _progress
