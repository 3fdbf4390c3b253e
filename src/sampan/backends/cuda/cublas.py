"""Matrix products by cuBLAS. It is column-major, so it is asked for `out.T = right.T @ left.T`."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import NamedTuple

from cuda.bindings import driver as cu
from nvmath import CudaDataType
from nvmath.bindings import cublas

from sampan.backends.cuda.bindings import CudaError, check
from sampan.backends.gpu.driver import Matrices, Multiplication, Plan, divide_up, written_kernel
from sampan.ir import dtypes
from sampan.ir.dtypes import DType
from sampan.ir.node import allows_tf32

# What NVIDIA recommends for Hopper. With it cuBLAS allocates nothing in a graph, and runs repeat.
_WORKSPACE_BYTES = 32 << 20
_PITCH_LIMIT = 2**31
_WORDS = {2: "unsigned short", 4: "u32", 8: "u64"}
_TYPES = {
    dtypes.float16: CudaDataType.CUDA_R_16F,
    dtypes.bfloat16: CudaDataType.CUDA_R_16BF,
    dtypes.float32: CudaDataType.CUDA_R_32F,
    dtypes.float64: CudaDataType.CUDA_R_64F,
}
_FLOATS, _DOUBLES = ((real * 2)(0, 1) for real in (ctypes.c_float, ctypes.c_double))


class _Operand(NamedTuple):
    operation: int  # as stored, or transposed
    kind: int
    pitch: int  # BLAS's leading dimension
    batch_stride: int
    itemsize: int


class _Call(NamedTuple):
    batch: int
    sizes: tuple[int, int, int]  # columns, rows and depth
    operands: tuple[_Operand, _Operand, _Operand]  # right, left and out
    alpha: int  # the address of a number on the host
    beta: int
    compute: int


class Cublas:
    def __init__(self, current_stream: Callable[[], int]) -> None:
        try:
            self._handle = cublas.create()
        except cublas.cuBLASError as error:
            raise _explained(error) from None
        self._current_stream = current_stream
        self._stream: int | None = None  # the handle's
        self._workspace = int(check(cu.cuMemAlloc(_WORKSPACE_BYTES)))
        cublas.set_math_mode(self._handle, cublas.Math.DISALLOW_REDUCED_PRECISION_REDUCTION)

    def multiply(self, plan: Plan, product: Multiplication) -> None:
        batch, rows, depth, columns, left, right, out = product[:7]
        if not depth:
            if not product.add:
                _launch(plan, "clear", _dtype(out), (batch, rows, columns), *out[:3])
            return
        right, first = _expressed(plan, right, batch, depth, columns)
        left, second = _expressed(plan, left, batch, rows, depth)
        pitch = out.row_stride if rows > 1 else columns
        operands = first, second, _operand(out, batch, cublas.Operation.N, pitch)

        compute, scalars = cublas.ComputeType.COMPUTE_32F, _FLOATS
        if _dtype(left) is dtypes.float64:
            compute, scalars = cublas.ComputeType.COMPUTE_64F, _DOUBLES
        elif _dtype(left) is dtypes.float32 and allows_tf32():
            compute = cublas.ComputeType.COMPUTE_32F_FAST_TF32
        zero = ctypes.addressof(scalars)
        one = zero + ctypes.sizeof(scalars) // 2
        beta = one if product.add else zero
        call = _Call(batch, (columns, rows, depth), operands, one, beta, compute)
        plan.call(self._run, call, right.start, left.start, out.start)

    def _run(self, call: _Call, *pointers: int) -> None:
        """`pointers` are the memory and offset of each matrix."""
        a, b, c = (
            (handle + offset * x.itemsize, x.kind, x.pitch, x.batch_stride)
            for x, handle, offset in zip(call.operands, pointers[::2], pointers[1::2], strict=True)
        )
        first, second, _ = call.operands
        head = self._handle, first.operation, second.operation, *call.sizes, call.alpha
        tail = call.compute, cublas.GemmAlgo.DEFAULT
        try:
            if (stream := self._current_stream()) != self._stream:
                cublas.set_stream(self._handle, stream)  # which resets the workspace
                cublas.set_workspace(self._handle, self._workspace, _WORKSPACE_BYTES)
                self._stream = stream
            if call.batch == 1:
                cublas.gemm_ex(*head, *a[:3], *b[:3], call.beta, *c[:3], *tail)
            else:
                cublas.gemm_strided_batched_ex(*head, *a, *b, call.beta, *c, call.batch, *tail)
        except cublas.cuBLASError as error:
            raise _explained(error) from None


def _expressed(
    plan: Plan, matrices: Matrices, batch: int, rows: int, columns: int
) -> tuple[Matrices, _Operand]:
    """Matrices that BLAS cannot read where they lie are copied."""
    if form := matrices.for_blas(rows, columns):
        is_transposed, pitch = form
        if pitch < _PITCH_LIMIT and (batch == 1 or matrices.batch_stride >= 0):
            operation = cublas.Operation.T if is_transposed else cublas.Operation.N
            return matrices, _operand(matrices, batch, operation, pitch)
    distinct = batch if matrices.batch_stride else 1
    start = plan.workspace(_dtype(matrices), distinct * rows * columns)
    _launch(plan, "densify", _dtype(matrices), (distinct, rows, columns), start, *matrices)
    dense = Matrices(start, rows * columns if distinct > 1 else 0, columns, 1)
    return dense, _operand(dense, batch, cublas.Operation.N, columns)


def _operand(matrices: Matrices, batch: int, operation: int, pitch: int) -> _Operand:
    dtype, batch_stride = _dtype(matrices), matrices.batch_stride if batch > 1 else 0
    return _Operand(operation, _TYPES[dtype], pitch, batch_stride, dtype.itemsize)


def _launch(
    plan: Plan, name: str, dtype: DType, shape: tuple[int, int, int], *arguments: object
) -> None:
    batch, rows, columns = shape
    items, count = plan.hardware.group_size, batch * rows * columns
    element = _WORDS[dtype.itemsize]
    kernel = written_kernel("cuda/kernels/matrices.cu", name, (items, 1), element=element)
    plan.launch(kernel, divide_up(count, items), count, rows, columns, *arguments)


def _dtype(matrices: Matrices) -> DType:
    return matrices.start.buffer.dtype


def _explained(error: cublas.cuBLASError) -> Exception:
    if error.status == cublas.Status.ALLOC_FAILED:
        return MemoryError("cuBLAS is out of memory; use a smaller batch or model")
    return CudaError(f"cuBLAS failed: {error}")
