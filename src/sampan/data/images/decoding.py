"""An image file's bytes as upright 8-bit pixels."""

from __future__ import annotations

import io
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, TYPE_CHECKING, Any, TypeAlias

import numpy as np

from sampan.data.images.pixels import UnusableError, in_eight_bits, in_srgb, require_visible
from sampan.extras import install_advice
from sampan.ir.node import Array

if TYPE_CHECKING:
    from PIL.Image import Image

    from sampan.data.images.tiff import Page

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
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_OTHER_STARTS = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF.{4}WEBP|BM.{4}\0{4}|P[56]\n", re.DOTALL
)
_HEADER_BYTES = 1 << 14
# How AVIF and HEIC files, and PNG files, name a transfer function. 16 is that of HDR, PQ.
_TRANSFERS = re.compile(rb"(?:colrnclx...|\0\0\0\x04cICP.)(.)|colr(?:prof|rICC)", re.DOTALL)
_TOO_LARGE = f"the limit is {MAX_PIXELS:,} pixels, so save a smaller copy"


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


def as_if_read(image: Image, name: str) -> Image:
    """A Pillow image as `read_image` would give it in RGB, had it been saved."""
    with _blamed_on(name):
        image.load()
        return _finished(_shallow(image), "RGB", _orientation_of(image))


def count_pixels(content: bytes, name: str) -> int:
    """By the header alone. One that Pillow will not even open counts as Pillow's own limit."""
    from PIL import Image

    with _blamed_on(name):
        try:
            return _pixels_in(_read_header(io.BytesIO(content)))
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            return Image.MAX_IMAGE_PIXELS or MAX_PIXELS


@contextmanager
def _blamed_on(name: str) -> Iterator[None]:
    from PIL.Image import DecompressionBombError, DecompressionBombWarning

    try:
        yield
    except UnusableError as error:
        raise ValueError(f"{name} {error}") from None
    except (DecompressionBombError, DecompressionBombWarning):
        raise ValueError(f"{name} is too large; {_TOO_LARGE}") from None
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # the decoders' errors have no narrower base in common
        reason = " ".join(str(error).split())
        raise ValueError(f"{name} is damaged or cut short ({reason})") from None


def begins_like_an_image(start: bytes) -> bool:
    """By a file's first 12 bytes, in one of the formats that are read."""
    is_heif = start[4:8] == b"ftyp" and start[8:12] in (*_HEIF_BRANDS, b"avif", b"avis")
    return is_heif or start.startswith(_TIFF_STARTS) or bool(_OTHER_STARTS.match(start))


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
    from PIL.Image import Image

    image = _read_header(file)
    if _pixels_in(image) > MAX_PIXELS:
        raise UnusableError(f"is too large at {image.width} x {image.height}; {_TOO_LARGE}")
    if not isinstance(image, Image):
        return _finished(image.decode(), mode, image.orientation)
    if image.format in ("PNG", "AVIF", "HEIF"):
        _refuse_high_dynamic_range(file)
    if shorter is not None:
        image.draft(None, (shorter, shorter))
    loaded = _LOADERS.get(image.format or "", _loaded)(image, file)
    return _finished(loaded, mode, _orientation_of(image))


def _pixels_in(image: Image | Page) -> int:
    return int(getattr(image, "pixels", image.width * image.height))


def _read_header(file: IO[bytes]) -> Image | Page:
    """The image with its size known and its pixels not yet decoded."""
    from PIL import Image, UnidentifiedImageError

    start = file.read(12)
    file.seek(0)
    if start.startswith(_TIFF_STARTS):
        from sampan.data.images.tiff import open_tiff

        return open_tiff(file)
    with suppress(UnidentifiedImageError):
        return Image.open(file, formats=[x for x in _FORMATS if x != "TIFF"])
    if not start:
        raise UnusableError("is empty")
    if start[4:8] == b"ftyp" and start[8:] in _HEIF_BRANDS:
        file.seek(0)
        return _read_heif_header(file)
    raise UnusableError(f"is not a readable {', '.join(_FORMATS)} or HEIC image")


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


