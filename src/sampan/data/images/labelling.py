"""Labels as positions in a list of class names."""

from __future__ import annotations

from array import array
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from sampan.data.files import normalized, printable
from sampan.data.images.stores import Store
from sampan.ir.node import Array

NO_LABEL = -1


class Part(NamedTuple):
    """What a reader finds in one file or folder. Any of the labels may be `NO_LABEL`."""

    store: Store
    labels: Array
    classes: list[str]


class Labels:
    """Collects a class name, or None, for each image."""

    def __init__(self) -> None:
        self._labels = array("q")
        self._classes: dict[str, int] = {}

    def append(self, name: str | None) -> None:
        known = self._classes
        name = name and normalized("NFC", printable(name))  # macOS parts accents
        self._labels.append(NO_LABEL if name is None else known.setdefault(name, len(known)))

    def of(self, store: Store) -> Part:
        classes = in_order(self._classes)
        labels = np.array(self._labels, np.int64)
        return Part(store, renumbered(labels, list(self._classes), classes), classes)


def in_order(classes: Collection[str]) -> list[str]:
    """By value if all are whole numbers, and otherwise by their characters."""
    return sorted(sorted(classes), key=int if all(map(str.isdecimal, classes)) else None)


def renumbered(labels: Array, old: Sequence[str], new: Sequence[str]) -> Array:
    """Labels whose class is not in `new` become `NO_LABEL`."""
    positions = {name: position for position, name in enumerate(new)}
    table = np.array([*(positions.get(name, NO_LABEL) for name in old), NO_LABEL], np.int64)
    return table[labels]


def labelled_by(
    store: Store, values: Array | None, classes: Sequence[str] | None, source: str
) -> Part:
    """Labels from an array of numbers, names or one-hot rows. `classes` may name the numbers."""
    if values is None:
        return Part(store, np.full(len(store), NO_LABEL), [])
    values = _one_each(values, source)
    if len(values) != len(store):
        raise ValueError(f"{source}: there are {len(values):,} labels for {len(store):,} images")
    if classes is None or values.dtype.kind in "SU":
        distinct, labels = np.unique(values, return_inverse=True)
        found = [x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in distinct]
        ordered = in_order(found)
        return Part(store, renumbered(labels, found, ordered), ordered)
    if len(set(classes)) < len(classes):
        raise ValueError(f"{source}: two classes have the same name")
    if (strays := np.flatnonzero(values >= len(classes))).size:
        raise ValueError(
            f"{source}: image {strays[0]} has the label {values[strays[0]]}, but the "
            f"{len(classes)} classes that are named count from 0"
        )
    return Part(store, values, list(classes))


def _one_each(values: Array, source: str) -> Array:
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim == 1 and values.dtype.kind in "SU":
        return values
    if values.dtype.kind in "biuf":
        if values.ndim == 2 and np.isin(values, (0, 1)).all() and (values.sum(1) == 1).all():
            values = values.argmax(1)
        if values.ndim == 1 and _are_counts(values):
            return values.astype(np.int64)
    raise ValueError(
        f"{source}: labels must be whole numbers from 0, names or one-hot rows, one for each "
        f"image; these are {values.dtype} {values.shape}, beginning {values.ravel()[:4].tolist()}"
    )


def _are_counts(values: Array) -> bool:
    numbers = values.astype(np.float64)
    return bool(((numbers >= 0) & (numbers < 2**53) & (numbers == np.floor(numbers))).all())
