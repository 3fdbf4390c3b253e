"""Convolution and its transpose, in one and two dimensions."""

from __future__ import annotations

from collections.abc import Sequence

from sampan.core.deferred.calls import recorded
from sampan.core.functions import keeps_channels_last
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import node_of
from sampan.ir.dtypes import float32
from sampan.ir.node import Node, Primitive
from sampan.ir.primitives.convolution import CONVOLVE, CONVOLVE_BACK, Window
from sampan.ir.primitives.elementwise import cast
from sampan.ir.primitives.views import along, reshape
from sampan.ir.sizes import Dim, describe, example
from sampan.nn.functional.dense import may_overflow_before_bias
from sampan.nn.functional.windows import Images, Ints, per_axis, planar, planar_windows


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
    y = op(*operands, size=planar(size), windows=planar_windows(windows), groups=groups)
    return x.restore(cast(_biased(x.operation, y, bias), x.node.dtype))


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
