"""How an image must be prepared for a published network."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from sampan.core.creation import tensor
from sampan.core.tensor import Tensor

if TYPE_CHECKING:
    from PIL.Image import Image

_INTERPOLATIONS = ("nearest", "box", "bilinear", "hamming", "bicubic", "lanczos")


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
        if self.interpolation not in _INTERPOLATIONS:
            raise ValueError(
                f"the interpolation {self.interpolation!r} is none of {', '.join(_INTERPOLATIONS)}"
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
        from PIL.Image import Resampling

        image = image.convert("L" if len(self.mean) == 1 else "RGB")
        short = min(image.size)
        # Enlarging the whole of a very thin image could take gigabytes.
        image = _centre(image, *(min(side, 16 * short) for side in image.size))
        width, height = (self.shorter * side // short for side in image.size)
        image = image.resize((width, height), Resampling[self.interpolation.upper()])
        pixels = np.atleast_3d(np.asarray(_centre(image, self.size, self.size), np.uint8))
        return pixels.transpose(2, 0, 1).copy()

    def normalize(self, pixels: Tensor) -> Tensor:
        """The network's input, from values of 0 to 255 in (..., channels, height, width)."""
        mean, std = (tensor(x, device=pixels.device)[:, None, None] for x in (self.mean, self.std))
        return (pixels.float() / 255 - mean) / std


def _centre(image: Image, width: int, height: int) -> Image:
    left, top = round((image.width - width) / 2), round((image.height - height) / 2)
    return image.crop((left, top, left + width, top + height))
