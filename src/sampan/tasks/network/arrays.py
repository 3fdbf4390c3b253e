"""NumPy's files as a network's inputs and their labels. Nothing is unpickled."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

from sampan.data import archives
from sampan.data.files import suffix_of
from sampan.ir.node import Array
from sampan.untrusted import within

_LABELS = ("labels", "y", "label", "targets", "target", "arr_1")
_ONLY_INPUT = ("x", "inputs", "arr_0")  # which serve for a network's single input


class Arrays(NamedTuple):
    source: str
    inputs: dict[str, Array]
    labels: Array | None = None


def read_arrays(path: str, names: Sequence[str], takes_images: bool) -> Arrays | None:
    """None for a file that is left to the readers of images."""
    suffix = "" if os.path.isdir(path) else suffix_of(path)
    if suffix == ".npy":
        if len(names) > 1:
            raise ValueError(f"{path} holds one array; save {_listed(names)} in an .npz file")
        return Arrays(path, {names[0]: read_npy(path)})
    if suffix == ".npz":
        return _read_archive(path, names, takes_images)
    if takes_images:
        return None
    os.stat(path)
    raise ValueError(
        f"{path}: the network does not take images, so give {_listed(names)} in an .npy or .npz "
        "file; if it does take grey or flattened images, set their size"
    )


def read_npy(path: str) -> Array:
    with open(path, "rb") as file, within(f"{path} is not a readable .npy file"):
        return archives.read_npy(file, os.path.getsize(path))


def _read_archive(path: str, names: Sequence[str], takes_images: bool) -> Arrays | None:
    with open(path, "rb") as file, within(path):
        archive = archives.Archive(file)
        held, keys = archive.array_names, list(names)
        if not set(held) >= set(names):
            if takes_images:
                return None
            keys = [key for key in _ONLY_INPUT if key in held] if len(names) == 1 else []
        if len(keys) != len(names):
            raise ValueError(f"it holds {_listed(held)}, not {_listed(names)}")
        labels = [key for key in _LABELS if key in held and key not in keys]
        inputs = dict(zip(names, map(archive.array, keys), strict=True))
        return Arrays(path, inputs, archive.array(labels[0]) if labels else None)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names)) or "nothing"
