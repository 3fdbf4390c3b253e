"""A picture of what each hidden unit responds to."""

from __future__ import annotations

import io
import math
from pathlib import Path

import numpy as np

from sampan.data.images.pixels import as_image
from sampan.formats.outputs import write_atomically
from sampan.ir.node import Array


def draw_filters(filters: Array, path: Path) -> None:
    """A PNG with a tile for each of `filters` (count, channels, height, width), row by row.

    Zero is mid-grey, and each tile is scaled so that its strongest weight is black or white.
    """
    count, channels, height, width = filters.shape
    peaks = np.abs(filters).max(axis=(1, 2, 3), keepdims=True)
    tiles = np.rint(127.5 + 127.5 * filters / np.where(peaks > 0, peaks, 1))
    columns = math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    sheet = np.zeros((channels, rows * (height + 1) + 1, columns * (width + 1) + 1), np.uint8)
    for number, tile in enumerate(tiles):
        row, column = divmod(number, columns)
        top, left = 1 + row * (height + 1), 1 + column * (width + 1)
        sheet[:, top : top + height, left : left + width] = tile
    content = io.BytesIO()
    as_image(sheet).save(content, "PNG")
    write_atomically(path, content.getvalue())
