"""Comparing a network's outputs with labels."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import chain
from statistics import fmean

import numpy as np

from sampan.data import Images
from sampan.data.images.labelling import NO_LABEL, labelled_by, renumbered
from sampan.data.images.stores import numbered
from sampan.ir.node import Array
from sampan.tasks.class_scores import score_rankings
from sampan.tasks.classify_images.answers import ranking
from sampan.tasks.classify_images.inputs import count_through
from sampan.tasks.model import Scores
from sampan.tasks.network.answers import Meaning
from sampan.tasks.network.running import Outputs
from sampan.tasks.network.samples import Part


def class_numbers(part: Part, classes: Sequence[str]) -> Array:
    """Each example's position in `classes`."""
    labels, names = _labels(part)
    if count_through(names, classes):
        names = [classes[int(name)] for name in names]
    numbers = renumbered(labels, names, classes)
    for row in np.flatnonzero(numbers == NO_LABEL)[:1]:
        raise ValueError(
            f"{part.names[row] if isinstance(part, Images) else part.source}: the class "
            f"{names[labels[row]]!r} is none of the network's {len(classes):,}, such as "
            f"{classes[0]!r}; the setting labels names those"
        )
    return numbers


def classes_in(part: Part) -> list[str]:
    return _labels(part)[1]


def _labels(part: Part) -> tuple[Array, list[str]]:
    """Positions, and the names that they are positions in."""
    assert part.labels is not None
    if isinstance(part, Images):
        return part.labels, part.classes
    rows = numbered(np.zeros((len(part.labels), 1, 1, 1), np.uint8), part.source)
    try:
        return labelled_by(rows, part.labels, None, part.source)[1:]
    except ValueError as error:
        raise ValueError(f"{error}; to compare numbers instead, set classify=false") from None


def targets(part: Part, size: int) -> Array:
    """The numbers that an output of `size` for each example should have, as (examples, size)."""
    if isinstance(part, Images):
        raise ValueError(
            f"{part.names[0]} has a class, but the network is not known to score classes; "
            "set classify=true, and output to the value that does"
        )
    labels = part.labels
    assert labels is not None
    if labels.dtype.kind not in "biuf" or labels.size != len(labels) * size:
        raise ValueError(
            f"{part.source}: the labels are {labels.dtype} {labels.shape}, but the network gives "
            f"{size:,} numbers for each example; if those score classes, set classify=true"
        )
    return labels.reshape(len(labels), size).astype(np.float32)


def score(meaning: Meaning, parts: Sequence[Part], each: Iterable[Outputs], top_k: int) -> Scores:
    each = iter(each)
    first = next(each)
    size, each = first[meaning.output].size, chain([first], each)
    if not meaning.has_classes:
        wanted = np.concatenate([targets(part, size) for part in parts]).astype(np.float64)
        pairs = zip(each, wanted, strict=True)
        loss = fmean(np.square(x[meaning.output].ravel() - y).mean() for x, y in pairs)
        return {"loss": loss, "rmse": math.sqrt(loss), "examples": len(wanted)}

    classes = meaning.class_names(len(meaning.log_probabilities(first)))
    true = np.concatenate([class_numbers(part, classes) for part in parts]).tolist()
    ranked, losses = [], []
    for scores, label in zip(map(meaning.log_probabilities, each), true, strict=True):
        ranked.append([classes[n] for n in ranking(scores, top_k)])
        losses.append(-float(scores[label]))
    return {
        "loss": fmean(losses),
        **score_rankings(ranked, [classes[n] for n in true], top_k, size),
    }
