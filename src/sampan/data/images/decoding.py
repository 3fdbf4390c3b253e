"""An image file's bytes as upright 8-bit pixels."""

from __future__ import annotations

import io
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING, TypeAlias

import numpy as np

from sampan.extras import install_advice

if TYPE_CHECKING:
    from PIL.Image import Image

Source: TypeAlias = str | os.PathLike[str] | bytes | IO[bytes]

# Pillow holds four bytes a colour pixel, so decoding one image takes at most about a gigabyte.
MAX_PIXELS = 80_000_000
# Left to itself Pillow also opens dozens of seldom audited formats, and runs Ghostscript for EPS.
_FORMATS = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif"),
    "PNG": (".png",),
    "GIF": (".gif",),
    "BMP": (".bmp",),
    "PPM": (".ppm", ".pgm", ".pbm", ".pnm"),
    "TIFF": (".tif", ".tiff"),
    "WEBP": (".webp",),
    "AVIF": (".avif",),
}
EXTENSIONS = frozenset({".heic", ".heif", ".hif"}.union(*_FORMATS.values()))
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_TOO_LARGE = f"the limit is {MAX_PIXELS:,} pixels, so save a smaller copy"


class _UnusableError(Exception):
    """What is wrong with an image, as the rest of a sentence that starts with its name."""


def read_image(
    source: Source, *, grey: bool = False, shorter: int | None = None, name: str | None = None
) -> Image:
    """The image at a path, in bytes or in an open file: upright, and 8-bit RGB or grey.

    What is transparent becomes white, and an animation gives its first frame. With `shorter`, a
    JPEG or HEIC file may be decoded at a reduced scale whose short side is at least that long.
    A file that is missing, damaged, too large or not an image is a ValueError that calls it
    `name`, which is its path by default. Threads may call this at the same time.
    """
    if shorter is not None and shorter < 1:
        raise ValueError(f"read_image: shorter must be 1 pixel or more, not {shorter}")
    name = name or _name_of(source)
    try:
        file = _as_file(source)
    except OSError as error:
        raise ValueError(f"{name} cannot be read: {error.strerror or error}") from None
    with _blamed_on(name), file:
        return _decode(file, "L" if grey else "RGB", shorter)


def count_pixels(content: bytes, name: str) -> int:
    """By the header alone. One that Pillow will not even open counts as Pillow's own limit."""
    from PIL import Image

    with _blamed_on(name):
        try:
            with _read_header(io.BytesIO(content)) as image:
                return image.width * image.height
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            return Image.MAX_IMAGE_PIXELS or MAX_PIXELS


@contextmanager
def _blamed_on(name: str) -> Iterator[None]:
    from PIL.Image import DecompressionBombError, DecompressionBombWarning

    try:
        yield
    except _UnusableError as error:
        raise ValueError(f"{name} {error}") from None
    except (DecompressionBombError, DecompressionBombWarning):
        raise ValueError(f"{name} is too large; {_TOO_LARGE}") from None
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # the decoders' errors have no narrower base in common
        reason = " ".join(str(error).split())
        raise ValueError(f"{name} is damaged or cut short ({reason})") from None


def _name_of(source: Source) -> str:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    name = getattr(source, "name", None)
    return name if isinstance(name, str) else "the image"


def _as_file(source: Source) -> IO[bytes]:
    """A file of our own, which can seek and may be closed."""
    if isinstance(source, str | os.PathLike):
        return open(source, "rb")
    return io.BytesIO(source if isinstance(source, bytes) else source.read())


def _decode(file: IO[bytes], mode: str, shorter: int | None) -> Image:
    image = _read_header(file)
    if image.width * image.height > MAX_PIXELS:
        raise _UnusableError(f"is too large at {image.width} x {image.height}; {_TOO_LARGE}")
    if shorter is not None:
        image.draft(None, (shorter, shorter))
    image.load()
    orientation = _orientation_of(image)
    if image.mode == "F" or image.mode.startswith("I"):
        image = _in_eight_bits(image)
    if image.has_transparency_data:
        image = _on_white(image)
    image = _upright(image.convert(mode), orientation)
    image.info = {}  # its orientation, transparency and profile would now mislead
    return image


def _read_header(file: IO[bytes]) -> Image:
    """The image with its size known and its pixels not yet decoded."""
    from PIL import Image, UnidentifiedImageError

    try:
        return Image.open(file, formats=tuple(_FORMATS))
    except UnidentifiedImageError:
        file.seek(0)
        start = file.read(12)
    if not start:
        raise _UnusableError("is empty")
    if start[4:8] == b"ftyp" and start[8:] in _HEIF_BRANDS:
        file.seek(0)
        return _read_heif_header(file)
    raise _UnusableError(f"is not a readable {', '.join(_FORMATS)} or HEIC image")


def _read_heif_header(file: IO[bytes]) -> Image:
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        raise ImportError(f"HEIC images need pillow-heif; {install_advice('heic')}") from None
    # Registering the plugin instead would change Pillow for the whole of the caller's program.
    image: Image = HeifImageFile(file)
    return image


def _orientation_of(image: Image) -> object:
    from PIL.ExifTags import Base

    try:
        return image.getexif().get(Base.Orientation)
    except (SyntaxError, ValueError, struct.error):  # damaged notes do not spoil the pixels
        return None


def _upright(image: Image, orientation: object) -> Image:
    """`ImageOps.exif_transpose` also rewrites the EXIF data, which fails on some cameras' tags."""
    from PIL.Image import Transpose

    turns: dict[object, Transpose] = {
        2: Transpose.FLIP_LEFT_RIGHT,
        3: Transpose.ROTATE_180,
        4: Transpose.FLIP_TOP_BOTTOM,
        5: Transpose.TRANSPOSE,
        6: Transpose.ROTATE_270,
        7: Transpose.TRANSVERSE,
        8: Transpose.ROTATE_90,
    }
    return image.transpose(turns[orientation]) if orientation in turns else image


def _in_eight_bits(image: Image) -> Image:
    """Scale 16-bit or floating-point grey, which Pillow's own conversion would clip."""
    from PIL.Image import fromarray

    values = np.asarray(image)
    white = 1 if image.mode == "F" else 65535
    levels = np.rint(values.astype(np.float32) * (255 / white))
    if not (levels.min() >= 0 and levels.max() <= 255):  # NaN fails both
        raise _UnusableError(
            f"holds values from {values.min():g} to {values.max():g}, where black is 0 and white "
            f"is {white}; scale it to that range, or save it with 8 bits"
        )
    if "transparency" in image.info:
        levels[values == image.info["transparency"]] = 255
    return fromarray(levels.astype(np.uint8))


def _on_white(image: Image) -> Image:
    from PIL.Image import alpha_composite, new

    return alpha_composite(new("RGBA", image.size, "white"), image.convert("RGBA"))
