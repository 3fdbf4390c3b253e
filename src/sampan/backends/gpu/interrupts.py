"""Holding back Ctrl-C, which between two launches would leave half of an update."""

from __future__ import annotations

import signal
import threading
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
                signal.raise_signal(signal.SIGINT)

    def _hold(self, *signal_and_frame: object) -> None:
        self._was_sent = True