def _refuse_high_dynamic_range(file: IO[bytes]) -> None:
    """Unless the file also holds a picture for ordinary screens, as those with a gain map do."""
    file.seek(0)
    if set(_TRANSFERS.findall(file.read(_HEADER_BYTES))) == {b"\x10"}:
        raise UnusableError("is in HDR (PQ), which has no fixed white; export it in sRGB")


def _loaded(image: Image, file: IO[bytes]) -> Image:
    image.load()
    return _shallow(image)


def _loaded_png(image: Any, file: IO[bytes]) -> Image:
    """Pillow rescales the samples, but not the transparent colour that they are compared with."""
    packing, key = image.tile[0].args, image.info.get("transparency")
    image.load()
    if key is not None and packing in ("L;2", "L;4"):
        white = 2 ** int(packing[2]) - 1
        image.info["transparency"] = (key & white) * (255 // white)
    if packing in ("RGB;16B", "RGBA;16B", "LA;16B"):
        high = np.asarray(image)[..., :3]
        if key is not None or not high.any():
            samples = high.astype(np.uint16) << 8 | _low_bytes(file, packing)
            require_visible(samples, 65535)
            if key is not None:
                return _with_key(high, (samples == key).all(2), image)
    return _shallow(image)


def _low_bytes(file: IO[bytes], packing: str) -> Array:
    """Of a PNG file's 16-bit colours. Pillow keeps one byte of each, so it is told the other."""
    from PIL.PngImagePlugin import PngImageFile

    file.seek(0)
    image, is_grey = PngImageFile(file), packing == "LA;16B"
    image.tile = [image.tile[0]._replace(args="RGBA" if is_grey else packing.replace("6B", "6L"))]
    return np.asarray(image)[..., slice(1, 2) if is_grey else slice(3)]


def _loaded_ppm(image: Any, file: IO[bytes]) -> Image:
    """With an unusual maximum, Pillow would convert each sample in Python, and clip it."""
    from PIL.Image import frombytes

    (tile,) = image.tile
    if tile.codec_name != "ppm":
        return _loaded(image, file)
    white, count = tile.args[-1], image.width * image.height * len(image.getbands())
    file.seek(tile.offset)
    samples = np.frombuffer(file.read(2 * count), ">u2" if white > 255 else "u1", count)
    require_visible(samples, white)
    mode = "L" if image.mode == "I" else image.mode
    return frombytes(mode, image.size, in_eight_bits(samples, white).tobytes())


_LOADERS = {"PNG": _loaded_png, "PPM": _loaded_ppm}


def _shallow(image: Image) -> Image:
    """Pillow's deep grey in eight bits. It leaves a TIFF file's samples as they are stored."""
    from PIL.ExifTags import Base

    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    samples, tags = np.asarray(image), getattr(image, "tag_v2", {})
    white = 1 if image.mode == "F" else 4095 if tags.get(Base.BitsPerSample) == (12,) else 65535
    require_visible(samples, white)
    levels = in_eight_bits(samples, white)
    if tags.get(Base.PhotometricInterpretation) == 0:
        levels = 255 - levels
    key = image.info.get("transparency")
    return _with_key(levels, None if key is None else samples == key, image)


def _with_key(levels: Array, is_transparent: Array | None, original: Image) -> Image:
    from PIL.Image import fromarray

    image = fromarray(levels)
    if is_transparent is not None:
        image.putalpha(fromarray(~is_transparent))
    image.info = {name: x for name, x in original.info.items() if name != "transparency"}
    return image


def _finished(image: Image, mode: str, orientation: object) -> Image:
    """An 8-bit image in sRGB, on white, and upright."""
    from PIL.Image import alpha_composite, getmodebase, new

    profile = image.info.get("icc_profile")
    gamma = None if "srgb" in image.info else image.info.get("gamma")
    base = "CMYK" if image.mode == "CMYK" else "L" if getmodebase(image.mode) == "L" else "RGB"
    alpha = None
    if image.has_transparency_data:
        image = image.convert("LA" if base == "L" else "RGBA")
        alpha = image.getchannel("A")
    image = in_srgb(image if image.mode == base else image.convert(base), profile, gamma)
    if alpha:
        image = image.convert("RGBA")
        image.putalpha(alpha)
        image = alpha_composite(new("RGBA", image.size, "white"), image)
    image = _upright(image.convert(mode), orientation)
    image.info = {}  # its orientation, transparency and profile would now mislead
    return image
