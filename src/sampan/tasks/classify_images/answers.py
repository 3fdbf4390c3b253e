"""What is said of each image, and how that is written down."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar, overload

import numpy as np

from sampan.data import Dataset
from sampan.ir.node import Array
from sampan.tasks.predictions import Predictions

T = TypeVar("T")

Outcome: TypeAlias = Array | ValueError  # an image's numbers, or why it could not be read


def ranking(log_probabilities: Array, count: int) -> list[int]:
    """The likeliest classes. The lower one wins a tie."""
    order: list[int] = np.argsort(-log_probabilities, kind="stable")[:count].tolist()
    return order


def answer(outcome: Outcome, classes: Sequence[str], top_k: int) -> dict[str, Any]:
    if isinstance(outcome, ValueError):
        return {"label": None, "probabilities": {}, "error": _printable(str(outcome))}
    top = {classes[n]: float(f"{np.exp(outcome[n]):.6g}") for n in ranking(outcome, top_k)}
    return {"label": next(iter(top)), "probabilities": top}


def stacked(features: Sequence[Outcome]) -> Array:
    """An image that could not be read keeps its row, which is all NaN."""
    first = next((x for x in features if not isinstance(x, ValueError)), None)
    if first is None:
        raise ValueError(f"no image can be read: {features[0]}" if features else "give an image")
    absent = np.full_like(first, np.nan)
    return np.stack([absent if isinstance(x, ValueError) else x for x in features])


def label_predictions(paths: Sequence[str], answers: Sequence[Mapping[str, Any]]) -> Predictions:
    names = list(map(_printable, paths))
    outputs, lines, table = [], [], []
    for name, said in zip(names, answers, strict=True):
        outputs.append({"image": name, **said})
        top = said["probabilities"].items()
        lines.append("\t".join([name, *(f"{label}\t{share:.4f}" for label, share in top)]))
        row: dict[str, Any] = {}  # by rank; a column for each class would be mostly empty
        for rank, (label, share) in enumerate(top, 1):
            ending = f"_{rank}" if rank > 1 else ""
            row |= {f"label{ending}": label, f"probability{ending}": share}
        table.append(row or {"label": None, "probability": None, "error": said["error"]})
    return Predictions(Dataset({"image": names}), outputs, lines, table)


def feature_predictions(paths: Sequence[str], features: Array) -> Predictions:
    names = list(map(_printable, paths))

    def output(n: int) -> dict[str, Any]:
        return {"image": names[n], "features": features[n].tolist()}

    def line(n: int) -> str:
        return names[n] + "\t" + " ".join(map(str, features[n].flat))

    def row(n: int) -> dict[str, Any]:
        return {"feature": dict(enumerate(features[n].flat))}

    count = len(names)
    outputs, lines, table = _Lazy(output, count), _Lazy(line, count), _Lazy(row, count)
    return Predictions(Dataset({"image": names}), outputs, lines, table, features)


class _Lazy(Sequence[T]):
    """Items that are made as they are read. As text, features would take ten times their memory."""

    def __init__(self, make: Callable[[int], T], count: int) -> None:
        self._make, self._positions = make, range(count)

    def __len__(self) -> int:
        return len(self._positions)

    @overload
    def __getitem__(self, key: int) -> T: ...
    @overload
    def __getitem__(self, key: slice) -> list[T]: ...
    def __getitem__(self, key: int | slice) -> T | list[T]:
        if isinstance(key, slice):
            return list(map(self._make, self._positions[key]))
        return self._make(self._positions[key])


def _printable(text: str) -> str:
    """A file's name may hold bytes that are not text."""
    return os.fsencode(text).decode(errors="backslashreplace")
