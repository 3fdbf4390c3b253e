"""Convolution and its transpose. Padding is part of the window, so the input is never copied."""

from __future__ import annotations

from sampan.core.tensor import Tensor
from sampan.formats.onnx.operators.windows import (
    MAX_WINDOW,
    AutoPad,
    centred,
    explicit_windows,
    images,
    listed,
    slide,
)
from sampan.formats.onnx.refusals import quoted, require_room
from sampan.formats.onnx.registry import operator
from sampan.ir.primitives.windows import CONVOLVE, CONVOLVE_BACK
from sampan.ir.sizes import Dim, describe
from sampan.nn.functional.convolution import checked_filters, filtered


@operator("Conv")
def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    source = images("Conv", x)
    filters = checked_filters(source, weight, group, is_transposed=False)
    taps = _taps(weight, kernel_shape)
    windows, _, size = slide(source, weight.shape[0], taps, strides, dilations, pads, auto_pad)
    return filtered(CONVOLVE, source, filters, bias, windows, size, group)


@operator("ConvTranspose")
def convolve_back(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    output_padding: list[int] | None = None,
    output_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    source = images("ConvTranspose", x)
    filters = checked_filters(source, weight, group, is_transposed=True)
    axes, taps = source.axes, _taps(weight, kernel_shape)
    windows, after = explicit_windows(axes, taps, strides, dilations, pads, auto_pad)
    extras = listed("output_padding", output_padding, axes, least=0)
    if output_shape and len(output_shape) not in (axes, x.ndim):
        raise ValueError(f"output_shape {quoted(output_shape)} does not fit {describe(x.shape)}")
    size: list[Dim] = []
    for axis, (window, length) in enumerate(zip(windows, source.size, strict=True)):
        uncropped = (length - 1) * window.stride + window.span + extras[axis]
        if output_shape or auto_pad in ("SAME_UPPER", "SAME_LOWER"):
            size.append(output_shape[axis - axes] if output_shape else length * window.stride)
            if uncropped - size[axis] > 2 * MAX_WINDOW:
                raise ValueError(f"its output_shape needs pads of more than {MAX_WINDOW:,}")
            windows[axis] = centred(window, uncropped - size[axis], auto_pad)
        else:
            size.append(uncropped - window.padding - after[axis])
        if length < 1 or size[axis] < 1:
            raise ValueError(f"the input {describe(x.shape)} leaves no output")
    require_room((x.shape[0], weight.shape[1] * group, *size))
    return filtered(CONVOLVE_BACK, source, filters, bias, windows, size, group)


def _taps(weight: Tensor, kernel_shape: list[int] | None) -> list[int]:
    taps = list(map(int, weight.shape[2:]))
    if kernel_shape and list(kernel_shape) != taps:
        raise ValueError(
            f"kernel_shape {quoted(kernel_shape)} does not fit the weight {describe(weight.shape)}"
        )
    return taps
