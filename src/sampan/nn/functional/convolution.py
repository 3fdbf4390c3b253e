"""Convolution and its transpose, in one and two dimensions, and what pooling shares with them."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TypeAlias

from sampan.core.functions import keeps_channels_last
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import node_of, wrap
from sampan.core.tensor.recording import recorded
from sampan.ir.dtypes import float32
from sampan.ir.node import Node, Primitive
from sampan.ir.primitives.convolution import CONVOLVE, CONVOLVE_BACK, Window
from sampan.ir.primitives.elementwise import cast
from sampan.ir.primitives.views import along, permute, reshape
from sampan.ir.sizes import Dim, describe, example, same
from sampan.nn.functional.dense import may_overflow_before_bias

Ints: TypeAlias = int | Sequence[int]

_WIDE = 32  # taps in a row of a filter, well beyond those of filters for images


@recorded
def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """`input` (N, C, L) and `weight` (O, C / groups, K). `padding` may be "valid" or "same"."""
    return convolve(Images("conv1d", input, 1), weight, bias, stride, padding, dilation, groups)


@recorded
@keeps_channels_last
def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """`input` (N, C, H, W) and `weight` (O, C / groups, KH, KW)."""
    return convolve(Images("conv2d", input, 2), weight, bias, stride, padding, dilation, groups)


@recorded
def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """`input` (N, C, L) and `weight` (C, O / groups, K)."""
    images = Images("conv_transpose1d", input, 1)
    return convolve_back(images, weight, bias, stride, padding, output_padding, groups, dilation)


@recorded
@keeps_channels_last
def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """`input` (N, C, H, W) and `weight` (C, O / groups, KH, KW)."""
    images = Images("conv_transpose2d", input, 2)
    return convolve_back(images, weight, bias, stride, padding, output_padding, groups, dilation)


def convolve(
    x: Images,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    groups: int,
) -> Tensor:
    filters = checked_filters(x, weight, groups, is_transposed=False)
    windows = _windows(x, weight, stride, 0 if isinstance(padding, str) else padding, dilation)
    after = [window.padding for window in windows]
    if isinstance(padding, str):
        check_named_padding(x.operation, padding, [window.stride for window in windows])
    if padding == "same":
        after = [window.span // 2 for window in windows]  # an odd element of padding goes last
        windows = [window._replace(padding=(window.span - 1) // 2) for window in windows]
    size = list(map(x.count_windows, range(x.axes), windows, after))
    return filtered(CONVOLVE, x, filters, bias, windows, size, groups)


def convolve_back(
    y: Images,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    output_padding: Ints,
    groups: int,
    dilation: Ints,
) -> Tensor:
    filters = checked_filters(y, weight, groups, is_transposed=True)
    windows = _windows(y, weight, stride, padding, dilation)
    extras = per_axis(y.operation, "output_padding", output_padding, y.axes, least=0)
    size = []
    for length, window, extra in zip(y.size, windows, extras, strict=True):
        if extra >= max(window.stride, window.dilation):
            raise ValueError(f"{y.operation}: output_padding must be below the stride or dilation")
        size.append((length - 1) * window.stride + window.span - 2 * window.padding + extra)
        if length == 0 or size[-1] <= 0:
            raise ValueError(f"{y.operation}: input {describe(y.shape)} leaves no output")
    return filtered(CONVOLVE_BACK, y, filters, bias, windows, size, groups)


def filtered(
    op: Primitive,
    x: Images,
    filters: Node,
    bias: Tensor | None,
    windows: Sequence[Window],
    size: Sequence[Dim],
    groups: int,
) -> Tensor:
    """A convolution or its transpose, once the windows and the result's `size` are settled."""
    operands = [x.node, filters]
    if bias is not None and may_overflow_before_bias(x.node):
        operands = [cast(each, float32) for each in operands]
    if op is CONVOLVE and _spans_wide_rows(x, windows, size):
        y = _convolve_rows(operands, windows[0], size[0], groups)
    else:
        y = op(*operands, size=planar(size), windows=planar_windows(windows), groups=groups)
    return x.restore(cast(_biased(x.operation, y, bias), x.node.dtype))


def _spans_wide_rows(x: Images, windows: Sequence[Window], size: Sequence[Dim]) -> bool:
    """As in a text CNN, whose filters cover a few words and the whole of their embeddings."""
    across = windows[-1]
    if x.axes != 2 or across.taps < _WIDE or across.padding or across.dilation != 1:
        return False
    return same(x.size[1], across.taps) and same(size[1], 1)


