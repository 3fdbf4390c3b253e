"""How a network is to be fed, read and trained: its settings, and what its own files said.

docs/importing.md says what each setting means.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, BaseModel, ConfigDict

from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import tensor
from sampan.data import archives
from sampan.data.files import read_text, split_lines, suffix_of
from sampan.data.images.transforms import INTERPOLATIONS
from sampan.formats import caffe
from sampan.formats.caffe import read_mean
from sampan.formats.caffe.losses import KINDS
from sampan.formats.caffe.solver import OPTIMIZERS, POLICIES
from sampan.formats.onnx.limits import read_file
from sampan.ir.node import Array
from sampan.tasks.images import MAX_SIDE, ImageSettings
from sampan.tasks.settings import Numbers, setting
from sampan.untrusted import within
from sampan.validation import validate
from sampan.zoo import Preprocessing
from sampan.zoo.images.published import made_distinct

# Those that say how an image becomes the network's input
OF_IMAGES = ("size", "resize", "crop", "interpolation", "colour", "layout", "scale", "mean", "std")
OF_MEAN = ("mean", "mean_image")
OF_SCALING = ("scale", "std", *OF_MEAN)

_KEY = "sampan"
_MESSAGES = {"ModelProto": "14 metadata_props Entry[]", "Entry": "1 key string, 2 value string"}
_BEGINNINGS = (b'{"task": "network", ', b'{"task": "classify-images", ')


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


def _known_solver(solver: caffe.Solver) -> caffe.Solver:
    counts = solver.max_iter, solver.iter_size, solver.stepsize if solver.lr_policy == "step" else 1
    if solver.type not in OPTIMIZERS or solver.lr_policy not in POLICIES or min(counts) < 1:
        raise ValueError("must be a solver that Caffe has")
    return solver


def _known_loss(loss: caffe.Loss) -> caffe.Loss:
    if loss.type not in (*KINDS, "Sum") or not loss.inputs:
        raise ValueError("must be a loss that Caffe has")
    return loss


@dataclass(frozen=True)
class TrainingConfig:
    """What Caffe's files said about training a network."""

    __pydantic_config__ = ConfigDict(extra="forbid")

    solver: Annotated[caffe.Solver, AfterValidator(_known_solver)] | None = None
    losses: tuple[Annotated[caffe.Loss, AfterValidator(_known_loss)], ...] = ()
    multipliers: Mapping[str, caffe.Multipliers] = field(default_factory=dict)
    batch_size: int | None = None
    flip: bool = False

    def to_json(self) -> dict[str, Any]:
        """Without the names of files, which only importing reads."""
        values = dataclasses.asdict(self)
        if self.solver:
            values["solver"] |= {"path": self.solver.path.name, "net": None, "weights": None}
        return values


@dataclass(frozen=True)
class Source:
    """What the files that a network came from gave it, and failed to."""

    is_trained: bool = True
    untrained: Sequence[str] = ()  # the layers that a trained network got no weights for
    unknown: Sequence[str] = ()  # settings; images are refused until one of them is given
    training: TrainingConfig = field(default_factory=TrainingConfig)

    def to_json(self) -> dict[str, Any]:
        rare = {"unknown": self.unknown, "untrained": self.untrained}
        usual = {"is_trained": self.is_trained, "lesson": self.training.to_json()}
        return usual | {key: names for key, names in rare.items() if names}

    @staticmethod
    def from_json(values: Mapping[str, Any]) -> Source:
        """The values may have been damaged."""
        return Source(
            validate(bool, values["is_trained"], "is_trained"),
            validate(list[str], values.get("untrained", ()), "untrained"),
            still_unknown(values.get("unknown", ()), {}),
            validate(TrainingConfig, values["lesson"], "lesson"),
        )


class Note(BaseModel):
    """What an exported ONNX file says about using its network, so that importing loses nothing."""

    task: str = "network"
    settings: dict[str, Any]
    classes: list[str] | None
    mean_image: list[list[list[float]]] | bool | None  # the first release noted only True
    unknown: list[str] = []

    @staticmethod
    def read(path: Path) -> Note | None:
        from sampan.formats.protobuf import Schema

        content = read_file(path)
        if not any(x in content for x in _BEGINNINGS):  # which spares parsing any other file twice
            return None
        entries = Schema(_MESSAGES).from_bytes("ModelProto", content, path).metadata_props
        try:
            return next((_parsed_note(x.value) for x in entries if x.key == _KEY), None)
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise ValueError(f"{path}: the metadata {_KEY!r} is damaged: {error}") from None

    def mean(self) -> Tensor | None:
        image = self.mean_image
        return tensor(np.array(image, np.float32)) if isinstance(image, list) else None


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


def read_labels(path: str, encoding: str) -> list[str]:
    """A name on each line. Those that repeat get their numbers."""
    names = [line.strip() for line in split_lines(read_text(path, encoding).rstrip())]
    if "" in names:
        raise ValueError(
            f"{path}, line {names.index('') + 1} is blank; each line must name the next class"
        )
    return made_distinct(names)


def read_mean_image(path: str) -> Tensor:
    """As (channels, height, width), from Caffe's .binaryproto or an .npy file."""
    mean = read_npy(path) if suffix_of(path) == ".npy" else read_mean(path)
    if mean.ndim == 2:
        mean = mean[None]
    elif mean.ndim == 4 and len(mean) == 1:
        mean = mean[0]
    if mean.ndim == 3 and len(mean) not in (1, 3):
        mean = mean.transpose(2, 0, 1)
    if mean.dtype.kind not in "iuf" or not np.isfinite(mean).all():
        raise ValueError(f"{path}: a mean image must hold finite numbers")
    return tensor(np.ascontiguousarray(mean, np.float32))


def read_npy(path: str) -> Array:
    with open(path, "rb") as file, within(f"{path} is not a readable .npy file"):
        return archives.read_npy(file, os.path.getsize(path))


def _parsed_note(text: str) -> Note:
    values = json.loads(text)
    note: Note = validate(
        Note, _of_classifier(values) if values["task"] == "classify-images" else values
    )
    note.settings = {x: note.settings[x] for x in Settings().about("use") if x in note.settings}
    note.unknown = list(still_unknown(OF_MEAN if note.mean_image is True else note.unknown, {}))
    Settings.parse(note.settings)
    note.mean()  # whose rows may differ in length
    return note


def _of_classifier(note: Mapping[str, Any]) -> dict[str, Any]:
    """The graph of a `classify-images` model normalises its pixels, so only the frame is left."""
    rule, crop = Preprocessing(**note["preprocessing"]), note["settings"]["crop"]
    settings = {
        "resize": None if crop == "whole" else rule.shorter,
        "interpolation": rule.interpolation,
        "top_k": note["settings"]["top_k"],
    }
    return {"settings": settings, "classes": note["classes"], "mean_image": None}
