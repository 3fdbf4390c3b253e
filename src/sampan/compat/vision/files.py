"""`torchvision.io` and `torchvision.utils` for images, and the download of data and weights."""

from __future__ import annotations

import enum
import hashlib
import io
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from sampan.compat.vision.functional import copied, pil_to_tensor, to_pil_image, values_of
from sampan.core.tensor import Tensor
from sampan.ir.node import Array

__all__ = [
    *("ImageReadMode", "decode_image", "make_grid", "read_file", "read_image", "save_image"),
    *("write_jpeg", "write_png"),
]

_PATIENCE = 60  # seconds for which a server may say nothing


class ImageReadMode(enum.Enum):
    UNCHANGED = 0
    GRAY = 1
    GRAY_ALPHA = 2
    RGB = 3
    RGB_ALPHA = 4
    RGBA = 4


def read_file(path: str | Path) -> Tensor:
    return copied(np.fromfile(path, np.uint8))


def decode_image(
    input: Tensor | str | Path,
    mode: ImageReadMode | str = ImageReadMode.UNCHANGED,
    apply_exif_orientation: bool = False,
) -> Tensor:
    """The uint8 pixels (channels, height, width) of a JPEG, PNG or WebP file, or of its bytes."""
    content = values_of(input).tobytes() if isinstance(input, Tensor) else Path(input).read_bytes()
    mode = ImageReadMode[mode.upper()] if isinstance(mode, str) else mode
    image: Image.Image = Image.open(io.BytesIO(content), formats=["JPEG", "PNG", "WEBP"])
    if image.format == "PNG" and content[24] == 16:  # the header's bit depth
        raise ValueError("decode_image: Sampan's does not read PNG files of 16 bits")
    if mode is ImageReadMode.GRAY:
        image.draft("L", None)  # a JPEG file's own brightness, not that of its clipped colours
    if apply_exif_orientation:
        image = ImageOps.exif_transpose(image)
    stored = "L" if image.mode == "1" else image.mode
    return pil_to_tensor(image.convert([stored, "L", "LA", "RGB", "RGBA"][mode.value]))


def read_image(
    path: str | Path,
    mode: ImageReadMode | str = ImageReadMode.UNCHANGED,
    apply_exif_orientation: bool = False,
) -> Tensor:
    return decode_image(path, mode, apply_exif_orientation)


def write_png(input: Tensor, filename: str | Path, compression_level: int = 6) -> None:
    to_pil_image(input).save(filename, "PNG", compress_level=compression_level)


def write_jpeg(input: Tensor, filename: str | Path, quality: int = 75) -> None:
    to_pil_image(input).save(filename, "JPEG", quality=quality)


def make_grid(
    tensor: Tensor | Sequence[Tensor],
    nrow: int = 8,
    padding: int = 2,
    normalize: bool = False,
    value_range: tuple[float, float] | None = None,
    scale_each: bool = False,
    pad_value: float = 0.0,
) -> Tensor:
    """One picture of a batch, with `nrow` images in each row."""
    is_list = not isinstance(tensor, Tensor)
    images = np.stack([values_of(x) for x in tensor]) if is_list else values_of(tensor)
    if not 2 <= images.ndim <= 4:
        raise ValueError(f"make_grid: {images.shape} is not (batch, channels, height, width)")
    images = images[(None,) * (4 - images.ndim)]
    if images.shape[1] == 1:
        images = images.repeat(3, 1)
    if normalize:
        axes = (1, 2, 3) if scale_each else None
        extremes = images.min(axes, keepdims=True), images.max(axes, keepdims=True)
        low, high = value_range or extremes
        scaled = (images.clip(low, high) - low) / np.maximum(high - low, 1e-5)
        images = scaled.astype(images.dtype)
    grid = images[0] if len(images) == 1 else _tiled(images, nrow, padding, pad_value)
    return copied(grid).to(tensor.device if isinstance(tensor, Tensor) else tensor[0].device)


def _tiled(images: Array, columns: int, gap: int, background: float) -> Array:
    count, channels, height, width = images.shape
    columns, down, across = min(columns, count), height + gap, width + gap
    shape = channels, -(-count // columns) * down + gap, columns * across + gap
    grid = np.full(shape, background, images.dtype)
    for index, image in enumerate(images):
        top, left = index // columns * down + gap, index % columns * across + gap
        grid[:, top : top + height, left : left + width] = image
    return grid


def save_image(
    tensor: Tensor | Sequence[Tensor], fp: Any, format: str | None = None, **kwargs: Any
) -> None:
    levels = (values_of(make_grid(tensor, **kwargs)) * 255 + 0.5).clip(0, 255).astype(np.uint8)
    Image.fromarray(levels.transpose(1, 2, 0)).save(fp, format)


def download(url: str, path: Path, algorithm: str, digest: str, progress: bool = True) -> None:
    """`path` appears only once it is whole, and its checksum begins with `digest`."""
    from urllib.request import urlopen

    import rich.console
    import rich.progress

    path.parent.mkdir(parents=True, exist_ok=True)
    if progress:
        print(f"Downloading {url} to {path}", file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        partial = Path(folder, path.name)
        try:
            with urlopen(url, timeout=_PATIENCE) as response, partial.open("wb") as file:
                size = int(response.headers.get("Content-Length", 0))
                shown: Any = {"console": rich.console.Console(stderr=True), "transient": True}
                is_hidden = not (progress and size and sys.stderr.isatty())
                with rich.progress.wrap_file(response, size, disable=is_hidden, **shown) as source:
                    shutil.copyfileobj(source, file)
        except OSError as error:
            raise OSError(f"cannot download {url}: {error}; put a copy at {path}") from None
        with partial.open("rb") as file:
            found = hashlib.file_digest(file, algorithm).hexdigest()
        if not found.startswith(digest):
            raise OSError(f"{url} came damaged: its {algorithm} is {found}, not {digest}")
        os.replace(partial, path)
