"""Convolution layers, with PyTorch's parameters and initial distributions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, Unpack

from sampan.core.tensor import Tensor
from sampan.core.tensor.recording import recorded
from sampan.nn.dense import reset_by_fan_in
from sampan.nn.functional.convolution import (
    Images,
    Ints,
    check_named_padding,
    convolve,
    convolve_back,
    per_axis,
)
from sampan.nn.functional.resize import pad
from sampan.nn.functional.volumes import conv3d, conv_transpose3d
from sampan.nn.module import Module, Placement
from sampan.nn.parameter import Parameter, blank_parameter

_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


class ConvNd(Module):
    _axes: ClassVar[int]
    _is_one_operation = True
    transposed = False
    padding_mode = "zeros"
    output_padding: Ints
    bias: Parameter | None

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
        padding_mode: str = "zeros",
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
        if padding_mode not in _PADDING_MODES:
            raise ValueError(
                f"{name}: padding_mode must be one of {', '.join(_PADDING_MODES)}, "
                f"not {padding_mode!r}"
            )
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.kernel_size = per_axis(name, "kernel_size", kernel_size, self._axes, least=1)
        self.stride = per_axis(name, "stride", stride, self._axes, least=1)
        self.dilation = per_axis(name, "dilation", dilation, self._axes, least=1)
        self.padding: Ints | str = padding
        if not isinstance(padding, str):
            self.padding = per_axis(name, "padding", padding, self._axes, least=0)
        elif self.transposed:
            raise ValueError(f"{name}: padding must be numbers, not {padding!r}")
        else:
            check_named_padding(name, padding, self.stride)
        self.groups = groups
        self.padding_mode = padding_mode
        if not self.transposed:
            self.output_padding = (0,) * self._axes
        # What the other modes add. As in PyTorch, a later `padding` does not change it.
        self._reversed_padding_repeated_twice = [n for x in self._margins()[::-1] for n in x]
        first, second = (in_channels, out_channels)[:: 1 if self.transposed else -1]
        self.weight = blank_parameter(first, second // groups, *self.kernel_size)
        self.register_parameter("bias", blank_parameter(out_channels) if bias else None)
        self._place(placement, self.reset_parameters)

    def reset_parameters(self) -> None:
        """Draw the parameters afresh, as the constructor does."""
        reset_by_fan_in(self.weight, self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        mode = "" if self.padding_mode == "zeros" else f", padding_mode={self.padding_mode!r}"
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"stride={self.stride}, padding={self.padding!r}{mode}"
        )

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            input, padding = pad(input, self._reversed_padding_repeated_twice, self.padding_mode), 0
        windows = self.stride, padding, self.dilation, self.groups
        return _convolved(type(self).__name__, self._axes, False, input, weight, bias, *windows)

    def _margins(self) -> list[tuple[int, int]]:
        """The padding before and after each axis."""
        if self.padding == "same":
            totals = [d * (k - 1) for d, k in zip(self.dilation, self.kernel_size, strict=True)]
            return [(total // 2, total - total // 2) for total in totals]
        amounts = self.padding if isinstance(self.padding, tuple) else (0,) * self._axes
        return [(amount, amount) for amount in amounts]


class ConvTransposeNd(ConvNd):
    _fixed_settings = ("padding_mode",)
    _absent_methods = ("_output_padding",)
    transposed = True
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
        padding_mode: str = "zeros",
        **placement: Unpack[Placement],
    ) -> None:
        self.padding_mode = padding_mode  # which refuses any other
        self.output_padding = per_axis(
            type(self).__name__, "output_padding", output_padding, self._axes, least=0
        )
        windows = kernel_size, stride, padding, dilation
        super().__init__(in_channels, out_channels, *windows, groups, bias, **placement)

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        """An `output_size` chooses the output padding."""
        extra = self.output_padding if output_size is None else self._padding_to(output_size, input)
        name, paddings = type(self).__name__, (self.padding, extra)
        windows = self.stride, *paddings, self.groups, self.dilation
        return _convolved(name, self._axes, True, input, self.weight, self.bias, *windows)

    def _padding_to(self, size: Sequence[int], input: Tensor) -> list[int]:
        extras = []
        for axis, (margin, _) in enumerate(self._margins(), -self._axes):
            span = self.dilation[axis] * (self.kernel_size[axis] - 1) + 1
            least = (input.shape[axis] - 1) * self.stride[axis] + span - 2 * margin
            if not least <= size[axis] < least + self.stride[axis]:
                raise ValueError(
                    f"{type(self).__name__}: dimension {axis} of the output can be from {least} "
                    f"to {least + self.stride[axis] - 1}, not {size[axis]}"
                )
            extras.append(size[axis] - least)
        return extras


@recorded
def _convolved(layer: str, axes: int, is_transposed: bool, input: Tensor, *others: Any) -> Tensor:
    """As a function of `F`, but with the layer's name in its errors."""
    if axes == 3:
        return (conv_transpose3d if is_transposed else conv3d)(input, *others)
    return (convolve_back if is_transposed else convolve)(Images(layer, input, axes), *others)


class Conv1d(ConvNd):
    """`F.conv1d` as a layer, which learns the weight and the bias."""

    _axes = 1


class Conv2d(ConvNd):
    """`F.conv2d` as a layer, which learns the weight and the bias."""

    _axes = 2


class ConvTranspose1d(ConvTransposeNd):
    """`F.conv_transpose1d` as a layer, which learns the weight and the bias."""

    _axes = 1


class ConvTranspose2d(ConvTransposeNd):
    """`F.conv_transpose2d` as a layer, which learns the weight and the bias."""

    _axes = 2


class Conv3d(ConvNd):
    """`F.conv3d` as a layer, which learns the weight and the bias."""

    _axes = 3


class ConvTranspose3d(ConvTransposeNd):
    """`F.conv_transpose3d` as a layer, which learns the weight and the bias."""

    _axes = 3
