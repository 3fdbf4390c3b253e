"""Operators that read or change a shape, that cut, join and pad, and that fill a new tensor."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from sampan.core.functions import cat, where
from sampan.core.operations import broadcast_shape
from sampan.core.tensor import Tensor, creation
from sampan.formats.onnx.folding import Known
from sampan.formats.onnx.graph import dtype_numbered
from sampan.formats.onnx.limits import MAX_ELEMENTS, require_room
from sampan.formats.onnx.registry import operator
from sampan.ir import dtypes
from sampan.ir.node import Array
from sampan.ir.sizes import describe, example, numel, same
from sampan.nn.functional.resize import resized
from sampan.untrusted import quoted


def axes_of(axes: Sequence[int], rank: int) -> list[int]:
    """Distinct axes, counted from the front."""
    found = [int(axis) % rank for axis in axes if -rank <= axis < rank]
    if len(set(found)) < len(axes):
        raise ValueError(f"{quoted(list(axes))} must be distinct axes of a value that has {rank}")
    return found


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """`vector`, ready to broadcast along `axis` of a tensor with `rank` axes."""
    return vector.reshape(*vector.shape, *[1] * (rank - axis - 1))


@operator("Shape")
def shape_of(data: Tensor | Known, *, start: int = 0, end: int | None = None) -> Known:
    return Known.of_sizes(data.shape[start:end])


@operator("Size")
def size_of(data: Tensor | Known) -> Known:
    return Known((numel(data.shape),), (), dtypes.int64)


@operator("Identity")
def identity(input: Tensor | Known) -> Tensor | Known:
    return input


# `saturate` and `round_mode` concern only the floats of 8 bits.
@operator("Cast", since=6)
def cast(input: Tensor, *, to: int, saturate: bool = True, round_mode: str = "up") -> Tensor:
    return input.to(dtype_numbered(to))


@operator("CastLike")
def cast_like(
    input: Tensor, target_type: Tensor | Known, *, saturate: bool = True, round_mode: str = "up"
) -> Tensor:
    return input.to(target_type.dtype)


@operator("Reshape")
def reshape(data: Tensor, shape: list[int], *, allowzero: bool = False) -> Tensor:
    if not allowzero:
        if any(size == 0 for size in shape[data.ndim :]):
            raise ValueError(f"{describe(shape)} copies an axis that {describe(data.shape)} lacks")
        copied = [
            own if same(own, n) or n == 0 else n for n, own in zip(shape, data.shape, strict=False)
        ]
        shape = copied + shape[data.ndim :]
    require_room([size for size in shape if example(size) != -1])
    return data.reshape(shape)


@operator("Flatten")
def flatten(input: Tensor, *, axis: int = 1) -> Tensor:
    if axis != input.ndim:  # the place after the last axis is allowed too
        [axis] = axes_of([axis], input.ndim)
    return input.reshape(math.prod(input.shape[:axis]), math.prod(input.shape[axis:]))


@operator("Squeeze")
def squeeze(data: Tensor, axes: list[int] | None = None) -> Tensor:
    if not axes:
        return data.squeeze()
    dropped = axes_of(axes, data.ndim)
    if any(data.shape[axis] != 1 for axis in dropped):
        raise ValueError(f"the axes {axes} of shape {describe(data.shape)} must have size 1")
    return data.reshape([size for axis, size in enumerate(data.shape) if axis not in dropped])


@operator("Unsqueeze")
def unsqueeze(data: Tensor, axes: list[int]) -> Tensor:
    shape = list(data.shape)
    for axis in sorted(axes_of(axes, data.ndim + len(axes))):
        shape.insert(axis, 1)
    return data.reshape(shape)


@operator("Transpose")
def transpose(data: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return data.T if perm is None else data.permute(perm)


@operator("Expand")
def expand(input: Tensor, shape: list[int]) -> Tensor:
    common = broadcast_shape("Expand", [tuple(shape), input.shape])
    require_room(common)
    return input.expand(common)  # type: ignore[arg-type]


@operator("Tile", since=6)
def tile(input: Tensor, repeats: list[int]) -> Tensor:
    if len(repeats) != input.ndim:
        raise ValueError(f"shape {describe(input.shape)} needs {input.ndim} counts")
    require_room([size * count for size, count in zip(input.shape, repeats, strict=True)])
    return input.repeat(repeats)


@operator("DepthToSpace")
def depth_to_space(input: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    batch, channels, height, width = _image_shape(input, blocksize)
    block, depth = (blocksize, blocksize), channels // blocksize**2
    if mode == "DCR":
        tiles = input.reshape(batch, *block, depth, height, width).permute(0, 3, 4, 1, 5, 2)
    else:
        tiles = input.reshape(batch, depth, *block, height, width).permute(0, 1, 4, 2, 5, 3)
    return tiles.reshape(batch, depth, height * blocksize, width * blocksize)


@operator("SpaceToDepth")
def space_to_depth(input: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    batch, channels, height, width = _image_shape(input, blocksize)
    rows, columns = height // blocksize, width // blocksize
    tiles = input.reshape(batch, channels, rows, blocksize, columns, blocksize)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return tiles.permute(order).reshape(batch, channels * blocksize**2, rows, columns)


@operator("Concat", since=4)
def concat(*inputs: Tensor, axis: int) -> Tensor:
    require_room([sum(x.numel() for x in inputs)])
    return cat(inputs, axis)


@operator("Split", since=2)
def split(
    input: Tensor,
    split: list[int] | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    output_count: int,
) -> list[Tensor]:
    [axis] = axes_of([axis], input.ndim)
    total = input.shape[axis]
    if not split:
        width = (total + output_count - 1) // output_count
        split = [width] * (output_count - 1) + [total - width * (output_count - 1)]
        if num_outputs is None and width * output_count != total:
            raise ValueError(f"{example(total)} elements do not make {output_count} equal parts")
    if len(split) != output_count or num_outputs not in (None, output_count):
        raise ValueError(f"it has {output_count} outputs for {num_outputs or len(split)} parts")
    if sum(split) != total:
        raise ValueError(f"the sizes {describe(split)} do not add up to {example(total)}")
    starts = itertools.accumulate(split, initial=0)
    return [input.narrow(axis, start, size) for size, start in zip(split, starts, strict=False)]


@operator("Slice")
def cut(
    data: Tensor,
    starts: list[int],
    ends: list[int],
    axes: list[int] | None = None,
    steps: list[int] | None = None,
) -> Tensor:
    axes = axes_of(axes or range(len(starts)), data.ndim)
    steps = steps or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise ValueError("its starts, ends, axes and steps must be equally many")
    key = [slice(None)] * data.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if step < 0 and start < -data.shape[axis]:  # Python would take nothing
            start = 0
        key[axis] = slice(start, end, max(-MAX_ELEMENTS, min(step, MAX_ELEMENTS)))
    return data[tuple(key)]


@operator("Pad", since=2, buffers=["constant_value"])
def pad(
    data: Tensor,
    pads: list[int],
    constant_value: Tensor | None = None,
    axes: list[int] | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
    value: float = 0.0,  # until opset 11
) -> Tensor:
    axes = axes_of(range(data.ndim) if axes is None else axes, data.ndim)
    if len(pads) != 2 * len(axes):
        raise ValueError(f"{len(axes)} axes need {2 * len(axes)} pads, not {len(pads)}")
    if constant_value is None:
        constant_value = creation.full((), value, dtype=data.dtype)
    filler = constant_value.reshape(()).to(data.dtype)
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        if not (same(before, 0) and same(after, 0)):
            data = _padded(data, axis, before, after, mode, filler)
    return data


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


def _image_shape(images: Tensor, blocksize: int) -> tuple[int, ...]:
    if images.ndim != 4 or blocksize < 1:
        raise ValueError(
            f"it needs four axes and a positive blocksize, not {describe(images.shape)} "
            f"and {blocksize}"
        )
    return images.shape


def _padded(data: Tensor, axis: int, before: int, after: int, mode: str, filler: Tensor) -> Tensor:
    """A negative pad crops, and whatever is copied comes from what is left."""
    size = data.shape[axis]
    total = before + size + after
    require_room(resized(data, axis, total))
    start = min(-before, size) if before < 0 else 0
    stop = max(size + after, start) if after < 0 else size
    kept = data.narrow(axis, start, stop - start)
    ahead = 0 if before < 0 else min(before, total) if after < 0 else before

    def border(first: int, width: int) -> list[Tensor]:
        if same(width, 0):
            return []
        if mode == "constant":
            return [filler.expand(resized(data, axis, width))]
        return [_copies(kept, axis, creation.arange(width) + first, mode)]

    behind = total - ahead - kept.shape[axis]
    return cat([*border(-ahead, ahead), kept, *border(kept.shape[axis], behind)], axis)


def _copies(data: Tensor, axis: int, positions: Tensor, mode: str) -> Tensor:
    """The elements that stand for `positions` outside an axis."""
    size = data.shape[axis]
    if size == 0:
        raise ValueError(f"an empty axis cannot be padded in {mode} mode")
    if mode == "edge" or size == 1:
        sources = positions.clamp(0, size - 1)
    elif mode == "wrap":
        sources = positions % size
    else:
        sources = ((positions + size - 1) % (2 * size - 2) - (size - 1)).abs()
    return data[(slice(None),) * axis + (sources,)]


def _diagonals(matrices: Tensor) -> Tensor:
    """Each element's distance above the main diagonal."""
    rows, columns = matrices.shape[-2:]
    return creation.arange(columns) - creation.arange(rows)[:, None]