def _convolve_rows(operands: Sequence[Node], window: Window, height: Dim, groups: int) -> Node:
    """Each column becomes a channel, since the kernels suit many channels and few taps."""
    folded = [  # (N, C, H, W) to (N, C * W, 1, H)
        reshape(permute(x, (0, 1, 3, 2)), (x.shape[0], x.shape[1] * x.shape[3], 1, x.shape[2]))
        for x in operands
    ]
    y = CONVOLVE(*folded, size=planar([height]), windows=planar_windows([window]), groups=groups)
    return reshape(y, (*y.shape[:2], height, 1))


def check_named_padding(operation: str, padding: str, strides: Sequence[int]) -> None:
    if padding != "valid" and (padding != "same" or max(strides) > 1):
        raise ValueError(
            f"{operation}: padding must be numbers, 'valid', or 'same' with a stride of 1"
        )


def checked_filters(x: Images, weight: Tensor, groups: int, is_transposed: bool) -> Node:
    """`weight`, checked against the input, with two spatial axes."""
    node = node_of(weight)
    if node.ndim != x.axes + 2 or groups < 1 or 0 in node.shape or node.shape[0] % groups:
        raise ValueError(
            f"{x.operation}: weight {describe(node.shape)} must have {x.axes + 2} dimensions, "
            f"none empty, and a first one that {groups} groups divide"
        )
    channels = node.shape[0] if is_transposed else node.shape[1] * groups
    if x.channels != channels:
        raise ValueError(
            f"{x.operation}: input {describe(x.shape)} has {example(x.channels)} channels, "
            f"but weight {describe(node.shape)} expects {example(channels)}"
        )
    if node.dtype is not x.node.dtype:
        raise TypeError(f"{x.operation}: input is {x.node.dtype.name}, weight {node.dtype.name}")
    return reshape(node, (*map(int, node.shape[:2]), *planar(list(map(int, node.shape[2:])))))


def per_axis(operation: str, name: str, value: Ints, axes: int, least: int) -> tuple[int, ...]:
    values = tuple(map(operator.index, value if isinstance(value, Sequence) else [value] * axes))
    if len(values) != axes or min(values) < least:
        count = "an integer" if axes == 1 else f"one integer or {axes}, each"
        raise ValueError(f"{operation}: {name} must be {count} of at least {least}, not {value}")
    return values


class Images:
    """An input with one or two spatial axes, and perhaps no batch axis, as (N, C, H, W)."""

    def __init__(self, operation: str, input: Tensor, axes: int) -> None:
        x = node_of(input)
        if x.ndim - axes not in (1, 2):
            spatial = "length" if axes == 1 else "height, width"
            raise ValueError(
                f"{operation}: input {describe(x.shape)} must be (batch, channels, {spatial})"
            )
        if not x.dtype.is_floating_point:
            raise TypeError(f"{operation}: needs floating-point input, not {x.dtype.name}")
        self.operation = operation
        self.axes = axes
        self.shape = x.shape
        self.size = x.shape[-axes:]
        self._batch = x.shape[: -axes - 1]
        self.channels = x.shape[-axes - 1]
        self.node = reshape(x, (*(self._batch or (1,)), self.channels, *planar(self.size)))

    def count_windows(self, axis: int, window: Window, after: int, ceil: bool = False) -> Dim:
        """How many windows fit along a spatial axis that has `after` more elements of padding."""
        length = self.size[axis]
        if ceil:  # a last window may hang over the padding, but must start inside the image
            after = min(after + window.stride - 1, window.span - 1)
        room = length + window.padding + after - window.span
        if room < 0 or length == 0:
            raise ValueError(
                f"{self.operation}: input {describe(self.shape)} is too small for a window that "
                f"spans {window.span}; pad it, or use a smaller kernel"
            )
        return room // window.stride + 1

    def restore(self, result: Node) -> Tensor:
        """An (N, C, H, W) result with the axes of the input."""
        return wrap(reshape(result, (*self._batch, result.shape[1], *result.shape[-self.axes :])))


def planar(size: Sequence[Dim]) -> tuple[Dim, ...]:
    return (1, *size)[-2:]


def planar_windows(windows: Sequence[Window]) -> tuple[Window, ...]:
    return (Window(1), *windows)[-2:]


def _windows(
    x: Images, weight: Tensor, stride: Ints, padding: Ints, dilation: Ints
) -> list[Window]:
    strides = per_axis(x.operation, "stride", stride, x.axes, least=1)
    paddings = per_axis(x.operation, "padding", padding, x.axes, least=0)
    dilations = per_axis(x.operation, "dilation", dilation, x.axes, least=1)
    return list(map(Window, map(int, weight.shape[2:]), strides, paddings, dilations))


def _biased(operation: str, y: Node, bias: Tensor | None) -> Node:
    if bias is None:
        return y
    if bias.shape != y.shape[1:2]:
        raise ValueError(
            f"{operation}: bias {describe(bias.shape)} must have shape {describe(y.shape[1:2])}"
        )
    return y + along(cast(node_of(bias), y.dtype), 1, y.shape)
