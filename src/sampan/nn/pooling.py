"""Pooling layers for images and signals."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import ClassVar

from sampan.core.tensor import Tensor
from sampan.nn import functional as F
from sampan.nn.functional.convolution import Ints
from sampan.nn.module import FunctionLayer, Module


class _MaxPool(FunctionLayer):
    _settings = ("kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices")
    return_indices = False

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        dilation: Ints = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        self.kernel_size = kernel_size
        self.stride = kernel_size if stride is None else stride
        self.padding = padding
        self.dilation = dilation
        self.return_indices = return_indices
        self.ceil_mode = ceil_mode


class _AvgPool(FunctionLayer):
    _settings: ClassVar[tuple[str, ...]] = (
        "kernel_size",
        "stride",
        "padding",
        "ceil_mode",
        "count_include_pad",
    )

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        self.kernel_size = kernel_size
        self.stride = kernel_size if stride is None else stride
        self.padding = padding
        self.ceil_mode = ceil_mode
        self.count_include_pad = count_include_pad


class _AdaptivePool(FunctionLayer):
    _settings = ("output_size",)

    def __init__(self, output_size: int | Sequence[int | None]) -> None:
        self.output_size = output_size


class _AvgPoolWithDivisor(_AvgPool):
    _settings = (*_AvgPool._settings, "divisor_override")
    divisor_override: int | None = None

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode, count_include_pad)
        self.divisor_override = divisor_override


class _AdaptiveMaxPool(FunctionLayer):
    _settings = ("output_size", "return_indices")
    return_indices = False

    def __init__(
        self, output_size: int | Sequence[int | None], return_indices: bool = False
    ) -> None:
        self.output_size = output_size
        self.return_indices = return_indices


class _LPPool(FunctionLayer):
    _settings = ("norm_type", "kernel_size", "stride", "ceil_mode")

    def __init__(
        self,
        norm_type: float,
        kernel_size: Ints,
        stride: Ints | None = None,
        ceil_mode: bool = False,
    ) -> None:
        self.norm_type = norm_type
        self.kernel_size = kernel_size
        self.stride = stride
        self.ceil_mode = ceil_mode


class _MaxUnpool(Module):
    _function: ClassVar[Callable[..., Tensor]]

    def __init__(self, kernel_size: Ints, stride: Ints | None = None, padding: Ints = 0) -> None:
        self.kernel_size = kernel_size
        self.stride = kernel_size if stride is None else stride
        self.padding = padding

    def forward(
        self, input: Tensor, indices: Tensor, output_size: Sequence[int] | None = None
    ) -> Tensor:
        return type(self)._function(
            input, indices, self.kernel_size, self.stride, self.padding, output_size
        )


class MaxPool1d(_MaxPool):
    """`F.max_pool1d` as a layer."""

    _function = F.max_pool1d


class MaxPool2d(_MaxPool):
    """`F.max_pool2d` as a layer."""

    _function = F.max_pool2d


class AvgPool1d(_AvgPool):
    """`F.avg_pool1d` as a layer."""

    _function = F.avg_pool1d


class AvgPool2d(_AvgPoolWithDivisor):
    """`F.avg_pool2d` as a layer."""

    _function = F.avg_pool2d


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """`F.adaptive_max_pool1d` as a layer."""

    _function = F.adaptive_max_pool1d


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """`F.adaptive_max_pool2d` as a layer."""

    _function = F.adaptive_max_pool2d


class AdaptiveAvgPool1d(_AdaptivePool):
    """`F.adaptive_avg_pool1d` as a layer."""

    _function = F.adaptive_avg_pool1d


class AdaptiveAvgPool2d(_AdaptivePool):
    """`F.adaptive_avg_pool2d` as a layer."""

    _function = F.adaptive_avg_pool2d


class MaxPool3d(_MaxPool):
    """`F.max_pool3d` as a layer."""

    _function = F.max_pool3d


class AvgPool3d(_AvgPoolWithDivisor):
    """`F.avg_pool3d` as a layer."""

    _function = F.avg_pool3d


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    """`F.adaptive_max_pool3d` as a layer."""

    _function = F.adaptive_max_pool3d


class AdaptiveAvgPool3d(_AdaptivePool):
    """`F.adaptive_avg_pool3d` as a layer."""

    _function = F.adaptive_avg_pool3d


class LPPool1d(_LPPool):
    """`F.lp_pool1d` as a layer."""

    _function = F.lp_pool1d


class LPPool2d(_LPPool):
    """`F.lp_pool2d` as a layer."""

    _function = F.lp_pool2d


class MaxUnpool1d(_MaxUnpool):
    """`F.max_unpool1d` as a layer."""

    _function = F.max_unpool1d


class MaxUnpool2d(_MaxUnpool):
    """`F.max_unpool2d` as a layer."""

    _function = F.max_unpool2d


class MaxUnpool3d(_MaxUnpool):
    """`F.max_unpool3d` as a layer."""

    _function = F.max_unpool3d
