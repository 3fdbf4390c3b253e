"""Images whose samples are not plain bytes of sRGB. The files are built as their standards say."""

import io
import itertools
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms
from PIL.ExifTags import Base as Tag

from sampan.data import read_image
from sampan.data.images.decoding import as_if_read, count_pixels

LEVELS = np.random.default_rng(0).integers(256, size=(19, 21, 4), dtype=np.uint8)
GREY, RGB = LEVELS[..., :1], LEVELS[..., :3]


def pixels(content, grey=False):
    return np.atleast_3d(read_image(content, grey=grey)).astype(int)


def deepened(levels, dtype, bits=None):
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return (levels / 255).astype(dtype)
    return np.rint(levels / 255 * (2 ** (bits or 8 * dtype.itemsize) - 1)).astype(dtype)


def packed(rows, bits):
    digits = rows.reshape(len(rows), -1, 1).astype(int) >> np.arange(bits)[::-1] & 1
    return np.packbits(digits.reshape(len(rows), -1), 1)


def segment(values, order, bits, predictor):
    """The bytes of (rows, columns, samples)."""
    size = values.dtype.itemsize
    if bits != 8 * size:
        return packed(values, bits).tobytes()
    if predictor == 3:
        parts = values.astype(f">f{size}", order="C").view("u1").reshape(len(values), -1, size)
        parts = parts.swapaxes(1, 2).reshape(len(values), -1, values.shape[2])
        return np.diff(parts, axis=1, prepend=np.uint8(0)).tobytes()
    words = np.ascontiguousarray(values).view(f"u{size}")
    if predictor == 2:
        words = np.diff(words, axis=1, prepend=words.dtype.type(0))
    return words.astype(f"{order}u{size}").tobytes()


