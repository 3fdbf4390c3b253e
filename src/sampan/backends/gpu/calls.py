"""External calls on values that are on a device, by way of the host."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from sampan.backends.gpu.driver import Driver, Handle
from sampan.backends.gpu.plan import Plan
from sampan.compiler.program import Start, Wait
from sampan.compiler.render import Pointer
from sampan.interrupts import interruptible
from sampan.ir.dtypes import DType
from sampan.ir.external import ExternalCall, PendingCall


class Region(NamedTuple):
    """An array in C order on a device."""

    handle: Handle
    offset: int  # in elements
    shape: tuple[int, ...]
    dtype: DType


class Calls:
    """A start waits for its source. The host then queues the work that follows, and the device
    does that while the host is in the wait. A `key` tells which start a wait belongs to.
    """

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._pending: dict[Hashable, tuple[PendingCall, Region]] = {}

    def plan_start(self, plan: Plan, step: Start) -> None:
        source, out = (
            (tuple(map(plan.size, layout.shape)), buffer.dtype)
            for buffer, layout in (step.source, step.out)
        )

        def start(handle: Handle, offset: int, out_handle: Handle, out_offset: int) -> None:
            regions = Region(handle, offset, *source), Region(out_handle, out_offset, *out)
            self.start(step, step.call, *regions)

        plan.call(start, Pointer(step.source.buffer, 0), Pointer(step.out.buffer, 0))

    def plan_wait(self, plan: Plan, step: Wait) -> None:
        plan.call(self.wait, step.start)

    def start(self, key: Hashable, call: ExternalCall, source: Region, out: Region) -> None:
        sent = np.empty(source.shape, self._stored(source))
        if sent.size:
            raw = sent.reshape(-1).view(np.uint8)
            self._driver.download(raw, source.handle, source.offset * sent.itemsize)()
        sent = sent.astype(source.dtype.numpy, copy=False)
        received = sent if call.works_in_place else np.empty(out.shape, out.dtype.numpy)
        with interruptible():
            self._pending[key] = PendingCall(call, sent, received), out

    def wait(self, key: Hashable) -> None:
        pending, out = self._pending.pop(key)
        self._driver.flush()
        with interruptible():
            received = pending.wait().astype(self._stored(out), copy=False)
        if math.prod(out.shape):
            raw = received.reshape(-1).view(np.uint8)
            self._driver.upload(out.handle, raw, out.offset * received.itemsize)

    def abandon(self) -> None:
        """After a run has failed, keep what it had started away from memory that is used again.

        Here that takes nothing, since only a wait writes to the device.
        """

    def _stored(self, region: Region) -> np.dtype[np.generic]:
        return self._driver.hardware.stored(region.dtype).numpy
