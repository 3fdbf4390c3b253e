"""Cropping, resizing and mirroring, and the usual transforms for `ImageLoader` made of those.

A transform is any `transform(image, rng)` that returns an image, or a list of views of it. One that
has a method `whole_batch(pixels, draws)` is called that way for images that are held in an array.
Its `pixels` are uint8 (batch, channels, height, width), and `draws` are (batch, 4) in [0, 1).
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from sampan.data.images.pixels import Views, as_image, as_pixels
from sampan.ir.node import Array

if TYPE_CHECKING:
    from PIL.Image import Image


Transform: TypeAlias = "Callable[[Image, np.random.Generator], Views]"
Bounds: TypeAlias = tuple[float, float]

DRAWS = 4
INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos", "box", "hamming")


SCALE, RATIO = (0.08, 1.0), (3 / 4, 4 / 3)  # of the random parts that Inception was trained on
_TRIES = 10
MAX_ASPECT = 16  # of what is enlarged; the whole of a strip of 1x20,000 would take gigabytes


@dataclass(frozen=True)
class ShiftCrop:
    """For training on small images of one size: pad with black, crop at random, perhaps mirror.

    `ShiftCrop(4)` is the usual augmentation of CIFAR; for digits, `ShiftCrop(2, flip=False)`.
    """

    padding: int = 4
    flip: bool = True

    def __post_init__(self) -> None:
        if self.padding < 0:
            raise ValueError(f"ShiftCrop: padding must be 0 or more, not {self.padding}")

    def __call__(self, image: Image, rng: np.random.Generator) -> Image:
        return as_image(self.whole_batch(as_pixels(image)[None], rng.random((1, DRAWS)))[0])

    def whole_batch(self, pixels: Array, draws: Array) -> Array:
        """Augment (batch, channels, height, width) at once, by (batch, 4) draws from [0, 1)."""
        (count, channels, height, width), edge = pixels.shape, self.padding
        padded = np.zeros((count, channels, height + 2 * edge, width + 2 * edge), np.uint8)
        padded[:, :, edge : edge + height, edge : edge + width] = pixels
        tops, lefts = (draws[:, :2] * (2 * edge + 1)).astype(np.intp).T
        # (batch, channels, top, left, height, width)
        windows = sliding_window_view(padded, (height, width), axis=(2, 3))
        crops: Array = windows[np.arange(count), :, tops, lefts]
        if self.flip:
            flipped = draws[:, 2] < 0.5
            crops[flipped] = crops[flipped, :, :, ::-1]
        return crops


@dataclass(frozen=True)
class RandomResizedCrop:
    """For training on photographs: a random part, resized to a square and perhaps mirrored.

    The part has a share `scale` of the area, and a `ratio` of width to height. The defaults are
    ImageNet's; fine-tuning on few images wants larger parts, such as `scale=(0.5, 1)`.
    """

    size: int
    scale: Bounds = SCALE
    ratio: Bounds = RATIO
    flip: bool = True
    interpolation: str = "bilinear"

    def __post_init__(self) -> None:
        _check(self, self.size, self.interpolation)
        for name, (least, most) in [("scale", self.scale), ("ratio", self.ratio)]:
            if not 0 < least <= most:
                raise ValueError(
                    f"RandomResizedCrop: {name} must be (least, most) above 0, not {(least, most)}"
                )

    def __call__(self, image: Image, rng: np.random.Generator) -> Image:
        part = random_part(image, rng, self.scale, self.ratio) or self._largest_part(image)
        part = resized(part, (self.size, self.size), self.interpolation)
        return mirrored(part) if self.flip and rng.random() < 0.5 else part

    def _largest_part(self, image: Image) -> Image:
        width = max(min(image.width, round(image.height * self.ratio[1])), 1)
        height = max(min(image.height, round(image.width / self.ratio[0])), 1)
        return cropped(
            image, (image.width - width) // 2, (image.height - height) // 2, width, height
        )


@dataclass(frozen=True)
class CentreCrop:
    """For evaluation: resize the short side to `shorter`, by default `size`, and take the centre.

    The pixels are those of torchvision's `Resize(shorter)` and `CenterCrop(size)`. It draws
    nothing, so `CentreCrop(224, 256)(image)` also prepares a single image.
    """

    size: int
    shorter: int | None = None
    interpolation: str = "bilinear"

    def __post_init__(self) -> None:
        _check(self, self.size, self.interpolation, self.shorter)

    def __call__(self, image: Image, rng: np.random.Generator | None = None) -> Image:
        image = fitted(image, self.shorter or self.size, self.interpolation)
        return centre(image, self.size, self.size)


@dataclass(frozen=True)
class TenCrop:
    """For averaging predictions: the four corners and the centre, then those of the mirror image.

    Resizing is as in `CentreCrop`. A batch is (batch, 10, channels, size, size), in the order of
    torchvision's `TenCrop`.
    """

    size: int
    shorter: int | None = None
    interpolation: str = "bilinear"

    def __post_init__(self) -> None:
        _check(self, self.size, self.interpolation, self.shorter)

    def __call__(self, image: Image, rng: np.random.Generator | None = None) -> list[Image]:
        image = fitted(image, self.shorter or self.size, self.interpolation)
        return [*self._five(image), *self._five(mirrored(image))]

    def _five(self, image: Image) -> list[Image]:
        side = self.size
        lefts, tops = (0, image.width - side), (0, image.height - side)
        corners = [cropped(image, left, top, side, side) for top in tops for left in lefts]
        return [*corners, centre(image, side, side)]


def random_part(
    image: Image, rng: np.random.Generator, scale: Bounds = SCALE, ratio: Bounds = RATIO
) -> Image | None:
    """With a share `scale` of the area and a `ratio` of width to height, if a few tries fit one."""
    for _ in range(_TRIES):
        area = image.width * image.height * rng.uniform(*scale)
        aspect = math.exp(rng.uniform(math.log(ratio[0]), math.log(ratio[1])))
        width, height = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < width <= image.width and 0 < height <= image.height:
            left = int(rng.integers(image.width - width + 1))
            top = int(rng.integers(image.height - height + 1))
            return cropped(image, left, top, width, height)
    return None


def shrunk(image: Image, shorter: int) -> Image:
    """With a short side of at most `shorter`."""
    return fitted(image, shorter, "bicubic") if min(image.size) > shorter else image


def fitted(image: Image, shorter: int, interpolation: str) -> Image:
    """With a short side of `shorter`."""
    return covering(image, (shorter, shorter), interpolation)


def covering(image: Image, size: tuple[int, int], interpolation: str) -> Image:
    """Resized, keeping its aspect, until it just covers the (width, height)."""
    width, height = size
    if image.width < width or image.height < height:
        image = centre(image, *(min(side, MAX_ASPECT * min(image.size)) for side in image.size))
    if image.width * height > width * image.height:
        width = height * image.width // image.height
    else:
        height = width * image.height // image.width
    return resized(image, (width, height), interpolation)


def resized(image: Image, size: tuple[int, int], interpolation: str = "bilinear") -> Image:
    from PIL.Image import Resampling

    return image.resize(size, Resampling[interpolation.upper()])


def mirrored(image: Image) -> Image:
    from PIL.Image import Transpose

    return image.transpose(Transpose.FLIP_LEFT_RIGHT)


def centre(image: Image, width: int, height: int) -> Image:
    left, top = round((image.width - width) / 2), round((image.height - height) / 2)
    return cropped(image, left, top, width, height)


def cropped(image: Image, left: int, top: int, width: int, height: int) -> Image:
    return image.crop((left, top, left + width, top + height))


def _check(transform: object, size: int, interpolation: str, shorter: int | None = None) -> None:
    name = type(transform).__name__
    if not isinstance(size, int | np.integer) or size < 1:
        raise ValueError(f"{name}: size must be a whole number from 1, not {size!r}")
    if shorter is not None and shorter < size:
        raise ValueError(f"{name}: a crop of {size} does not fit in a short side of {shorter}")
    if interpolation not in INTERPOLATIONS:
        raise ValueError(
            f"{name}: interpolation is one of {', '.join(INTERPOLATIONS)}, not {interpolation!r}"
        )
