"""Where the windows of a convolution or a pooling lie."""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from sampan.core.tensor import Tensor
from sampan.formats.onnx.refusals import UnsupportedError, require_room
from sampan.ir.primitives.convolution import Window
from sampan.ir.sizes import Dim, describe
from sampan.nn.functional.convolution import Images
from sampan.untrusted import quoted

AutoPad: TypeAlias = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]

MAX_WINDOW = 2**16  # for the taps of a window, and for its span, stride and padding along an axis


@dataclass(frozen=True, kw_only=True)
class Placement:
    """The attributes that all operators with windows have."""

    auto_pad: AutoPad = "NOTSET"
    dilations: list[int] | None = None
    pads: list[int] | None = None
    strides: list[int] | None = None

    @property
    def pads_itself(self) -> bool:
        return self.auto_pad in ("SAME_UPPER", "SAME_LOWER")


class Sliding(NamedTuple):
    """For each spatial axis: the window, the padding after the image, and how many windows fit."""

    windows: list[Window]
    after: list[int]
    size: list[Dim]


def images(name: str, x: Tensor) -> Images:
    if x.ndim > 4:
        raise UnsupportedError(f"{x.ndim - 2} spatial axes are not supported, only one or two")
    if x.ndim < 3:
        raise ValueError(f"the input {describe(x.shape)} must be (batch, channels, ...)")
    return Images(name, x, x.ndim - 2)


def listed(name: str, values: Sequence[int] | None, count: int, least: int) -> list[int]:
    """An attribute with `count` numbers, which are all `least` if it is absent."""
    numbers = list(values or [least] * count)
    if len(numbers) != count or not all(least <= n <= MAX_WINDOW for n in numbers):
        raise ValueError(
            f"{name} must be {count} numbers from {least} to {MAX_WINDOW:,}, not {quoted(numbers)}"
        )
    return numbers


def explicit_windows(
    axes: int, kernel_shape: Sequence[int], placement: Placement
) -> tuple[list[Window], list[int]]:
    """The windows as `pads` places them, and the padding after each axis."""
    pads = listed("pads", placement.pads, 2 * axes, least=0)
    if any(pads) and placement.auto_pad != "NOTSET":
        raise ValueError(f"it has both pads and auto_pad = {placement.auto_pad}")
    taps = listed("kernel_shape", kernel_shape, axes, least=1)
    strides = listed("strides", placement.strides, axes, least=1)
    dilations = listed("dilations", placement.dilations, axes, least=1)
    windows = list(map(Window, taps, strides, pads[:axes], dilations))
    if max(math.prod(taps), *(window.span for window in windows)) > MAX_WINDOW:
        raise ValueError(f"a window may have, and span, {MAX_WINDOW:,} elements at most")
    return windows, pads[axes:]


def slide(
    x: Images,
    channels: int,
    kernel_shape: Sequence[int],
    placement: Placement,
    ceil_mode: bool = False,
) -> Sliding:
    """The windows that make a result with `channels` from `x`."""
    windows, after = explicit_windows(x.axes, kernel_shape, placement)
    if not placement.pads_itself:
        size = [x.count_windows(n, windows[n], after[n], bool(ceil_mode)) for n in range(x.axes)]
    else:
        size = [(n + w.stride - 1) // w.stride for n, w in zip(x.size, windows, strict=True)]
        after = [window.span for window in windows]  # enough for the last window
        windows = [
            centred(window, (count - 1) * window.stride + window.span - length, placement.auto_pad)
            for window, count, length in zip(windows, size, x.size, strict=True)
        ]
    require_room((x.shape[0], channels, *size))
    return Sliding(windows, after, size)


def centred(window: Window, total: Dim, auto_pad: AutoPad) -> Window:
    """`window` with half of `total` padding before it. An odd element goes last in SAME_UPPER.

    The half is searched for, since dividing a symbolic `total` would not give an integer, and
    reading it as one would tie a trace to one length. Comparing ties it only to the remainder.
    """
    doubled = total + (auto_pad != "SAME_UPPER")
    return window._replace(padding=bisect.bisect_right(range(2, 2 * MAX_WINDOW + 1, 2), doubled))
