"""Holding back Ctrl-C and SIGTERM until the run is in a state that can be saved."""

from __future__ import annotations

import os
import signal
import threading
from typing import Any, Self


class HeldSignals:
    """Inside the block a signal only sets `received`. Leaving it raises what the signal means."""

    def __init__(self) -> None:
        self.received: int | None = None
        self.agreed: int | None = None  # what any rank has received
        self._previous: dict[int, Any] = {}
        self._process = os.getpid()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._hold)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        received = self.agreed or self.received
        if received is not None and error is None:  # a failed save must not be hidden
            if received == signal.SIGINT:
                raise KeyboardInterrupt
            raise SystemExit(128 + received)  # the status that a shell would report

    def _hold(self, number: int, frame: object) -> None:
        if os.getpid() != self._process:  # a forked worker has nothing to save
            signal.signal(number, self._previous[number])
            signal.raise_signal(number)
            return
        # A second Ctrl-C is impatience, but supervisors often send SIGTERM twice at once.
        if number == signal.SIGINT and self.received is not None:
            raise KeyboardInterrupt
        self.received = number
