"""`torchvision.transforms.functional`, on PIL images and on tensors (..., channels, height, width).

Pillow does the work on its own images, as it does for torchvision. Tensors have other formulas,
which are compositions, so they have gradients and run on any device. But one example is too small
to be worth the tape: it is computed at once, and the most common steps go straight to NumPy.
"""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

import sampan as sp
from sampan.core.context import context
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import adopt_array, array_of, storage_of
from sampan.ir import dtypes
from sampan.ir.dtypes import DType
from sampan.ir.node import Array
from sampan.nn import functional as F

__all__ = [
    *("InterpolationMode", "adjust_brightness", "adjust_contrast", "adjust_gamma", "adjust_hue"),
    *("adjust_saturation", "adjust_sharpness", "affine", "autocontrast", "center_crop"),
    *("convert_image_dtype", "crop", "equalize", "erase", "five_crop", "gaussian_blur"),
    *("get_dimensions", "get_image_num_channels", "get_image_size", "hflip", "invert"),
    *("normalize", "pad", "pil_to_tensor", "posterize", "resize", "resized_crop"),
    *("rgb_to_grayscale", "rotate", "solarize", "ten_crop", "to_grayscale", "to_pil_image"),
    *("to_tensor", "vflip"),
]

Picture: TypeAlias = Any  # a PIL image or a tensor; a function gives the kind that it is given
Ints: TypeAlias = int | Sequence[int]
Floats: TypeAlias = float | Sequence[float]
Function = TypeVar("Function", bound=Callable[..., Any])


class InterpolationMode(enum.Enum):
    NEAREST = "nearest"
    NEAREST_EXACT = "nearest-exact"
    BILINEAR = "bilinear"
    BICUBIC = "bicubic"
    BOX = "box"
    HAMMING = "hamming"
    LANCZOS = "lanczos"

    @classmethod
    def _missing_(cls, value: Any) -> InterpolationMode:
        """Programs also give Pillow's constants."""
        return cls[Image.Resampling(value).name]

    @property
    def in_pillow(self) -> Image.Resampling:
        return Image.Resampling[self.name.removesuffix("_EXACT")]


Interpolation: TypeAlias = InterpolationMode | int | str


def is_plain(x: Tensor) -> bool:
    """Whether its value is ready on the host, and no gradient or trace follows it."""
    storage = storage_of(x)
    return not (context.trace or storage.place or storage.tape is not None or x.requires_grad)


def values_of(x: Any) -> Array:
    """Those of a tensor, an image or an array, which are not to be written to."""
    return array_of(x, "an image transform") if isinstance(x, Tensor) else np.asarray(x)


def copied(values: Array) -> Tensor:
    return adopt_array(values.copy(), dtypes.from_numpy(values.dtype))


def _at_once(function: Function) -> Function:
    """Keep the work on a plain tensor off the tape, where each random size would be a new form."""

    @functools.wraps(function)
    def run(img: Picture, *args: Any, **kwargs: Any) -> Any:
        if isinstance(img, Tensor) and is_plain(img):
            with sp.eager():
                return function(img, *args, **kwargs)
        return function(img, *args, **kwargs)

    return cast("Function", run)


def _is_pil(img: Picture) -> bool:
    if isinstance(img, Tensor) and img.ndim >= 2:
        return False
    if isinstance(img, Image.Image):
        return True
    raise TypeError(
        f"expected a PIL image or a tensor (..., height, width), not {type(img).__name__} "
        f"{getattr(img, 'shape', '')}; ToTensor and ToPILImage convert arrays"
    )


def pair(value: Any) -> tuple[Any, Any]:
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    if len(values) not in (1, 2):
        raise ValueError(f"expected one number or two, not {value}")
    return values[0], values[-1]


def get_dimensions(img: Picture) -> list[int]:
    if _is_pil(img):
        return [len(img.getbands()), img.height, img.width]
    return [1, *img.shape][-3:]


def get_image_size(img: Picture) -> list[int]:
    return get_dimensions(img)[:0:-1]


def get_image_num_channels(img: Picture) -> int:
    return get_dimensions(img)[0]


# Conversions


