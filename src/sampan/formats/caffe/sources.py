"""What a definition says about its data: the blobs that come in, their shapes and preprocessing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from sampan.formats.caffe.files import Array, array_of, find_inside, read_mean
from sampan.formats.caffe.layers import Shape
from sampan.formats.caffe.schema import Fields, label
from sampan.formats.caffe.weights import Saved
from sampan.untrusted import within

# The types of layer that bring data in, each with its own group of settings
GROUPS = {
    "Data": "data_param",
    "DummyData": "dummy_data_param",
    "HDF5Data": "hdf5_data_param",
    "ImageData": "image_data_param",
    "Input": "input_param",
    "MemoryData": "memory_data_param",
}


@dataclass(frozen=True)
class Transform:
    """A data layer resizes, subtracts a mean, crops, mirrors and scales pixels of 0 to 255.

    The crop and the mirroring are random in training; in testing the crop is central.
    """

    scale: float = 1.0
    mean_values: tuple[float, ...] = ()  # one, or one for each channel
    mean_file: str | None = None  # as the definition names it
    mean_image: Array | None = field(default=None, compare=False)  # if that is in its folder
    crop_size: int | None = None
    mirror: bool = False
    resize: tuple[int, int] | None = None  # height, width


class Source(NamedTuple):
    """A blob that comes in."""

    shape: Shape | None = None  # with the batch, if the definition gives all of it
    batch_size: int | None = None
    transform: Transform | None = None
    channels: int | None = None


def read_sources(net: Fields, layers: Sequence[Fields], folder: Path) -> dict[str, Source]:
    sizes = net.input_dim
    if sizes and (net.input_shape or len(sizes) != 4 * len(net.input)):
        raise ValueError("each input needs four input_dims or one input_shape")
    shapes = [tuple(shape.dim) for shape in net.input_shape]
    shapes += [tuple(sizes[start : start + 4]) for start in range(0, len(sizes), 4)]
    pairs = _shaped(net.input, shapes)
    for layer in layers:
        if layer.type in GROUPS:
            with within(label(layer)):
                pairs += _tops(layer, folder)
    sources: dict[str, Source] = {}
    for name, source in pairs:
        if sources.setdefault(name, source) is not source:
            raise ValueError(f"the blob {name!r} comes from several sources")
    return sources


def complete_shape(
    name: str, source: Source, readers: Sequence[Fields], saved: Mapping[str, Saved]
) -> Shape:
    """One example's shape, from the transform and from the weights of the layers that read it."""
    if source.shape:
        return source.shape[1:]
    channels, transform = source.channels, source.transform or Transform()
    size = (transform.crop_size,) * 2 if transform.crop_size else transform.resize
    if transform.mean_image is not None:
        channels, size = len(transform.mean_image), size or transform.mean_image.shape[1:]
    elif len(transform.mean_values) > 1:
        channels = len(transform.mean_values)
    for layer in readers:
        if layer.name not in saved or layer.type not in ("Convolution", "InnerProduct"):
            continue
        with within(f"{saved[layer.name].path}: {label(layer)}"):
            shape = (1, 1, *array_of(saved[layer.name].blobs[0]).shape)
        if layer.type == "Convolution":
            channels = shape[-3] * layer.convolution_param.group
        elif not (channels and size):
            return (shape[-2 if layer.inner_product_param.transpose else -1],)
    if channels and size:
        return (channels, *size)
    known = ", ".join(map(str, (channels or "CHANNELS", *(size or ("HEIGHT", "WIDTH")))))
    raise ValueError(
        f"the shape of {name!r} is not in the definition, and does not follow from crop_size, "
        f"the mean or the weights; give input_shape=({known})"
    )


def _tops(layer: Fields, folder: Path) -> list[tuple[str, Source]]:
    layer.require_only([GROUPS[layer.type], "transform_param"])
    given = getattr(layer, GROUPS[layer.type])
    if layer.bottom or not layer.top:
        raise ValueError("it must have a top and no bottom")
    if layer.type in ("Input", "DummyData"):
        shapes = [tuple(shape.dim) for shape in given.shape]
        if layer.type == "DummyData" and not shapes:
            columns = [given.num, given.channels, given.height, given.width]
            count = len(layer.top)
            shapes = list(zip(*(x * count if len(x) == 1 else x for x in columns), strict=False))
        return _shaped(layer.top, shapes)
    batch_size = given.batch_size or None
    first = Source(None, batch_size, _transform(layer, given, folder), _channels(layer, given))
    if layer.type == "MemoryData":
        first = first._replace(shape=(batch_size or 1, given.channels, given.height, given.width))
    labels = None if layer.type == "HDF5Data" else (batch_size or 1,)
    return [(layer.top[0], first), *((top, Source(labels, batch_size)) for top in layer.top[1:])]


def _shaped(names: list[str], shapes: Sequence[Shape]) -> list[tuple[str, Source]]:
    if len(shapes) not in (0, 1, len(names)) or () in shapes:
        raise ValueError(
            f"its {len(names)} inputs need one shape or one each, with an axis or more"
        )
    if not shapes:
        return [(name, Source()) for name in names]
    pairs = zip(names, list(shapes) * len(names), strict=False)
    return [(name, Source(shape, shape[0])) for name, shape in pairs]


def _transform(layer: Fields, own: Fields, folder: Path) -> Transform:
    given = layer.transform_param
    # Old definitions have these among the layer's own settings.
    scale, mean_file, crop_size, mirror = (
        getattr(own if name in own else given, name)
        for name in ("scale", "mean_file", "crop_size", "mirror")
    )
    if mean_file and given.mean_value:
        raise ValueError("give mean_file or mean_value, not both")
    found = find_inside(folder, mean_file)
    resize = (own.new_height, own.new_width) if layer.type == "ImageData" else (0, 0)
    return Transform(
        scale,
        tuple(given.mean_value),
        mean_file or None,
        read_mean(found) if found else None,
        crop_size or None,
        mirror,
        resize if all(resize) else None,
    )


def _channels(layer: Fields, own: Fields) -> int | None:
    if layer.type == "ImageData":
        return 3 if own.is_color else 1
    if layer.transform_param.force_color or (layer.type == "Data" and own.force_encoded_color):
        return 3
    return 1 if layer.transform_param.force_gray else None
