"""Labelled images or arrays as the batches of training."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from typing import Any

import numpy as np

from sampan.data import Dataset, ImageLoader, Images, Loader
from sampan.data.files import Files
from sampan.ir.node import Array
from sampan.tasks.images import decoding, split_by_class, warn_of_overlap
from sampan.tasks.network.arrays import Arrays
from sampan.tasks.network.samples import Part, Sampler, count_in
from sampan.tasks.network.settings import Settings


def read_for_training(
    sampler: Sampler, files: Files, valid: Files | None, settings: Settings
) -> tuple[Part, Part]:
    """What to learn from, and what `valid` holds, or else a share of each class."""
    whole = _joined(sampler.read(files, settings, "train", labelled=True))
    if valid is not None:
        others = dataclasses.replace(settings, split=None)
        held_out = _joined(sampler.read(valid, others, "valid", labelled=True))
        if type(held_out) is not type(whole):
            raise ValueError("the training and validation data must both be images, or both arrays")
        if isinstance(whole, Images) and isinstance(held_out, Images):
            warn_of_overlap(whole, held_out)
        return whole, held_out
    labels, count = whole.labels, count_in(whole)
    assert labels is not None
    are_classes = labels.ndim == 1 and labels.dtype.kind != "f"
    rest, held = split_by_class(labels.tolist() if are_classes else [0] * count, settings)
    return rows(whole, rest), rows(whole, held)


def loader(
    sampler: Sampler, part: Part, targets: Array, size: int, settings: Settings, is_training: bool
) -> Loader:
    options: dict[str, Any] = {"shuffle": is_training, "seed": settings.seed}
    if not isinstance(part, Images):
        arrays = [*part.inputs.values(), targets]
        options["collate"] = lambda batch: tuple(x[np.array(batch["row"])] for x in arrays)
        return _Rows(Dataset({"row": np.arange(len(targets))}), ["row"], size, **options)
    rule = sampler.preparation
    assert rule is not None
    with decoding():
        images = dataclasses.replace(sampler.decodable(part, cache=True), labels=targets)
    flip = bool(settings.flip) and is_training
    is_framed = images.size is not None and images.size[::-1] == (rule.size or images.size[::-1])
    if is_framed and not rule.resize and not flip:
        return _Frames(images, None, size, **options)
    transform = functools.partial(rule.varied, flip=flip) if is_training else rule.frame
    return _Frames(images, transform, size, **options)


def fingerprint(part: Part) -> str:
    if isinstance(part, Images):
        return part.fingerprint()
    digest = hashlib.sha256()
    for array in (*part.inputs.values(), np.asarray(part.labels)):
        digest.update(array.tobytes())
    return digest.hexdigest()


class _Rows(Loader):
    """Leaves out a short last batch, which a network with a fixed batch could not take."""

    def _planned(self, wanted: str) -> list[list[int]]:
        groups = super()._planned(wanted)
        return [group for group in groups if len(group) == max(map(len, groups[:2]))]


class _Frames(_Rows, ImageLoader):
    """The same, for images."""


def rows(part: Part, chosen: Array) -> Part:
    if isinstance(part, Images):
        return part[chosen]
    assert part.labels is not None
    return Arrays(
        part.source, {name: x[chosen] for name, x in part.inputs.items()}, part.labels[chosen]
    )


def _joined(parts: list[Part]) -> Part:
    first, *others = parts
    if not others:
        return first
    arrays = [part for part in parts if isinstance(part, Arrays)]
    if len(arrays) < len(parts):
        raise ValueError("give either images or arrays of the inputs to train on, not both")
    try:
        inputs = {
            name: np.concatenate([x.inputs[name] for x in arrays]) for name in arrays[0].inputs
        }
        labels = np.concatenate([np.asarray(x.labels) for x in arrays])
    except (ValueError, TypeError):
        sources = ", ".join(x.source for x in arrays)
        raise ValueError(f"the examples in {sources} do not have the same shapes") from None
    return Arrays(arrays[0].source, inputs, labels)
