"""The process's one thread pool and arena, on which programs run in turn."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from sampan.backends.cpu.allocator import Allocator
from sampan.backends.cpu.callback import Callback
from sampan.backends.cpu.toolchain import written_unit
from sampan.backends.interface import DeviceError
from sampan.interrupts import deliver_ctrl_c
from sampan.ir.node import Array

RUNTIME_UNIT = written_unit(
    "runtime.c", OBJECT_BYTES=object.__basicsize__, TUPLE_BYTES=tuple.__basicsize__
)
# As in runtime.c
_CHECK, _INDEX, _IS_STOPPED = range(3)
_HAS_RUN, _LACKS_THREADS, _HAS_BAD_ARRAY = range(3)
_POLL = -1

Words: TypeAlias = "ctypes.Array[ctypes.c_int64]"


def to_words(values: Sequence[int] | Array) -> Words:
    return (ctypes.c_int64 * len(values)).from_buffer_copy(np.asarray(values, np.int64).data)


class Runtime:
    def __init__(self, library: ctypes.CDLL, is_nested: bool = False) -> None:
        # Held from allocating a run's memory until it has run. A signal's handler may come in.
        self.lock = threading.RLock()
        self.is_in_use = False
        self.allocator = Allocator()
        self._library = library
        self._is_nested = is_nested
        self._call: Callable[[int], None] | None = None
        self._callback = Callback(self._stop)
        self._callback.action = self._answer
        self._control = to_words([0, 0, False, self._callback.address, id(np.ndarray)])
        self._run = library.run
        pointer = ctypes.c_void_p
        self._run.argtypes = [pointer, pointer, ctypes.py_object, ctypes.c_int64, pointer]
        if hasattr(os, "register_at_fork") and not is_nested:
            os.register_at_fork(after_in_child=self._after_fork)

    def nested(self) -> Runtime:
        """For a signal's handler that runs a program while this one's threads wait in another."""
        return Runtime(self._library, is_nested=True)

    def run(
        self,
        commands: Words,
        arrays: tuple[Array, ...],
        threads: int,
        timers: Words | None,
        call: Callable[[int], None] | None = None,
    ) -> tuple[int, int]:
        """Returns the number of the index check that failed, or 0, and the index that it found.

        External calls go to `call`. If that raises, or a signal's handler does before the commit,
        so does this, and no state is written.
        """
        control, callback = self._control, self._callback
        threads = 1 if self._is_nested else threads
        self._call, callback.error = call, None
        outcome = self._run(control, commands, arrays, threads, timers)
        if outcome == _HAS_BAD_ARRAY:  # it may only be of a subclass
            plain = tuple(array.view(np.ndarray) for array in arrays)
            outcome = self._run(control, commands, plain, threads, timers)
        error, self._call, callback.error = callback.error, None, None
        if error is not None:
            raise error
        if outcome == _HAS_RUN:
            return control[_CHECK], control[_INDEX]
        if outcome == _LACKS_THREADS:
            raise DeviceError(f"cannot start {threads} threads; set SAMPAN_NUM_THREADS lower")
        raise TypeError("a program's inputs must be writable arrays in C order")

    def _answer(self, number: int) -> None:
        if number == _POLL:  # the handlers that nothing holds back have run on the way here
            deliver_ctrl_c()
        elif self._call:
            self._call(number)

    def _stop(self) -> None:
        self._control[_IS_STOPPED] = True

    def _after_fork(self) -> None:
        self.lock, self.is_in_use = threading.RLock(), False
        self._library.forget_threads()
