"""Shares memory with other libraries, through cuda-core's implementation of DLPack."""

from __future__ import annotations

import weakref
from typing import Any, cast

from cuda.bindings import driver as cu
from cuda.core import Buffer
from cuda.core.utils import StridedMemoryView

from sampan.backends.cuda.bindings import check, new_event
from sampan.backends.cuda.driver import CudaDriver
from sampan.backends.gpu.context import Context, GpuArray
from sampan.backends.gpu.memory import BorrowedBlock
from sampan.ir import dtypes
from sampan.ir.layout import Layout

_NO_HANDSHAKE = -1
_DEFAULT_STREAM = 1


def export(
    driver: CudaDriver,
    array: GpuArray,
    stream: int | None = None,
    copy: bool | None = None,
    **options: Any,
) -> Any:
    """A capsule. The consumer's `stream` is made to wait for the work that has been started."""
    strides = cast("tuple[int, ...]", array.layout.strides)
    if copy or any(stride < 0 for stride in strides):  # which PyTorch cannot take
        if copy is False:
            raise BufferError("a reversed view cannot be shared without a copy")
        return export(driver, array.copy(), stream, **options)
    block = array.block
    with array.place.in_use():
        if stream != _NO_HANDSHAKE:
            ready = new_event()
            check(cu.cuEventRecord(ready, driver.stream))
            check(cu.cuStreamWaitEvent(stream or _DEFAULT_STREAM, ready, 0))
            check(cu.cuEventDestroy(ready))
        start = array.offset * array.element.itemsize
        memory = Buffer.from_handle(block.handle + start, block.size - start, owner=block)
        view = StridedMemoryView.from_buffer(memory, array.shape, strides, dtype=array.dtype)
        return view.__dlpack__(**options)


def adopt(context: Context, driver: CudaDriver, source: Any) -> GpuArray:
    """An array on the memory of `source` if that is writable and in C order, or else a copy."""
    with context.in_use():
        view = StridedMemoryView.from_dlpack(source, int(driver.stream))
    dtype, layout = dtypes.from_numpy(view.dtype), Layout.contiguous(view.shape)
    if not view.size:
        return context.empty(view.shape, dtype)
    strides = view.strides or layout.strides
    reaches = [(size - 1) * stride for size, stride in zip(view.shape, strides, strict=True)]
    before = -sum(reach for reach in reaches if reach < 0)
    extent = sum(map(abs, reaches)) + 1
    block = BorrowedBlock(view.ptr - before * dtype.itemsize, extent * dtype.itemsize, view)
    # Work in the queue may outlive the last tensor, so the driver decides when to let go.
    weakref.finalize(block, driver.returned.append, view)
    moving = tuple(stride if reach else 0 for stride, reach in zip(strides, reaches, strict=True))
    array = GpuArray(context, block, Layout(view.shape, moving, before), dtype)
    return array if array.is_contiguous and not view.readonly else array.copy()
