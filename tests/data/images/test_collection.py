"""Batches of images: their order, random draws, faults and threads, and the cache on disk."""

import os
import threading

import numpy as np
import pytest
from PIL import Image

from sampan.data import (
    CentreCrop,
    Dataset,
    ImageLoader,
    Images,
    Loader,
    RandomResizedCrop,
    ShiftCrop,
    TenCrop,
    read_images,
)
from sampan.data.images import collection, workers

PIXELS = np.random.default_rng(0).integers(0, 256, (11, 3, 12, 10), np.uint8)
IMAGES = Images.from_array(PIXELS, np.arange(11))
TRANSFORMS = pytest.mark.parametrize("transform", [ShiftCrop(3), RandomResizedCrop(6)], ids=str)


def taken(batches):
    return [tuple(x.tolist() for x in batch) for batch in batches]


def by_label(batches):
    return {y: x for pixels, labels in taken(batches) for x, y in zip(pixels, labels, strict=True)}


@pytest.mark.parametrize("transform", [None, lambda image, rng: image, lambda x, _: np.asarray(x)])
def test_batches_are_bytes_with_channels_first(transform):
    batches = list(ImageLoader(IMAGES[1:], transform, 4, workers=2))
    assert [(x.dtype.name, y.dtype.name, len(y)) for x, y in batches] == [
        ("uint8", "int64", count) for count in (4, 4, 2)
    ]
    np.testing.assert_array_equal(np.concatenate([x.numpy() for x, _ in batches]), PIXELS[1:])


def test_views_are_the_second_axis_and_labels_may_be_absent():
    [(views,)] = ImageLoader(Images.from_array(PIXELS[:, 0]), TenCrop(4), 16)
    assert views.shape == (11, 10, 1, 4, 4)


@pytest.mark.parametrize("shard", [(0, 1), (0, 3), (2, 3)])
def test_order_and_shards_are_those_of_loader(shard):
    options = {"shuffle": True, "seed": 5, "shard": shard}
    loader = ImageLoader(IMAGES, None, 2, **options)
    plain = Loader(Dataset({"x": PIXELS, "y": range(11)}), ["x", "y"], 2, **options)
    for _ in range(2):
        assert taken(loader) == taken(plain)
        assert (len(loader), loader.order()) == (len(plain), plain.order())


@TRANSFORMS
def test_draws_differ_between_images_and_epochs_and_the_seed_repeats_them(transform):
    copies = Images.from_array(PIXELS[[0] * 8], np.arange(8))

    def run(seed):
        loader = ImageLoader(copies, transform, 2, seed=seed, workers=2)
        return [str(batch[0]) for _ in range(2) for batch in taken(loader)]

    assert len(set(run(0) + run(1))) == 16
    assert run(0) == run(0)


@TRANSFORMS
def test_draws_depend_on_neither_workers_nor_batches_nor_shards(transform):
    expected = by_label(ImageLoader(IMAGES, transform, 4, workers=1, prefetch=0))
    assert by_label(ImageLoader(IMAGES, transform, 3, workers=3, shuffle=True)) == expected
    first, second = (by_label(ImageLoader(IMAGES, transform, 2, shard=(k, 2))) for k in (0, 1))
    assert (first | second, len(first) + len(second)) == (expected, 11)


@TRANSFORMS
def test_resuming_in_the_middle_of_an_epoch(transform):
    unbroken, resumed = (ImageLoader(IMAGES, transform, 3, shuffle=True, workers=k) for k in (1, 2))
    taken(unbroken)
    resumed.load_state_dict(unbroken.state_dict())
    assert taken(resumed.iter_from(2)) == taken(unbroken)[2:]
    assert taken(resumed) == taken(unbroken)


def test_workers_run_together_and_keep_the_order():
    meeting = threading.Barrier(3, timeout=30)

    def transform(image, rng):
        meeting.wait()
        return image

    loader = ImageLoader(IMAGES[:9], transform, 4, workers=3)
    assert by_label(loader) == dict(enumerate(PIXELS[:9].tolist()))


