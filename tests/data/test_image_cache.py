"""Large photographs are decoded once, and the cache never changes what is read."""

import os

import numpy as np
import pytest
from PIL import Image

from sampan.data import read_images
from sampan.data.images import cache, working


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.setenv("SAMPAN_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "photos").mkdir()
    for number in range(3):
        pixels = np.random.default_rng(number).integers(0, 256, (300, 400, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / "photos" / f"{number}.bmp")
    return read_images(tmp_path / "photos")


@pytest.fixture
def decoded(monkeypatch):
    """The names of the original files, each time that one is decoded."""
    names, read = [], cache.read_image

    def noting(path, **options):
        if str(path).endswith(".bmp"):
            names.append(os.path.basename(path))
        return read(path, **options)

    monkeypatch.setattr(cache, "read_image", noting)
    return names


def pixels(images):
    return [images.image(k).tobytes() for k in range(len(images))]


def expected(images):
    whole = map(images.image, range(len(images)))
    return [image.resize((40, 30), Image.Resampling.BICUBIC).tobytes() for image in whole]


def test_a_photograph_is_decoded_once_until_it_or_the_size_changes(photos, decoded, tmp_path):
    for _ in range(2):
        assert pixels(photos.reduced(30)) == expected(photos)
    assert sorted(decoded) == ["0.bmp", "1.bmp", "2.bmp"]
    earlier = os.stat(photos.names[1])
    Image.new("RGB", (400, 300), "red").save(photos.names[1])
    os.utime(photos.names[1], ns=(earlier.st_atime_ns, earlier.st_mtime_ns))
    assert os.path.getsize(photos.names[1]) == earlier.st_size
    assert pixels(photos.reduced(30)) == expected(photos)
    assert decoded[3:] == ["1.bmp"]
    assert photos.reduced(60).image(0).size == (80, 60)
    assert read_images(tmp_path / "photos", grey=True).reduced(30).image(0).mode == "L"


def test_a_damaged_copy_is_made_again(photos, decoded, tmp_path):
    photos.reduced(30)
    for entry in (tmp_path / "cache/images").iterdir():
        entry.write_bytes(entry.read_bytes()[:100])
    for _ in range(3):
        assert pixels(photos.reduced(30)) == expected(photos)
    assert len(decoded) == 9


def test_the_copies_used_longest_ago_give_way(photos, decoded, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 10_000)  # two copies of 3,600 bytes
    photos[:2].reduced(30)
    for entry in (tmp_path / "cache/images").iterdir():
        os.utime(entry, (1, 1))
    photos[:1].reduced(30)
    photos[2:].reduced(30)
    pixels(photos[[0, 2]].reduced(30))
    assert len(decoded) == 3
    assert pixels(photos.reduced(30)) == expected(photos)
    assert len(list((tmp_path / "cache/images").iterdir())) == 2


def test_a_cache_that_cannot_be_written_only_warns(photos, tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/images").write_text("in the way")
    with pytest.warns(UserWarning, match="cannot write to the image cache"):
        assert pixels(photos.reduced(30)) == expected(photos)


def test_small_and_unreadable_files_are_not_kept(photos, tmp_path, write):
    Image.new("RGB", (50, 50)).save(photos.names[0])
    write(bytes(400_000), "photos/1.bmp")
    with pytest.warns(UserWarning, match=r"skipped 1 of 3 images.*1\.bmp"):
        assert len(photos.reduced(30).readable()) == 2
    assert len(list((tmp_path / "cache/images").iterdir())) == 1


def test_slow_filling_shows_progress(photos, monkeypatch, capsys):
    monkeypatch.setattr(working, "_QUIET_SECONDS", 0)
    photos.reduced(30)
    assert capsys.readouterr().err.endswith("reducing large images: 3/3\n")
