"""TIFF files, of which Pillow reads the plain kinds correctly, and misreads or refuses the rest.

For those, it only decompresses the bytes. They are unpacked here, as TIFF 6.0 and Adobe's
Technical Note 3 (the predictor for floats) describe.
"""

from __future__ import annotations

import io
import struct
from typing import IO, Any

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import ImageFileDirectory_v2, TiffImageFile

from sampan.data.images.pixels import UnusableError, in_eight_bits, require_visible, values_in
from sampan.ir.node import Array

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _CMYK, _YCBCR = 0, 1, 2, 3, 5, 6
_MODES = {
    _WHITE_IS_ZERO: "L",
    _BLACK_IS_ZERO: "L",
    _RGB: "RGB",
    _PALETTE: "P",
    _CMYK: "CMYK",
    _YCBCR: "YCbCr",
}
_KINDS = {1: "u", 2: "i", 3: "f", 4: "u"}  # by SampleFormat, in NumPy's letters
_PREMULTIPLIED, _ALPHA = 1, 2  # of ExtraSamples
_UNCOMPRESSED, _PACKBITS = 1, 32773
_WITH_PREDICTOR = (5, 8, 32946, 34925, 50000)  # LZW, Deflate twice, LZMA and Zstandard
_YCBCR_OF_JPEG = {
    Tag.YCbCrCoefficients: (0.299, 0.587, 0.114),
    Tag.ReferenceBlackWhite: (0, 255, 128, 255, 128, 255),
}
_MOST_PREVIEWS = 16
_MOST_SAMPLES = 8  # of a pixel
_BYTES_A_PIXEL = 8  # a page with more counts as having more pixels
_BLOCK_BYTES = 1 << 20  # that are taken apart into bits at once


def open_tiff(file: IO[bytes]) -> Image.Image | Page:
    """The first page that is no preview or mask, not yet decoded."""
    number, tags = _first_full_page(file)
    page = Page(file, tags)
    if page.is_unpacked_here():
        return page
    page.require_known_to_pillow()
    file.seek(0)
    try:
        image = TiffImageFile(file)
        image.seek(number)
    except SyntaxError:
        raise page.unsupported() from None
    return image


def _first_full_page(file: IO[bytes]) -> tuple[int, ImageFileDirectory_v2]:
    pages: list[ImageFileDirectory_v2] = []
    header = file.read(16)
    header = header if b"+" in header[2:4] else header[:8]  # BigTIFF's is longer
    offset = ImageFileDirectory_v2(header).next
    while offset and len(pages) < _MOST_PREVIEWS:
        pages.append(tags := ImageFileDirectory_v2(header))
        file.seek(offset)
        tags.load(file)
        if not tags.get(Tag.NewSubfileType, 0) & 0b101:
            return len(pages) - 1, tags
        offset = tags.next
    if Tag.SubIFDs in pages[0]:
        raise UnusableError("has only a preview that can be read, as raw photographs do; export it")
    return 0, pages[0]


