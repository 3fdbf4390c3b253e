"""Pooling layers for images and signals."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import ClassVar

from sampan.core.tensor import Tensor
from sampan.nn import functional as F
from sampan.nn.functional.convolution import Ints
from sampan.nn.module import Module


class _Pool(Module):
    """Calls its function with the attributes that are named for that function's arguments."""

    _function: ClassVar[Callable[..., Tensor]]
    _settings: ClassVar[tuple[str, ...]]
    _fixed_settings = ("return_indices", "divisor_override")

    def forward(self, input: Tensor) -> Tensor:
        return type(self)._function(input, **{name: getattr(self, name) for name in self._settings})

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)}" for name in self._settings)


class _MaxPool(_Pool):
    _settings = ("kernel_size", "stride", "padding", "dilation", "ceil_mode")
    return_indices = False

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        dilation: Ints = 1,
        *,
        ceil_mode: bool = False,
    ) -> None:
        self.kernel_size = kernel_size
        self.stride = kernel_size if stride is None else stride
        self.padding = padding
        self.dilation = dilation
        self.ceil_mode = ceil_mode


class _AvgPool(_Pool):
    _settings = ("kernel_size", "stride", "padding", "ceil_mode", "count_include_pad")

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


class _AdaptivePool(_Pool):
    _settings = ("output_size",)

    def __init__(self, output_size: int | Sequence[int | None]) -> None:
        self.output_size = output_size


class MaxPool1d(_MaxPool):
    """`F.max_pool1d` as a layer."""

    _function = F.max_pool1d


class MaxPool2d(_MaxPool):
    """`F.max_pool2d` as a layer."""

    _function = F.max_pool2d


class AvgPool1d(_AvgPool):
    """`F.avg_pool1d` as a layer."""

    _function = F.avg_pool1d


class AvgPool2d(_AvgPool):
    """`F.avg_pool2d` as a layer."""

    _function = F.avg_pool2d
    divisor_override = None


class AdaptiveMaxPool1d(_AdaptivePool):
    """`F.adaptive_max_pool1d` as a layer."""

    _function = F.adaptive_max_pool1d
    return_indices = False


class AdaptiveMaxPool2d(_AdaptivePool):
    """`F.adaptive_max_pool2d` as a layer."""

    _function = F.adaptive_max_pool2d
    return_indices = False


class AdaptiveAvgPool1d(_AdaptivePool):
    """`F.adaptive_avg_pool1d` as a layer."""

    _function = F.adaptive_avg_pool1d


class AdaptiveAvgPool2d(_AdaptivePool):
    """`F.adaptive_avg_pool2d` as a layer."""

    _function = F.adaptive_avg_pool2d
