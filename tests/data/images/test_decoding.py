import io
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from warnings import catch_warnings

import numpy as np
import pytest
from PIL import Image, ImageOps

from sampan.data import read_image

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)


def encoded(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def noise(width=6, height=4):
    return Image.fromarray(
        np.random.default_rng(0).integers(256, size=(height, width, 3), dtype="u1")
    )


def halves(width=64, height=32):
    """Red on the left and blue on the right, which survives lossy formats."""
    image = Image.new("RGB", (width, height), RED)
    image.paste(BLUE, (width // 2, 0, width, height))
    return image


def oriented(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def row_of(content, **options):
    return np.asarray(read_image(content, **options))[0].tolist()


@pytest.fixture
def heic():
    pillow_heif = pytest.importorskip("pillow_heif", reason="install the heic extra")

    def encode(image, **options):
        file = io.BytesIO()
        pillow_heif.from_pillow(image).save(file, **options)
        return file.getvalue()

    return encode


@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "BMP", "PPM", "TIFF", "WEBP", "AVIF"])
def test_formats_are_known_by_content(format, tmp_path):
    (tmp_path / "photo.jpg").write_bytes(encoded(halves(), format))
    image = read_image(tmp_path / "photo.jpg")
    assert (image.mode, image.size) == ("RGB", (64, 32))
    np.testing.assert_allclose([image.getpixel((x, 9)) for x in (9, 54)], [RED, BLUE], atol=4)


def test_paths_bytes_and_files_are_alike(tmp_path):
    path = tmp_path / "a.png"
    noise().save(path)
    with path.open("rb") as file:
        assert [read_image(x) for x in (path, str(path), path.read_bytes(), file)] == [noise()] * 4
        assert not file.closed
    assert read_image(path, grey=True) == noise().convert("L")


def test_a_sideways_jpeg_comes_upright_once():
    content = encoded(noise(6, 4), "JPEG", exif=oriented(6))
    image = read_image(content)
    assert image.size == ImageOps.exif_transpose(image).size == (4, 6)
    np.testing.assert_array_equal(image, np.rot90(Image.open(io.BytesIO(content)), -1))


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation(format, orientation):
    stored = noise()
    stored.info["exif"] = oriented(orientation).tobytes()
    content = encoded(noise(), format, exif=oriented(orientation), lossless=True)
    np.testing.assert_array_equal(read_image(content), ImageOps.exif_transpose(stored))


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_damaged_exif_data_is_ignored(format):
    assert read_image(encoded(noise(), format, exif=b"Exif\0\0not a header")).size == (6, 4)


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_cmyk_is_not_inverted(format):
    content = encoded(Image.new("CMYK", (2, 2), (0, 255, 255, 0)), format)
    np.testing.assert_allclose(row_of(content), [RED, RED], atol=2)


def test_transparency_shows_white_and_not_what_is_hidden():
    colour = Image.fromarray(np.uint8([[(*RED, 0), (*RED, 128), (*BLUE, 255)]]))
    assert row_of(encoded(colour, "PNG")) == [[*WHITE], [255, 127, 127], [*BLUE]]
    assert row_of(encoded(colour.convert("LA"), "PNG"), grey=True) == [255, 165, 29]


@pytest.mark.parametrize(("mode", "format"), [("P", "GIF"), ("P", "PNG"), ("RGB", "PNG")])
def test_a_transparent_colour_is_white(mode, format):
    image = halves(2, 1).convert(mode)
    content = encoded(image, format, transparency=image.getpixel((0, 0)))
    assert row_of(content) == [[*WHITE], [*BLUE]]


@pytest.mark.parametrize(
    ("values", "format"),
    [
        (np.uint16([[0, 32768, 65535]]), "PNG"),
        (np.uint16([[0, 32768, 65535]]), "PPM"),
        (np.array([[0, 32768, 65535]], ">u2"), "TIFF"),
        (np.float32([[0, 0.501, 1]]), "TIFF"),
    ],
)
def test_deep_grey_is_scaled_and_not_clipped(values, format):
    content = encoded(Image.fromarray(values), format)
    assert row_of(content, grey=True) == [0, 128, 255]
    assert row_of(content) == [[0] * 3, [128] * 3, [255] * 3]


def test_deep_grey_may_be_transparent():
    content = encoded(Image.fromarray(np.uint16([[0, 1, 32768]])), "PNG", transparency=1)
    assert row_of(content, grey=True) == [0, 255, 128]


@pytest.mark.parametrize(
    "values", [np.float32([[0, 255]]), np.float32([[0, np.nan]]), np.int32([[-1000, 1000]])]
)
def test_an_unknown_range_is_not_guessed(values):
    with pytest.raises(ValueError, match=r"the image holds values from .* where black is 0"):
        read_image(encoded(Image.fromarray(values), "TIFF"))


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "TIFF", "MPO"])
def test_the_first_frame(format):
    first, second = (Image.new("RGB", (2, 2), colour) for colour in (RED, BLUE))
    content = encoded(first, format, save_all=True, append_images=[second])
    np.testing.assert_allclose(row_of(content), [RED, RED], atol=4)


