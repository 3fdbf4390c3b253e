"""External calls that run on the device itself, on a second stream beside the program's."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

from cuda.bindings import driver as cu

from sampan.backends.cuda.calls import check, new_event, new_independent_stream
from sampan.backends.cuda.driver import CudaDriver
from sampan.backends.gpu.calls import Calls, Region
from sampan.compiler.program import Start
from sampan.ir.external import ExternalCall


class CudaCalls(Calls):
    """The host waits for nothing. One stream serves all calls, so that they run in one order on
    every rank, which NCCL needs of those on different communicators.
    """

    _driver: CudaDriver

    def __init__(self, driver: CudaDriver) -> None:
        super().__init__(driver)
        self._ends: dict[Hashable, Any] = {}  # an event for each call that is under way
        self._spare_events: list[Any] = []

    @functools.cached_property
    def _stream(self) -> Any:
        return new_independent_stream()

    def start(self, key: Hashable, call: ExternalCall, source: Region, out: Region) -> None:
        enqueue = call.enqueuer()
        if enqueue is None:
            return super().start(key, call, source, out)
        # A stream waits for an event as it was recorded at the time, so one serves both ways.
        event = self._ends[key] = self._spare_events.pop() if self._spare_events else new_event()
        check(cu.cuEventRecord(event, self._driver.stream))
        check(cu.cuStreamWaitEvent(self._stream, event, 0))
        sent, received = (x.handle + x.offset * x.dtype.itemsize for x in (source, out))
        enqueue(sent, received, source.shape, source.dtype, int(self._stream))
        check(cu.cuEventRecord(event, self._stream))
        return None

    def wait(self, key: Hashable) -> None:
        if key in self._ends:
            self._spare_events.append(self._ends.pop(key))
            check(cu.cuStreamWaitEvent(self._driver.stream, self._spare_events[-1], 0))
        else:
            super().wait(key)

    def abandon(self) -> None:
        for key in [key for key in self._ends if isinstance(key, Start)]:  # not the eager ones
            self.wait(key)
