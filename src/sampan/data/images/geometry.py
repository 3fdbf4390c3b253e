"""Cropping, resizing and mirroring one image."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image

Bounds: TypeAlias = tuple[float, float]

SCALE, RATIO = (0.08, 1.0), (3 / 4, 4 / 3)  # of the random parts that Inception was trained on
_TRIES = 10
MAX_ASPECT = 16  # of what is enlarged; the whole of a strip of 1x20,000 would take gigabytes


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
    short = min(image.size)
    if short < shorter:
        image = centre(image, *(min(side, MAX_ASPECT * short) for side in image.size))
    width, height = (shorter * side // short for side in image.size)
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
