"""Whether a network takes images and how, and the module that turns pixels into its input."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from sampan import nn
from sampan.core.tensor import Tensor
from sampan.data.images.image_input import ImageInput
from sampan.ir.dtypes import float32, from_numpy, uint8
from sampan.nn.net.interface import GraphNet, Port, fits
from sampan.tasks.bodies import described
from sampan.tasks.images import MAX_SIDE
from sampan.tasks.network.settings import OF_IMAGES, Settings, listed


class Prepared(nn.Module):
    """What a model file stores. Frames come as uint8, so that a compiled step converts them."""

    mean_image: Tensor | None

    def __init__(
        self,
        body: GraphNet,
        outputs: Sequence[str],
        preparation: ImageInput | None,
        mean: Tensor | None,
    ) -> None:
        if mean is not None:
            if preparation is None:
                raise ValueError("there is a mean image, but the network does not take images")
            _require_fit(preparation, mean.shape)
        self.body = body
        self.outputs = tuple(outputs)
        self.preparation = preparation
        self.bytes_are_frames = preparation is not None  # unless a call says otherwise
        self.register_buffer("mean_image", mean)

    def forward(self, *inputs: Tensor, are_frames: bool | None = None) -> tuple[Tensor, ...]:
        """The values that `outputs` names."""
        if are_frames is None:
            are_frames = self.bytes_are_frames and inputs[0].dtype is uint8
        if are_frames:
            assert self.preparation is not None
            inputs = (self.preparation.numbers(inputs[0], self.mean_image),)
        values: tuple[Tensor, ...] = self.body(*inputs, outputs=list(self.outputs))
        for name, value in zip(self.outputs, values, strict=True):
            if not isinstance(value, Tensor):
                raise ValueError(f"{name!r} is not one tensor; choose another value with `output`")
        return values


def image_input(settings: Settings, inputs: list[Port]) -> ImageInput | None:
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
    dtype = float32 if port.dtype is None else from_numpy(port.dtype)
    rule = ImageInput(
        sides,
        settings.resize,
        settings.crop or ("centre" if settings.resize else "whole"),
        settings.interpolation or "bilinear",
        detail=2 * (settings.resize or max(sides)) if sides else None,
        colour=settings.colour or ("grey" if channels == 1 else "rgb"),
        scale=settings.scale or (1 / 255 if dtype.is_floating_point else 1.0),
        mean=settings.mean or (0.0,),
        std=settings.std or (1.0,),
        layout=layout,
        axes=len(port.shape or range(4)),
        dtype=dtype,
    )
    _require_usable(rule, port)
    return rule


def filled_from(settings: Settings, rule: ImageInput) -> Settings:
    """So that a model file shows what is done. `crop` must still follow a later `resize`."""
    return settings.filled(**{x: getattr(rule, x) for x in OF_IMAGES if x != "crop"})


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


def _require_usable(rule: ImageInput, port: Port) -> None:
    height, width = rule.size or (1, 1)
    if not fits(rule.shape(height, width), _wanted(rule, port)) or max(height, width) > MAX_SIDE:
        raise ValueError(
            f"the input {described(port)} cannot take {rule.colour} images"
            + (f" of {height} by {width}" if rule.size else "")
            + f" as {rule.layout}"
        )
    if rule.resize and not (rule.size and rule.resize >= max(rule.size)):
        raise ValueError(f"resize is {rule.resize}, so it needs a size of at most that to crop")
    for name, values in ("mean", rule.mean), ("std", rule.std):
        if len(values) not in (1, rule.channels) or not all(map(math.isfinite, values)):
            raise ValueError(
                f"{name} must be one finite number, or one for each channel of {rule.colour}, "
                f"not {listed(values)}"
            )
    if max(rule.mean) > 255 * rule.scale * (1 + 1e-6):
        raise ValueError(
            f"the mean {listed(rule.mean)} is subtracted after scaling, when no pixel exceeds "
            f"{255 * rule.scale:g}; set scale=1, or multiply the mean by the scale"
        )


def _wanted(rule: ImageInput, port: Port) -> tuple[int | str | None, ...] | None:
    if port.shape is None:
        return None
    if rule.size is None:  # only the channels can be compared
        is_last = rule.layout == "nhwc"
        return (None, None, port.shape[3]) if is_last else (port.shape[1], None, None)
    return port.shape[1:]


def _require_fit(rule: ImageInput, mean_image: tuple[int, ...]) -> None:
    has_room = (
        rule.size and len(mean_image) == 3 and np.all(np.less_equal(rule.size, mean_image[1:]))
    )
    if not has_room or mean_image[0] != rule.channels:
        raise ValueError(
            f"the mean image has the shape {mean_image}, but must have {rule.channels} "
            f"channels and at least the images' size, {rule.size or 'which must be set'}"
        )