def tiff(values, photometric=1, order="<", bits=None, layout="", predictor=0, **more):
    """With a `predictor` from 1, it is deflated. `layout` may hold "tiles" and "planes"."""
    (height, width, samples), bits = values.shape, bits or 8 * values.dtype.itemsize
    planes = np.split(values, samples, 2) if "planes" in layout else [values]
    if "tiles" in layout:
        planes = [np.pad(x, [(0, -height % 16), (0, -width % 16), (0, 0)]) for x in planes]
        corners = list(itertools.product(range(0, height, 16), range(0, width, 16)))
        parts = [x[top : top + 16, left : left + 16] for x in planes for top, left in corners]
    else:
        parts = [x[top : top + 8] for x in planes for top in range(0, height, 8)]
    parts = [segment(x, order, bits, predictor) for x in parts]
    parts = [zlib.compress(x) if predictor else x for x in parts]
    sizes = list(map(len, parts))
    offsets = list(itertools.accumulate([8, *sizes[:-1]]))
    tags = {
        "ImageWidth": [width],
        "ImageLength": [height],
        "BitsPerSample": [bits] * samples,
        "Compression": [8 if predictor else 1],
        "PhotometricInterpretation": [photometric],
        "SamplesPerPixel": [samples],
        "PlanarConfiguration": [1 + ("planes" in layout)],
        "Predictor": [predictor or 1],
        "SampleFormat": [" uif".index(values.dtype.kind)] * samples,
    }
    if "tiles" in layout:
        tags |= {"TileWidth": [16], "TileLength": [16]}
        tags |= {"TileOffsets": offsets, "TileByteCounts": sizes}
    else:
        tags |= {"RowsPerStrip": [8], "StripOffsets": offsets, "StripByteCounts": sizes}
    body, entries = b"".join(parts), b""
    for tag, numbers in sorted((Tag[name], x) for name, x in (tags | more).items() if x):
        kind, letter = (12, "d") if isinstance(numbers[0], float) else (4, "I")
        value = struct.pack(f"{order}{len(numbers)}{letter}", *numbers)
        if len(value) > 4:
            value, body = struct.pack(f"{order}I", 8 + len(body)), body + value
        entries += struct.pack(f"{order}HHI4s", tag, kind, len(numbers), value)
    header = struct.pack(f"{order}2sHI", b"II" if order == "<" else b"MM", 42, 8 + len(body))
    return header + body + struct.pack(f"{order}H", len(entries) // 12) + entries + bytes(4)


def png(values, bits, **chunks):
    height, width, samples = values.shape
    rows = np.pad(packed(values, bits), [(0, 0), (1, 0)])  # each begins with its filter, none
    header = struct.pack(">IIBBxxx", width, height, bits, {1: 0, 2: 4, 3: 2, 4: 6}[samples])
    chunks = {"IHDR": header, **chunks, "IDAT": zlib.compress(rows.tobytes()), "IEND": b""}
    named = [name.encode() + body for name, body in chunks.items()]
    framed = (struct.pack(f">I{len(x)}sI", len(x) - 4, x, zlib.crc32(x)) for x in named)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def saved(image, format="TIFF", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


DEPTHS = [("u1", 8), ("u2", 10), ("u2", 12), ("u2", 14), ("u2", 16), ("u4", 32)]
DEPTHS += [("f2", 16), ("f4", 32), ("f8", 64)]


def storages(dtype, bits):
    predictors = [0, 1] + [2] * (bits % 8 == 0) + [3] * (dtype[0] == "f")
    for order, layout in itertools.product("<>", ["", "tiles", "planes", "tiles, planes"]):
        yield from ({"order": order, "layout": layout, "predictor": x} for x in predictors)


@pytest.mark.parametrize(("dtype", "bits"), DEPTHS)
def test_a_tiff_is_the_same_however_it_is_stored(dtype, bits):
    cases = [(GREY, 1, GREY), (GREY, 0, 255 - GREY), (RGB, 2, RGB)]
    for (levels, photometric, wanted), how in itertools.product(cases, storages(dtype, bits)):
        content = tiff(deepened(levels, dtype, bits), photometric, bits=bits, **how)
        assert (pixels(content) == wanted).all(), (photometric, how)


@pytest.mark.parametrize(("dtype", "bits"), [x for x in DEPTHS if x[0] not in ("f2", "u4")])
def test_opencv_finds_the_same_samples_in_those_files(dtype, bits):
    cv2 = pytest.importorskip("cv2", reason="install the peers extra")
    values = deepened(GREY, dtype, bits)
    for how in storages(dtype, bits):
        if bits == 8 and "tiles" in how["layout"] and not how["predictor"]:
            continue  # which OpenCV refuses
        content = np.frombuffer(tiff(values, bits=bits, **how), np.uint8)
        found = cv2.imdecode(content, cv2.IMREAD_UNCHANGED)
        assert (found == values[..., 0] * 2 ** (-bits % 8)).all(), how


@pytest.mark.parametrize("compression", ["tiff_lzw", "packbits", "tiff_adobe_deflate"])
def test_deep_tiffs_that_libtiff_wrote(compression):
    for dtype in ("u2", "f4"):
        image = Image.fromarray(deepened(GREY, dtype)[..., 0])
        assert (pixels(saved(image, compression=compression)) == GREY).all()
    assert (pixels(saved(image, big_tiff=True)) == GREY).all()


@pytest.mark.parametrize("bits", [1, 2, 4, 6])
@pytest.mark.parametrize("layout", ["", "planes"])
def test_shallow_white_is_zero(bits, layout):
    values = GREY >> 8 - bits
    wanted = 255 - np.rint(values / (2**bits - 1) * 255)
    assert (pixels(tiff(values, 0, bits=bits, layout=layout)) == wanted).all()


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
@pytest.mark.parametrize(("photometric", "colours"), [(0, GREY), (1, GREY), (2, RGB)])
def test_a_tiff_with_alpha_is_shown_on_white(dtype, photometric, colours):
    alpha = LEVELS[..., 3:]
    shown = 255 - colours if photometric == 0 else colours
    wanted = shown * (alpha / 255) + (255 - alpha)
    for kind, stored in [(2, colours), (1, colours * (alpha / 255))]:
        values = deepened(np.concatenate([stored, alpha], 2), dtype)
        for layout in ("", "planes"):
            found = pixels(tiff(values, photometric, layout=layout, ExtraSamples=[kind]))
            assert np.abs(found - wanted).max() < 1.6


def test_a_deep_tiff_comes_upright():
    assert (pixels(tiff(deepened(GREY, "u2"), Orientation=[6])) == np.rot90(GREY, -1)).all()


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "f4"])
def test_signed_samples_need_their_range(dtype):
    values = np.array([[[0], [20], [100]]], dtype)
    with pytest.raises(ValueError, match="the image holds values from 0 to 100"):
        read_image(tiff(values))
    content = tiff(values - 50, order=">", SMinSampleValue=[-50.0], SMaxSampleValue=[50.0])
    assert pixels(content, grey=True).ravel().tolist() == [0, 51, 255]


@pytest.mark.parametrize("scale", [1, 257])
def test_a_palette_of_eight_or_sixteen_bits(scale):
    palette = LEVELS.reshape(-1, 4)[:256, :3]
    content = tiff(GREY, 3, ColorMap=(palette.T.ravel().astype(int) * scale).tolist())
    assert (pixels(content) == palette[GREY[..., 0]]).all()


def test_deep_cmyk():
    assert pixels(tiff(np.uint16([[[0, 65535, 65535, 0]]]), 5)).tolist() == [[[255, 0, 0]]]


