"""Operators that make a tensor from a few numbers."""

from __future__ import annotations

import math

import numpy as np

from sampan.core.functions import where
from sampan.core.tensor import Tensor, creation
from sampan.formats.onnx.elements import dtype_numbered
from sampan.formats.onnx.known import Known
from sampan.formats.onnx.operators.axes import along, axes_of
from sampan.formats.onnx.refusals import require_room
from sampan.formats.onnx.registry import operator
from sampan.ir import dtypes
from sampan.ir.node import Array
from sampan.ir.sizes import describe, example


@operator("ConstantOfShape")
def constant_of_shape(input: list[int], *, value: Array | None = None) -> Tensor:
    value = np.zeros(1, np.float32) if value is None else value
    if value.size != 1:
        raise ValueError(f"its value must have one element, not {value.size}")
    require_room(input)
    return creation.full((), value.item(), dtype=dtypes.from_numpy(value.dtype)).expand(input)


@operator("Range")
def arange(start: Known, limit: Known, delta: Known, *, stash_type: int = 1) -> Tensor:
    """Floats are computed in float64, which is as exact as any `stash_type`."""
    if any(len(x.elements) != 1 or x.dtype is not start.dtype for x in (start, limit, delta)):
        raise ValueError("its start, limit and delta must be single numbers of one type")
    first, end, step = (x.elements[0] for x in (start, limit, delta))
    if step == 0:
        raise ValueError("its delta is zero")
    require_room([max(math.ceil(example(end - first) / example(step)), 0)])
    return creation.arange(first, end, step, dtype=start.dtype)


@operator("EyeLike")
def eye_like(input: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    if input.ndim != 2:
        raise ValueError(f"shape {describe(input.shape)} is not that of a matrix")
    return (_diagonals(input) == k).to(input.dtype if dtype is None else dtype_numbered(dtype))


@operator("Trilu")
def triangle(input: Tensor, k: Tensor | float = 0, *, upper: bool = True) -> Tensor:
    if input.ndim < 2:
        raise ValueError(f"shape {describe(input.shape)} holds no matrices")
    return input.masked_fill(_diagonals(input) < k if upper else _diagonals(input) > k, 0)


@operator("OneHot", buffers=["values"])
def one_hot(indices: Tensor, depth: Known, values: Tensor, *, axis: int = -1, opset: int) -> Tensor:
    if len(depth.elements) != 1 or values.shape != (2,):
        raise ValueError("it needs one number as its depth, and two values")
    count = int(depth.elements[0]) if depth.dtype.is_floating_point else depth.elements[0]
    [axis] = axes_of([axis], indices.ndim + 1)
    require_room([*indices.shape, count])
    chosen = indices.long().unsqueeze(axis)
    if opset >= 11:
        chosen = where(chosen < 0, chosen + count, chosen)
    classes = along(creation.arange(count), axis, chosen.ndim)
    return where(chosen == classes, values[1], values[0])


def _diagonals(matrices: Tensor) -> Tensor:
    """Each element's distance above the main diagonal."""
    rows, columns = matrices.shape[-2:]
    return creation.arange(columns) - creation.arange(rows)[:, None]
