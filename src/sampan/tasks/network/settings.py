"""The task's settings. docs/importing.md says what each one means."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from fractions import Fraction
from typing import Any

from sampan.data.images.transforms import INTERPOLATIONS
from sampan.tasks.images import MAX_SIDE, ImageSettings
from sampan.tasks.settings import Numbers, setting

# Those that say how an image becomes the network's input
OF_IMAGES = ("size", "resize", "crop", "interpolation", "colour", "layout", "scale", "mean", "std")
OF_MEAN = ("mean", "mean_image")
OF_SCALING = ("scale", "std", *OF_MEAN)


@dataclass(frozen=True)
class Settings(ImageSettings):
    """Those that are None follow from the network, or for training from its solver."""

    size: Numbers | None = setting(None, "use")
    resize: int | None = setting(None, "use", at_least=1, below=MAX_SIDE + 1)
    crop: str | None = setting(None, "use", choices=("whole", "centre"))
    interpolation: str | None = setting(None, "use", choices=INTERPOLATIONS)
    colour: str | None = setting(None, "use", choices=("grey", "rgb", "bgr"))
    layout: str | None = setting(None, "use", choices=("nchw", "nhwc"))
    scale: float | None = setting(None, "use", at_least=1e-12)
    mean: Numbers | None = setting(None, "use")
    std: Numbers | None = setting(None, "use")
    mean_image: str | None = setting(None, "files")
    labels: str | None = setting(None, "files")

    output: str | None = setting(None, "use")
    classify: bool | None = setting(None, "use")
    batched: bool | None = setting(None, "use")
    top_k: int = setting(5, "use", at_least=1)

    model: str | None = None
    optimizer: str | None = setting(None, choices=("adamw", "sgd"))
    lr: float | None = setting(None, at_least=0)
    momentum: float | None = setting(None, at_least=0, below=1)
    weight_decay: float | None = setting(None, at_least=0)
    batch_size: int | None = setting(None, at_least=1)
    flip: bool | None = None

    def __post_init__(self) -> None:
        if isinstance(scale := vars(self)["scale"], str) and "/" in scale:  # as in 1/255
            with contextlib.suppress(ValueError, ZeroDivisionError, OverflowError):
                object.__setattr__(self, "scale", float(Fraction(scale)))
        super().__post_init__()
        if self.size is not None:
            are_sides = all(x.is_integer() and 1 <= x <= MAX_SIDE for x in self.size)
            if len(self.size) not in (1, 2) or not are_sides:
                raise ValueError(
                    f"size must be a side or HEIGHT,WIDTH, in whole numbers up to {MAX_SIDE}, "
                    f"not {listed(self.size)}"
                )
        if self.std is not None and 0 in self.std:
            raise ValueError(f"std must not be 0, but is {listed(self.std)}")


OF_TRAINING = {
    x.name for x in fields(Settings) if x.metadata.get("about", "training") == "training"
}
OF_TRAINING -= {"seed"}  # which also draws the weights that an import lacks


def still_unknown(names: Sequence[str], given: Mapping[str, Any]) -> tuple[str, ...]:
    """`names` are settings of scaling, of which one must be given. Any one settles them all."""
    if not set(names) <= set(OF_SCALING):
        raise ValueError(f"only {', '.join(OF_SCALING)} can be unknown")
    return () if any(given.get(name) is not None for name in names) else tuple(names)


def how_to_scale(unknown: Sequence[str]) -> str:
    if "scale" not in unknown:
        return "this network takes images less a mean image that it lacks; set mean_image or mean"
    return (
        "the network's files do not say how it takes pixels; set scale, and any mean and std, as "
        "it was trained: for example --set scale=1/255 --set mean=0 for values from 0 to 1"
    )


def listed(numbers: Numbers) -> str:
    """As `--set` takes them."""
    return ",".join(f"{x:g}" for x in numbers) or "nothing"
