"""The standard crops, against brute force and against torchvision."""

from collections import Counter
from itertools import product

import numpy as np
import pytest
from PIL import Image

from sampan.data import CentreCrop, RandomResizedCrop, ShiftCrop, TenCrop


def noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(1, 256, (height, width, 3), np.uint8))


@pytest.mark.parametrize("flip", [False, True])
def test_shift_crop_draws_every_shift_and_mirror_equally_often(flip):
    image, rng = noise(5, 4), np.random.default_rng(0)
    padded = np.pad(np.asarray(image), [(1, 1), (1, 1), (0, 0)])
    cases = {
        padded[top : top + 4, left : left + 5][:, ::step].tobytes()
        for top, left, step in product(range(3), range(3), [1, -1][: 1 + flip])
    }
    copies = np.stack([np.asarray(image).transpose(2, 0, 1)] * 400 * len(cases))
    batch = ShiftCrop(1, flip).whole_batch(copies, rng.random((len(copies), 4)))
    counts = Counter(pixels.transpose(1, 2, 0).tobytes() for pixels in batch)
    assert set(counts) == cases
    assert 320 < min(counts.values()) < max(counts.values()) < 480  # four deviations
    assert {ShiftCrop(1, flip)(image, rng).tobytes() for _ in range(200)} == cases


def test_random_crops_keep_to_their_scale_and_ratio(monkeypatch):
    crop, rng = RandomResizedCrop(8, scale=(0.25, 0.5)), np.random.default_rng(0)
    image, boxes, cut = Image.new("L", (600, 500)), [], Image.Image.crop
    monkeypatch.setattr(Image.Image, "crop", lambda x, box: boxes.append(box) or cut(x, box))
    for _ in range(500):
        crop(image, rng)
    left, top, right, bottom = np.array(boxes).T
    areas, ratios = (right - left) * (bottom - top) / 300_000, (right - left) / (bottom - top)
    np.testing.assert_allclose([areas.min(), areas.max()], [0.25, 0.5], atol=0.01)
    np.testing.assert_allclose([ratios.min(), ratios.max()], [3 / 4, 4 / 3], atol=0.01)
    assert min(left.min(), top.min(), 600 - right.max(), 500 - bottom.max()) in (0, 1)
    crop(Image.new("L", (1000, 3)), rng)
    assert boxes[-1] == (498, 0, 502, 3)


def test_a_random_crop_is_mirrored_only_if_asked():
    image, rng = noise(6, 6), np.random.default_rng(0)
    both = [image.tobytes(), np.asarray(image)[:, ::-1].tobytes()]
    for flip in (False, True):
        whole = RandomResizedCrop(6, (1, 1), (1, 1), flip)
        assert {whole(image, rng).tobytes() for _ in range(20)} == set(both[: 1 + flip])


def test_the_long_side_rounds_down_and_a_margin_rounds_to_even():
    image = noise(31, 20)  # 13.95 wide at a height of 9, which leaves margins of 3.5 and 1.5
    resized = np.asarray(image.resize((13, 9), Image.Resampling.BICUBIC))
    np.testing.assert_array_equal(CentreCrop(6, 9, "bicubic")(image), resized[2:8, 4:10])
    corners = [(0, 0), (0, 7), (3, 0), (3, 7), (2, 4)]
    views = [x[t : t + 6, k : k + 6] for x in (resized, resized[:, ::-1]) for t, k in corners]
    np.testing.assert_array_equal(TenCrop(6, 9, "bicubic")(image), views)


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic"])
def test_pixels_are_those_of_torchvision(interpolation):
    peer = pytest.importorskip("torchvision.transforms", reason="torchvision is the oracle")
    resize = peer.Resize(19, peer.InterpolationMode(interpolation))
    for width, height, size in product([7, 19, 40, 53], [19, 22, 47], [14, 16, 19]):
        image = noise(width, height)
        for ours, theirs in [(CentreCrop, peer.CenterCrop), (TenCrop, peer.TenCrop)]:
            expected = theirs(size)(resize(image))
            np.testing.assert_array_equal(ours(size, 19, interpolation)(image), expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: CentreCrop(224, 200), "a crop of 224 does not fit"),
        (lambda: TenCrop(0), "size must be a whole number"),
        (lambda: CentreCrop(8, interpolation="cubic"), "interpolation is one of"),
        (lambda: RandomResizedCrop(8, scale=(1, 0.5)), "scale must be"),
        (lambda: ShiftCrop(-1), "padding must be"),
    ],
)
def test_impossible_crops(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_only_the_middle_of_a_thin_strip_is_enlarged():
    strip = noise(1, 20_000)
    assert TenCrop(8)(strip) == TenCrop(8)(strip.crop((0, 9992, 1, 10_008)))
