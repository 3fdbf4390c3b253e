"""The process's one thread pool and arena, on which programs run in turn."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from sampan.backends.cpu.allocator import Allocator
from sampan.backends.cpu.callback import Callback
from sampan.backends.cpu.toolchain import written_unit
from sampan.backends.interface import DeviceError

RUNTIME_UNIT = written_unit("runtime.c")

Words: TypeAlias = "ctypes.Array[ctypes.c_int64]"


def to_words(values: Sequence[int]) -> Words:
    return (ctypes.c_int64 * len(values))(*values)


class Runtime:
    def __init__(self, library: ctypes.CDLL) -> None:
        self.lock = threading.Lock()  # held from allocating a run's memory until it has run
        self.allocator = Allocator()
        self._library = library
        self._status: Any = to_words([0, 0])
        self.callback = Callback(self._stop)
        pointer, integer = ctypes.c_void_p, ctypes.c_int64
        library.run.argtypes = [pointer, integer, pointer, integer, pointer, pointer]
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def run(
        self,
        commands: Words,
        addresses: Words,
        threads: int,
        timers: Words | None,
        call: Callable[[int], None] | None = None,
    ) -> tuple[int, int]:
        """Returns the number of the index check that failed, or 0, and the index that it found.

        The callback's launches go to `call`. If that raises, so does this, and no state is written.
        """
        status, callback = self._status, self.callback
        status[0] = 0
        callback.action, callback.error = call, None
        has_run = self._library.run(commands, len(commands), addresses, threads, status, timers)
        error, callback.action, callback.error = callback.error, None, None
        if error is not None:
            raise error
        if not has_run:
            raise DeviceError(f"cannot start {threads} threads; set SAMPAN_NUM_THREADS lower")
        return status[0], status[1]

    def _stop(self) -> None:
        self._status[0] = -1  # as a failed check does

    def _after_fork(self) -> None:
        self.lock = threading.Lock()
        self._library.forget_threads()
