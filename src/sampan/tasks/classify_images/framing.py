"""From an image of any size to the square of pixels that a network reads."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from sampan.data import Images, RandomResizedCrop, ShiftCrop, TenCrop
from sampan.data.images.pixels import as_image, as_pixels
from sampan.data.images.transforms import Transform
from sampan.ir.node import Array
from sampan.zoo import Preprocessing

if TYPE_CHECKING:
    from PIL.Image import Image

_MOST_BYTES_HELD = 2 << 30


@dataclass(frozen=True)
class Framing:
    """Either the `whole` image, stretched to a square, or the centre that `preprocessing` says."""

    preprocessing: Preprocessing
    whole: bool

    @property
    def channels(self) -> int:
        return len(self.preprocessing.mean)

    @property
    def detail(self) -> int:
        """The short side that is worth decoding. With less, the result would be blurred."""
        return 2 * self.preprocessing.size

    def __call__(self, image: Image, rng: np.random.Generator | None = None) -> Image:
        from PIL.Image import Resampling

        image, rule = self._coloured(image), self.preprocessing
        if self.whole:
            return image.resize((rule.size, rule.size), Resampling[rule.interpolation.upper()])
        return as_image(rule.crop(image))

    def views(self, image: Image, count: int) -> Array:
        """(count, channels, size, size): the one frame; five crops; or those and their mirrors."""
        from PIL.ImageOps import expand

        if count == 1:
            return as_pixels([self(image)])
        rule, shorter = self.preprocessing, self.preprocessing.shorter
        if self.whole:  # its corners are shifted copies, like those that training saw
            image = expand(self(image), max(rule.size // 16, 1))
            shorter = image.width
        crops = TenCrop(rule.size, shorter, rule.interpolation)(self._coloured(image))
        return as_pixels(crops[:count])

    def for_epochs(self, images: Images, vary: Transform | None) -> tuple[Images, Transform | None]:
        """Images that are quick to read again, and the transform that frames and varies them."""
        size = self.preprocessing.size
        images = replace(images, channels=self.channels)
        if self.whole and len(images) * self.channels * size**2 <= _MOST_BYTES_HELD:
            resize = None if images.size == (size, size) else self
            return images.reduced(self.detail, cache=False).in_memory(resize), vary
        images = images.reduced(max(3 * size // 2, self.preprocessing.shorter))
        if self.whole and vary:
            return images, lambda image, rng: vary(self(image), rng)
        return images, vary or self

    def augmentation(self, flip: bool, shift: int, least_area: float) -> Transform:
        if self.whole:
            return ShiftCrop(shift, flip)
        rule = self.preprocessing
        return RandomResizedCrop(
            rule.size, (least_area, 1), flip=flip, interpolation=rule.interpolation
        )

    def _coloured(self, image: Image) -> Image:
        return image.convert("L" if self.channels == 1 else "RGB")
