"""Pooling: over windows in one and two dimensions, and over the real steps of padded sequences."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from sampan.core.functions import keeps_channels_last, where
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import node_of, wrap
from sampan.core.tensor.creation import arange, full, tensor
from sampan.core.tensor.decorators import in_float32
from sampan.core.tensor.recording import recorded
from sampan.ir.dtypes import bounds
from sampan.ir.node import Node
from sampan.ir.primitives import elementwise as ew
from sampan.ir.primitives import sources
from sampan.ir.primitives.convolution import ADAPTIVE, POOL, Window
from sampan.ir.primitives.indexed import check_index
from sampan.ir.primitives.reductions import SUM
from sampan.ir.primitives.views import along, detach
from sampan.ir.sizes import Dim, describe, numel, same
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
) -> Tensor:
    """The largest element of each window. The first of several gets the gradient."""
    x = Images("max_pool1d", input, 1)
    return _largest(x, *_windows(x, kernel_size, stride, padding, dilation, ceil_mode))


@recorded
@keeps_channels_last
def max_pool2d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """`max_pool1d` for images."""
    x = Images("max_pool2d", input, 2)
    return _largest(x, *_windows(x, kernel_size, stride, padding, dilation, ceil_mode))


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
) -> Tensor:
    """`avg_pool1d` for images."""
    x = Images("avg_pool2d", input, 2)
    return _average(x, *_windows(x, kernel_size, stride, padding, 1, ceil_mode), count_include_pad)


@recorded
def adaptive_max_pool1d(input: Tensor, output_size: Ints) -> Tensor:
    """The largest element of each of `output_size` windows."""
    x = Images("adaptive_max_pool1d", input, 1)
    return _largest(x, *_adaptive(x, output_size))


@recorded
@keeps_channels_last
def adaptive_max_pool2d(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    """`adaptive_max_pool1d` for images. A size of None stays as it is."""
    x = Images("adaptive_max_pool2d", input, 2)
    return _largest(x, *_adaptive(x, output_size))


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


def _largest(x: Images, windows: list[Window], size: list[Dim]) -> Tensor:
    guide = detach(x.node)
    return x.restore(POOL(x.node, guide, size=planar(size), windows=planar_windows(windows)))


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
