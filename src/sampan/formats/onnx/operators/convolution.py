"""Convolution and its transpose. Padding is part of the window, so the input is never copied."""

from __future__ import annotations

from sampan.core.tensor import Tensor
from sampan.formats.onnx.operators.windows import (
    MAX_WINDOW,
    Placement,
    centred,
    explicit_windows,
    images,
    listed,
    slide,
)
from sampan.formats.onnx.refusals import require_room
from sampan.formats.onnx.registry import operator
from sampan.ir.primitives.convolution import CONVOLVE, CONVOLVE_BACK
from sampan.ir.sizes import Dim, describe
from sampan.nn.functional.convolution import checked_filters, filtered
from sampan.untrusted import quoted


@operator("Conv")
def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    placement: Placement,
) -> Tensor:
    source = images("Conv", x)
    filters = checked_filters(source, weight, group, is_transposed=False)
    taps = _taps(weight, kernel_shape)
    windows, _, size = slide(source, weight.shape[0], taps, placement)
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
    placement: Placement,
) -> Tensor:
    source = images("ConvTranspose", x)
    filters = checked_filters(source, weight, group, is_transposed=True)
    axes, taps = source.axes, _taps(weight, kernel_shape)
    windows, after = explicit_windows(axes, taps, placement)
    extras = listed("output_padding", output_padding, axes, least=0)
    if output_shape and len(output_shape) not in (axes, x.ndim):
        raise ValueError(f"output_shape {quoted(output_shape)} does not fit {describe(x.shape)}")
    size: list[Dim] = []
    for axis, (window, length) in enumerate(zip(windows, source.size, strict=True)):
        uncropped = (length - 1) * window.stride + window.span + extras[axis]
        if output_shape or placement.pads_itself:
            size.append(output_shape[axis - axes] if output_shape else length * window.stride)
            if uncropped - size[axis] > 2 * MAX_WINDOW:
                raise ValueError(f"its output_shape needs pads of more than {MAX_WINDOW:,}")
            windows[axis] = centred(window, uncropped - size[axis], placement.auto_pad)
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
