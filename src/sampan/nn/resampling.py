"""Layers that resize images and signals."""

from __future__ import annotations

from collections.abc import Sequence

from sampan.core.tensor import Tensor
from sampan.nn import functional as F
from sampan.nn.functional.convolution import Ints
from sampan.nn.module import Module


class Upsample(Module):
    """`F.interpolate` as a layer."""

    _fixed_settings = ("recompute_scale_factor",)
    recompute_scale_factor = None

    def __init__(
        self,
        size: Ints | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
    ) -> None:
        self.size = size
        self.scale_factor = scale_factor
        self.mode = mode
        self.align_corners = align_corners

    def forward(self, input: Tensor) -> Tensor:
        return F.interpolate(input, self.size, self.scale_factor, self.mode, self.align_corners)

    def extra_repr(self) -> str:
        return f"size={self.size}, scale_factor={self.scale_factor}, mode={self.mode!r}"
