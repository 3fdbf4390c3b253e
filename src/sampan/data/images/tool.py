"""Chains of operations that turn images into random variants, or into all of their variants."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Self, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from sampan.data.images.decoding import MAX_PIXELS, Source, read_image
from sampan.data.images.transforms import random_part, resized

if TYPE_CHECKING:
    from PIL.Image import Image, Transpose


T = TypeVar("T")

Size: TypeAlias = tuple[int, int]  # width, height
Box: TypeAlias = tuple[int, int, int, int]  # left, top, right, bottom


class ImageTool:
    """A list of RGB or grey Pillow images, and operations that replace each with its variants.

    An operation with a fixed set of cases draws `num_case` different ones for each image, and
    lists them in the set's order. Asking for all of them, as at test time, draws nothing. `rng`
    is a NumPy generator or a seed. Operations return the tool, or with `inplace=False` a new one
    that shares its generator. No image is ever drawn on. A `patch` is (width, height), or the side
    of a square.
    """

    def __init__(
        self, images: Iterable[Image] = (), rng: np.random.Generator | int | None = None
    ) -> None:
        self._rng = np.random.default_rng(rng)
        self.set(images)

    def __len__(self) -> int:
        return len(self._images)

    def __iter__(self) -> Iterator[Image]:
        return iter(self._images)

    def __getitem__(self, index: int) -> Image:
        return self._images[index]

    def load(self, source: Source, grey: bool = False) -> Self:
        """Hold just this image, as `read_image` decodes it."""
        return self.set([read_image(source, grey=grey)])

    def set(self, images: Iterable[Image]) -> Self:
        """Hold these images instead."""
        if not isinstance(images, Iterable):
            raise TypeError("ImageTool: expected a list of images; for one, write [image]")
        self._images = [_checked(image) for image in images]
        return self

    def append(self, image: Image) -> Self:
        """Hold one more image."""
        self._images.append(_checked(image))
        return self

    def get(self) -> list[Image]:
        """The images, in a new list."""
        return list(self._images)

    def numpy(self) -> NDArray[np.uint8]:
        """The pixels, as (images, channels, height, width)."""
        kinds = sorted({f"{x.width} x {x.height} {x.mode}" for x in self._images})
        if len(kinds) != 1:
            raise ValueError(
                "ImageTool.numpy: an array needs images of one size and mode, but the tool holds "
                f"{', '.join(kinds) or 'none'}"
            )
        pixels = np.stack([np.atleast_3d(np.asarray(image)) for image in self._images])
        return np.ascontiguousarray(pixels.transpose(0, 3, 1, 2))

    def resize_by_list(
        self, sizes: Sequence[int], num_case: int = 1, *, inplace: bool = True
    ) -> Self:
        """Bring the short side to listed sizes, keeping the aspect."""
        return self._vary(
            lambda image: [_scaled(image, size) for size in self._choose(sizes, num_case)], inplace
        )

    def resize_by_range(self, bounds: tuple[int, int], *, inplace: bool = True) -> Self:
        """Bring the short side to a size from [low, high), keeping the aspect."""
        return self._vary(lambda image: [_scaled(image, self._within(bounds))], inplace)

    def rotate_by_list(
        self, angles: Sequence[float], num_case: int = 1, *, inplace: bool = True
    ) -> Self:
        """Turn anticlockwise by listed degrees, on a black canvas of the same size."""
        return self._vary(
            lambda image: [_rotated(image, x) for x in self._choose(angles, num_case)], inplace
        )

    def rotate_by_range(self, bounds: tuple[int, int], *, inplace: bool = True) -> Self:
        """Turn anticlockwise by whole degrees from [low, high)."""
        return self._vary(lambda image: [_rotated(image, self._within(bounds))], inplace)

    def crop5(self, patch: int | Size, num_case: int = 1, *, inplace: bool = True) -> Self:
        """The cases are the left-top, left-bottom, right-top, right-bottom and centre patches."""
        size = _size_of(patch)
        return self._crop(lambda image: _corners_and_centre(image, size), size, num_case, inplace)

    def crop3(self, patch: int | Size, num_case: int = 1, *, inplace: bool = True) -> Self:
        """The cases are the largest squares at the start, middle and end of the long side."""
        return self._crop(_largest_squares, _square_of(patch), num_case, inplace)

    def crop8(self, patch: int | Size, num_case: int = 1, *, inplace: bool = True) -> Self:
        """The cases are those of `crop5` and then those of `crop3`."""
        size = _square_of(patch)
        return self._crop(
            lambda x: _corners_and_centre(x, size) + _largest_squares(x), size, num_case, inplace
        )

    def random_crop(self, patch: int | Size, padding: int = 0, *, inplace: bool = True) -> Self:
        """A patch from anywhere in the image and a black border of `padding` pixels around it."""
        size = _size_of(patch)
        if padding < 0:
            raise ValueError(f"ImageTool: padding must be 0 or more, not {padding}")
        return self._vary(lambda x: [x.crop(self._anywhere(x, size, padding))], inplace)

    def random_crop_resize(self, patch: int | Size, *, inplace: bool = True) -> Self:
        """A part with 8% to 100% of the area and an aspect from 3/4 to 4/3, resized to `patch`."""
        size = _size_of(patch)
        return self._vary(lambda x: [resized(random_part(x, self._rng) or x, size)], inplace)

    def flip(self, num_case: int = 1, *, inplace: bool = True) -> Self:
        """The cases are the image mirrored left to right, and the image as it is."""
        from PIL.Image import Transpose

        return self._mirror(Transpose.FLIP_LEFT_RIGHT, num_case, inplace)

    def flip_down(self, num_case: int = 1, *, inplace: bool = True) -> Self:
        """The cases are the image mirrored top to bottom, and the image as it is."""
        from PIL.Image import Transpose

        return self._mirror(Transpose.FLIP_TOP_BOTTOM, num_case, inplace)

    def color_cast(self, offset: int = 20, *, inplace: bool = True) -> Self:
        """Add a whole number from -offset to offset to each channel, half of the time."""
        if offset < 0:
            raise ValueError(f"ImageTool: offset must be 0 or more, not {offset}")

        def cast(image: Image) -> list[Image]:
            shape = len(image.getbands()), 1
            shifts = self._rng.integers(-offset, offset, shape, endpoint=True)
            levels = np.arange(256) + shifts * self._rng.integers(2, size=shape)  # (channels, 256)
            return [image.point(levels.clip(0, 255).ravel().tolist())]

        return self._vary(cast, inplace)

    def enhance(self, scale: float = 0.2, *, inplace: bool = True) -> Self:
        """Multiply colour, contrast, brightness and sharpness by 1 ± scale, each half the time."""
        from PIL.ImageEnhance import Brightness, Color, Contrast, Sharpness

        if not 0 <= scale <= 1:
            raise ValueError(f"ImageTool: scale must be from 0 to 1, not {scale}")

        def enhanced(image: Image) -> list[Image]:
            for quality in (Color, Contrast, Brightness, Sharpness):
                if self._rng.random() < 0.5:
                    image = quality(image).enhance(self._rng.uniform(1 - scale, 1 + scale))
            return [image]

        return self._vary(enhanced, inplace)

    def _vary(self, variants: Callable[[Image], list[Image]], inplace: bool) -> Self:
        images = [variant for image in self._images for variant in variants(image)]
        return self.set(images) if inplace else type(self)(images, self._rng)

    def _crop(
        self, boxes: Callable[[Image], list[Box]], size: Size, num_case: int, inplace: bool
    ) -> Self:
        def crops(image: Image) -> list[Image]:
            return [resized(image.crop(box), size) for box in self._choose(boxes(image), num_case)]

        return self._vary(crops, inplace)

    def _mirror(self, way: Transpose, num_case: int, inplace: bool) -> Self:
        def cases(image: Image) -> list[Image]:
            chosen = self._choose((True, False), num_case)
            return [image.transpose(way) if mirrored else image for mirrored in chosen]

        return self._vary(cases, inplace)

    def _choose(self, cases: Sequence[T], count: int) -> Sequence[T]:
        if not 1 <= count <= len(cases):
            raise ValueError(
                f"ImageTool: num_case must be from 1 to the number of cases, {len(cases)}, "
                f"not {count}"
            )
        if count == len(cases):
            return cases
        return [cases[index] for index in sorted(self._rng.permutation(len(cases))[:count])]

    def _within(self, bounds: tuple[int, int]) -> int:
        low, high = bounds
        if low >= high:
            raise ValueError(f"ImageTool: [{low}, {high}) is empty, since a range excludes its end")
        return int(self._rng.integers(low, high))

    def _anywhere(self, image: Image, size: Size, padding: int) -> Box:
        across, down = _room_around(size, image, padding)
        left, top = (int(self._rng.integers(room + 1)) - padding for room in (across, down))
        return _box_at(left, top, size)


def _checked(image: Image) -> Image:
    mode = getattr(image, "mode", None)
    if mode is None:
        raise TypeError(
            f"ImageTool: expected a Pillow image, not a {type(image).__name__}; "
            "use load for a file, or PIL.Image.fromarray for an array"
        )
    if mode not in ("RGB", "L"):
        raise ValueError(
            f"ImageTool: an image's mode must be RGB or L, not {mode}; use load, which converts it"
        )
    return image


def _scaled(image: Image, shorter: int) -> Image:
    if shorter < 1:
        raise ValueError(f"ImageTool: a size must be 1 pixel or more, not {shorter}")
    width, height = (side * shorter // min(image.size) for side in image.size)
    if width * height > MAX_PIXELS:
        raise ValueError(
            f"ImageTool: a {image.width} x {image.height} image would grow to {width} x {height}, "
            f"and the limit is {MAX_PIXELS:,} pixels; crop it first"
        )
    return resized(image, (width, height))


def _rotated(image: Image, degrees: float) -> Image:
    from PIL.Image import Resampling

    return image.rotate(degrees, Resampling.BILINEAR)


def _size_of(patch: int | Size) -> Size:
    sides = tuple(patch) if isinstance(patch, Iterable) else (patch, patch)
    if len(sides) != 2 or not all(isinstance(x, int | np.integer) and x > 0 for x in sides):
        raise ValueError(
            f"ImageTool: patch must be a side or (width, height), in whole pixels, not {patch}"
        )
    return sides[0], sides[1]


def _square_of(patch: int | Size) -> Size:
    width, height = _size_of(patch)
    if width != height:
        raise ValueError(f"ImageTool: crop3 and crop8 need a square patch, not {width} x {height}")
    return width, height


def _room_around(size: Size, image: Image, padding: int = 0) -> Size:
    across, down = (x + 2 * padding - part for x, part in zip(image.size, size, strict=True))
    if across < 0 or down < 0:
        raise ValueError(
            f"ImageTool: a {size[0]} x {size[1]} patch does not fit in a {image.width} x "
            f"{image.height} image; resize the image first"
        )
    return across, down


def _box_at(left: int, top: int, size: Size) -> Box:
    return left, top, left + size[0], top + size[1]


def _corners_and_centre(image: Image, size: Size) -> list[Box]:
    across, down = _room_around(size, image)
    corners = [_box_at(left, top, size) for left in (0, across) for top in (0, down)]
    return [*corners, _box_at(across // 2, down // 2, size)]


def _largest_squares(image: Image) -> list[Box]:
    size = min(image.size), min(image.size)
    across, down = _room_around(size, image)  # one of them is zero
    return [_box_at(across * halves // 2, down * halves // 2, size) for halves in range(3)]
