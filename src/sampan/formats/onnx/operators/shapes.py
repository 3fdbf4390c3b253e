"""Operators that read a shape, or give the same elements another."""

from __future__ import annotations

import math
from typing import Literal

from sampan.core.operations import broadcast_shape
from sampan.core.tensor import Tensor
from sampan.formats.onnx.elements import dtype_numbered
from sampan.formats.onnx.known import Known
from sampan.formats.onnx.operators.axes import axes_of
from sampan.formats.onnx.refusals import require_room
from sampan.formats.onnx.registry import operator
from sampan.ir import dtypes
from sampan.ir.sizes import describe, example, numel, same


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


def _image_shape(images: Tensor, blocksize: int) -> tuple[int, ...]:
    if images.ndim != 4 or blocksize < 1:
        raise ValueError(
            f"it needs four axes and a positive blocksize, not {describe(images.shape)} "
            f"and {blocksize}"
        )
    return images.shape
