"""Pooling, over windows and over whole images."""

from __future__ import annotations

import math
from dataclasses import dataclass

from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import arange
from sampan.core.tensor.decorators import in_float32
from sampan.core.tensor.reductions import root
from sampan.formats.onnx.operators.axes import along
from sampan.formats.onnx.operators.windows import Placement, Sliding, images, slide
from sampan.formats.onnx.refusals import UnsupportedError
from sampan.formats.onnx.registry import operator
from sampan.ir import dtypes
from sampan.ir.primitives.convolution import POOL, Window
from sampan.ir.sizes import Dim, describe
from sampan.nn.functional.convolution import planar, planar_windows


@dataclass(frozen=True, kw_only=True)
class _Pooling(Placement):
    kernel_shape: list[int]
    ceil_mode: bool = False


@operator("MaxPool")
def max_pool(
    x: Tensor, *, pooling: _Pooling, storage_order: bool = False, output_count: int
) -> list[Tensor]:
    real = x if x.is_floating_point() else x.double()
    sliding = _slide(real, pooling)
    results = [_pool(real, sliding, guide=real).to(x.dtype)]
    if output_count > 1:  # pool the positions, where the values are largest
        positions = arange(x.numel(), dtype=dtypes.float64)
        if storage_order and x.ndim == 4:
            positions = positions.reshape(x.transpose(2, 3).shape).transpose(2, 3)
        results.append(_pool(positions.reshape(x.shape), sliding, guide=x.double()).long())
    return results


@operator("AveragePool")
def average_pool(x: Tensor, *, pooling: _Pooling, count_include_pad: bool = False) -> Tensor:
    return _average(x, _slide(x, pooling), bool(count_include_pad), bool(pooling.ceil_mode))


@operator("LpPool")
def norm_pool(x: Tensor, *, pooling: _Pooling, p: float = 2) -> Tensor:
    if not 0 < p < math.inf:
        raise ValueError(f"p must be positive and finite, not {p}")
    return _norm(x, _slide(x, pooling), p)


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(_spatial_axes(x), keepdim=True)


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.amax(_spatial_axes(x), keepdim=True)


@operator("GlobalLpPool")
def global_norm_pool(x: Tensor, *, p: float = 2) -> Tensor:
    return x.norm(p, _spatial_axes(x), keepdim=True)


def _spatial_axes(x: Tensor) -> range:
    if x.ndim < 2:
        raise ValueError(f"the input {describe(x.shape)} must be (batch, channels, ...)")
    return range(2, x.ndim)


def _slide(x: Tensor, pooling: _Pooling) -> Sliding:
    source = images("pooling", x)
    sliding = slide(source, x.shape[1], pooling.kernel_shape, pooling, pooling.ceil_mode)
    sides = zip(pooling.pads or (), sliding.windows * 2, strict=False)
    if any(pad >= window.span for pad, window in sides):
        raise UnsupportedError("pads as wide as the window are not supported")
    return sliding


def _pool(x: Tensor, sliding: Sliding, guide: Tensor | None = None) -> Tensor:
    """The sum of each window, or its element at the place where `guide` is largest."""
    source = images("pooling", x)
    guides = [] if guide is None else [images("pooling", guide.detach()).node]
    windows = planar_windows(sliding.windows)
    return source.restore(POOL(source.node, *guides, size=planar(sliding.size), windows=windows))


@in_float32
def _norm(x: Tensor, sliding: Sliding, p: float) -> Tensor:
    return root(_pool(x.abs() ** p, sliding), p)


@in_float32
def _average(x: Tensor, sliding: Sliding, counts_padding: bool, may_overhang: bool) -> Tensor:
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