def to_tensor(pic: Image.Image | Array) -> Tensor:
    planes = _planes(pic)
    if planes.dtype == np.uint8:
        scaled = planes.astype(np.float32, order="C")
        scaled /= 255
        return adopt_array(scaled, dtypes.float32)
    is_bilevel = planes.dtype == bool and isinstance(pic, Image.Image)
    return copied(planes.astype(np.float32) if is_bilevel else planes)


def pil_to_tensor(pic: Image.Image | Array) -> Tensor:
    return copied(_planes(pic))


def _planes(pic: Image.Image | Array) -> Array:
    if not isinstance(pic, np.ndarray | Image.Image):
        raise TypeError(f"expected a PIL image or an array, not {type(pic).__name__}")
    pixels = np.asarray(pic)
    if pixels.ndim not in (2, 3):
        raise ValueError(f"an image is (height, width[, channels]), not {pixels.shape}")
    return pixels[None] if pixels.ndim == 2 else pixels.transpose(2, 0, 1)


def to_pil_image(pic: Tensor | Array, mode: str | None = None) -> Image.Image:
    pixels = values_of(pic)
    if isinstance(pic, Tensor) and pic.ndim == 3:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim not in (2, 3) or math.prod(pixels.shape[2:]) > 4:
        raise ValueError(f"to_pil_image: {pic.shape} is not one image of at most 4 channels")
    if pixels.dtype.kind == "f" and mode != "F":
        pixels = (pixels * 255).astype(np.uint8)
    image = Image.fromarray((pixels[..., 0] if pixels.shape[2:] == (1,) else pixels).copy())
    if mode is None or mode == image.mode:
        return image
    if not 1 < Image.getmodebands(mode) == len(image.getbands()):
        raise ValueError(f"to_pil_image: {pixels.dtype} {pic.shape} cannot have the mode {mode}")
    return Image.frombytes(mode, image.size, image.tobytes())


def convert_image_dtype(image: Tensor, dtype: DType = dtypes.float32) -> Tensor:
    if image.dtype is dtype:
        return image
    if image.dtype is dtypes.uint8 and dtype is dtypes.float32 and is_plain(image):
        return copied(values_of(image) / np.float32(255))
    return _rescaled(image, dtype)


