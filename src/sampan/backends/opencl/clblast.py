"""Matrix products by CLBlast, which has kernels tuned for many devices."""

from __future__ import annotations

import ctypes
import ctypes.util
import os
from ctypes import POINTER, byref, c_double, c_float, c_int, c_size_t, c_void_p
from typing import Any, NamedTuple

import pyopencl

from sampan.backends.gpu.plan import Matrices, Multiplication, Multiply, Plan
from sampan.backends.opencl.matmul import count_parts, multiply_tiled

_ROW_MAJOR, _AS_STORED, _TRANSPOSED = 101, 111, 112
_INDEX_LIMIT = 2**31  # its kernels index with `int`
_OUT_OF_MEMORY = (-4, -6, -61)
_REASONS = {
    -3: "the device has no OpenCL compiler",
    -5: "the device ran out of resources",
    -11: "its kernels did not build",
    -54: "its work groups are too large for the device",
    -55: "its work groups are too long for the device",
    -2041: "it has no parameters for the device",
    -2044: "the device has no float64",
    -2046: "the device has too little local memory",
}
_ADVICE = "Set SAMPAN_CLBLAST=0 to use Sampan's own kernels"


def multiplier(queue: pyopencl.CommandQueue) -> Multiply | None:
    """None if CLBlast is not installed or not wanted. `SAMPAN_CLBLAST` may say: 0 or 1.

    By default a CPU does without it. Its kernels keep their sums in work items, which a CPU runs
    by turns: on PoCL they took 4 to 14 times as long as the tiled one, and 8 s to build.
    """
    setting = os.environ.get("SAMPAN_CLBLAST")
    is_cpu = queue.device.type & pyopencl.device_type.CPU
    is_wanted = setting == "1" or (setting != "0" and not is_cpu)
    path = is_wanted and ctypes.util.find_library("clblast")
    if not path:
        return None
    try:
        return _Multiplier(ctypes.CDLL(path), queue)
    except (OSError, AttributeError) as error:  # before 1.4 it lacks some of these routines
        raise RuntimeError(f"cannot use CLBlast at {path}: {error}. {_ADVICE}") from None


class _Routines:
    """The functions of one precision, with the signatures in `clblast_c.h`."""

    def __init__(self, library: ctypes.CDLL, letter: str, real: Any) -> None:
        head, queue = [c_int] * 3 + [c_size_t] * 3, POINTER(c_void_p)
        matrix = [c_void_p, c_size_t, c_size_t]  # memory, offset, leading dimension
        batch = [*matrix, c_size_t]  # and stride
        self.single = library[f"CLBlast{letter}gemmWithTempBuffer"]
        self.single.argtypes = [*head, real, *matrix * 2, real, *matrix, queue, c_void_p, c_void_p]
        self.batched = library[f"CLBlast{letter}gemmStridedBatched"]
        self.batched.argtypes = [*head, real, *batch * 2, real, *batch, c_size_t, queue, c_void_p]
        self.scratch_size = library[f"CLBlast{letter}GemmTempBufferSize"]
        self.scratch_size.argtypes = [*head, *[c_size_t] * 6, queue, POINTER(c_size_t)]


class _Operand(NamedTuple):
    transpose: int
    pitch: int  # BLAS's leading dimension
    batch_stride: int


class _Call(NamedTuple):
    routines: _Routines
    head: tuple[int, ...]  # layout, two transposes, rows, columns, depth
    operands: tuple[_Operand, ...]  # left, right, out
    batch: int
    beta: float
    largest_offset: int


