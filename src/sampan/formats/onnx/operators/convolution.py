"""Convolution, its transpose and pooling. Padding is part of a window, so no input is copied."""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import arange
from sampan.core.tensor.decorators import in_float32
from sampan.core.tensor.reductions import root
from sampan.formats.onnx.limits import UnsupportedError, require_room
from sampan.formats.onnx.operators.shapes import along
from sampan.formats.onnx.registry import operator
from sampan.ir import dtypes
from sampan.ir.primitives.convolution import CONVOLVE, CONVOLVE_BACK, POOL, Window
from sampan.ir.sizes import Dim, describe
from sampan.nn.functional.convolution import (
    Images,
    checked_filters,
    filtered,
    planar,
    planar_windows,
)
from sampan.untrusted import quoted

AutoPad: TypeAlias = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]

MAX_WINDOW = 2**16  # for the taps of a window, and for its span, stride and padding along an axis


@dataclass(frozen=True, kw_only=True)
class _Placement:
    """The attributes that all operators with windows have."""

    auto_pad: AutoPad = "NOTSET"
    dilations: list[int] | None = None
    pads: list[int] | None = None
    strides: list[int] | None = None

    @property
    def pads_itself(self) -> bool:
        return self.auto_pad in ("SAME_UPPER", "SAME_LOWER")


@operator("Conv")
def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    placement: _Placement,
) -> Tensor:
    source = _images("Conv", x)
    filters = checked_filters(source, weight, group, is_transposed=False)
    taps = _taps(weight, kernel_shape)
    windows, _, size = _slide(source, weight.shape[0], taps, placement)
    return filtered(CONVOLVE, source, filters, bias, windows, size, group)


@operator("ConvTranspose")
def convolve_back(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    output_padding: list[int] | None = None,
    output_shape: list[int] | None = None,
    placement: _Placement,
) -> Tensor:
    source = _images("ConvTranspose", x)
    filters = checked_filters(source, weight, group, is_transposed=True)
    axes, taps = source.axes, _taps(weight, kernel_shape)
    windows, after = _explicit_windows(axes, taps, placement)
    extras = _listed("output_padding", output_padding, axes, least=0)
    if output_shape and len(output_shape) not in (axes, x.ndim):
        raise ValueError(f"output_shape {quoted(output_shape)} does not fit {describe(x.shape)}")
    size: list[Dim] = []
    for axis, (window, length) in enumerate(zip(windows, source.size, strict=True)):
        uncropped = (length - 1) * window.stride + window.span + extras[axis]
        if output_shape or placement.pads_itself:
            size.append(output_shape[axis - axes] if output_shape else length * window.stride)
            if uncropped - size[axis] > 2 * MAX_WINDOW:
                raise ValueError(f"its output_shape needs pads of more than {MAX_WINDOW:,}")
            windows[axis] = _centred(window, uncropped - size[axis], placement.auto_pad)
        else:
            size.append(uncropped - window.padding - after[axis])
        if length < 1 or size[axis] < 1:
            raise ValueError(f"the input {describe(x.shape)} leaves no output")
    require_room((x.shape[0], weight.shape[1] * group, *size))
    return filtered(CONVOLVE_BACK, source, filters, bias, windows, size, group)


@dataclass(frozen=True, kw_only=True)
class _Pooling(_Placement):
    kernel_shape: list[int]
    ceil_mode: bool = False


@operator("MaxPool")
def max_pool(
    x: Tensor, *, pooling: _Pooling, storage_order: bool = False, output_count: int
) -> list[Tensor]:
    real = x if x.is_floating_point() else x.double()
    sliding = _pooling_windows(real, pooling)
    results = [_pool(real, sliding, guide=real).to(x.dtype)]
    if output_count > 1:  # pool the positions, where the values are largest
        positions = arange(x.numel(), dtype=dtypes.float64)
        if storage_order and x.ndim == 4:
            positions = positions.reshape(x.transpose(2, 3).shape).transpose(2, 3)
        results.append(_pool(positions.reshape(x.shape), sliding, guide=x.double()).long())
    return results


@operator("AveragePool")
def average_pool(x: Tensor, *, pooling: _Pooling, count_include_pad: bool = False) -> Tensor:
    return _average(
        x, _pooling_windows(x, pooling), bool(count_include_pad), bool(pooling.ceil_mode)
    )


@operator("LpPool")
def norm_pool(x: Tensor, *, pooling: _Pooling, p: float = 2) -> Tensor:
    if not 0 < p < math.inf:
        raise ValueError(f"p must be positive and finite, not {p}")
    return _norm(x, _pooling_windows(x, pooling), p)


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(_spatial_axes(x), keepdim=True)


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.amax(_spatial_axes(x), keepdim=True)


@operator("GlobalLpPool")
def global_norm_pool(x: Tensor, *, p: float = 2) -> Tensor:
    return x.norm(p, _spatial_axes(x), keepdim=True)


class _Sliding(NamedTuple):
    """For each spatial axis: the window, the padding after the image, and how many windows fit."""

    windows: list[Window]
    after: list[int]
    size: list[Dim]


def _images(name: str, x: Tensor) -> Images:
    if x.ndim > 4:
        raise UnsupportedError(f"{x.ndim - 2} spatial axes are not supported, only one or two")
    if x.ndim < 3:
        raise ValueError(f"the input {describe(x.shape)} must be (batch, channels, ...)")
    return Images(name, x, x.ndim - 2)