@_at_once
def _rescaled(img: Tensor, dtype: DType) -> Tensor:
    old, new = _white(img.dtype), _white(dtype)
    if dtype.is_floating_point:
        return img.to(dtype) / old
    if not img.is_floating_point():
        is_wider = new > old
        return img.to(dtype) * ((new + 1) // (old + 1)) if is_wider else _narrowed(img, dtype)
    if new >= 2**img.dtype.digits:
        raise RuntimeError(f"{img.dtype.name} is too coarse for the levels of {dtype.name}")
    return (img * (new + 0.999)).to(dtype)  # every level has an equal share of 0 to 1


def _narrowed(img: Tensor, dtype: DType) -> Tensor:
    return (img // ((_white(img.dtype) + 1) // (_white(dtype) + 1))).to(dtype)


def _white(dtype: DType) -> int:
    return 1 if dtype.is_floating_point else int(dtypes.bounds(dtype)[1])


def _real(img: Tensor) -> Tensor:
    return img if img.dtype is dtypes.float64 else img.float()


def _rounded(values: Tensor, dtype: DType) -> Tensor:
    return (values if dtype.is_floating_point else values.round()).to(dtype)


def normalize(tensor: Tensor, mean: Any, std: Any, inplace: bool = False) -> Tensor:
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
        found = tensor.dtype.name if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(f"normalize: expected a tensor of floats, not {found}; use ToTensor first")
    mean, std = _by_channel(mean, tensor.dtype), _by_channel(std, tensor.dtype)
    if isinstance(std, np.ndarray) and np.count_nonzero(std) < std.size:
        raise ValueError("normalize: std has a zero")
    if tensor.ndim < 3 or not {*mean.shape[-3:-2], *std.shape[-3:-2]} <= {1, tensor.shape[-3]}:
        raise RuntimeError(
            f"normalize: mean {mean.shape} and std {std.shape} do not fit the channels of "
            f"{tensor.shape}, which is to be (..., channels, height, width)"
        )
    if isinstance(mean, np.ndarray) and isinstance(std, np.ndarray) and is_plain(tensor):
        values = np.subtract(values_of(tensor), mean, order="C")
        values /= std
        result = adopt_array(values, tensor.dtype)
    else:
        result = (tensor - mean) / std
    return tensor.copy_(result) if inplace else result


def _by_channel(values: Any, dtype: DType) -> Any:
    is_live = isinstance(values, Tensor) and not is_plain(values)
    values = values.to(dtype) if is_live else np.asarray(values, dtype.numpy)
    return values.reshape(-1, 1, 1) if values.ndim == 1 else values


# Geometry


def hflip(img: Picture) -> Picture:
    if _is_pil(img):
        return img.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return copied(values_of(img)[..., ::-1]) if is_plain(img) else img.flip(-1)


def vflip(img: Picture) -> Picture:
    if _is_pil(img):
        return img.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    return copied(values_of(img)[..., ::-1, :]) if is_plain(img) else img.flip(-2)


def crop(img: Picture, top: int, left: int, height: int, width: int) -> Picture:
    """What lies outside the image is black."""
    if _is_pil(img):
        return img.crop((left, top, left + width, top + height))
    beyond = [-left, -top, left + width - img.shape[-1], top + height - img.shape[-2]]
    if max(beyond) > 0:
        img, top, left = pad(img, [max(x, 0) for x in beyond]), max(top, 0), max(left, 0)
    return img[..., top : top + height, left : left + width]


def center_crop(img: Picture, output_size: Ints) -> Picture:
    size = [int(x) for x in pair(output_size)]
    spare = (old - new for old, new in zip(get_dimensions(img)[1:], size, strict=True))
    top, left = (round(x / 2) if x >= 0 else -(-x // 2) for x in spare)
    return crop(img, top, left, *size)


def five_crop(img: Picture, size: Ints) -> tuple[Picture, ...]:
    (height, width), (_, rows, columns) = pair(size), get_dimensions(img)
    if height > rows or width > columns:
        raise ValueError(f"a crop of {(height, width)} is larger than the image {(rows, columns)}")
    corners = [(top, left) for top in (0, rows - height) for left in (0, columns - width)]
    return *(crop(img, *corner, height, width) for corner in corners), center_crop(img, size)


def ten_crop(img: Picture, size: Ints, vertical_flip: bool = False) -> tuple[Picture, ...]:
    return five_crop(img, size) + five_crop(vflip(img) if vertical_flip else hflip(img), size)


def pad(img: Picture, padding: Ints, fill: Any = 0, padding_mode: str = "constant") -> Picture:
    """`padding` is for all sides, for (left and right, top and bottom), or for each of the four."""
    sides = list(padding) if isinstance(padding, Sequence) else [padding]
    if len(sides) not in (1, 2, 4):
        raise ValueError(f"pad: padding must be 1, 2 or 4 numbers, not {padding}")
    if padding_mode not in ("constant", "edge", "reflect", "symmetric"):
        raise ValueError(f"pad: {padding_mode!r} is not constant, edge, reflect or symmetric")
    left, top, right, bottom = sides = sides * (4 // len(sides))
    _, height, width = get_dimensions(img)
    if min(sides) < 0:
        left, top, right, bottom = (max(-x, 0) for x in sides)
        img = crop(img, top, left, height - top - bottom, width - left - right)
        return pad(img, [max(x, 0) for x in sides], fill, padding_mode)
    if padding_mode != "constant":
        rows = _padded_positions(height, top, bottom, padding_mode)
        return _picked(img, rows, _padded_positions(width, left, right, padding_mode))
    if _is_pil(img):
        return ImageOps.expand(img, (left, top, right, bottom), _colour(img, fill))
    shape = (*img.shape[:-2], top + height + bottom, left + width + right)
    inside = ..., slice(top, top + height), slice(left, left + width)
    if not is_plain(img):
        canvas = img.new_zeros(shape) + _fill_for(img, fill)
        canvas[inside] = img
        return canvas
    values = np.full(shape, _fill_for(img, fill))
    values[inside] = values_of(img)
    return adopt_array(values, img.dtype)


@functools.lru_cache(256)
def _padded_positions(length: int, before: int, after: int, mode: Any) -> Array:
    return np.pad(np.arange(length), (before, after), mode)


def _picked(img: Picture, rows: Array, columns: Array) -> Picture:
    if _is_pil(img):
        picked = Image.fromarray(np.asarray(img).take(rows, 0).take(columns, 1))
        if img.mode == "P":
            picked.putpalette(img.getpalette())
        return picked
    if is_plain(img):
        return adopt_array(values_of(img).take(rows, -2).take(columns, -1), img.dtype)
    return img[..., rows, :][..., columns]


def _colour(img: Image.Image, fill: Any) -> Any:
    count, number = len(img.getbands()), float if img.mode == "F" else int
    levels = [number(x) for x in (fill if isinstance(fill, Sequence) else [fill or 0])]
    if len(levels) not in (1, count):
        raise ValueError(f"fill {fill} does not suit an image of {count} channels")
    return levels[0] if count == 1 else tuple(levels * (count // len(levels)))


def _fill_for(img: Tensor, fill: Any) -> Array:
    return cast("Array", _by_channel(0 if fill is None else fill, img.dtype))


@_at_once
def resize(
    img: Picture,
    size: Ints | None,
    interpolation: Interpolation = InterpolationMode.BILINEAR,
    max_size: int | None = None,
    antialias: bool | None = True,
) -> Picture:
    mode, (_, *old) = InterpolationMode(interpolation), get_dimensions(img)
    new = _resized_shape(old, size, max_size)
    if new == old:
        return img
    if _is_pil(img):
        return img.resize(new[::-1], mode.in_pillow)
    is_smooth = mode.value in ("bilinear", "bicubic")
    antialias, planes = is_smooth and bool(antialias), _real(img).reshape(1, -1, *old)
    if antialias and planes.dtype is dtypes.float32 and is_plain(planes):
        # The filters are the same, and Pillow is several times as fast as uncompiled code.
        images = map(Image.fromarray, values_of(planes)[0])
        planes = copied(np.array([x.resize((new[1], new[0]), mode.in_pillow) for x in images]))
    else:
        planes = F.interpolate(planes, new, mode=mode.value, antialias=antialias)
    if img.dtype is dtypes.uint8:
        planes = planes.clamp(0, 255)
    return _rounded(planes.reshape(*img.shape[:-2], *new), img.dtype)


def _resized_shape(old: list[int], size: Ints | None, max_size: int | None) -> list[int]:
    """One number is the short side's length, and `max_size` bounds the long side."""
    if isinstance(size, Sequence) and len(size) != 1:
        if max_size is not None:
            raise ValueError("resize: max_size goes only with a size of one number")
        return list(pair(size))
    short, long = sorted(old)
    if size is not None:
        wanted = pair(size)[0]
        if max_size is not None and max_size < wanted:
            raise ValueError(f"resize: max_size {max_size} is less than size {size}")
        short, long = wanted, int(wanted * long / short)
    if max_size is not None and (size is None or long > max_size):
        short, long = int(max_size * short / long), max_size
    return [short, long] if old[0] < old[1] else [long, short]


def resized_crop(
    img: Picture,
    top: int,
    left: int,
    height: int,
    width: int,
    size: Ints,
    interpolation: Interpolation = InterpolationMode.BILINEAR,
    antialias: bool | None = True,
) -> Picture:
    return resize(crop(img, top, left, height, width), size, interpolation, None, antialias)


def rotate(
    img: Picture,
    angle: float,
    interpolation: Interpolation = InterpolationMode.NEAREST,
    expand: bool = False,
    center: Sequence[float] | None = None,
    fill: Floats | None = None,
) -> Picture:
    mode, size = InterpolationMode(interpolation), get_image_size(img)
    if _is_pil(img):
        return img.rotate(angle, mode.in_pillow, expand, center, fillcolor=_colour(img, fill))
    half = np.divide(size, 2)
    matrix = _inverse_map(np.zeros(2) if center is None else center - half, -angle)
    if expand:
        middle, reach = matrix[:, 2] + half, abs(matrix[:, :2]) @ half
        low, high = np.round([middle - reach, middle + reach], 4)  # a right angle gains no row
        size = (np.ceil(high) - np.floor(low)).astype(int).tolist()
    return _warped(img, matrix, size, mode, fill)


def affine(
    img: Picture,
    angle: float,
    translate: Sequence[float],
    scale: float,
    shear: Floats,
    interpolation: Interpolation = InterpolationMode.NEAREST,
    fill: Floats | None = None,
    center: Sequence[float] | None = None,
) -> Picture:
    if scale <= 0:
        raise ValueError(f"affine: scale must be positive, not {scale}")
    mode, size = InterpolationMode(interpolation), get_image_size(img)
    half = np.divide(size, 2)
    pivot = half if center is None else np.array(center)
    shear = pair(shear) if isinstance(shear, Sequence) else (shear, 0)
    if not _is_pil(img):
        matrix = _inverse_map(pivot - half, angle, translate, scale, shear)
        return _warped(img, matrix, size, mode, fill)
    numbers = _inverse_map(pivot, angle, translate, scale, shear).ravel().tolist()
    colour = _colour(img, fill)
    return img.transform(size, Image.Transform.AFFINE, numbers, mode.in_pillow, fillcolor=colour)


def _inverse_map(
    pivot: Array,
    angle: float,
    shift: Sequence[float] = (0, 0),
    scale: float = 1,
    shear: Sequence[float] = (0, 0),
) -> Array:
    """(2, 3), from (x, y, 1) to where it was before it was sheared, turned, scaled and shifted."""
    cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    along_x, along_y = (math.tan(math.radians(x)) for x in shear)
    unsheared = np.array([[1 + along_x * along_y, along_x], [along_y, 1]])
    linear = unsheared @ np.array([[cos, sin], [-sin, cos]]) / scale
    return np.column_stack([linear, pivot - linear @ (pivot + np.array(shift))])


@_at_once
def _warped(
    img: Tensor, matrix: Array, size: list[int], mode: InterpolationMode, fill: Floats | None
) -> Tensor:
    """`matrix` counts from the centres of both images."""
    across, down = (np.arange(n) - (n - 1) / 2 for n in size)
    (height, width), pixels = img.shape[-2:], _real(img).flatten(-2)

    def taps(row: Array, length: int) -> list[tuple[Array, Array]]:
        """Along one axis, the positions that each new pixel reads, and their weights."""
        exact = row[0] * across + row[1] * down[:, None] + row[2] + (length - 1) / 2
        if mode is InterpolationMode.NEAREST:
            found = [(np.rint(exact), np.ones_like(exact))]
        elif mode is InterpolationMode.BILINEAR:
            found = [(np.floor(exact), 1 - exact % 1), (np.floor(exact) + 1, exact % 1)]
        else:
            raise ValueError(f"a tensor is turned by nearest or bilinear, not by {mode.value}")
        return [
            (at.clip(0, length - 1).astype(int), weight * ((at >= 0) & (at < length)))
            for at, weight in found
        ]

    reads = [
        (y * width + x, (a * b).astype(pixels.dtype.numpy))
        for y, a in taps(matrix[1], height)
        for x, b in taps(matrix[0], width)
    ]
    result: Any = sum(pixels[..., positions] * weight for positions, weight in reads)
    if fill is not None:
        covered = sum(weight for _, weight in reads)
        result = result * covered + (1 - covered) * _fill_for(pixels, fill)
    return _rounded(result, img.dtype)


@_at_once
def erase(img: Tensor, i: int, j: int, h: int, w: int, v: Any, inplace: bool = False) -> Tensor:
    if _is_pil(img):
        raise TypeError("erase: expected a tensor, not a PIL image; use ToTensor first")
    img = img if inplace else img.clone()
    img[..., i : i + h, j : j + w] = v
    return img


# Colours

_HUE_PHASES = np.array([5, 3, 1], np.float32)[:, None, None]  # of red, green and blue


def _channels(img: Tensor) -> int:
    if img.ndim < 3 or img.shape[-3] not in (1, 3):
        raise TypeError(f"expected an image (..., 1 or 3, height, width), not {img.shape}")
    return img.shape[-3]


def _computed(formula: Callable[..., Any], *images: Tensor) -> Tensor:
    """`formula` is given a library and floats: Sampan's, or if possible the quicker NumPy's."""
    reals = [_real(x) for x in images]
    if all(map(is_plain, reals)):
        return copied(formula(np, *map(values_of, reals))).to(images[0].dtype)
    return cast("Tensor", formula(sp, *reals)).to(images[0].dtype)


def _luma(xp: Any, rgb: Any) -> Any:
    return rgb[..., :1, :, :] * 0.2989 + rgb[..., 1:2, :, :] * 0.587 + rgb[..., 2:, :, :] * 0.114


def _hue_turned(turns: float, xp: Any, rgb: Any) -> Any:
    red, green, blue = (rgb[..., n : n + 1, :, :] for n in range(3))
    value = xp.maximum(xp.maximum(red, green), blue)
    chroma = value - xp.minimum(xp.minimum(red, green), blue)
    hue = xp.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    hue = xp.where(value == red, green - blue, hue) / xp.where(chroma == 0, 1.0, chroma)
    phase = (hue + (_HUE_PHASES + 6 * turns)) % 6  # in sixths of a turn
    rgb = value - chroma * xp.minimum(phase, 4 - phase).clip(0, 1)
    return xp.where(rgb == value, value, rgb.clip(0, 1))


def _blend(img: Tensor, other: Tensor, share: float) -> Tensor:
    if share < 0:
        raise ValueError(f"the factor of an adjustment cannot be negative, as {share} is")
    share, white = float(share), _white(img.dtype)
    return _computed(lambda xp, a, b: (a * share + b * (1 - share)).clip(0, white), img, other)


@_at_once
def rgb_to_grayscale(img: Picture, num_output_channels: int = 1) -> Picture:
    if num_output_channels not in (1, 3):
        raise ValueError(f"num_output_channels must be 1 or 3, not {num_output_channels}")
    if _is_pil(img):
        return img.convert("L").convert("L" if num_output_channels == 1 else "RGB")
    grey = _computed(_luma, img) if _channels(img) == 3 else img.clone()
    return grey if num_output_channels == 1 else sp.cat([grey] * 3, -3)


to_grayscale = rgb_to_grayscale


@_at_once
def adjust_brightness(img: Picture, brightness_factor: float) -> Picture:
    if _is_pil(img):
        return ImageEnhance.Brightness(img).enhance(brightness_factor)
    return _blend(img, img.new_zeros(()), brightness_factor)


@_at_once
def adjust_contrast(img: Picture, contrast_factor: float) -> Picture:
    if _is_pil(img):
        return ImageEnhance.Contrast(img).enhance(contrast_factor)
    mean = _real(rgb_to_grayscale(img)).mean((-3, -2, -1), keepdim=True)
    return _blend(img, mean, contrast_factor)


@_at_once
def adjust_saturation(img: Picture, saturation_factor: float) -> Picture:
    if _is_pil(img):
        return ImageEnhance.Color(img).enhance(saturation_factor)
    return img if _channels(img) == 1 else _blend(img, rgb_to_grayscale(img), saturation_factor)


@_at_once
def adjust_hue(img: Picture, hue_factor: float) -> Picture:
    if abs(hue_factor) > 0.5:
        raise ValueError(f"adjust_hue: hue_factor must be from -0.5 to 0.5, not {hue_factor}")
    if _is_pil(img):
        if img.mode in ("1", "L", "I", "F"):
            return img
        turned = [(level + int(hue_factor * 255)) % 256 for level in range(256)]
        return img.convert("HSV").point([*turned, *range(256), *range(256)]).convert(img.mode)
    if _channels(img) == 1:
        return img
    turn = functools.partial(_hue_turned, float(hue_factor))
    return convert_image_dtype(_computed(turn, convert_image_dtype(img)), img.dtype)


@_at_once
def adjust_gamma(img: Picture, gamma: float, gain: float = 1) -> Picture:
    if gamma < 0:
        raise ValueError(f"adjust_gamma: gamma cannot be negative, as {gamma} is")
    if _is_pil(img):
        levels = [int(255.999 * gain * (level / 255) ** gamma) for level in range(256)]
        return img.convert("RGB").point(levels * 3).convert(img.mode)
    shares = img if img.is_floating_point() else convert_image_dtype(img)
    return convert_image_dtype((shares**gamma * gain).clamp(0, 1), img.dtype)


@_at_once
def adjust_sharpness(img: Picture, sharpness_factor: float) -> Picture:
    if _is_pil(img):
        return ImageEnhance.Sharpness(img).enhance(sharpness_factor)
    if min(img.shape[-2:]) <= 2:
        return img
    inner, smooth = (..., slice(1, -1), slice(1, -1)), img.clone()
    around = _filtered(_real(img), [1.0] * 3, [1.0] * 3)
    smooth[inner] = _rounded((around + _real(img[inner]) * 4) / 13, img.dtype)
    return _blend(img, smooth, sharpness_factor)


@_at_once
def gaussian_blur(img: Picture, kernel_size: Ints, sigma: Floats | None = None) -> Picture:
    """Both pairs are (across, down)."""
    if _is_pil(img):
        return to_pil_image(gaussian_blur(pil_to_tensor(img), kernel_size, sigma), img.mode)
    sizes = pair(kernel_size)
    sigmas = [0.15 * size + 0.35 for size in sizes] if sigma is None else pair(sigma)
    if any(size < 0 or size % 2 == 0 for size in sizes) or min(sigmas) <= 0:
        raise ValueError(
            f"gaussian_blur: kernel_size {kernel_size} must be odd, and sigma {sigma} positive"
        )
    bells = [
        np.exp(-0.5 * ((np.arange(size) - size // 2) / spread) ** 2)
        for size, spread in zip(sizes, sigmas, strict=True)
    ]
    padded = pad(_real(img), [size // 2 for size in sizes], padding_mode="reflect")
    return _rounded(_filtered(padded, *((x / x.sum()).tolist() for x in bells)), img.dtype)


def _filtered(img: Any, across: list[float], down: list[float]) -> Any:
    """By a separable kernel, where it lies wholly inside."""
    for axis, weights in ((-1, across), (-2, down)):
        length = img.shape[axis] - len(weights) + 1
        img = sum(img.narrow(axis, start, length) * x for start, x in enumerate(weights))
    return img


@_at_once
def invert(img: Picture) -> Picture:
    return ImageOps.invert(img) if _is_pil(img) else _white(img.dtype) - img


@_at_once
def solarize(img: Picture, threshold: float) -> Picture:
    if _is_pil(img):
        return ImageOps.solarize(img, math.ceil(threshold))
    if threshold > _white(img.dtype):
        raise ValueError(f"solarize: the threshold {threshold} is above white in {img.dtype.name}")
    return sp.where(img >= threshold, invert(img), img)


@_at_once
def autocontrast(img: Picture) -> Picture:
    if _is_pil(img):
        return ImageOps.autocontrast(img)
    values, white = _real(img), _white(img.dtype)
    low, high = values.amin((-2, -1), keepdim=True), values.amax((-2, -1), keepdim=True)
    stretched = (values - low) * (1 / sp.where(high > low, high - low, 1.0) * white)
    return sp.where(high > low, stretched, values).clamp(0, white).to(img.dtype)


def posterize(img: Picture, bits: int) -> Picture:
    if not 0 <= bits <= 8:
        raise ValueError(f"posterize: bits must be from 0 to 8, not {bits}")
    return _in_pillow("posterize", img, functools.partial(ImageOps.posterize, bits=bits))


def equalize(img: Picture) -> Picture:
    return _in_pillow("equalize", img, ImageOps.equalize)


def _in_pillow(name: str, img: Picture, function: Callable[[Image.Image], Image.Image]) -> Picture:
    if _is_pil(img):
        return function(img)
    if img.dtype is not dtypes.uint8:
        raise TypeError(f"{name}: expected a PIL image or a tensor of uint8, not {img.dtype.name}")
    planes = values_of(img).reshape(-1, *img.shape[-2:])
    results = np.array([function(Image.fromarray(plane)) for plane in planes])
    return copied(results.reshape(img.shape)).to(img.device)