class _Multiplier:
    def __init__(self, library: ctypes.CDLL, queue: pyopencl.CommandQueue) -> None:
        self._routines = {4: _Routines(library, "S", c_float), 8: _Routines(library, "D", c_double)}
        self._queue = queue
        self._handle = c_void_p(queue.int_ptr)
        # It takes no offset into this, so the arena will not do. Calls take turns on the queue.
        self._scratch: pyopencl.Buffer | None = None

    def __call__(self, plan: Plan, product: Multiplication) -> None:
        call = self._prepare(plan, product)
        if call is None:
            multiply_tiled(plan, product)
        else:
            plan.call(self._run, call, product.left.start, product.right.start, product.out.start)

    def _prepare(self, plan: Plan, product: Multiplication) -> _Call | None:
        """None for a product that is better left to the tiled kernel."""
        batch, rows, depth, columns = product[:4]
        # CLBlast never splits the depth, so a small result leaves most of any device idle.
        if not depth or count_parts(plan.hardware, product) >= 4:
            return None
        matrices = product.left, product.right, product.out
        shapes = (batch, rows, depth), (batch, depth, columns), (batch, rows, columns)
        operands = tuple(filter(None, map(_express, matrices, shapes)))
        if len(operands) < 3:
            return None
        left, right, out = operands
        extent = max(map(_extent, matrices, shapes))
        if extent >= _INDEX_LIMIT:
            return None
        routines = self._routines[plan.hardware.stored(product.out.start.buffer.dtype).itemsize]
        head = _ROW_MAJOR, left.transpose, right.transpose, rows, columns, depth
        # Offsets move between calls. Any but zero makes it copy a matrix, which is the worst case.
        size, places = c_size_t(), (1, left.pitch, 1, right.pitch, 1, out.pitch)
        _check(routines.scratch_size(*head, *places, byref(self._handle), byref(size)))
        if batch > 1 and size.value:  # the batched routine would allocate at every call
            return None
        self._reserve(size.value)
        return _Call(routines, head, operands, batch, float(product.add), _INDEX_LIMIT - extent)

    def _reserve(self, size: int) -> None:
        if self._scratch is None or self._scratch.size < size:
            flags = pyopencl.mem_flags.READ_WRITE
            try:
                self._scratch = pyopencl.Buffer(self._queue.context, flags, max(size, 1))
            except pyopencl.Error as error:
                raise MemoryError(
                    f"the device cannot give CLBlast {size:,} bytes to work in. {_ADVICE}"
                ) from error

    def _run(self, call: _Call, *pointers: Any) -> None:
        """`pointers` are the memory and offset of each matrix."""
        memories, offsets = pointers[::2], pointers[1::2]
        if max(offsets) > call.largest_offset:
            raise MemoryError(f"CLBlast cannot reach past 2**31 elements of memory. {_ADVICE}")
        left, right, out = (
            (memory.int_ptr, offset, operand.pitch, operand.batch_stride)[: 3 + (call.batch > 1)]
            for memory, offset, operand in zip(memories, offsets, call.operands, strict=True)
        )
        arguments = *call.head, 1.0, *left, *right, call.beta, *out
        if call.batch > 1:
            _check(call.routines.batched(*arguments, call.batch, byref(self._handle), None))
        else:
            assert self._scratch is not None
            scratch = self._scratch.int_ptr
            _check(call.routines.single(*arguments, byref(self._handle), None, scratch))


def _express(matrices: Matrices, shape: tuple[int, int, int]) -> _Operand | None:
    """BLAS needs contiguous rows or columns that go forwards and do not overlap."""
    batch, rows, columns = shape
    batch_stride = matrices.batch_stride if batch > 1 else 0
    row_stride = matrices.row_stride if rows > 1 else columns
    column_stride = matrices.column_stride if columns > 1 else 1
    if batch_stride < 0:
        return None
    if column_stride == 1 and row_stride >= columns:
        return _Operand(_AS_STORED, row_stride, batch_stride)
    if (row_stride == 1 or rows == 1) and column_stride >= rows:
        return _Operand(_TRANSPOSED, column_stride, batch_stride)
    return None


def _extent(matrices: Matrices, shape: tuple[int, int, int]) -> int:
    """The elements from the first to the last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, matrices[1:], strict=True))


def _check(status: int) -> None:
    if status in _OUT_OF_MEMORY:
        raise MemoryError(f"CLBlast ran out of memory (status {status}). {_ADVICE}")
    if status:
        reason = _REASONS.get(status, "clblast_c.h explains the number")
        raise RuntimeError(f"CLBlast failed with status {status}: {reason}. {_ADVICE}")
