"""What the image networks have in common, and how an image is prepared for one."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sampan import nn
from sampan.core.tensor import Tensor
from sampan.data.images.image_input import ImageInput
from sampan.data.images.pixels import as_pixels
from sampan.data.images.transforms import INTERPOLATIONS
from sampan.nn.parameter import uninitialized

if TYPE_CHECKING:
    from PIL.Image import Image


Layers = dict[str, nn.Module]


class ImageShape(NamedTuple):
    channels: int
    height: int
    width: int


class ImageNetwork(nn.Sequential):
    """Named layers that take normalised images (batch, channels, height, width) to logits.

    `head_name` is the layer that gives the logits, and `feature_name` the one that feeds it.
    """

    def __init__(self, layers: Mapping[str, nn.Module], input_shape: ImageShape) -> None:
        super().__init__(layers)
        self.input_shape = input_shape
        names = [name for name, layer in self.named_modules() if not list(layer.children())]
        self.head_name = list(self._weighted_layers())[-1]
        self.feature_name = names[names.index(self.head_name) - 1]

    @property
    def num_classes(self) -> int:
        """The width of the head."""
        return self._weighted_layers()[self.head_name].weight.shape[0]

    def replace_head(self, num_classes: int) -> None:
        """Put a newly initialised head in the place of the present one."""
        if num_classes < 1:
            raise ValueError(f"replace_head: num_classes must be positive, not {num_classes}")
        old = self._weighted_layers()[self.head_name]
        width = old.weight.shape[1]
        with uninitialized():
            is_dense = isinstance(old, nn.Linear)
            new = nn.Linear(width, num_classes) if is_dense else nn.Conv2d(width, num_classes, 1)
        _initialize(new, is_head=True)
        new.to(old.weight.device, old.weight.dtype).train(old.training)
        parent, _, name = self.head_name.rpartition(".")
        setattr(self.get_submodule(parent), name, new)

    def _initialize(self) -> None:
        for name, layer in self._weighted_layers().items():
            _initialize(layer, is_head=name == self.head_name)

    def _weighted_layers(self) -> dict[str, nn.Linear | nn.Conv2d]:
        layers = self.named_modules()
        return {name: x for name, x in layers if isinstance(x, nn.Linear | nn.Conv2d)}


def convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    """Padded to keep the size, and without the bias that a batch norm would cancel."""
    return nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)


def global_average() -> Layers:
    return {"avgpool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten()}


@dataclass(frozen=True)
class Preprocessing:
    """Resize, take the central square, and normalise. The defaults are torchvision's."""

    size: int = 224
    crop_share: float = 0.875  # of the short side
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)  # of each channel, on a scale of 0 to 1
    std: tuple[float, ...] = (0.229, 0.224, 0.225)

    def __post_init__(self) -> None:
        if not 1 <= self.size <= 4096:
            raise ValueError(f"the image size must be from 1 to 4096, not {self.size}")
        if not 0.25 <= self.crop_share <= 1:
            raise ValueError(f"the crop's share must be from 0.25 to 1, not {self.crop_share}")
        if self.interpolation not in INTERPOLATIONS:
            raise ValueError(
                f"the interpolation {self.interpolation!r} is none of {', '.join(INTERPOLATIONS)}"
            )
        is_usable = all(map(math.isfinite, self.mean + self.std)) and all(x > 0 for x in self.std)
        if not is_usable or (len(self.mean), len(self.std)) not in ((1, 1), (3, 3)):
            raise ValueError(
                f"mean {self.mean} and std {self.std} must be one or three numbers each, "
                "and std positive"
            )

    @property
    def shorter(self) -> int:
        """The image's short side before it is cropped."""
        return math.floor(self.size / self.crop_share)

    def crop(self, image: Image) -> NDArray[np.uint8]:
        """The pixels (channels, size, size), rounded and placed as torchvision and timm do."""
        return as_pixels(as_input(self).frame(image)).copy()

    def normalize(self, pixels: Tensor) -> Tensor:
        """The network's input, from values of 0 to 255 in (..., channels, height, width)."""
        return as_input(self).numbers(pixels)


def as_input(published: Preprocessing, crop: str = "centre") -> ImageInput:
    """With the `crop` "whole", all of an image is stretched to the square."""
    return ImageInput(
        (published.size, published.size),
        published.shorter if crop == "centre" else None,
        crop,
        published.interpolation,
        detail=2 * published.size,  # with less, the result would be blurred
        colour="grey" if len(published.mean) == 1 else "rgb",
        mean=published.mean,
        std=published.std,
    )


def _initialize(layer: nn.Linear | nn.Conv2d, is_head: bool) -> None:
    """He's scale keeps the signal's size through a ReLU. The head's is PyTorch's, and smaller."""
    nn.init.kaiming_uniform_(layer.weight, a=5**0.5 if is_head else 0)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
