"""Arrays of pixels as Sampan holds them: uint8, with channels before height and width."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from sampan.ir.node import Array

if TYPE_CHECKING:
    from PIL.Image import Image

Views: TypeAlias = "Image | Array | list[Image]"

_CHANNELS = (1, 3)
_FAINT = 32  # of 255 levels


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
