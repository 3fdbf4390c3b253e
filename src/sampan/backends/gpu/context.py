"""A GPU's arrays, and all that passes between it and the host: copies, failed checks and calls."""

from __future__ import annotations

import functools
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from sampan.activity import Activity, doing
from sampan.backends.gpu.driver import Check, Driver, Handle, Hardware, Plan, Planner
from sampan.backends.gpu.launches import planner_for
from sampan.backends.gpu.memory import Block, Pool
from sampan.compiler.program import Pointer, Start, Step, Wait
from sampan.interrupts import interruptible
from sampan.ir import dtypes
from sampan.ir.dtypes import DType
from sampan.ir.external import ExternalCall, PendingCall
from sampan.ir.layout import Layout
from sampan.ir.node import Array, Contents, DeviceArray, Node, Primitive
from sampan.ir.sizes import Shape, describe, example, numel

_ALIGNMENT = 256  # bytes, as vendors' libraries like it
_PACKED_BYTES = 1 << 21  # a larger array goes by itself, which spares it a copy on the host
_REMEMBERED_ARRANGEMENTS = 1024

# An array's dtype and shape, and the shape of what is sent of it
_Form: TypeAlias = tuple[np.dtype[Any], tuple[int, ...], tuple[int, ...]]


class GpuArray(DeviceArray):
    __slots__ = ("block", "dtype", "element", "layout", "offset", "place", "shape")

    place: Context

    def __init__(self, place: Context, block: Block, layout: Layout, element: DType) -> None:
        self.place = place
        self.block = block
        self.layout = layout
        self.element = element
        self.dtype = element.numpy
        self.shape = layout.shape  # type: ignore[assignment]
        self.offset: int = layout.offset  # type: ignore[assignment]

    @property
    def is_contiguous(self) -> bool:
        return self.layout.is_contiguous

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.element.itemsize

    def may_overlap(self, other: object) -> bool:
        if not (isinstance(other, GpuArray) and other.place is self.place):
            return False
        return self.block.overlaps(other.block) or other.block.overlaps(self.block)

    def viewed(self, op: Primitive, attrs: dict[str, Any]) -> GpuArray:
        layout = self.layout.viewed(op, attrs)
        if layout is None:
            return self.copy().viewed(op, attrs)
        return GpuArray(self.place, self.block, layout, self.element)

    def copy(self) -> GpuArray:
        result = self.place.empty(self.shape, self.element)
        result[...] = self
        return result

    def __setitem__(self, everything: Any, value: Contents) -> None:
        self.place.assign(self, value)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        array = self.place.download(self if self.is_contiguous else self.copy())
        return array.astype(dtype or self.dtype, copy=False)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.place.dlpack_device()

    def __dlpack__(self, **options: Any) -> Any:
        return self.place.to_dlpack(self, **options)


class _Segment(NamedTuple):
    dtype: DType
    stored: np.dtype[Any]
    start: int  # in bytes
    is_packed: bool
    layout: Layout


