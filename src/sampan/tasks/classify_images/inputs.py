"""Images as Python values, and labels as a model knows them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from sampan.core.tensor import Tensor
from sampan.data import Images, read_image
from sampan.data.images.decoding import Source, as_if_read
from sampan.ir.node import Array

if TYPE_CHECKING:
    from PIL.Image import Image

Picture: TypeAlias = "Source | Image | Array | Tensor"


def name_of(picture: Picture, number: int) -> str:
    return os.fspath(picture) if isinstance(picture, str | os.PathLike) else f"image {number}"


def opened(picture: Picture, name: str, grey: bool, shorter: int | None) -> Image:
    """Upright and in eight bits. An error calls the image `name`."""
    from PIL.Image import Image

    if isinstance(picture, Image):
        return as_if_read(picture, name)
    if isinstance(picture, np.ndarray | Tensor):
        pixels = picture.numpy() if isinstance(picture, Tensor) else picture
        if pixels.ndim not in (2, 3):
            raise ValueError(f"{name} has the shape {pixels.shape}; an image has two or three axes")
        try:
            return Images.from_array(
                pixels[None, None] if pixels.ndim == 2 else pixels[None]
            ).image(0)
        except ValueError as error:
            raise ValueError(name + str(error).removeprefix("Images.from_array")) from None
    if isinstance(picture, str | os.PathLike | bytes) or hasattr(picture, "read"):
        return read_image(picture, grey=grey, shorter=shorter, name=name)
    raise TypeError(
        f"{name} must be a path, bytes, an open file, a PIL image or an array, "
        f"not a {type(picture).__name__}"
    )


def count_through(names: Sequence[str], classes: Sequence[str]) -> bool:
    """Whether `names` may be positions in `classes`: they are numbers, and those are all words."""
    are_positions = all(x.isdecimal() and int(x) < len(classes) for x in names)
    return are_positions and not any(map(str.isdecimal, classes))


def true_labels(images: Images, classes: Sequence[str]) -> list[str]:
    """Each image's class by name. Numbers may count through `classes`."""
    assert images.labels is not None
    names = images.classes
    if count_through(names, classes):
        names = [classes[int(name)] for name in names]
    labels = [names[label] for label in images.labels.tolist()]
    if set(labels).isdisjoint(classes):
        raise ValueError(
            f"{images.names[0]}: no class of these images, such as {labels[0]!r}, is one of the "
            f"model's, such as {classes[0]!r}; name the folders or labels as the model's classes"
        )
    return labels
