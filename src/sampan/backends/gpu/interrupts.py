"""Holding back Ctrl-C, which between two launches would leave half of an update."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Uninterrupted:
    """A Ctrl-C inside the block takes effect when it ends, as it would after a native call."""

    def __enter__(self) -> None:
        self._was_sent = False
        self._handler: Any = None
        if threading.current_thread() is threading.main_thread():  # no other is interrupted
            self._handler = signal.getsignal(signal.SIGINT)
            if callable(self._handler):
                signal.signal(signal.SIGINT, self._hold)

    def __exit__(self, *error: object) -> None:
        if callable(self._handler):
            signal.signal(signal.SIGINT, self._handler)
            if self._was_sent:
                self._was_sent = False
                signal.raise_signal(signal.SIGINT)

    def _hold(self, *signal_and_frame: object) -> None:
        self._was_sent = True


@contextmanager
def interruptible() -> Iterator[None]:
    """Lets Ctrl-C through after all, during a wait that may be long and precedes every update."""
    holder = getattr(signal.getsignal(signal.SIGINT), "__self__", None)
    is_main = threading.current_thread() is threading.main_thread()
    if not (is_main and isinstance(holder, Uninterrupted)):
        yield
        return
    holder.__exit__()
    try:
        yield
    finally:
        holder.__enter__()
