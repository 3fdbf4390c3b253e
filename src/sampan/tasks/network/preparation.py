"""How an image becomes a network's input: first a frame of pixels, and then numbers."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import tensor
from sampan.data.images import geometry
from sampan.ir.dtypes import BY_NAME
from sampan.nn.net.interface import Port, fits
from sampan.tasks.images import MAX_SIDE
from sampan.tasks.network.ports import described
from sampan.tasks.network.settings import OF_IMAGES, Settings, listed

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True)
class Preparation:
    """The input is `((pixels - mean_image) * scale - mean) / std`, of pixels from 0 to 255."""

    size: tuple[int, int] | None  # height and width; without them, each image keeps its own
    resize: int | None
    crop: str
    interpolation: str
    colour: str
    layout: str
    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    port: Port

    @staticmethod
    def of(settings: Settings, inputs: list[Port]) -> Preparation | None:
        """With what the settings leave open taken from the input. None if it is not an image."""
        port = inputs[0]
        is_asked = any(getattr(settings, name) is not None for name in OF_IMAGES)
        axes = _axes(port, settings) if len(inputs) == 1 else None
        if axes is None and is_asked:
            raise ValueError(
                f"the settings {', '.join(OF_IMAGES)} are for a network with one input of images, "
                f"but this takes {', '.join(map(described, inputs))}; "
                "for grey or flattened images, set their size"
            )
        if axes is None:
            return None
        layout, channels, sides = axes
        if settings.size:
            sides = int(settings.size[0]), int(settings.size[-1])
        return Preparation(
            sides,
            settings.resize,
            settings.crop or ("centre" if settings.resize else "whole"),
            settings.interpolation or "bilinear",
            settings.colour or ("grey" if channels == 1 else "rgb"),
            layout,
            settings.scale or (1 / 255 if _is_float(port) else 1.0),
            settings.mean or (0.0,),
            settings.std or (1.0,),
            port,
        )

    def __post_init__(self) -> None:
        height, width = self.size or (1, 1)
        if not fits(self._shape(height, width), self._wanted()) or max(height, width) > MAX_SIDE:
            raise ValueError(
                f"the input {described(self.port)} cannot take {self.colour} images"
                + (f" of {height} by {width}" if self.size else "")
                + f" as {self.layout}"
            )
        if self.resize and not (self.size and self.resize >= max(self.size)):
            raise ValueError(f"resize is {self.resize}, so it needs a size of at most that to crop")
        for name, values in ("mean", self.mean), ("std", self.std):
            if len(values) not in (1, self.channels) or not all(map(math.isfinite, values)):
                raise ValueError(
                    f"{name} must be one finite number, or one for each channel of {self.colour}, "
                    f"not {listed(values)}"
                )
        if max(self.mean) > 255 * self.scale * (1 + 1e-6):
            raise ValueError(
                f"the mean {listed(self.mean)} is subtracted after scaling, when no pixel exceeds "
                f"{255 * self.scale:g}; set scale=1, or multiply the mean by the scale"
            )

    @property
    def channels(self) -> int:
        return 1 if self.colour == "grey" else 3

    @property
    def takes_floats(self) -> bool:
        return _is_float(self.port)

    @property
    def detail(self) -> int | None:
        """The short side that is worth decoding."""
        return 2 * (self.resize or max(self.size)) if self.size else None

    def filled(self, settings: Settings) -> Settings:
        """So that a model file shows what is done. `crop` must still follow a later `resize`."""
        return settings.filled(**{x: getattr(self, x) for x in OF_IMAGES if x != "crop"})

    def frame(self, image: Image, rng: np.random.Generator | None = None) -> Image:
        enlarged = self._enlarged(image)
        return geometry.centre(enlarged, *self.size[::-1]) if self.size else enlarged

    def varied(self, image: Image, rng: np.random.Generator, flip: bool) -> Image:
        """For training: the frame is cut at a random place, and perhaps mirrored."""
        image = self._enlarged(image)
        height, width = self.size or image.size[::-1]
        left, top = rng.integers([image.width - width + 1, image.height - height + 1]).tolist()
        image = geometry.cropped(image, left, top, width, height)
        return geometry.mirrored(image) if flip and rng.random() < 0.5 else image

    def require_fit(self, mean_image: tuple[int, ...]) -> None:
        has_room = (
            self.size and len(mean_image) == 3 and np.all(np.less_equal(self.size, mean_image[1:]))
        )
        if not has_room or mean_image[0] != self.channels:
            raise ValueError(
                f"the mean image has the shape {mean_image}, but must have {self.channels} "
                f"channels and at least the images' size, {self.size or 'which must be set'}"
            )

    def numbers(self, pixels: Tensor, mean_image: Tensor | None) -> Tensor:
        """The input, from frames as uint8 (batch, channels, height, width) in RGB order."""
        x, (height, width) = pixels.float(), pixels.shape[2:]
        if self.colour == "bgr":
            x = x.flip(1)
        if mean_image is not None:
            top, left = (mean_image.shape[1] - height) // 2, (mean_image.shape[2] - width) // 2
            x = x - mean_image[:, top : top + height, left : left + width]
        mean, std = (tensor(values).float()[:, None, None] for values in (self.mean, self.std))
        x = (x * self.scale - mean) / std
        if self.layout == "nhwc":
            x = x.permute(0, 2, 3, 1)
        x = x.reshape(x.shape[0], *self._shape(height, width))
        return x if self.port.dtype is None else x.to(BY_NAME[self.port.dtype.name])

    def _enlarged(self, image: Image) -> Image:
        """Resized, so that only the cut remains."""
        image = image.convert("L" if self.channels == 1 else "RGB")
        if self.size is None:
            return image
        height, width = (self.resize, self.resize) if self.resize else self.size
        if self.crop == "centre":  # the whole of a thin strip would take gigabytes
            image = geometry.centre(
                image, *(min(x, geometry.MAX_ASPECT * min(image.size)) for x in image.size)
            )
            if image.width * height > width * image.height:
                width = height * image.width // image.height
            else:
                height = width * image.height // image.width
        return geometry.resized(image, (width, height), self.interpolation)

    def _shape(self, height: int, width: int) -> tuple[int, ...]:
        """Of one image in the input."""
        rank = len(self.port.shape or range(4))
        if rank == 2:
            return (self.channels * height * width,)
        if rank == 3 and self.channels == 1:
            return height, width
        is_last = self.layout == "nhwc"
        return (height, width, self.channels) if is_last else (self.channels, height, width)

    def _wanted(self) -> tuple[int | str | None, ...] | None:
        if self.port.shape is None:
            return None
        is_last = self.layout == "nhwc"
        if self.size is None:  # only the channels can be compared
            return (None, None, self.port.shape[3]) if is_last else (self.port.shape[1], None, None)
        return self.port.shape[1:]


def _is_float(port: Port) -> bool:
    return port.dtype is None or port.dtype.kind not in "biu"


def _axes(port: Port, settings: Settings) -> tuple[str, int, tuple[int, int] | None] | None:
    """The layout, the channels and any fixed height and width, if `port` can take images."""
    shape = port.shape
    if shape is None or len(shape) in (2, 3):  # which only a size tells from other data
        if not settings.size:
            return None
        is_colour = not shape or shape[1:] == (3 * settings.size[0] * settings.size[-1],)
        return settings.layout or "nchw", 3 if is_colour else 1, None
    if len(shape) != 4:
        return None
    likely = [name for name, axis in (("nchw", 1), ("nhwc", 3)) if shape[axis] in (1, 3)]
    layout = settings.layout or next(iter(likely), "nchw" if settings.colour else None)
    if layout is None:
        return None
    channels, height, width = shape[1:] if layout == "nchw" else (shape[3], *shape[1:3])
    sides = (height, width) if isinstance(height, int) and isinstance(width, int) else None
    if sides and max(sides) > MAX_SIDE:
        return None
    return layout, 1 if channels == 1 else 3, sides
