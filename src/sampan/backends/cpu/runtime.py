"""The process's one thread pool, on which programs run in turn, and the memory that they use."""

from __future__ import annotations

import ctypes
import math
import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from sampan.backends.cpu.toolchain import written_unit
from sampan.backends.interface import DeviceError
from sampan.compiler.schedule.memory import ALIGNMENT
from sampan.interrupts import deliver_ctrl_c
from sampan.ir.dtypes import DType
from sampan.ir.node import Array

RUNTIME_UNIT = written_unit(
    "runtime.c", OBJECT_BYTES=object.__basicsize__, TUPLE_BYTES=tuple.__basicsize__
)
# As in runtime.c
_CHECK, _INDEX, _IS_STOPPED = range(3)
_HAS_RUN, _LACKS_THREADS, _HAS_BAD_ARRAY = range(3)
_POLL = -1

Words: TypeAlias = "ctypes.Array[ctypes.c_int64]"

# A kernel's first parameter points at its arguments. This one ignores the second.
_KernelFunction = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_int64))

_KEEP_FROM = 1 << 15  # bytes; the C library recycles smaller blocks well enough
_PROGRAMS_KEPT = 8  # that take turns, such as two networks' passes and their optimizers' steps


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


class Callback:
    """The kernel that calls back into Python, on the thread that started the program.

    A launch passes its one argument to `action`. The first exception is kept in `error` and calls
    `stop`, and launches do nothing until `error` is cleared.
    """

    def __init__(self, stop: Callable[[], None]) -> None:
        self.action: Callable[[int], None] | None = None
        self.error: BaseException | None = None
        self._stop = stop
        launches = self._serve()
        next(launches)
        self._kernel = _KernelFunction(launches.send)
        self.address = ctypes.cast(self._kernel, ctypes.c_void_p).value or 0

    def _serve(self) -> Generator[None, Any, None]:
        """A signal that came during native code is handled as soon as Python runs again. A function
        would raise before it reached its `try`, and ctypes would drop that; this resumes inside it.
        """
        while True:
            try:
                while True:
                    arguments = yield
                    if self.action and self.error is None:
                        self.action(arguments[0])
            except GeneratorExit:
                return
            except BaseException as error:
                self.error = self.error or error
                self._stop()


class Request:
    """The results that a run needs."""

    def __init__(self, results: Iterable[tuple[tuple[int, ...], DType]]) -> None:
        self.arrays = [(x, dtype.numpy, math.prod(x) * dtype.itemsize) for x, dtype in results]
        self.blocks = Counter(size for _, _, size in self.arrays if size >= _KEEP_FROM)


class _BlockInUse(weakref.ref[Array]):
    __slots__ = ("block",)
    block: Any


class Allocator:
    """Keeps spare blocks for the latest run of each program that has lately run more than once,
    since fresh pages fault one by one on first use.
    """

    def __init__(self) -> None:
        self._arena = aligned_bytes(0)
        self._spare: dict[int, list[Any]] = {}  # by size
        self._demand: Counter[int] = Counter()  # the most spare blocks to keep of each size
        # Each program's latest request, and whether it had one before. The most recent is last.
        self._requests: dict[int, tuple[Request, bool]] = {}
        self._in_use: dict[int, _BlockInUse] = {}  # by id

    def arena(self, size: int) -> Array:
        """The one arena, which all programs share because they run in turn."""
        if size > len(self._arena):
            self.leave_arena()  # release it first
            self._arena = aligned_bytes(size)
        return self._arena

    def leave_arena(self) -> None:
        """Its memory stays with the arrays on it, and the next run gets another."""
        self._arena = aligned_bytes(0)

    def results(self, request: Request, program: int) -> list[Array]:
        """Arrays whose memory comes back here when they and all views of them are gone."""
        if request.blocks:
            has_run = self._requests.pop(program, None) is not None
            self._requests[program] = request, has_run
            if len(self._requests) > _PROGRAMS_KEPT:
                del self._requests[next(iter(self._requests))]
            for size, count in request.blocks.items():
                if len(self._spare.get(size, ())) < count:
                    self._release_unwanted(request)  # before taking more from the system
                    break
        return [
            np.empty(shape, dtype) if size < _KEEP_FROM else self._take(shape, dtype, size)
            for shape, dtype, size in request.arrays
        ]

    def _release_unwanted(self, current: Request) -> None:
        wanted = [x.blocks for x, has_run in self._requests.values() if has_run or x is current]
        self._demand = sum(wanted, Counter())
        self._spare = {size: self._spare.get(size, [])[:n] for size, n in self._demand.items()}

    def _take(self, shape: tuple[int, ...], dtype: np.dtype[Any], size: int) -> Array:
        spare = self._spare[size]
        block = spare.pop() if spare else _new_block(size)
        array: Array = np.ndarray(shape, dtype, block)
        reference = _BlockInUse(array, self._release)
        reference.block = block
        self._in_use[id(reference)] = reference
        return array

    def _release(self, reference: weakref.ref[Array]) -> None:
        block = self._in_use.pop(id(reference)).block
        size = len(block)
        spare = self._spare.get(size)
        if spare is not None and len(spare) < self._demand[size]:
            spare.append(block)


def aligned_bytes(count: int) -> Array:
    block = np.empty(count + ALIGNMENT, np.uint8)
    start = -ctypes.addressof((ctypes.c_char * 0).from_buffer(block.data)) % ALIGNMENT
    return block[start : start + count]


def _new_block(size: int) -> Any:
    """Not an array, because views keep an array alive only if its own base is not one too."""
    return (ctypes.c_char * size).from_buffer(aligned_bytes(size).data)
