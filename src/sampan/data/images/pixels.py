"""Pixels as Sampan holds them: 8 bits of sRGB, with channels before height and width."""

from __future__ import annotations

import functools
import io
import math
from itertools import product
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sampan.ir.node import Array

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageCms import ImageCmsTransform


Views: TypeAlias = "Image | Array | list[Image]"

_CHANNELS = (1, 3)
_FAINT = 32  # of 255 levels

# A colour space is converted if it moves a muted colour by more than so many of 255 levels. That
# leaves those of cameras as torchvision reads them, and as published networks learnt them.
_MOST_SHIFT = 32
_MUTED = (112, 144)
_DISPLAY_GAMMA = 2.2


def as_image(pixels: Array) -> Image:
    from PIL.Image import fromarray

    return fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))


def as_pixels(views: Views) -> Array:
    """An image as (channels, height, width), and a list of them as (views, ...)."""
    if isinstance(views, list | tuple):
        return np.stack([as_pixels(view) for view in views])
    pixels = np.asarray(views)
    if pixels.dtype != np.uint8 or pixels.ndim not in (2, 3):
        raise ValueError(
            "a transform must return an 8-bit image, a uint8 array (height, width, channels) or a "
            f"list of them, not {pixels.dtype} {pixels.shape}; normalise in the training step"
        )
    return np.atleast_3d(pixels).transpose(2, 0, 1)


def standardised(images: Array, source: str) -> Array:
    """Images in any usual layout and number type as uint8 (count, channels, height, width)."""
    if not images.size:
        raise ValueError(f"{source} holds no images: its shape is {images.shape}")
    return np.ascontiguousarray(_as_bytes(_channels_first(images, source), source))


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


def _channels_first(images: Array, source: str) -> Array:
    shape = images.shape
    if len(shape) == 2 and (side := math.isqrt(shape[1])) ** 2 == shape[1]:
        return images.reshape(-1, 1, side, side)
    if len(shape) == 3 and shape[2] == 3:
        raise ValueError(
            f"{source}: the shape {shape} may be one colour image or {shape[0]} grey ones; "
            "give it four axes"
        )
    if len(shape) == 3:
        return images[:, None]
    if len(shape) == 4 and shape[1] in _CHANNELS and shape[3] in _CHANNELS:
        raise ValueError(f"{source}: in the shape {shape}, axis 1 or axis 3 may be the channels")
    if len(shape) == 4 and shape[1] in _CHANNELS:
        return images
    if len(shape) == 4 and shape[3] in _CHANNELS:
        return images.transpose(0, 3, 1, 2)
    raise ValueError(
        f"{source}: expected (count, height, width), with 1 or 3 channels before the height or "
        f"after the width if any, but the shape is {shape}"
    )


def _as_bytes(images: Array, source: str) -> Array:
    if images.dtype == np.uint8:
        return images
    if images.dtype.kind not in "biuf":
        raise ValueError(f"{source}: pixels must be numbers, not {images.dtype}")
    least, most = images.min(), images.max()
    if not 0 <= least <= most <= 255:
        raise ValueError(
            f"{source}: pixels must lie from 0 to 255, or as floats from 0 to 1, but these run "
            f"from {least:g} to {most:g}; save them as they were before normalising"
        )
    if 1 < most < _FAINT and (images % 1).any():  # as resizing leaves them, just beyond white
        raise ValueError(
            f"{source}: these pixels run from {least:g} to {most:g}, so white may be 1 or 255; "
            "clip or scale them to the range from 0 to 1"
        )
    if images.dtype.kind in "bf":
        images = np.rint(images * np.float32(255 if most <= 1 else 1))
    return images.astype(np.uint8)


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
