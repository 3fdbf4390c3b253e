"""`ImageInput`: how a picture of any size becomes the numbers that a network takes.

There are two steps. `frame` makes pixels of the network's size, on the threads that decode. Those
travel as bytes, and `numbers` converts a batch of them within the compiled step.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import tensor
from sampan.data.images.collection import Images
from sampan.data.images.transforms import centre, covering, cropped, mirrored, resized
from sampan.ir.dtypes import DType, float32

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True)
class ImageInput:
    """The input is `((pixels - mean_image) * scale - mean) / std`, of pixels from 0 to 255.

    An image is resized to `size`, or to a square of `resize`, and the middle is then cut out.
    With the `crop` "whole" it is stretched. With "centre" it keeps its aspect, and overhangs.
    "fit" also keeps the aspect, but cuts first, at a fraction of a pixel if need be.
    """

    size: tuple[int, int] | None  # height and width; without them, each image keeps its own
    resize: int | None = None
    crop: str = "whole"
    interpolation: str = "bilinear"
    detail: int | None = None  # the short side that is worth decoding, if not all
    colour: str = "rgb"  # or "bgr" or "grey"
    scale: float = 1 / 255
    mean: tuple[float, ...] = (0.0,)  # of each channel, or one for all
    std: tuple[float, ...] = (1.0,)
    layout: str = "nchw"  # or "nhwc"
    axes: int = 4  # of a batch; 3 drops the channels of grey images, and 2 flattens each image
    dtype: DType = float32

    @property
    def channels(self) -> int:
        return 1 if self.colour == "grey" else 3

    def shape(self, height: int, width: int) -> tuple[int, ...]:
        """Of one image in the input."""
        if self.axes == 2:
            return (self.channels * height * width,)
        if self.axes == 3 and self.channels == 1:
            return height, width
        is_last = self.layout == "nhwc"
        return (height, width, self.channels) if is_last else (self.channels, height, width)

    def decodable(self, images: Images, cache: bool = False) -> Images:
        """In the network's colours, and with no more detail than it needs."""
        images = replace(images, channels=self.channels)
        return images.reduced(self.detail, cache=cache) if self.detail else images

    def frame(self, image: Image, rng: np.random.Generator | None = None) -> Image:
        """A transform for `ImageLoader`, which draws nothing."""
        image = self.uncut(image)
        return centre(image, *self.size[::-1]) if self.size else image

    def varied(self, image: Image, rng: np.random.Generator, flip: bool) -> Image:
        """For training: the frame is cut at a random place, and perhaps mirrored."""
        image = self.uncut(image)
        height, width = self.size or image.size[::-1]
        left, top = rng.integers([image.width - width + 1, image.height - height + 1]).tolist()
        image = cropped(image, left, top, width, height)
        return mirrored(image) if flip and rng.random() < 0.5 else image

    def uncut(self, image: Image) -> Image:
        """In the network's colours and resized, so that only the cut remains."""
        from PIL.Image import Resampling
        from PIL.ImageOps import fit

        image = image.convert("L" if self.channels == 1 else "RGB")
        if self.size is None:
            return image
        height, width = (self.resize, self.resize) if self.resize else self.size
        if self.crop == "fit":
            return fit(image, (width, height), Resampling[self.interpolation.upper()])
        resize = covering if self.crop == "centre" else resized
        return resize(image, (width, height), self.interpolation)

    def numbers(self, pixels: Tensor, mean_image: Tensor | None = None) -> Tensor:
        """The input, from frames as uint8 (batch, channels, height, width) in RGB order."""
        x, (height, width) = pixels.float(), pixels.shape[-2:]
        if self.colour == "bgr":
            x = x.flip(1)
        if mean_image is not None:
            top, left = (mean_image.shape[1] - height) // 2, (mean_image.shape[2] - width) // 2
            x = x - mean_image[:, top : top + height, left : left + width]
        mean, std = (
            tensor(values, device=x.device).float()[:, None, None]
            for values in (self.mean, self.std)
        )
        x = (x / (1 / self.scale) - mean) / std  # torchvision divides by 255, to the last bit
        if self.layout == "nhwc":
            x = x.permute(0, 2, 3, 1)
        if self.axes < 4:
            x = x.reshape(x.shape[0], *self.shape(height, width))
        return x.to(self.dtype)