class Context(ABC):
    """One GPU's queue and memory. It makes arrays there, and moves them there and back."""

    def __init__(self, name: str, driver: Driver) -> None:
        self.driver = driver
        self.lock = threading.RLock()  # held while work is put in the queue
        self.pool = Pool(driver, name)
        self.calls = Calls(driver)
        self._name = name
        self._hardware = driver.hardware
        self._arrange = functools.lru_cache(_REMEMBERED_ARRANGEMENTS)(self._arrangement)

    def __str__(self) -> str:
        return self._name

    @functools.cached_property
    def status(self) -> Status:
        return Status(self.driver, self.pool)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """The calling thread has the driver to itself."""
        with doing(Activity.ON_DEVICE), self.lock, self.driver.active():
            yield

    @abstractmethod
    def evaluate(self, node: Node) -> Contents:
        """The value of an eager node, from those of its inputs."""

    @abstractmethod
    def assign(self, destination: GpuArray, value: Contents) -> None:
        """`destination[...] = value`"""

    def require_supported(self, shape: Shape, dtype: DType) -> None:
        """Without float64, single values such as an optimizer's settings are held as float32."""
        if self._hardware.stored(dtype) is not dtype and example(numel(shape)) > 1:
            raise TypeError(
                f"{self} has no {dtype.name}, which a tensor of shape {describe(shape)} "
                "needs; convert it with float(), or work on it on the CPU, outside any function "
                "that is compiled for the device"
            )

    def empty(self, shape: tuple[int, ...], dtype: DType) -> GpuArray:
        self.require_supported(shape, dtype)
        with self.lock:
            block = self.pool.take(math.prod(shape) * dtype.itemsize)
        return GpuArray(self, block, Layout.contiguous(shape), dtype)

    def resident(self, arrays: Sequence[Contents], for_one_run: bool = False) -> list[GpuArray]:
        """`arrays` on this device. Small ones that are elsewhere come in one copy. Nothing waits.

        Copies `for_one_run` go to the same place each time, so hold the lock until the run starts.
        """
        absent = {
            position: np.asarray(array)
            for position, array in enumerate(arrays)
            if not (type(array) is GpuArray and array.place is self)
        }
        found: list[GpuArray] = list(arrays)  # type: ignore[arg-type]
        if absent:
            uploaded = self._upload(list(absent.values()), for_one_run)
            for position, array in zip(absent, uploaded, strict=True):
                found[position] = array
        return found

    def download(self, array: GpuArray) -> Array:
        """Of an array in C order."""
        result = np.empty(array.shape, self._hardware.stored(array.element).numpy)
        if result.size:
            with self.in_use():
                raw = result.reshape(-1).view(np.uint8)
                self.driver.download(raw, array.block.handle, array.offset * result.itemsize)()
        return result

    def planner_for(self, step: Step, hardware: Hardware, is_general: bool) -> Planner:
        if isinstance(step, Start):
            return functools.partial(self.calls.plan_start, step=step)
        if isinstance(step, Wait):
            return functools.partial(self.calls.plan_wait, step=step)
        return planner_for(step, self.driver.multiply, hardware, is_general)

    def dlpack_device(self) -> tuple[int, int]:
        raise self._cannot_share()

    def to_dlpack(self, array: GpuArray, **options: Any) -> Any:
        raise self._cannot_share()

    def _cannot_share(self) -> BufferError:
        return BufferError(f"the memory of {self} cannot be shared; copy it with cpu()")

    def _upload(self, arrays: list[Array], for_one_run: bool) -> list[GpuArray]:
        distinct = [_without_repeats(array) for array in arrays]
        forms = [(x.dtype, x.shape, sent.shape) for x, sent in zip(arrays, distinct, strict=True)]
        segments, packed_size, size = self._arrange(*forms)
        packed = np.empty(packed_size, np.uint8)
        pieces = [(packed, 0)] if packed_size else []
        for array, segment in zip(distinct, segments, strict=True):
            if segment.is_packed:
                np.ndarray(array.shape, segment.stored, packed, segment.start)[...] = array
            else:
                pieces.append((np.ascontiguousarray(array, segment.stored), segment.start))
        with self.in_use():
            block = self.pool.scratch("uploads", size) if for_one_run else self.pool.take(size)
            for piece, start in pieces:
                self.driver.upload(block.handle, piece, start)
        return [GpuArray(self, block, segment.layout, segment.dtype) for segment in segments]

    def _arrangement(self, *forms: _Form) -> tuple[list[_Segment], int, int]:
        """Where each array lies in one block, the size of the packed ones, and that of all."""
        segments, packed_size, size = {}, 0, 0
        are_large = [math.prod(sent) * kind.itemsize > _PACKED_BYTES for kind, _, sent in forms]
        for position in sorted(range(len(forms)), key=are_large.__getitem__):
            kind, shape, sent = forms[position]
            dtype, is_packed = dtypes.from_numpy(kind), not are_large[position]
            self.require_supported(sent, dtype)
            stored = self._hardware.stored(dtype)
            start = size + -size % _ALIGNMENT
            size = start + math.prod(sent) * stored.itemsize
            packed_size = size if is_packed else packed_size
            layout = Layout.contiguous(sent, start // stored.itemsize)._replace(shape=shape)
            segments[position] = _Segment(dtype, stored.numpy, start, is_packed, layout)
        return [segments[position] for position in range(len(forms))], packed_size, size


def _without_repeats(array: Array) -> Array:
    """A broadcast travels as its distinct elements."""
    if all(array.strides) or not array.size:
        return array
    return array[tuple(slice(None if stride else 1) for stride in array.strides)]


class Status:
    """The words in which a device's kernels report a failed check.

    The host reads them while the rest of the program runs. Until then, kernels that write state
    read them too.
    """

    def __init__(self, driver: Driver, pool: Pool) -> None:
        self._driver = driver
        self._words = np.zeros(2, np.int64)
        self._block = pool.take(self._words.nbytes)
        self.handle = self._block.handle
        self._is_clear = False
        self._wait: Callable[[], object]

    def clear(self) -> None:
        """For a run to start with. Only a run that failed or was interrupted leaves work here."""
        if not self._is_clear:
            self._driver.upload(self.handle, np.zeros_like(self._words))
        self._is_clear = False

    def fetch(self) -> None:
        self._wait = self._driver.download(self._words, self.handle, 0)

    def raise_if_failed(self, checks: Sequence[Check]) -> None:
        self._wait()
        if self._words[0]:
            number = int(self._words.view(np.int32)[0])
            failure, bound = checks[number - 1]
            raise failure.error(int(self._words[1]), bound)
        self._is_clear = True


class Region(NamedTuple):
    """An array in C order on a device."""

    handle: Handle
    offset: int  # in elements
    shape: tuple[int, ...]
    dtype: DType


class Calls:
    """External calls on values that are on a device, by way of the host.

    A start waits for its source. The host then queues the work that follows, and the device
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
