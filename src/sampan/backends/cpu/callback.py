"""The kernel that calls back into Python, on the thread that started the program."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Generator
from typing import Any

# A kernel's first parameter points at its arguments. This one ignores the second.
_Kernel = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_int64))


class Callback:
    """A launch passes its one argument to `action`. The first exception is kept in `error` and
    calls `stop`, and launches do nothing until `error` is cleared.
    """

    def __init__(self, stop: Callable[[], None]) -> None:
        self.action: Callable[[int], None] | None = None
        self.error: BaseException | None = None
        self._stop = stop
        launches = self._serve()
        next(launches)
        self._kernel = _Kernel(launches.send)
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