def test_lab_and_ycbcr():
    red = tiff(np.uint8([[[138, 81, 70], [128, 0, 0]]]), 8)  # L* of 54 and 50, under D50
    np.testing.assert_allclose(pixels(red)[0], [[255, 0, 0], [119] * 3], atol=6)
    np.testing.assert_allclose(pixels(red, grey=True).ravel(), [76, 119], atol=2)
    for predictor in (0, 1):
        red = tiff(np.uint8([[[76, 85, 255]]]), 6, predictor=predictor, YCbCrSubSampling=[1, 1])
        np.testing.assert_allclose(pixels(red).ravel(), [255, 0, 0], atol=2)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (tiff(GREY, PhotometricInterpretation=None), "does not say whether 0 is black"),
        (tiff(RGB, layout="planes", ExtraSamples=[0, 0]), "has 3 bands"),
        (tiff(RGB, 2, BitsPerSample=[5, 6, 5]), "has channels that differ in BitsPerSample"),
        (tiff(LEVELS, 5, InkSet=[2]), "has other inks"),
        (tiff(RGB, 6), "is a kind of TIFF that is not read"),  # subsampled, by default
        (tiff(deepened(RGB, "u2"), 8), r"is a kind of TIFF that is not read \(3 x 16 bits"),
        (tiff(RGB, 2, NewSubfileType=[1], SubIFDs=[8]), "has only a preview"),
        (tiff(deepened(GREY, "u2"), StripOffsets=[8]), "is damaged or cut short"),
        (tiff(deepened(GREY, "u2"), StripOffsets=[8, 8, 9999]), "is damaged or cut short"),
        (tiff(deepened(GREY, "u2"), layout="tiles", TileWidth=[1 << 24]), "is too large"),
        (png(deepened(RGB, "u2"), 16, cICP=bytes([9, 16, 0, 1])), "is in HDR"),
        (b"P5 1 1 100 \xff", "holds values from 255 to 255, where black is 0 and white is 100"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_cannot_be_known_is_refused(content, reason):
    with pytest.raises(ValueError, match=f"^scan {reason}"):
        read_image(content, name="scan")


def test_the_server_counts_what_tiles_cost():
    assert count_pixels(tiff(deepened(GREY, "u2"), layout="tiles"), "scan") == 32 * 32


def test_shallow_values_in_deep_samples_are_not_lost():
    values = LEVELS.astype("u2")
    files = [png(values[..., :n], 16) for n in (1, 2, 3, 4)]
    files += [tiff(values[..., :1]), tiff(values[..., :3], 2), tiff(GREY.astype("u4") * 257)]
    files.append(b"P6 21 19 65535\n" + RGB.astype(">u2").tobytes())
    for content in files:
        with pytest.raises(ValueError, match="so all of it would be black"):
            read_image(content)
    assert not pixels(png(values[..., :3] * 0, 16)).any()


def test_a_preview_before_the_page_is_passed_over():
    preview, page = Image.new("L", (2, 2)), Image.fromarray(RGB)
    page.encoderinfo = {"tiffinfo": {Tag.NewSubfileType: 0}}
    content = saved(preview, save_all=True, append_images=[page], tiffinfo={Tag.NewSubfileType: 1})
    assert (pixels(content) == RGB).all()


@pytest.mark.parametrize("white", [1, 100, 1023, 65535])
@pytest.mark.parametrize(("magic", "levels"), [(b"P5", GREY), (b"P6", RGB)])
def test_any_maximum_of_a_ppm_file(white, magic, levels):
    values = np.rint(levels / 255 * white).astype(">u2" if white > 255 else "u1")
    content = b"%s 21 19 %d\n%s" % (magic, white, values.tobytes())
    assert np.abs(pixels(content) - values / white * 255).max() < 0.501


@pytest.mark.parametrize("bits", [2, 4, 8, 16])
def test_the_transparent_grey_of_a_png_at_each_depth(bits):
    values = np.array([[[0], [1], [(2**bits - 1) // 3 * 2]]])
    assert pixels(png(values, bits, tRNS=b"\0\1"), grey=True).ravel().tolist() == [0, 255, 170]


def test_the_transparent_colour_of_a_deep_png_is_matched_in_all_its_bits():
    values = np.array([[[0x8001] * 3, [0x8002] * 3, [0x0100] * 3]])
    assert pixels(png(values, 16, tRNS=b"\x80\1" * 3))[0, :, 0].tolist() == [255, 128, 1]


def test_significant_bits_change_nothing():
    assert (pixels(png(deepened(GREY, "u2"), 16, sBIT=b"\x0c")) == GREY).all()


def profile(gamma, primaries=None):
    """An ICC profile of grey, or of RGB with these primaries in XYZ."""

    def xyz(*numbers):
        return b"XYZ \0\0\0\0" + struct.pack(">3i", *(round(x * 65536) for x in numbers))

    curve, white = b"curv" + struct.pack(">4xIH2x", 1, round(gamma * 256)), xyz(0.9642, 1, 0.8249)
    tags = {b"wtpt": white} | ({} if primaries else {b"kTRC": curve})
    for letter, primary in zip((b"r", b"g", b"b"), primaries or (), strict=False):
        tags |= {letter + b"XYZ": xyz(*primary), letter + b"TRC": curve}
    table, body, start = struct.pack(">I", len(tags)), b"", 132 + 12 * len(tags)
    for name, value in tags.items():
        table += struct.pack(">4sII", name, start + len(body), len(value))
        body += value
    kind = b"mntr" + (b"RGB " if primaries else b"GRAY") + b"XYZ "
    header = struct.pack(
        ">I4xI12s12x4s28x12s48x", start + len(body), 2 << 24, kind, b"acsp", white[8:]
    )
    return header + table + body


SRGB = [(0.4361, 0.2225, 0.0139), (0.3851, 0.7169, 0.0971), (0.1431, 0.0606, 0.7141)]
ADOBE = [(0.6097, 0.3111, 0.0195), (0.2053, 0.6257, 0.0609), (0.1492, 0.0632, 0.7446)]
P3 = [(0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)]
PROPHOTO = [(0.7977, 0.2880, 0.0), (0.1352, 0.7119, 0.0), (0.0313, 0.0001, 0.8249)]


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
def test_the_profiles_of_cameras_and_damaged_ones_change_nothing(format):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for icc in (srgb, profile(2.2, ADOBE), profile(2.2, P3), profile(1), b"damaged"):
        content = saved(Image.fromarray(RGB), format, icc_profile=icc, lossless=True)
        assert (pixels(content) == RGB).all()


@pytest.mark.parametrize(("gamma", "primaries"), [(1, SRGB), (1.8, PROPHOTO), (2.2, SRGB[::-1])])
def test_a_profile_far_from_srgb_is_applied(gamma, primaries):
    colours = RGB // 8 + 112
    linear = (colours / 255) ** gamma @ np.array(primaries) @ np.linalg.inv(SRGB)
    wanted = 255 * (1.055 * linear ** (1 / 2.4) - 0.055)
    content = saved(Image.fromarray(colours), "PNG", icc_profile=profile(gamma, primaries))
    np.testing.assert_allclose(pixels(content), wanted, atol=2)


def test_linear_grey_is_brightened():
    half = Image.fromarray(np.uint16([[32768]]))
    files = [saved(half, format, icc_profile=profile(1)) for format in ("PNG", "TIFF")]
    files.append(png(np.uint8([[[128]]]), 8, gAMA=struct.pack(">I", 100_000)))
    np.testing.assert_allclose([pixels(x, grey=True).item() for x in files], 187, atol=1)
    assert (pixels(png(RGB, 8, gAMA=struct.pack(">I", 45_455))) == RGB).all()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_of_avif(orientation):
    image, exif = Image.fromarray(GREY[..., 0]), Image.Exif()
    exif[Tag.Orientation] = orientation
    found = pixels(saved(image, "AVIF", exif=exif.tobytes(), quality=100, speed=10))
    np.testing.assert_allclose(found, pixels(saved(image, "PNG", exif=exif.tobytes())), atol=3)


def test_deep_and_premultiplied_heic():
    pillow_heif = pytest.importorskip("pillow_heif", reason="install the heic extra")

    def heic(mode, pixel, **options):
        values = np.tile(pixel, 64 * 64).tobytes()
        pillow_heif.encode(mode, (64, 64), values, file := io.BytesIO(), quality=-1, **options)
        return file.getvalue()

    for mode, pixel in [("I;16", np.uint16([32768])), ("RGB;16", np.uint16([32768] * 3))]:
        np.testing.assert_allclose(pixels(heic(mode, pixel)), 128, atol=2)
    np.testing.assert_allclose(pixels(heic("RGBa", np.uint8([64, 64, 64, 128]))), 191, atol=2)
    with pytest.raises(ValueError, match="is in HDR"):
        read_image(heic("RGB;16", np.uint16([32768] * 3), transfer_characteristics=16))


@pytest.mark.parametrize(("photometric", "bits"), [(0, 16), (1, 12)])
def test_an_image_that_pillow_opened_is_read_like_its_file(photometric, bits):
    content = tiff(deepened(GREY, "u2", bits), photometric, bits=bits)
    assert as_if_read(Image.open(io.BytesIO(content)), "scan") == read_image(content)
