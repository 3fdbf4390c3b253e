"""Images as the squares that the network reads: varied to train, and cropped to answer."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from sampan.data import ImageLoader, Images, RandomResizedCrop, ShiftCrop, TenCrop
from sampan.data.images.image_input import ImageInput
from sampan.data.images.pixels import as_pixels
from sampan.data.images.transforms import Transform
from sampan.ir.node import Array
from sampan.tasks.classify_images.settings import MANY, Settings
from sampan.tasks.images import decoding, in_memory

if TYPE_CHECKING:
    from PIL.Image import Image


def loader(images: Images, rule: ImageInput, settings: Settings, is_training: bool) -> ImageLoader:
    with decoding():
        vary = _augmentation(rule, settings) if is_training else None
        images, transform = _for_epochs(images, rule, vary)
        if images.size is None and len(images) < MANY:  # fail now, not an epoch in
            for position in range(len(images)):
                images.image(position)
    size = min(settings.batch_size or 1, len(images))
    if is_training:
        return _FullBatches(images, transform, size, settings.seed)
    return ImageLoader(images, transform, size)


def views_of(image: Image, rule: ImageInput, count: int) -> Array:
    """(count, channels, size, size): the one frame; five crops; or those and their mirrors."""
    from PIL.ImageOps import expand

    if count == 1:
        return as_pixels([rule.frame(image)])
    image, side = rule.uncut(image), _side(rule)
    if rule.crop == "whole":  # its corners are shifted copies, like those that training saw
        image = expand(image, max(side // 16, 1))
    return as_pixels(TenCrop(side, min(image.size))(image)[:count])


class _FullBatches(ImageLoader):
    """Leaves out the few images, others in each epoch, that would make a short last batch.

    The step is then compiled for one shape, and batch norm never learns from an image or two.
    """

    def __init__(self, images: Images, transform: Transform | None, size: int, seed: int) -> None:
        super().__init__(images, transform, size, shuffle=True, seed=seed)
        self._full = len(images) // size

    def _planned(self, wanted: str) -> list[list[int]]:
        return super()._planned(wanted)[: self._full]


def _augmentation(rule: ImageInput, settings: Settings) -> Transform:
    flip = bool(settings.flip)
    if rule.crop == "whole":
        return ShiftCrop(settings.shift or 0, flip)
    areas = settings.least_area or 1, 1
    return RandomResizedCrop(_side(rule), areas, flip=flip, interpolation=rule.interpolation)


def _for_epochs(
    images: Images, rule: ImageInput, vary: Transform | None
) -> tuple[Images, Transform | None]:
    """Images that are quick to read again, and the transform that frames and varies them."""
    is_whole = rule.crop == "whole"
    if is_whole and (held := in_memory(images, rule)):
        return held, vary
    detail = max(3 * _side(rule) // 2, rule.resize or 0)
    images = dataclasses.replace(rule, detail=detail).decodable(images, cache=True)
    if is_whole and vary:
        return images, lambda image, rng: vary(rule.frame(image), rng)
    return images, vary or rule.frame


def _side(rule: ImageInput) -> int:
    assert rule.size is not None
    return rule.size[0]
