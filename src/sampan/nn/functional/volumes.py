"""Convolution and pooling in three dimensions, made of those in two.

A convolution takes the planes under its window as more channels. Pooling is done within each
plane, and then across the planes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from sampan.core.functions import stack
from sampan.core.tensor import Tensor
from sampan.core.tensor.decorators import in_float32
from sampan.core.tensor.recording import recorded
from sampan.ir.sizes import describe
from sampan.nn.functional.convolution import (
    Ints,
    check_named_padding,
    conv2d,
    conv_transpose2d,
    per_axis,
)
from sampan.nn.functional.pooling import (
    adaptive_avg_pool2d,
    adaptive_max_pool2d,
    avg_pool2d,
    max_pool2d,
)
from sampan.nn.functional.resize import pad


@recorded
def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """`input` (N, C, D, H, W) and `weight` (O, C / groups, KD, KH, KW)."""
    _check_filters("conv3d", input, weight, weight.size(1) * groups)
    strides = per_axis("conv3d", "stride", stride, 3, least=1)
    dilations = per_axis("conv3d", "dilation", dilation, 3, least=1)
    taps, in_plane = int(weight.shape[2]), padding
    if isinstance(padding, str):
        check_named_padding("conv3d", padding, strides)
        total = dilations[0] * (taps - 1) if padding == "same" else 0
    else:
        paddings = per_axis("conv3d", "padding", padding, 3, least=0)
        total, in_plane = 2 * paddings[0], paddings[1:]
    padded = pad(input, (0, 0, 0, 0, total // 2, total - total // 2))
    planes = _planes("conv3d", padded, taps, strides[0], dilations[0])
    windows = strides[1:], in_plane, dilations[1:]
    return _volumes(
        conv2d(planes.flatten(0, -4), weight.flatten(1, 2), bias, *windows, groups), planes
    )


@recorded
def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """`input` (N, C, D, H, W) and `weight` (C, O / groups, KD, KH, KW)."""
    name = "conv_transpose3d"
    _check_filters(name, input, weight, weight.size(0))
    strides = per_axis(name, "stride", stride, 3, least=1)
    dilations = per_axis(name, "dilation", dilation, 3, least=1)
    paddings = per_axis(name, "padding", padding, 3, least=0)
    extras = per_axis(name, "output_padding", output_padding, 3, least=0)
    if extras[0] >= max(strides[0], dilations[0]):
        raise ValueError(f"{name}: output_padding must be below the stride or dilation")
    # Along the depth it is a plain convolution, of planes spaced out by zeros, with flipped taps.
    taps, gap = int(weight.shape[2]), strides[0] - 1
    spaced = pad(input.unsqueeze(-3), (0, 0, 0, 0, 0, gap)).flatten(-4, -3)
    reach = dilations[0] * (taps - 1)
    padded = pad(spaced, (0, 0, 0, 0, reach, reach + extras[0]))
    padded = pad(padded, (0, 0, 0, 0, -paddings[0], -paddings[0] - gap))
    planes = _planes(name, padded, taps, 1, dilations[0])
    filters = weight.flip(2).transpose(1, 2).flatten(0, 1)
    windows = strides[1:], paddings[1:], extras[1:], groups, dilations[1:]
    return _volumes(conv_transpose2d(planes.flatten(0, -4), filters, bias, *windows), planes)


@recorded
def max_pool3d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """`max_pool1d` for volumes."""
    stages = _stages("max_pool3d", kernel_size, stride, padding, dilation)
    return _pooled(
        "max_pool3d", max_pool2d, input, stages, ceil_mode=ceil_mode, return_indices=return_indices
    )


@recorded
@in_float32
def avg_pool3d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """`avg_pool2d` for volumes."""
    within, across = (x[:3] for x in _stages("avg_pool3d", kernel_size, stride, padding, 1))
    shared = ceil_mode, count_include_pad
    stages = (*within, *shared, divisor_override), (*across, *shared, divisor_override and 1)
    means: Tensor = _pooled("avg_pool3d", avg_pool2d, input, stages)
    return means


@recorded
def adaptive_max_pool3d(
    input: Tensor, output_size: int | Sequence[int | None], return_indices: bool = False
) -> Any:
    """`adaptive_max_pool2d` for volumes."""
    stages = _adaptive_stages(output_size)
    return _pooled(
        "adaptive_max_pool3d", adaptive_max_pool2d, input, stages, return_indices=return_indices
    )


@recorded
@in_float32
def adaptive_avg_pool3d(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    """`adaptive_avg_pool2d` for volumes."""
    means: Tensor = _pooled(
        "adaptive_avg_pool3d", adaptive_avg_pool2d, input, _adaptive_stages(output_size)
    )
    return means


def _check_volumes(name: str, input: Tensor) -> None:
    if input.ndim not in (4, 5):
        raise ValueError(
            f"{name}: input {describe(input.shape)} must be (batch, channels, depth, height, width)"
        )


def _check_filters(name: str, input: Tensor, weight: Tensor, channels: int) -> None:
    _check_volumes(name, input)
    if weight.ndim != 5 or input.shape[-4] != channels:
        raise ValueError(
            f"{name}: weight {describe(weight.shape)} must have 5 dimensions, and be for the "
            f"channels of input {describe(input.shape)}"
        )


def _planes(name: str, x: Tensor, taps: int, stride: int, dilation: int) -> Tensor:
    """(..., C, D, H, W) as (..., windows along D, C * taps, H, W)."""
    starts = x.shape[-3] - dilation * (taps - 1)
    if starts < 1:
        raise ValueError(
            f"{name}: the padded input {describe(x.shape)} is not as deep as the window"
        )
    under = [x.narrow(-3, tap * dilation, starts)[..., ::stride, :, :] for tap in range(taps)]
    return stack([each.transpose(-4, -3) for each in under], -3).flatten(-4, -3)


def _volumes(images: Tensor, planes: Tensor) -> Tensor:
    return images.unflatten(0, planes.shape[:-3]).transpose(-4, -3).contiguous()


def _stages(
    name: str, kernel_size: Ints, stride: Ints | None, padding: Ints, dilation: Ints
) -> tuple[list[Any], list[Any]]:
    """Those arguments for pooling within planes, and for pooling across them."""
    given = {
        "kernel_size": kernel_size,
        "stride": stride or kernel_size,
        "padding": padding,
        "dilation": dilation,
    }
    within, across = [], []
    for setting, value in given.items():
        neutral = int(setting != "padding")
        depth, *others = per_axis(name, setting, value, 3, least=neutral)
        within.append(others)
        across.append([depth, neutral])
    return within, across


def _adaptive_stages(size: int | Sequence[int | None]) -> tuple[list[Any], list[Any]]:
    depth, *others = size if isinstance(size, Sequence) else [size] * 3
    return [others], [(depth, None)]


def _pooled(
    name: str,
    pool: Callable[..., Any],
    input: Tensor,
    stages: Sequence[Sequence[Any]],
    **options: bool,
) -> Any:
    _check_volumes(name, input)
    has_indices = options.get("return_indices")

    def by_depth(x: Tensor) -> Tensor:  # (..., C * D, H, W) as (..., C, D, H * W)
        return x.unflatten(-3, input.shape[-4:-2]).flatten(-2)

    first = pool(input.flatten(-4, -3), *stages[0], **options)
    planes = first[0] if has_indices else first
    second = pool(by_depth(planes), *stages[1], **options)
    if not has_indices:
        return second.unflatten(-1, planes.shape[-2:])
    values, chosen = second
    in_plane = by_depth(first[1]).flatten(-2).gather(-1, chosen.flatten(-2)).reshape(chosen.shape)
    indices = chosen // chosen.shape[-1] * (input.shape[-2] * input.shape[-1]) + in_plane
    return tuple(x.unflatten(-1, planes.shape[-2:]) for x in (values, indices))
