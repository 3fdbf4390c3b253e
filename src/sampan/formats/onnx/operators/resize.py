"""Resize, and its forerunner Upsample."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from sampan.core.functions import where
from sampan.core.operations import axis_of
from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import arange
from sampan.formats.onnx.limits import UnsupportedError, require_room
from sampan.formats.onnx.operators.shapes import along
from sampan.formats.onnx.registry import operator
from sampan.ir import dtypes
from sampan.ir.sizes import describe
from sampan.nn.functional.resize import LINEAR, blend, cubic, pick, resized
from sampan.untrusted import quoted

Coordinates: TypeAlias = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
Rounding: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Policy: TypeAlias = Literal["stretch", "not_larger", "not_smaller"]

_ROUNDINGS = {
    "round_prefer_floor": lambda position: (position - 0.5).ceil(),
    "round_prefer_ceil": lambda position: (position + 0.5).floor(),
    "floor": Tensor.floor,
    "ceil": Tensor.ceil,
}
# With these, a whole-numbered scale repeats each element.
_REPEATING = {
    ("asymmetric", "floor"),
    ("half_pixel", "round_prefer_floor"),
    ("half_pixel", "round_prefer_ceil"),
}


class _Change(NamedTuple):
    """An axis gets `size` elements, at a scale of `new / old`. Integers keep ties exact."""

    size: int
    new: int
    old: int


@operator("Resize", since=11)
def resize(
    x: Tensor,
    roi: list[float] | None = None,
    scales: list[float] | None = None,
    sizes: list[int] | None = None,
    *,
    antialias: bool = False,
    axes: list[int] | None = None,
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Policy = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Tensor:
    coordinates = coordinate_transformation_mode
    axes = [axis_of("Resize", axis, x.ndim) for axis in axes or range(x.ndim)]
    changes = _changes([x.shape[axis] for axis in axes], scales, sizes, keep_aspect_ratio_policy)
    crops = _crops(roi, scales, len(axes)) if coordinates == "tf_crop_and_resize" else None
    if len(set(axes)) < len(axes):
        raise ValueError(f"axes {quoted(axes)} names an axis twice")
    if mode != "nearest" and not x.is_floating_point():
        raise UnsupportedError(f"mode = {mode} is not supported for {x.dtype.name}")
    smooth = cubic(cubic_coeff_a) if mode == "cubic" else LINEAR
    repeats = scales and mode == "nearest" and (coordinates, nearest_mode) in _REPEATING
    outside: list[Tensor] = []
    for number, (axis, change) in enumerate(zip(axes, changes, strict=True)):
        crop, length = crops[number] if crops else (0.0, 1.0), x.shape[axis]
        if change.new == change.old and crop == (0, 1):
            continue
        if length < 1 or change.size < 1:
            raise ValueError(f"axis {axis} of {describe(x.shape)} is empty, or would become so")
        require_room(resized(x, axis, change.size))
        if repeats and change.old == 1:
            x = x.repeat_interleave(change.new, axis)
            continue
        centres = _centres(coordinates, length, change, *crop)
        if mode == "nearest":
            x = pick(x, axis, _ROUNDINGS[nearest_mode](centres))
        else:
            stretch = max(change.old / change.new, 1) if antialias else 1
            x = blend(x, axis, centres, smooth, stretch, bool(exclude_outside))
        if crops:
            beyond = (centres < 0) | (centres > length - 1)
            outside.append(along(beyond, axis, x.ndim))
    for mask in outside:
        x = where(mask, extrapolation_value, x).to(x.dtype)
    return x


@operator("Resize", since=10)
@operator("Upsample", since=7)
def upsample(
    x: Tensor, scales: list[float], *, mode: Literal["nearest", "linear"] = "nearest"
) -> Tensor:
    """These opsets leave the rounding open. ONNX Runtime's is down to grow, and up to shrink."""
    if len(scales) != x.ndim:
        raise ValueError(f"scales {quoted(scales)} does not fit {describe(x.shape)}")
    for axis, scale in enumerate(scales):
        x = resize(
            x,
            scales=[scale],
            axes=[axis],
            coordinate_transformation_mode="asymmetric",
            mode=mode,
            nearest_mode="ceil" if scale < 1 else "floor",
        )
    return x


def _changes(
    lengths: list[int], scales: list[float] | None, sizes: list[int] | None, policy: Policy
) -> list[_Change]:
    if bool(scales) == bool(sizes) or len(scales or sizes or ()) != len(lengths):
        raise ValueError(f"it needs either scales or sizes, for each of {len(lengths)} axes")
    if scales:
        ratios = zip(lengths, map(_as_ratio, scales), strict=True)
        return [_Change(length * new // old, new, old) for length, (new, old) in ratios]
    changes = [_Change(n, n, length) for n, length in zip(sizes or (), lengths, strict=True)]
    if policy == "stretch":
        return changes
    choose = min if policy == "not_larger" else max
    _, new, old = choose(changes, key=lambda change: change.new / change.old)
    return [_Change((2 * length * new + old) // (2 * old), new, old) for length in lengths]


def _as_ratio(scale: float) -> tuple[int, int]:
    """The fraction that a float32 stands for, so that 0.7 of 10 elements is 7 and not 6."""
    if not 0 < scale < math.inf:
        raise ValueError(f"a scale must be positive and finite, not {scale}")
    simple = Fraction(scale).limit_denominator(2**12)
    is_same = np.float32(float(simple)) == np.float32(scale)
    return (simple if is_same else scale).as_integer_ratio()


def _crops(
    roi: list[float] | None, scales: list[float] | None, axes: int
) -> list[tuple[float, float]]:
    if scales:  # the specification and ONNX's own runtimes disagree on the result's size
        raise UnsupportedError("tf_crop_and_resize is supported with sizes, not with scales")
    if not roi or len(roi) != 2 * axes or not all(map(math.isfinite, roi)):
        raise ValueError(f"roi must have a start and an end for each of {axes} axes")
    return list(zip(roi[:axes], roi[axes:], strict=True))


def _centres(
    coordinates: Coordinates, length: int, change: _Change, start: float, end: float
) -> Tensor:
    """Where each new element lies among the old ones."""
    count, new, old = change
    steps = arange(count, dtype=dtypes.float64)
    match coordinates:
        case "asymmetric":
            return steps * old / new
        case "tf_half_pixel_for_nn":
            return (steps + 0.5) * old / new
        case "align_corners" | "pytorch_half_pixel" if count <= 1:
            return steps
        case "tf_crop_and_resize" if count <= 1:
            return (steps + (start + end) / 2) * (length - 1)
        case "align_corners":
            return steps * (length - 1) / (count - 1)
        case "tf_crop_and_resize":
            return (start + steps * (end - start) / (count - 1)) * (length - 1)
        case "half_pixel_symmetric":  # the middles of the two axes meet
            return ((2 * steps - (count - 1)) * old / new + (length - 1)) / 2
    return (steps + 0.5) * old / new - 0.5
