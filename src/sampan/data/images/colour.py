"""What an image's samples mean: where black and white lie, and in which colour space."""

from __future__ import annotations

import functools
import io
from itertools import product
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from sampan.ir.node import Array

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageCms import ImageCmsTransform

# A colour space is converted if it moves a muted colour by more than so many of 255 levels. That
# leaves those of cameras as torchvision reads them, and as published networks learnt them.
_MOST_SHIFT = 32
_MUTED = (112, 144)
_DISPLAY_GAMMA = 2.2


class UnusableError(Exception):
    """What is wrong with an image, as the rest of a sentence that starts with its name."""


def in_eight_bits(samples: Array, white: float, black: float = 0) -> Array:
    """Scaled, where Pillow's own conversion would clip."""
    levels: NDArray[np.floating] = samples.astype(np.float32 if black == 0 else np.float64)
    levels -= black
    levels *= 255 / (white - black)
    np.rint(levels, out=levels)
    if not (levels.min() >= 0 and levels.max() <= 255):  # NaN fails both
        raise UnusableError(
            f"{values_in(samples)}, where black is {black:.10g} and white is {white:.10g}; "
            "scale it to that range, or save it with 8 bits"
        )
    return levels.astype(np.uint8)


def require_visible(samples: Array, white: int) -> None:
    """Shallow values in deep integers would be lost, and their own range is not recorded."""
    if white >= 65535 and 0 < samples.max() <= white >> 8:
        raise UnusableError(
            f"{values_in(samples)}, where black is 0 and white is {white}, so all of it would be "
            "black; scale it to that range, or save it with 8 bits"
        )


def values_in(samples: Array) -> str:
    return f"holds values from {samples.min():.10g} to {samples.max():.10g}"


def in_srgb(image: Image, profile: object, gamma: object) -> Image:
    """Of an image without alpha, by its ICC profile, or else by a PNG file's gamma."""
    if isinstance(profile, bytes):
        transform = _transform_from(profile, image.mode)
        return transform.apply(image) if transform else image
    if isinstance(gamma, float) and gamma > 0:
        table = np.rint(255 * np.linspace(0, 1, 256) ** (1 / (gamma * _DISPLAY_GAMMA)))
        if np.abs(table.take(_MUTED) - _MUTED).max() > _MOST_SHIFT:
            return image.point(table.astype(int).tolist() * len(image.getbands()))
    return image


@functools.lru_cache(8)
def _transform_from(profile: bytes, mode: str) -> ImageCmsTransform | None:
    """None if the profile changes little, is damaged, or is for other channels."""
    from PIL import Image, ImageCms

    try:
        srgb = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    muted = np.array(list(product(_MUTED, repeat=Image.getmodebands(mode))), np.uint8)
    probe = Image.frombytes(mode, (len(muted), 1), muted.tobytes())
    shifts = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(shifts).max() > _MOST_SHIFT else None
