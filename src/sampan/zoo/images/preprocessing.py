"""How an image must be prepared for a published network."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import tensor
from sampan.data.images.pixels import as_pixels
from sampan.data.images.transforms import INTERPOLATIONS, CentreCrop

if TYPE_CHECKING:
    from PIL.Image import Image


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
        image = image.convert("L" if len(self.mean) == 1 else "RGB")
        return as_pixels(CentreCrop(self.size, self.shorter, self.interpolation)(image)).copy()

    def normalize(self, pixels: Tensor) -> Tensor:
        """The network's input, from values of 0 to 255 in (..., channels, height, width)."""
        mean, std = (
            tensor(x, device=pixels.device).float()[:, None, None] for x in (self.mean, self.std)
        )
        return (pixels.float() / 255 - mean) / std
