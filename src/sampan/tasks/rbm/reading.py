"""Images of any size, as batches of the one shape that a machine sees."""

from __future__ import annotations

import math
from collections.abc import Generator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sampan.data import ImageLoader, Images
from sampan.tasks.rbm.settings import Settings

if TYPE_CHECKING:
    from PIL.Image import Image

_LONGEST_OWN_SIDE = 64
_REDUCED_SIDE = 32
_MOST_BYTES_HELD = 2**30


class Shape(NamedTuple):
    channels: int
    height: int
    width: int

    @staticmethod
    def suiting(images: Images, size: int | None) -> Shape:
        """A square of `size`; or that of the first image, unless it is large."""
        if size is None and max(own := images.image(0).size) <= _LONGEST_OWN_SIDE:
            return Shape(images.channels, own[1], own[0])
        return Shape(images.channels, size or _REDUCED_SIDE, size or _REDUCED_SIDE)

    def fit(self, image: Image, rng: np.random.Generator | None = None) -> Image:
        """The largest central part that has this aspect, at this size."""
        from PIL.Image import Resampling
        from PIL.ImageOps import fit

        return fit(image, (self.width, self.height), Resampling.BILINEAR)


class Batches(ImageLoader):
    """Of `(pixels, pixels)`, since an image is its own target."""

    def __init__(
        self, images: Images, shape: Shape, settings: Settings, shuffle: bool = False
    ) -> None:
        transform = None if images.size == (shape.width, shape.height) else shape.fit
        images = replace(images, channels=shape.channels)
        images = images.reduced(max(shape.width, shape.height), cache=False)
        if len(images) * math.prod(shape) <= _MOST_BYTES_HELD:
            images, transform = images.in_memory(transform), None
        super().__init__(
            images, transform, settings.batch_size, shuffle=shuffle, seed=settings.seed
        )

    def iter_from(self, start: int) -> Generator[tuple[Any, ...], None, None]:
        return ((pixels, pixels) for pixels, *_ in super().iter_from(start))
