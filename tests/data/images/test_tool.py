import itertools
from collections import Counter

import numpy as np
import pytest
from PIL import Image, ImageEnhance

from sampan.data import ImageTool


def grid(width=12, height=8):
    """Red is a pixel's column and green its row, so a crop says where it came from."""
    rows, columns = np.indices((height, width), np.uint8)
    return Image.fromarray(np.dstack([columns, rows, columns * rows]))


def noise(width=12, height=8):
    return Image.fromarray(
        np.random.default_rng(0).integers(256, size=(height, width, 3), dtype="u1")
    )


def origins(tool):
    return [image.getpixel((0, 0))[:2] for image in tool]


def test_it_holds_a_list(tmp_path):
    grid().save(tmp_path / "a.png")
    tool = ImageTool([noise()]).load(tmp_path / "a.png").append(noise())
    tool.get().clear()
    assert tool.get() == list(tool) == [grid(), noise()]
    assert tool.load(tmp_path / "a.png", grey=True).get() == [grid().convert("L")]


def test_arrays_have_their_channels_first():
    pixels = ImageTool([noise(), grid()]).numpy()
    assert (pixels.shape, pixels.dtype) == ((2, 3, 8, 12), np.uint8)
    assert pixels[1, :, 3, 5].tolist() == [5, 3, 15]
    assert ImageTool([grid().convert("L")]).numpy().shape == (1, 1, 8, 12)


def test_a_branch_leaves_the_tool_and_its_images_alone():
    image = noise()
    tool = ImageTool([image], 0)
    branch = tool.flip(2, inplace=False).color_cast().enhance().crop5(4, 5)
    assert (len(branch), tool.get(), image) == (10, [noise()], noise())
    assert tool.flip(2) is tool
    assert len(tool) == 2


def test_resizing_keeps_the_aspect_and_is_bilinear():
    tool = ImageTool([noise(), noise(8, 13)]).resize_by_list([4, 16], 2)
    assert [image.size for image in tool] == [(6, 4), (24, 16), (4, 6), (16, 26)]
    assert tool[1] == noise().resize((24, 16), Image.Resampling.BILINEAR)


def test_ranges_exclude_their_ends():
    assert {x.height for x in ImageTool([grid()] * 50, 0).resize_by_range((3, 6))} == {3, 4, 5}
    turned = ImageTool([noise()] * 30, 0).rotate_by_range((-1, 1))
    expected = ImageTool([noise()]).rotate_by_list([-1, 0], 2)
    assert {x.tobytes() for x in turned} == {x.tobytes() for x in expected}


def test_rotation_is_anticlockwise_on_the_same_canvas():
    pixels = np.asarray(noise())
    (turned,) = ImageTool([noise()]).rotate_by_list([90])
    expected = np.pad(np.rot90(pixels[:, 2:10]), [(0, 0), (2, 2), (0, 0)])
    np.testing.assert_array_equal(turned, expected)


def test_the_five_crops():
    tool = ImageTool([grid()]).crop5((4, 3), 5)
    assert origins(tool) == [(0, 0), (0, 5), (8, 0), (8, 5), (4, 2)]
    assert {image.size for image in tool} == {(4, 3)}


def test_each_image_draws_its_own_distinct_cases_in_order():
    everything = origins(ImageTool([grid()]).crop5(4, 5))
    drawn = origins(ImageTool([grid()] * 200, 0).crop5(4, 2))
    assert set(zip(drawn[::2], drawn[1::2], strict=True)) == {
        *itertools.combinations(everything, 2)
    }


def test_the_three_squares_are_cut_before_they_are_resized():
    assert origins(ImageTool([grid(12, 8)]).crop3(8, 3)) == [(0, 0), (2, 0), (4, 0)]
    assert origins(ImageTool([grid(8, 13)]).crop3(8, 3)) == [(0, 0), (0, 2), (0, 5)]
    thirds = Image.fromarray(np.uint8([[10, 120, 250]]).repeat(6, 0).repeat(6, 1))
    squares = ImageTool([thirds]).crop3((3, 3), 3)
    assert [(x.size, x.getextrema()) for x in squares] == [((3, 3), (v, v)) for v in (10, 120, 250)]


def test_the_eight_crops_are_the_five_and_the_three():
    tool = ImageTool([noise()])
    expected = [*tool.crop5(4, 5, inplace=False), *tool.crop3(4, 3, inplace=False)]
    assert tool.crop8(4, 8).get() == expected


