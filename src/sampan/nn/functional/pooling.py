"""Pooling: over windows in one and two dimensions, and over the real steps of padded sequences."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from sampan.core.functions import keeps_channels_last, where
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import node_of, wrap
from sampan.core.tensor.creation import arange, full, tensor, zeros
from sampan.core.tensor.decorators import in_float32
from sampan.core.tensor.recording import recorded
from sampan.ir.dtypes import bounds, float32, float64
from sampan.ir.node import Node
from sampan.ir.primitives import elementwise as ew
from sampan.ir.primitives import sources
from sampan.ir.primitives.convolution import ADAPTIVE, POOL, Window
from sampan.ir.primitives.indexed import check_index
from sampan.ir.primitives.reductions import SUM
from sampan.ir.primitives.views import along, detach, reshape
from sampan.ir.sizes import Dim, describe, example, numel, same
from sampan.nn.functional.convolution import Images, Ints, per_axis, planar, planar_windows

Lengths: TypeAlias = Tensor | Sequence[Any]  # integers, in lists as deep as the batch's axes

_SEQUENCE_MODES = ("max", "mean", "sum", "first", "last")


@recorded
def max_pool1d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The largest element of each window. The first of several gets the gradient."""
    x = Images("max_pool1d", input, 1)
    return _largest(
        x, *_windows(x, kernel_size, stride, padding, dilation, ceil_mode), return_indices
    )


@recorded
@keeps_channels_last
def max_pool2d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """`max_pool1d` for images."""
    x = Images("max_pool2d", input, 2)
    return _largest(
        x, *_windows(x, kernel_size, stride, padding, dilation, ceil_mode), return_indices
    )


@recorded
@in_float32
def avg_pool1d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window."""
    x = Images("avg_pool1d", input, 1)
    return _average(x, *_windows(x, kernel_size, stride, padding, 1, ceil_mode), count_include_pad)


@recorded
@keeps_channels_last
@in_float32
def avg_pool2d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """`avg_pool1d` for images. A `divisor_override` divides each window's sum."""
    x = Images("avg_pool2d", input, 2)
    windows, size = _windows(x, kernel_size, stride, padding, 1, ceil_mode)
    if divisor_override is None:
        return _average(x, windows, size, count_include_pad)
    if divisor_override == 0:
        raise ValueError("avg_pool2d: divisor_override cannot be zero")
    return _total(x, windows, size) / divisor_override


@recorded
@in_float32
def lp_pool1d(
    input: Tensor,
    norm_type: float,
    kernel_size: Ints,
    stride: Ints | None = None,
    ceil_mode: bool = False,
) -> Tensor:
    """The `norm_type`-th root of the sum of that power of each window's elements."""
    return _power_pool("lp_pool1d", 1, input, norm_type, kernel_size, stride, ceil_mode)


@recorded
@in_float32
def lp_pool2d(
    input: Tensor,
    norm_type: float,
    kernel_size: Ints,
    stride: Ints | None = None,
    ceil_mode: bool = False,
) -> Tensor:
    """`lp_pool1d` for images."""
    return _power_pool("lp_pool2d", 2, input, norm_type, kernel_size, stride, ceil_mode)


@recorded
def max_unpool1d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """Put maxima back where `max_pool1d` found them, among zeros."""
    return _unpooled(1, input, indices, kernel_size, stride, padding, output_size)


@recorded
def max_unpool2d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """Put maxima back where `max_pool2d` found them, among zeros."""
    return _unpooled(2, input, indices, kernel_size, stride, padding, output_size)


@recorded
def max_unpool3d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """Put maxima back where `max_pool3d` found them, among zeros."""
    return _unpooled(3, input, indices, kernel_size, stride, padding, output_size)


@recorded
def adaptive_max_pool1d(input: Tensor, output_size: Ints, return_indices: bool = False) -> Any:
    """The largest element of each of `output_size` windows."""
    x = Images("adaptive_max_pool1d", input, 1)
    return _largest(x, *_adaptive(x, output_size), return_indices)


@recorded
@keeps_channels_last
def adaptive_max_pool2d(
    input: Tensor, output_size: int | Sequence[int | None], return_indices: bool = False
) -> Any:
    """`adaptive_max_pool1d` for images. A size of None stays as it is."""
    x = Images("adaptive_max_pool2d", input, 2)
    return _largest(x, *_adaptive(x, output_size), return_indices)


@recorded
@in_float32
def adaptive_avg_pool1d(input: Tensor, output_size: Ints) -> Tensor:
    """The mean of each of `output_size` windows."""
    x = Images("adaptive_avg_pool1d", input, 1)
    return _average(x, *_adaptive(x, output_size), count_padding=False)