@pytest.mark.parametrize(
    ("shorter", "size"), [(8, (8, 16)), (16, (16, 32)), (17, (32, 64)), (99, (64, 128))]
)
def test_a_reduced_scale_keeps_the_short_side(shorter, size):
    content = encoded(halves(128, 64), "JPEG", exif=oriented(6))
    assert read_image(content, shorter=shorter).size == size


@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "BMP", "PPM", "TIFF", "WEBP", "AVIF"])
@pytest.mark.filterwarnings("ignore:::PIL")
def test_a_file_that_is_cut_short_is_named(format):
    content = encoded(noise(64, 64), format)
    for length in (20, len(content) // 2):
        with pytest.raises(ValueError, match=r"^cat is (damaged or cut short|not a readable)"):
            read_image(content[:length], name="cat")


def test_what_is_not_an_image_is_named(tmp_path):
    (tmp_path / "empty.png").touch()
    (tmp_path / "page.jpg").write_text("<html>Not found</html>")
    (tmp_path / "folder.jpg").mkdir()
    noise().save(tmp_path / "drawing.jpg", "EPS")
    reasons = {
        "empty.png": "is empty",
        "page.jpg": "is not a readable JPEG, PNG",
        "drawing.jpg": "is not a readable JPEG, PNG",
        "folder.jpg": "cannot be read",
        "absent.jpg": "cannot be read: No such file",
    }
    for name, reason in reasons.items():
        with pytest.raises(ValueError, match=f"{name} {reason}"):
            read_image(tmp_path / name)


@pytest.mark.parametrize("side", [9_000, 12_000, 100_000])
@pytest.mark.parametrize("warnings", ["ignore", "error"])
def test_a_huge_image_is_refused_from_its_header(side, warnings):
    """Its pixels are missing, so decoding it would give another error."""
    content = encoded(noise(), "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    content = content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]
    with catch_warnings(action=warnings), pytest.raises(ValueError, match=r"too large.*80,000,000"):
        read_image(content)


def test_heic_comes_upright_and_leaves_pillow_as_it_was(heic):
    content = heic(halves(), exif=oriented(6).tobytes())
    image = read_image(content)
    assert image.size == (32, 64)
    np.testing.assert_allclose([image.getpixel((9, y)) for y in (9, 54)], [RED, BLUE], atol=4)
    assert "HEIF" not in Image.OPEN


def test_heic_that_is_cut_short(heic):
    content = heic(noise(64, 64))
    for length in (20, len(content) // 2, len(content) - 20):
        with pytest.raises(ValueError, match="the image is damaged or cut short"):
            read_image(content[:length])


def test_heic_without_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ImportError, match=r"install the heic extra"):
        read_image(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")


def test_threads_agree():
    files = [
        encoded(noise(n, 40), x) for x in ("JPEG", "PNG", "TIFF", "WEBP") for n in range(1, 20)
    ]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read_image, files)) == list(map(read_image, files))


def test_pillow_is_imported_only_when_it_is_used():
    code = "import sys, sampan.data; sys.exit('PIL' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