@pytest.mark.parametrize("padding", [0, 1])
def test_a_random_crop_takes_every_offset(padding):
    padded = np.pad(np.asarray(noise(5, 4)), [(padding, padding)] * 2 + [(0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3, 3)).reshape(-1, 27)
    crops = ImageTool([noise(5, 4)] * 300, 0).random_crop(3, padding)
    assert {x.tobytes() for x in crops} == {window.tobytes() for window in windows}


def test_resized_crops_span_the_areas_and_aspects():
    # Enlarging keeps the corners' values, and so the extent of the part.
    pixels = ImageTool([grid(100, 100)] * 300, 0).random_crop_resize((101, 100)).numpy()
    assert pixels.shape == (300, 3, 100, 101)
    width, height = (np.ptp(pixels[:, axis], axis=(1, 2)) + 1.0 for axis in (0, 1))
    area, aspect = width * height / 100**2, width / height
    assert 0.075 < area.min() < 0.1 < 0.9 < area.max() <= 1
    assert 0.72 < aspect.min() < 0.78 < 1.28 < aspect.max() < 1.39


def test_a_strip_that_no_crop_fits_is_resized_whole():
    (image,) = ImageTool([noise(200, 2)], 0).random_crop_resize(4)
    assert image == noise(200, 2).resize((4, 4), Image.Resampling.BILINEAR)


@pytest.mark.parametrize(("operation", "axis"), [(ImageTool.flip, 1), (ImageTool.flip_down, 0)])
def test_flips(operation, axis):
    mirrored, original = operation(ImageTool([noise()]), 2)
    np.testing.assert_array_equal(mirrored, np.flip(noise(), axis))
    assert original == noise()
    drawn = operation(ImageTool([noise()] * 400, 0)).get()
    assert 160 < drawn.count(mirrored) == 400 - drawn.count(original) < 240


def test_a_cast_shifts_whole_channels_independently_and_clips():
    image = Image.fromarray(np.uint8([[[0] * 3, [100] * 3, [255] * 3]]))
    pixels = ImageTool([image] * 500, 0).color_cast(2).numpy()[:, :, 0].astype(int)
    shifts = pixels[..., 1:2] - 100  # (images, channels, 1)
    np.testing.assert_array_equal(pixels, np.clip(shifts + np.array([0, 100, 255]), 0, 255))
    counts = Counter(shifts.ravel().tolist())
    assert sorted(counts) == [-2, -1, 0, 1, 2]
    assert counts[0] / shifts.size == pytest.approx(0.5 + 0.5 / 5, abs=0.05)
    assert (shifts == 0).all(1).mean() == pytest.approx(0.6**3, abs=0.06)
    assert ImageTool([image.convert("L")]).color_cast()[0].mode == "L"


def test_enhancing_changes_four_qualities_in_turn():
    class Highest(np.random.Generator):
        def random(self):
            return 0

        def uniform(self, low, high):
            return high

    expected = noise()
    for quality in ("Color", "Contrast", "Brightness", "Sharpness"):
        expected = getattr(ImageEnhance, quality)(expected).enhance(1.5)
    assert ImageTool([noise()], Highest(np.random.PCG64())).enhance(0.5).get() == [expected]


def test_enhancing_brightens_half_of_the_images_within_its_scale():
    levels = ImageTool([Image.new("L", (3, 3), 100)] * 400, 0).enhance(0.2).numpy()[:, 0, 0, 0]
    assert 80 <= levels.min() < 83 < 117 < levels.max() <= 120
    assert 0.42 < (levels == 100).mean() < 0.6


def test_the_generator_decides_every_draw():
    def augmented(seed):
        tool = ImageTool([noise(24, 16)] * 3, np.random.default_rng(seed))
        tool.resize_by_range((16, 24)).rotate_by_range((-9, 9)).random_crop(14, inplace=False)
        return tool.random_crop_resize(8).crop8(6).flip().color_cast().enhance().get()

    assert augmented(0) == augmented(0) != augmented(1)


def test_all_cases_draw_nothing():
    rng = np.random.default_rng(0)
    assert len(ImageTool([noise()], rng).resize_by_list([6, 8], 2).crop8(4, 8).flip(2)) == 32
    assert rng.random() == np.random.default_rng(0).random()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: x.crop5(4, 6), "number of cases, 5, not 6"),
        (lambda x: x.flip(0), "number of cases, 2, not 0"),
        (lambda x: x.resize_by_list([]), "number of cases, 0, not 1"),
        (lambda x: x.resize_by_list([0]), "1 pixel or more, not 0"),
        (lambda x: x.resize_by_range((8, 8)), r"\[8, 8\) is empty"),
        (lambda x: x.crop5((4, 9)), "4 x 9 patch does not fit in a 12 x 8 image"),
        (lambda x: x.random_crop(11, 1), "does not fit"),
        (lambda x: x.random_crop(4, -1), "padding must be"),
        (lambda x: x.random_crop(2.5), "in whole pixels, not 2.5"),
        (lambda x: x.crop3((4, 3)), "square patch"),
        (lambda x: x.color_cast(-1), "offset must be"),
        (lambda x: x.enhance(2), "scale must be"),
        (lambda x: x.append(grid().convert("P")), "RGB or L, not P"),
        (lambda x: x.append("a.png"), "not a str; use load"),
        (lambda x: x.set(grid()), r"write \[image\]"),
        (lambda x: x.append(grid(4, 4)).numpy(), "holds 12 x 8 RGB, 4 x 4 RGB"),
        (lambda x: x.set([]).numpy(), "holds none"),
    ],
)
def test_misuse(misuse, message):
    with pytest.raises((ValueError, TypeError), match=message):
        misuse(ImageTool([grid()]))