@recorded
@keeps_channels_last
@in_float32
def adaptive_avg_pool2d(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    """Averages of as many windows as `output_size` asks for. A size of None stays as it is."""
    x = Images("adaptive_avg_pool2d", input, 2)
    return _average(x, *_adaptive(x, output_size), count_padding=False)


@recorded
@in_float32
def sequence_pool(
    input: Tensor, lengths: Lengths | None = None, mode: str = "max", batch_first: bool = False
) -> Tensor:
    """Remove the time axis by taking the max, mean, sum, first or last of each row's real steps.

    `input` is (time, *batch, ...), or (*batch, time, ...) with `batch_first`, and `lengths` has the
    shape `batch`. With two batch axes, one call pools words into sentences, and the next pools
    those into documents. The padding may hold anything, and an empty row gives zeros.
    """
    check_pooling_mode("sequence_pool", mode)
    if lengths is None:
        if node_of(input).ndim < 2:
            raise ValueError(
                f"sequence_pool: input {describe(input.shape)} needs a time and a batch dimension"
            )
        batch, time = input.shape[:2] if batch_first else input.shape[1::-1]
        lengths = full((batch,), time)
    axis, steps, ends = steps_and_ends("sequence_pool", input, lengths, batch_first)
    chosen = steps < ends
    if mode == "max" and input.shape[axis] != 0:
        peak = where(chosen, input, bounds(input.dtype)[0]).amax(axis)
        return peak.masked_fill(ends.squeeze(axis) == 0, 0)
    if mode in ("first", "last"):
        chosen = chosen & (steps == (0 if mode == "first" else ends - 1))
    total = where(chosen, input, 0).sum(axis)
    return total / ends.squeeze(axis).clamp(min=1) if mode == "mean" else total


def check_pooling_mode(name: str, mode: str) -> None:
    if mode not in _SEQUENCE_MODES:
        raise ValueError(f"{name}: mode must be one of {', '.join(_SEQUENCE_MODES)}, not {mode!r}")


def steps_and_ends(
    name: str, sequences: Tensor, lengths: Lengths, batch_first: bool
) -> tuple[int, Tensor, Tensor]:
    """The time axis, and the step numbers and checked lengths, which broadcast to `sequences`."""
    lengths = lengths if isinstance(lengths, Tensor) else tensor(lengths)
    axis = lengths.ndim if batch_first else 0
    leading = node_of(sequences).shape[: lengths.ndim + 1]
    if sequences.ndim <= lengths.ndim or leading[:axis] + leading[axis + 1 :] != lengths.shape:
        raise ValueError(
            f"{name}: lengths {describe(lengths.shape)} must have the shape of the batch in "
            f"{describe(sequences.shape)}, which is "
            f"({'batch, time' if batch_first else 'time, batch'}, ...)"
        )
    time = sequences.shape[axis]
    ends = wrap(check_index(node_of(lengths), time + 1, f"{name}: length")).unsqueeze(axis)
    return (
        axis,
        arange(time).reshape(time, *[1] * (sequences.ndim - axis - 1)),
        ends.reshape(*ends.shape, *[1] * (sequences.ndim - ends.ndim)),
    )


def _windows(
    x: Images, kernel_size: Ints, stride: Ints | None, padding: Ints, dilation: Ints, ceil: bool
) -> tuple[list[Window], list[Dim]]:
    taps = per_axis(x.operation, "kernel_size", kernel_size, x.axes, least=1)
    strides = taps if stride is None else per_axis(x.operation, "stride", stride, x.axes, least=1)
    paddings = per_axis(x.operation, "padding", padding, x.axes, least=0)
    dilations = per_axis(x.operation, "dilation", dilation, x.axes, least=1)
    windows = list(map(Window, taps, strides, paddings, dilations))
    if any(2 * window.padding > window.taps for window in windows):
        raise ValueError(f"{x.operation}: padding {padding} is over half the kernel {kernel_size}")
    size = [x.count_windows(n, each, each.padding, ceil) for n, each in enumerate(windows)]
    if any(map(_can_miss, windows, size, x.size)):
        raise ValueError(
            f"{x.operation}: with dilation {dilation}, a window holds only padding and nothing of "
            f"input {describe(x.shape)}; use less of either"
        )
    return windows, size


def _can_miss(window: Window, count: Dim, length: Dim) -> bool:
    """Whether the taps of some window step over the whole axis."""
    if window.dilation == 1 or length >= window.dilation:
        return False
    starts = (n * window.stride - window.padding for n in range(int(count)))
    return any(start % window.dilation >= length for start in starts)


def _adaptive(x: Images, size: int | Sequence[int | None]) -> tuple[list[Window], list[Dim]]:
    wanted = list(size) if isinstance(size, Sequence) else [size] * x.axes
    per_axis(x.operation, "output_size", [1 if n is None else n for n in wanted], x.axes, least=1)
    if 0 in x.size:
        raise ValueError(f"{x.operation}: input {describe(x.shape)} has nothing to pool")
    return [ADAPTIVE] * x.axes, [n or own for n, own in zip(wanted, x.size, strict=True)]


def _largest(x: Images, windows: list[Window], size: list[Dim], return_indices: bool) -> Any:
    def picked(values: Node, guide: Node) -> Tensor:
        return x.restore(POOL(values, guide, size=planar(size), windows=planar_windows(windows)))

    guide = detach(x.node)
    if not return_indices:
        return picked(x.node, guide)
    # Positions are pooled as floats, of a type that holds them and the guide exactly.
    is_narrow = guide.dtype is not float64 and example(numel(x.size)) <= 2**float32.digits
    dtype = float32 if is_narrow else float64
    places = ew.cast(sources.arange(numel(x.size), place=guide.place), dtype)
    spread = along(places, 2, (*guide.shape[:2], numel(x.size)))
    indices = picked(reshape(spread, guide.shape), ew.cast(guide, dtype))
    return picked(x.node, guide), indices.long()


def _total(x: Images, windows: list[Window], size: list[Dim]) -> Tensor:
    return x.restore(POOL(x.node, size=planar(size), windows=planar_windows(windows)))


def _power_pool(
    name: str,
    axes: int,
    input: Tensor,
    power: float,
    kernel_size: Ints,
    stride: Ints | None,
    ceil: bool,
) -> Tensor:
    """As in PyTorch, a window that hangs over the edge is scaled up to a whole one."""
    x = Images(name, input**power, axes)
    windows, size = _windows(x, kernel_size, stride, 0, 1, ceil)
    total = _average(x, windows, size, True) * math.prod(window.taps for window in windows)
    return (total.sign() * total.abs().relu()) ** (1 / power)


def _unpooled(
    axes: int,
    input: Tensor,
    indices: Tensor,
    kernel_size: Ints,
    stride: Ints | None,
    padding: Ints,
    output_size: Sequence[int] | None,
) -> Tensor:
    name = f"max_unpool{axes}d"
    if input.ndim - axes not in (1, 2) or indices.shape != input.shape:
        raise ValueError(
            f"{name}: input {describe(input.shape)} and indices {describe(indices.shape)} must "
            f"have one shape, of {axes + 1} or {axes + 2} dimensions"
        )
    taps = per_axis(name, "kernel_size", kernel_size, axes, least=1)
    strides = taps if stride is None else per_axis(name, "stride", stride, axes, least=1)
    paddings = per_axis(name, "padding", padding, axes, least=0)
    sides = zip(input.shape[-axes:], taps, strides, paddings, strict=True)
    size = [(length - 1) * step + span - 2 * margin for length, span, step, margin in sides]
    if output_size is not None:
        wanted = list(output_size[-axes:])
        if any(abs(a - b) >= step for a, b, step in zip(wanted, size, strides, strict=True)):
            raise ValueError(
                f"{name}: output_size {describe(wanted)} is a stride or more from {describe(size)}"
            )
        size = wanted
    blank = zeros(*input.shape[:-axes], math.prod(size), dtype=input.dtype, device=input.device)
    positions = indices.flatten(-axes)
    values = input.flatten(-axes)
    # Two windows may name one place. It is written once, but both get its gradient.
    written = blank.scatter(-1, positions, values.detach())
    return written.scatter_add(
        -1, positions, where(values.isfinite(), values - values.detach(), 0.0)
    ).unflatten(-1, size)


def _average(x: Images, windows: list[Window], size: list[Dim], count_padding: bool) -> Tensor:
    if windows[0] == ADAPTIVE and same(numel(size), 1):  # a plain sum fuses with its neighbours
        total = SUM(x.node, axes=(2, 3))
    else:
        total = POOL(x.node, size=planar(size), windows=planar_windows(windows))
    for axis, (window, count, length) in enumerate(zip(windows, size, x.size, strict=True)):
        elements = ew.cast(_count_elements(window, count, length, count_padding), total.dtype)
        total = total * along(1 / elements, 4 - x.axes + axis, total.shape)
    return x.restore(total)


def _count_elements(window: Window, count: Dim, length: Dim, count_padding: bool) -> Node:
    """How many elements each window along an axis averages."""
    numbers = sources.arange(count)
    if window == ADAPTIVE:
        first = ew.FLOOR_DIVIDE(numbers * length, numbers.like(count))
        return ew.FLOOR_DIVIDE((numbers + 1) * length + (count - 1), numbers.like(count)) - first
    margin = window.padding if count_padding else 0
    first = numbers * window.stride - window.padding
    end = ew.MINIMUM(first + window.taps, numbers.like(length + margin))
    return end - ew.MAXIMUM(first, numbers.like(-margin))
