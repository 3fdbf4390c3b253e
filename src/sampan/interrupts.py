"""Holding back Ctrl-C and its like, whose handlers could otherwise run halfway through an update.

Python runs handlers on the main thread only, so on any other all of this does nothing.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` adds microseconds to convert to enums
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from threading import get_ident, main_thread
from types import FrameType

# Scripts handle the others to save a checkpoint, or to give up after some time.
_NAMES = ("SIGINT", "SIGTERM", "SIGALRM", "SIGUSR1")
_SIGNALS = [getattr(_signal, name) for name in _NAMES if hasattr(_signal, name)]


class _Hold:
    def __init__(self) -> None:
        self.thread = main_thread().ident
        self.depth = 0
        self.pending: list[tuple[int, FrameType | None]] = []
        self._handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
        self._stand_in = self._receive  # one object, to be compared by identity

    def __enter__(self) -> None:
        if get_ident() == self.thread:
            if not self.depth:
                self.replace_handlers()
            self.depth += 1

    def __exit__(self, *error: object) -> None:
        if get_ident() == self.thread:
            self.depth -= 1
            if not self.depth:
                self._restore_handlers()
                self.deliver()

    def replace_handlers(self) -> None:
        for number in _SIGNALS:
            handler = _signal.getsignal(number)
            if callable(handler) and handler is not self._stand_in:
                self._handlers[number] = handler
                _signal.signal(number, self._stand_in)

    def deliver(self) -> None:
        if self.pending:
            try:
                self._receive(*self.pending.pop(0))
            finally:
                self.deliver()

    def after_fork(self) -> None:
        """The thread that forked is the child's main one."""
        self.pending.clear()
        if get_ident() != self.thread:
            self.thread, self.depth = get_ident(), 0

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self.depth:
            self.pending.append((number, frame))
        else:
            self._handlers[number](number, frame)

    def _restore_handlers(self) -> None:
        for number, handler in self._handlers.items():
            if _signal.getsignal(number) is self._stand_in:  # or a handler has set another
                _signal.signal(number, handler)


_hold = _Hold()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_hold.after_fork)


def held() -> AbstractContextManager[None]:
    """A signal that comes inside the block reaches its handler on leaving. Blocks nest."""
    return _hold


@contextmanager
def interruptible() -> Iterator[None]:
    """Lets signals through after all, during work that may be long and precedes every update."""
    depth = _hold.depth
    if not depth or get_ident() != _hold.thread:
        yield
        return
    try:
        _hold.depth = 0
        _hold.deliver()
        yield
    finally:
        _hold.depth = depth
        _hold.replace_handlers()


def deliver_ctrl_c() -> None:
    """If a Ctrl-C is being held, run its handler now. That may raise."""
    if any(number == _signal.SIGINT for number, _ in _hold.pending):
        with interruptible():
            pass
