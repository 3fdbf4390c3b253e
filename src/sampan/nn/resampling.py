"""Layers that resize, pad and rearrange images and signals."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from sampan.core.tensor import Tensor
from sampan.nn import functional as F
from sampan.nn.functional.convolution import Ints
from sampan.nn.module import FunctionLayer, Module


class Upsample(Module):
    """`F.interpolate` as a layer."""

    recompute_scale_factor: bool | None = None

    def __init__(
        self,
        size: Ints | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        self.size = size
        self.scale_factor = scale_factor
        self.mode = mode
        self.align_corners = align_corners
        self.recompute_scale_factor = recompute_scale_factor

    def forward(self, input: Tensor) -> Tensor:
        return F.interpolate(
            input,
            self.size,
            self.scale_factor,
            self.mode,
            self.align_corners,
            self.recompute_scale_factor,
        )

    def extra_repr(self) -> str:
        return f"size={self.size}, scale_factor={self.scale_factor}, mode={self.mode!r}"


class UpsamplingNearest2d(Upsample):
    """`Upsample` in nearest mode."""

    def __init__(
        self, size: Ints | None = None, scale_factor: float | Sequence[float] | None = None
    ) -> None:
        super().__init__(size, scale_factor, "nearest")


class UpsamplingBilinear2d(Upsample):
    """`Upsample` in bilinear mode, with the corners aligned."""

    def __init__(
        self, size: Ints | None = None, scale_factor: float | Sequence[float] | None = None
    ) -> None:
        super().__init__(size, scale_factor, "bilinear", align_corners=True)


class PixelShuffle(FunctionLayer):
    """`F.pixel_shuffle` as a layer."""

    _function = F.pixel_shuffle
    _settings = ("upscale_factor",)

    def __init__(self, upscale_factor: int) -> None:
        self.upscale_factor = upscale_factor


class PixelUnshuffle(FunctionLayer):
    """`F.pixel_unshuffle` as a layer."""

    _function = F.pixel_unshuffle
    _settings = ("downscale_factor",)

    def __init__(self, downscale_factor: int) -> None:
        self.downscale_factor = downscale_factor


class ChannelShuffle(FunctionLayer):
    """`F.channel_shuffle` as a layer."""

    _function = F.channel_shuffle
    _settings = ("groups",)

    def __init__(self, groups: int) -> None:
        self.groups = groups


class Unfold(FunctionLayer):
    """`F.unfold` as a layer."""

    _function = F.unfold
    _settings = ("kernel_size", "dilation", "padding", "stride")

    def __init__(
        self, kernel_size: Ints, dilation: Ints = 1, padding: Ints = 0, stride: Ints = 1
    ) -> None:
        self.kernel_size = kernel_size
        self.dilation = dilation
        self.padding = padding
        self.stride = stride


class Fold(FunctionLayer):
    """`F.fold` as a layer."""

    _function = F.fold
    _settings = ("output_size", "kernel_size", "dilation", "padding", "stride")

    def __init__(
        self,
        output_size: Ints,
        kernel_size: Ints,
        dilation: Ints = 1,
        padding: Ints = 0,
        stride: Ints = 1,
    ) -> None:
        self.output_size = output_size
        self.kernel_size = kernel_size
        self.dilation = dilation
        self.padding = padding
        self.stride = stride


class _Pad(Module):
    """`padding` is one amount for all sides, or pairs as `F.pad` takes them."""

    _axes: ClassVar[int]
    _mode: ClassVar[str] = "constant"
    value = 0.0

    def __init__(self, padding: Ints) -> None:
        self.padding = (
            tuple(padding) if isinstance(padding, Sequence) else (padding,) * 2 * self._axes
        )

    def forward(self, input: Tensor) -> Tensor:
        return F.pad(input, self.padding, self._mode, self.value)

    def extra_repr(self) -> str:
        return f"{self.padding}"


class _ConstantPad(_Pad):
    def __init__(self, padding: Ints, value: float) -> None:
        super().__init__(padding)
        self.value = value


class ZeroPad1d(_Pad):
    """Pads signals with zeros."""

    _axes = 1


class ZeroPad2d(_Pad):
    """Pads images with zeros."""

    _axes = 2


class ZeroPad3d(_Pad):
    """Pads volumes with zeros."""

    _axes = 3


class ConstantPad1d(_ConstantPad):
    """Pads signals with `value`."""

    _axes = 1


class ConstantPad2d(_ConstantPad):
    """Pads images with `value`."""

    _axes = 2


class ConstantPad3d(_ConstantPad):
    """Pads volumes with `value`."""

    _axes = 3


class ReflectionPad1d(_Pad):
    """Pads signals with their mirror image."""

    _axes = 1
    _mode = "reflect"


class ReflectionPad2d(_Pad):
    """Pads images with their mirror image."""

    _axes = 2
    _mode = "reflect"


class ReflectionPad3d(_Pad):
    """Pads volumes with their mirror image."""

    _axes = 3
    _mode = "reflect"


class ReplicationPad1d(_Pad):
    """Pads signals with copies of their edges."""

    _axes = 1
    _mode = "replicate"


class ReplicationPad2d(_Pad):
    """Pads images with copies of their edges."""

    _axes = 2
    _mode = "replicate"


class ReplicationPad3d(_Pad):
    """Pads volumes with copies of their edges."""

    _axes = 3
    _mode = "replicate"


class CircularPad1d(_Pad):
    """Pads signals with their other ends."""

    _axes = 1
    _mode = "circular"


class CircularPad2d(_Pad):
    """Pads images with their other ends."""

    _axes = 2
    _mode = "circular"


class CircularPad3d(_Pad):
    """Pads volumes with their other ends."""

    _axes = 3
    _mode = "circular"
