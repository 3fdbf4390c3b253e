"""The sizes of `ImageTool`'s patches, and where in an image they lie."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image

Size: TypeAlias = tuple[int, int]  # width, height
Box: TypeAlias = tuple[int, int, int, int]  # left, top, right, bottom


def size_of(patch: int | Size) -> Size:
    sides = tuple(patch) if isinstance(patch, Iterable) else (patch, patch)
    if len(sides) != 2 or not all(isinstance(x, int | np.integer) and x > 0 for x in sides):
        raise ValueError(
            f"ImageTool: patch must be a side or (width, height), in whole pixels, not {patch}"
        )
    return sides[0], sides[1]


def square_of(patch: int | Size) -> Size:
    width, height = size_of(patch)
    if width != height:
        raise ValueError(f"ImageTool: crop3 and crop8 need a square patch, not {width} x {height}")
    return width, height


def room_around(size: Size, image: Image, padding: int = 0) -> Size:
    across, down = (x + 2 * padding - part for x, part in zip(image.size, size, strict=True))
    if across < 0 or down < 0:
        raise ValueError(
            f"ImageTool: a {size[0]} x {size[1]} patch does not fit in a {image.width} x "
            f"{image.height} image; resize the image first"
        )
    return across, down


def box_at(left: int, top: int, size: Size) -> Box:
    return left, top, left + size[0], top + size[1]


def corners_and_centre(image: Image, size: Size) -> list[Box]:
    across, down = room_around(size, image)
    corners = [box_at(left, top, size) for left in (0, across) for top in (0, down)]
    return [*corners, box_at(across // 2, down // 2, size)]


def largest_squares(image: Image) -> list[Box]:
    size = min(image.size), min(image.size)
    across, down = room_around(size, image)  # one of them is zero
    return [box_at(across * halves // 2, down * halves // 2, size) for halves in range(3)]
