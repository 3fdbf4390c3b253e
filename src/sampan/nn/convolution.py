"""Convolution layers, with PyTorch's parameters and initial distributions."""

from __future__ import annotations

import math
from typing import ClassVar, Unpack

from sampan.core.tensor import Tensor
from sampan.nn.functional.convolution import check_named_padding, convolve, convolve_back
from sampan.nn.functional.windows import Images, Ints, per_axis
from sampan.nn.module import Module, Placement
from sampan.nn.parameter import uniform_parameter


class _Filters(Module):
    _axes: ClassVar[int]
    _is_transposed: ClassVar[bool] = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
        **placement: Unpack[Placement],
    ) -> None:
        name = type(self).__name__
        if (
            min(in_channels, out_channels, groups) < 1
            or in_channels % groups
            or out_channels % groups
        ):
            raise ValueError(
                f"{name}: in_channels {in_channels} and out_channels {out_channels} must be "
                f"positive multiples of groups {groups}"
            )
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.kernel_size = per_axis(name, "kernel_size", kernel_size, self._axes, least=1)
        self.stride = per_axis(name, "stride", stride, self._axes, least=1)
        self.dilation = per_axis(name, "dilation", dilation, self._axes, least=1)
        self.padding: Ints | str = padding
        if not isinstance(padding, str):
            self.padding = per_axis(name, "padding", padding, self._axes, least=0)
        elif self._is_transposed:
            raise ValueError(f"{name}: padding must be numbers, not {padding!r}")
        else:
            check_named_padding(name, padding, self.stride)
        self.groups = groups
        first, second = (in_channels, out_channels)[:: 1 if self._is_transposed else -1]
        shape = (first, second // groups, *self.kernel_size)
        bound = 1 / math.sqrt(math.prod(shape[1:]))
        self.weight = uniform_parameter(*shape, bound=bound)
        self.bias = uniform_parameter(out_channels, bound=bound) if bias else None
        self._place(placement)

    def forward(self, input: Tensor) -> Tensor:
        x = Images(type(self).__name__, input, self._axes)
        return convolve(
            x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups
        )

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"stride={self.stride}, padding={self.padding!r}"
        )


class _TransposedFilters(_Filters):
    _is_transposed = True
    padding: Ints

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Ints = 1,
        **placement: Unpack[Placement],
    ) -> None:
        super().__init__(
            in_channels,
            out_channels,
            kernel_size,
            stride,
            padding,
            dilation,
            groups,
            bias,
            **placement,
        )
        self.output_padding = output_padding

    def forward(self, input: Tensor) -> Tensor:
        y = Images(type(self).__name__, input, self._axes)
        paddings = self.padding, self.output_padding
        return convolve_back(
            y, self.weight, self.bias, self.stride, *paddings, self.groups, self.dilation
        )


class Conv1d(_Filters):
    """`F.conv1d` as a layer, which learns the weight and the bias."""

    _axes = 1


class Conv2d(_Filters):
    """`F.conv2d` as a layer, which learns the weight and the bias."""

    _axes = 2


class ConvTranspose1d(_TransposedFilters):
    """`F.conv_transpose1d` as a layer, which learns the weight and the bias."""

    _axes = 1


class ConvTranspose2d(_TransposedFilters):
    """`F.conv_transpose2d` as a layer, which learns the weight and the bias."""

    _axes = 2
