"""What the tasks on images share: reading sets of them, and writing down features."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from sampan.data import Dataset, Images, read_images
from sampan.data.dataset import Lazy
from sampan.data.files import Files, printable
from sampan.data.images.splits import TITLES, Split
from sampan.ir.node import Array
from sampan.tasks.predictions import Predictions
from sampan.tasks.settings import TaskSettings, setting

MAX_SIDE = 4096  # pixels, of what a network is given
HOW_TO_SKIP = "to go on without it, set skip_unreadable=true"

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


@dataclass(frozen=True)
class ImageSettings(TaskSettings):
    split: str | None = setting(None, "files", choices=tuple(TITLES))
    skip_unreadable: bool = setting(False, "files")


def read(files: Files, settings: ImageSettings, usual: Split | None, **options: Any) -> Images:
    """Of data that is divided, the split that `settings` name, or else the `usual` one."""
    split = cast("Split | None", settings.split) or usual
    return read_images(files, split=split, encoding=settings.encoding, **options)


def usable(images: Images, settings: ImageSettings) -> Images:
    return images.readable() if settings.skip_unreadable else images


def read_for_training(
    files: Files, valid: Files | None, settings: ImageSettings, **options: Any
) -> tuple[Images, Images]:
    """The images to learn from, and those of `valid` or else a share of each class."""
    learnt = usable(read(files, settings, "train", **options), settings)
    if valid is None:
        labels = [0] * len(learnt) if learnt.labels is None else learnt.labels.tolist()
        rest, held = split_by_class(labels, settings)
        learnt, held_out = learnt[rest], learnt[held]
    else:
        held_out = usable(read(valid, replace(settings, split=None), "valid", **options), settings)
    warn_of_overlap(learnt, held_out)
    return learnt, held_out


def split_by_class(classes: Sequence[Any], settings: TaskSettings) -> tuple[Array, Array]:
    """The positions to learn from, and those of the share of each class that is held out."""
    rows = Dataset({"position": np.arange(len(classes)), "class": classes})
    rest, held = rows.split(settings.held_out, settings.seed, stratify="class")
    return np.array(rest["position"]), np.array(held["position"])


def warn_of_overlap(learnt: Images, held_out: Images) -> None:
    held = set(map(os.path.abspath, held_out.names))
    if both := {name for name in learnt.names if os.path.abspath(name) in held}:
        warnings.warn(
            f"{len(both):,} of {len(held):,} validation images are also training images, such as "
            f"{min(both)}, so the validation scores will be too good",
            stacklevel=4,
        )


@contextmanager
def decoding() -> Iterator[None]:
    """An image that cannot be read within this is reported with the way to skip it."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{error}; {HOW_TO_SKIP}") from None


def tabbed(*cells: str) -> str:
    """One line. A tab or a line break within a name is written as its escape."""
    return "\t".join(_CONTROLS.sub(lambda x: ascii(x[0])[1:-1], cell) for cell in cells)


def feature_predictions(paths: Sequence[str], features: Array) -> Predictions:
    """Rows become text only as they are read, since that takes ten times their memory."""
    names = list(map(printable, paths))

    def output(n: int) -> dict[str, Any]:
        return {"input": names[n], "features": features[n].tolist()}

    def line(n: int) -> str:
        return tabbed(names[n], " ".join(map(str, features[n].flat)))

    def row(n: int) -> dict[str, Any]:
        return {"feature": dict(enumerate(features[n].flat))}

    count = len(names)
    outputs, lines, table = Lazy(output, count), Lazy(line, count), Lazy(row, count)
    return Predictions(Dataset({"input": names}), outputs, lines, table, features)