class Page:
    """Its segments are strips or tiles. A plane holds all the samples of each pixel, or one."""

    def __init__(self, file: IO[bytes], tags: ImageFileDirectory_v2) -> None:
        self._file, self._tags = file, tags
        if Tag.ImageWidth not in tags or Tag.ImageLength not in tags:
            raise ValueError("it has no size")
        self.width, self.height = int(tags[Tag.ImageWidth]), int(tags[Tag.ImageLength])
        self.orientation = tags.get(Tag.Orientation)
        self._samples = int(tags.get(Tag.SamplesPerPixel, 1))
        self._planes = self._samples if tags.get(Tag.PlanarConfiguration) == 2 else 1
        self._bits = int(self._of_all_samples(Tag.BitsPerSample))
        self._kind = _KINDS.get(self._of_all_samples(Tag.SampleFormat))
        self._compression = tags.get(Tag.Compression, _UNCOMPRESSED)
        self._photometric = tags.get(Tag.PhotometricInterpretation)
        self._is_tiled = Tag.TileWidth in tags
        strip = min(tags.get(Tag.RowsPerStrip, self.height), self.height)
        self._segment_width = int(tags.get(Tag.TileWidth, self.width))
        self._segment_height = int(tags.get(Tag.TileLength, strip))
        self._across = -(-self.width // self._segment_width)
        self._down = -(-self.height // self._segment_height)
        self._rows = self._down * self._segment_height if self._is_tiled else self.height
        if tags.get(Tag.InkSet, 1) != 1:
            raise UnusableError("has other inks than CMYK; save it in RGB")

    @property
    def pixels(self) -> int:
        """What decoding costs: tiles may reach beyond the edges, and pixels may be very deep."""
        depth = self._samples * _item_size(self._bits)
        return self._rows * self._across * self._segment_width * -(-depth // _BYTES_A_PIXEL)

    def is_unpacked_here(self) -> bool:
        if self._photometric == _YCBCR:
            return self._is_raw_ycbcr() and self._is_ycbcr_of_jpeg()
        is_plain = self._bits in (1, 8) and self._kind == "u" and self._photometric != _PALETTE
        is_plain &= self._tags.get(Tag.PlanarConfiguration) != 2
        is_plain &= Tag.ExtraSamples not in self._tags
        is_bytes = self._compression in (_UNCOMPRESSED, _PACKBITS, *_WITH_PREDICTOR)
        return is_bytes and self._photometric in _MODES and not is_plain

    def require_known_to_pillow(self) -> None:
        if self._photometric is None and self._samples == 1 and self._bits > 1:
            raise UnusableError(
                "does not say whether 0 is black or white; set its tag PhotometricInterpretation"
            )
        if self._bits > 8 or self._kind != "u" or self._is_raw_ycbcr():
            raise self.unsupported()

    def unsupported(self) -> UnusableError:
        return UnusableError(
            f"is a kind of TIFF that is not read ({self._samples} x {self._bits} bits, photometric "
            f"interpretation {self._photometric}, compression {self._compression}); "
            "save it in grey or RGB"
        )

    def decode(self) -> Image.Image:
        """In eight bits, with any alpha not premultiplied, and not yet upright."""
        mode = _MODES[self._photometric or 0]
        colours = Image.getmodebands(mode)
        alpha = self._place_of_alpha(colours)
        self._file.seek(0)
        content = self._file.read()
        planes = [self._plane(content, number) for number in range(self._planes)]
        samples = np.concatenate(planes, 2) if len(planes) > 1 else planes[0]
        if mode == "P":
            mode, levels = "RGB", self._palette()[samples[..., 0]]
        else:
            levels = self._levels(samples[..., :colours])
        if alpha:
            place, is_premultiplied = alpha
            opacity = in_eight_bits(samples[..., place], *self._range(samples))
            if is_premultiplied:
                straight = levels * (np.float32(255) / opacity.clip(1)[..., None])
                levels = np.rint(straight).clip(max=255).astype(np.uint8)
        if self._photometric == _WHITE_IS_ZERO:
            levels = 255 - levels
        image = Image.frombytes(mode, (self.width, self.height), levels.tobytes())
        if alpha:
            image = image.convert("RGB") if mode == "CMYK" else image
            image.putalpha(Image.fromarray(opacity))
        image.info["icc_profile"] = self._tags.get(Tag.InterColorProfile)
        return image

    def _is_raw_ycbcr(self) -> bool:
        """libtiff converts YCbCr to RGB, but Pillow gives it only the compressed files."""
        return (self._photometric, self._compression, self._samples) == (_YCBCR, _UNCOMPRESSED, 3)

    def _is_ycbcr_of_jpeg(self) -> bool:
        """With JPEG's coefficients and range, and not subsampled."""
        is_whole = self._bits == 8 and self._tags.get(Tag.YCbCrSubSampling) == (1, 1)
        return is_whole and all(
            np.allclose(np.array(self._tags.get(tag, usual), float), usual, 0.01)
            for tag, usual in _YCBCR_OF_JPEG.items()
        )

    def _of_all_samples(self, tag: int, default: Any = 1) -> Any:
        first, *others = np.ravel(self._tags.get(tag, default)).tolist()
        if any(other != first for other in others[: self._samples - 1]):
            raise UnusableError(f"has channels that differ in {Tag(tag).name}; save it with 8 bits")
        return first

    def _place_of_alpha(self, colours: int) -> tuple[int, bool] | None:
        """Among a pixel's samples, and whether the colours are premultiplied by it."""
        extras = self._tags.get(Tag.ExtraSamples, (_ALPHA,))[: self._samples - colours]
        alphas = [(colours + n, x == _PREMULTIPLIED) for n, x in enumerate(extras) if x]
        if not colours <= self._samples <= _MOST_SAMPLES:
            raise self.unsupported()
        if colours == 1 and self._samples > 1 + len(alphas):
            raise UnusableError(
                f"has {self._samples} bands, and does not say which are colours; "
                "save those that you mean in grey or RGB"
            )
        return alphas[0] if alphas else None

    def _palette(self) -> Array:
        """As (entries, 3). Some writers put 8-bit values where 16 bits are due."""
        entries = np.array(self._tags[Tag.ColorMap], np.uint16).reshape(3, -1).T
        return (entries >> 8 if entries.max() > 255 else entries).astype(np.uint8)

    def _levels(self, samples: Array) -> Array:
        if self._kind == "u":
            require_visible(samples, 2**self._bits - 1)
        return in_eight_bits(samples, *self._range(samples))

    def _range(self, samples: Array) -> tuple[float, float]:
        """White and black. Unsigned integers have them by the standard, and floats by custom."""
        if self._kind == "u":
            return 2**self._bits - 1, 0
        black = np.min(self._tags.get(Tag.SMinSampleValue, np.nan))
        white = np.max(self._tags.get(Tag.SMaxSampleValue, np.nan))
        is_declared = black < white
        if self._kind == "f" and not (is_declared and (samples.min() < 0 or samples.max() > 1)):
            return 1, 0
        if not is_declared:
            raise UnusableError(
                f"{values_in(samples)} as signed integers, whose range is not known; save it "
                "unsigned, where black is 0, or set its tags SMinSampleValue and SMaxSampleValue"
            )
        return float(white), float(black)

    def _plane(self, content: bytes, number: int) -> Array:
        """As (height, width, samples in a plane)."""
        depth = self._samples // self._planes
        rows = self._bytes(content, number, -(-self._segment_width * depth * self._bits // 8))
        samples = self._unpacked(rows, depth)
        if self._is_tiled:
            tiles = samples.reshape(self._down, self._across, self._segment_height, -1)
            samples = tiles.swapaxes(1, 2).reshape(self._rows, -1, depth)
        return samples[: self.height, : self.width]

    def _bytes(self, content: bytes, plane: int, row_bytes: int) -> Array:
        """The rows of each segment in turn, from a directory that calls them strips of grey."""
        count, height = self._across * self._down, self._across * self._rows
        part, tags = slice(plane * count, (plane + 1) * count), self._tags
        offsets = tags[Tag.TileOffsets if self._is_tiled else Tag.StripOffsets][part]
        sizes = tags.get(Tag.TileByteCounts if self._is_tiled else Tag.StripByteCounts, ())[part]
        if len(offsets) < count:
            raise ValueError("some of its strips or tiles are missing")
        sizes = sizes or [len(content) - offset for offset in offsets]
        fields = {
            Tag.ImageWidth: [row_bytes],
            Tag.ImageLength: [height],
            Tag.BitsPerSample: [8],
            Tag.Compression: [self._compression],
            Tag.PhotometricInterpretation: [_BLACK_IS_ZERO],
            Tag.FillOrder: [tags.get(Tag.FillOrder, 1)],
            Tag.StripOffsets: offsets,
            Tag.RowsPerStrip: [self._segment_height],
            Tag.StripByteCounts: sizes,
        }
        image = TiffImageFile(io.BytesIO(_with_directory(content, fields)))
        image.im = Image.new("L", image.size).im  # or Pillow's limit would take bytes for pixels
        image.load()
        return np.asarray(image)

    def _unpacked(self, rows: Array, depth: int) -> Array:
        """Rows of bytes as (rows, a segment's width, depth)."""
        size, shape = _item_size(self._bits), (len(rows), self._segment_width, depth)
        order = "<" if self._tags.prefix == b"II" else ">"
        has_predictor = self._compression in _WITH_PREDICTOR
        predictor = self._tags.get(Tag.Predictor, 1) if has_predictor else 1
        if self._bits != 8 * size:
            if self._kind != "u" or self._bits > 16 or predictor != 1:
                raise self.unsupported()
            return _from_bits(rows, shape[1] * depth, self._bits).reshape(shape)
        if self._kind is None or (self._kind, size) == ("f", 1) or predictor not in (1, 2, 3):
            raise self.unsupported()
        if predictor == 3:  # differences of bytes, with all the most significant ones first
            rows = rows.reshape(len(rows), -1, depth).cumsum(1, np.uint8)
            rows, order = rows.reshape(len(rows), size, -1).swapaxes(1, 2).ravel(), ">"
        words = rows.view(f"{order}u{size}").reshape(shape).astype(f"u{size}", copy=False)
        if predictor == 2:
            words = words.cumsum(1, words.dtype)
        return words.view(f"{self._kind}{size}")


def _item_size(bits: int) -> int:
    return next((size for size in (1, 2, 4) if bits <= 8 * size), 8)


def _from_bits(rows: Array, count: int, bits: int) -> Array:
    """The `count` numbers of each row, whose most significant bit is first in either byte order."""
    weights = (1 << np.arange(bits)[::-1]).astype(f"u{_item_size(bits)}")
    blocks = np.array_split(rows, min(rows.size // _BLOCK_BYTES + 1, len(rows)))
    digits = (np.unpackbits(x, 1, count * bits).reshape(-1, count, bits) for x in blocks)
    return np.concatenate([x @ weights for x in digits])


def _with_directory(content: bytes, fields: dict[Tag, Any]) -> bytes:
    """A TIFF file with its data in place, and with a directory of these lists of numbers."""
    lists, entries = bytearray(content + bytes(len(content) % 2)), []
    for tag, numbers in sorted(fields.items()):
        value = numbers[0] if len(numbers) == 1 else len(lists)
        entries.append(struct.pack("<HHII", tag, 4, len(numbers), value))
        lists += struct.pack(f"<{len(numbers)}I", *numbers)
    lists[:8] = b"II*\0" + struct.pack("<I", len(lists))
    return b"".join([lists, struct.pack("<H", len(entries)), *entries, bytes(4)])