def test_work_ahead_is_bounded_and_ends_with_the_pass():
    calls, before = [], set(threading.enumerate())
    many = IMAGES[[0] * 1000]
    batches = iter(ImageLoader(many, lambda image, rng: calls.append(1) or image, 4, workers=2))
    next(batches)
    threads = set(threading.enumerate()) - before
    next(thread for thread in threads if thread.name == "sampan-loader").join(0.2)
    batches.close()
    for thread in threads:
        thread.join(30)
        assert not thread.is_alive()
    assert len(calls) <= 3 * 4 + 8  # the batch, two more, and four images for each worker


@pytest.fixture
def flawed(pictures, write, monkeypatch):
    folder = pictures("cat/a.png", "cat/b.png", "dog/a.png", "dog/b.png")
    write(b"not an image", "cat/b.png")
    Image.new("RGB", (20, 20)).save(folder / "dog/a.png")
    monkeypatch.setattr("sampan.data.images.decoding.MAX_PIXELS", 100)
    return read_images(folder)


@pytest.mark.parametrize("workers", [1, 2])
def test_an_unreadable_or_oversized_image_is_named(flawed, workers):
    batches = iter(ImageLoader(flawed, CentreCrop(4), 1, workers=workers))
    next(batches)
    with pytest.raises(ValueError, match=r"cat.b\.png is not a readable"):
        next(batches)
    with pytest.raises(ValueError, match=r"dog.a\.png is too large"):
        taken(ImageLoader(flawed[2:], CentreCrop(4), 1, workers=workers))


def test_such_images_are_skipped_and_counted_on_request(flawed):
    with pytest.warns(UserWarning, match=r"skipped 2 of 4 images.*cat.b\.png.*dog.a\.png"):
        images = flawed.readable()
    [(pixels, labels)] = ImageLoader(images, None, 4)
    assert (pixels[:, 0, 0, 0].tolist(), labels.tolist()) == ([0, 30], [0, 1])
    with pytest.raises(ValueError, match="no image can be read"):
        flawed[1:3].readable()


def test_unequal_sizes_and_wrong_transforms_are_explained(pictures):
    pictures("a.png")
    images = read_images(pictures("b.png", size=(5, 5)))
    for load in [images.in_memory, lambda: taken(ImageLoader(images, None, 2))]:
        with pytest.raises(ValueError, match=r"b\.png comes as \(3, 5, 5\) but .*a\.png as"):
            load()
    with pytest.raises(ValueError, match=r"a\.png: a transform must return an 8-bit image"):
        taken(ImageLoader(images, lambda image, rng: np.asarray(image) / 255, 2))


def test_images_in_memory_are_batched_without_their_files(pictures):
    folder = pictures("cat/a.png", "dog/a.png", "dog/b.png")
    images = read_images(folder)[[2, 0]]
    expected = taken(ImageLoader(images, CentreCrop(3), 2))
    held = images.in_memory(CentreCrop(3))
    (folder / "cat/a.png").unlink()
    assert (held.size, held.names[:]) == ((3, 3), images.names[:])
    assert taken(ImageLoader(held, None, 2)) == expected


def test_arrays_are_augmented_a_batch_at_a_time(monkeypatch):
    monkeypatch.delattr(Images, "image")
    assert len(taken(ImageLoader(IMAGES, ShiftCrop(), 4))) == 3


# Large photographs are decoded once, and the cache never changes what is read.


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
    names, read = [], collection.read_image

    def noting(path, **options):
        if str(path).endswith(".bmp"):
            names.append(os.path.basename(path))
        return read(path, **options)

    monkeypatch.setattr(collection, "read_image", noting)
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
    monkeypatch.setattr(collection, "MAX_CACHE_BYTES", 10_000)  # two copies of 3,600 bytes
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
    monkeypatch.setattr(workers, "_QUIET_SECONDS", 0)
    photos.reduced(30)
    assert capsys.readouterr().err.endswith("reducing large images: 3/3\n")