def _listed(name: str, values: Sequence[int] | None, count: int, least: int) -> list[int]:
    """An attribute with `count` numbers, which are all `least` if it is absent."""
    numbers = list(values or [least] * count)
    if len(numbers) != count or not all(least <= n <= MAX_WINDOW for n in numbers):
        raise ValueError(
            f"{name} must be {count} numbers from {least} to {MAX_WINDOW:,}, not {quoted(numbers)}"
        )
    return numbers


def _explicit_windows(
    axes: int, kernel_shape: Sequence[int], placement: _Placement
) -> tuple[list[Window], list[int]]:
    """The windows as `pads` places them, and the padding after each axis."""
    pads = _listed("pads", placement.pads, 2 * axes, least=0)
    if any(pads) and placement.auto_pad != "NOTSET":
        raise ValueError(f"it has both pads and auto_pad = {placement.auto_pad}")
    taps = _listed("kernel_shape", kernel_shape, axes, least=1)
    strides = _listed("strides", placement.strides, axes, least=1)
    dilations = _listed("dilations", placement.dilations, axes, least=1)
    windows = list(map(Window, taps, strides, pads[:axes], dilations))
    if max(math.prod(taps), *(window.span for window in windows)) > MAX_WINDOW:
        raise ValueError(f"a window may have, and span, {MAX_WINDOW:,} elements at most")
    return windows, pads[axes:]


def _slide(
    x: Images,
    channels: int,
    kernel_shape: Sequence[int],
    placement: _Placement,
    ceil_mode: bool = False,
) -> _Sliding:
    """The windows that make a result with `channels` from `x`."""
    windows, after = _explicit_windows(x.axes, kernel_shape, placement)
    if not placement.pads_itself:
        size = [x.count_windows(n, windows[n], after[n], bool(ceil_mode)) for n in range(x.axes)]
    else:
        size = [(n + w.stride - 1) // w.stride for n, w in zip(x.size, windows, strict=True)]
        after = [window.span for window in windows]  # enough for the last window
        windows = [
            _centred(window, (count - 1) * window.stride + window.span - length, placement.auto_pad)
            for window, count, length in zip(windows, size, x.size, strict=True)
        ]
    require_room((x.shape[0], channels, *size))
    return _Sliding(windows, after, size)


def _centred(window: Window, total: Dim, auto_pad: AutoPad) -> Window:
    """`window` with half of `total` padding before it. An odd element goes last in SAME_UPPER.

    The half is searched for, since dividing a symbolic `total` would not give an integer, and
    reading it as one would tie a trace to one length. Comparing ties it only to the remainder.
    """
    doubled = total + (auto_pad != "SAME_UPPER")
    return window._replace(padding=bisect.bisect_right(range(2, 2 * MAX_WINDOW + 1, 2), doubled))


def _taps(weight: Tensor, kernel_shape: list[int] | None) -> list[int]:
    taps = list(map(int, weight.shape[2:]))
    if kernel_shape and list(kernel_shape) != taps:
        raise ValueError(
            f"kernel_shape {quoted(kernel_shape)} does not fit the weight {describe(weight.shape)}"
        )
    return taps


def _spatial_axes(x: Tensor) -> range:
    if x.ndim < 2:
        raise ValueError(f"the input {describe(x.shape)} must be (batch, channels, ...)")
    return range(2, x.ndim)


def _pooling_windows(x: Tensor, pooling: _Pooling) -> _Sliding:
    source = _images("pooling", x)
    sliding = _slide(source, x.shape[1], pooling.kernel_shape, pooling, pooling.ceil_mode)
    sides = zip(pooling.pads or (), sliding.windows * 2, strict=False)
    if any(pad >= window.span for pad, window in sides):
        raise UnsupportedError("pads as wide as the window are not supported")
    return sliding


def _pool(x: Tensor, sliding: _Sliding, guide: Tensor | None = None) -> Tensor:
    """The sum of each window, or its element at the place where `guide` is largest."""
    source = _images("pooling", x)
    guides = [] if guide is None else [_images("pooling", guide.detach()).node]
    windows = planar_windows(sliding.windows)
    return source.restore(POOL(source.node, *guides, size=planar(sliding.size), windows=windows))


@in_float32
def _norm(x: Tensor, sliding: _Sliding, p: float) -> Tensor:
    return root(_pool(x.abs() ** p, sliding), p)


@in_float32
def _average(x: Tensor, sliding: _Sliding, counts_padding: bool, may_overhang: bool) -> Tensor:
    mean = _pool(x, sliding)
    for axis, (window, after, count) in enumerate(zip(*sliding, strict=True), start=2):
        if may_overhang or (not counts_padding and (window.padding or after)):
            first, extra = (-window.padding, after) if counts_padding else (0, 0)
            taps = _count_taps(window, count, first, x.shape[axis] + extra).to(x.dtype)
            mean = mean * along(1 / taps, axis, x.ndim)
        else:
            mean = mean * (1 / window.taps)
    return mean


def _count_taps(window: Window, count: Dim, first: int, end: int) -> Tensor:
    """How many taps of each window lie from `first` up to `end`, or one if none does."""
    starts = arange(count)[:, None] * window.stride - window.padding
    positions = starts + arange(window.taps) * window.dilation
    return ((positions >= first) & (positions < end)).sum(1).clamp(min=1)
