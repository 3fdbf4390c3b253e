"""Files that hold many images of one size: MNIST's IDX, CIFAR's binary batches, and NumPy's .npz.

Nothing is unpickled.
"""

from __future__ import annotations

import math
import os
import re
import struct
from collections.abc import Collection, Sequence

import numpy as np

from sampan.data.archives import Archive
from sampan.data.files import filled_lines, open_bytes, read_text
from sampan.data.images.folders import Split, chosen, split_of
from sampan.data.images.pixels import standardised
from sampan.data.images.stores import Part, labelled_by, numbered
from sampan.ir.node import Array
from sampan.untrusted import within

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_CHUNK = 1 << 24

_CIFAR_SHAPE = (3, 32, 32)
_CIFAR_PIXELS = 3 * 32 * 32
# By the bytes of a record's label: the number of classes, and the file of their names
_CIFAR_FORMS = {1: (10, "batches.meta.txt"), 2: (100, "fine_label_names.txt")}
CIFAR_COMPANIONS = {
    "batches.meta.txt",
    "fine_label_names.txt",
    "coarse_label_names.txt",
    "readme.html",
}

_IMAGE_KEYS = ("images", "x", "image", "imgs", "data", "pixels", "features", "inputs", "arr_0")
_LABEL_KEYS = ("labels", "y", "label", "targets", "target", "arr_1")
_CLASS_KEYS = ("classes", "class_names", "label_names", "target_names")


def is_idx_name(name: str) -> bool:
    return bool(re.search(r"(ubyte|\.idx\d?)(\.gz)?$", name.lower()))


def idx_axes(start: bytes) -> int | None:
    """The number of axes, if a file begins as IDX does."""
    is_idx = (
        len(start) >= 4 and start[:2] == b"\0\0" and start[2] in _IDX_TYPES and 1 <= start[3] <= 4
    )
    return start[3] if is_idx else None


def idx_labels_beside(path: str) -> str | None:
    folder, name = os.path.split(path)
    stem = name.lower().removesuffix(".gz")
    wanted = re.sub("idx[34]", "idx1", stem.replace("image", "label"))
    for found in sorted(os.listdir(folder or ".")):
        if found.lower().removesuffix(".gz") == wanted != stem:
            return os.path.join(folder, found)
    return None


def read_idx(path: str, labels: str | None) -> Part:
    """From a file of images, and any file of their `labels`."""
    store = numbered(standardised(idx_array(path), path), path)
    return labelled_by(store, idx_array(labels) if labels else None, None, f"{labels} and {path}")


def is_cifar_name(name: str) -> bool:
    return bool(re.fullmatch(r"(data_batch_\d+|test_batch|train|test)\.bin(\.gz)?", name.lower()))


def read_cifar(path: str) -> Part:
    """A record is a label, or a coarse and a fine one, and then the red, green and blue planes."""
    with open_bytes(path) as file:
        content = np.frombuffer(file.read(), np.uint8)
    for label_bytes, (count, names_file) in _CIFAR_FORMS.items():
        if not len(content) or len(content) % (label_bytes + _CIFAR_PIXELS):
            continue
        records = content.reshape(-1, label_bytes + _CIFAR_PIXELS)
        labels = records[:, label_bytes - 1]
        if labels.max() < count:
            store = numbered(records[:, label_bytes:].reshape(-1, *_CIFAR_SHAPE), path)
            names = os.path.join(os.path.dirname(path), names_file)
            return labelled_by(store, labels, _cifar_classes(names), f"{path} and {names}")
    raise ValueError(
        f"{path} is not a whole CIFAR batch: its {len(content):,} bytes are not records of 3,073 "
        "with labels under 10, nor of 3,074 with labels under 100"
    )


def read_npz(path: str, split: Split | None, wants_labels: bool) -> Part:
    """Keys may name their split, as `x_train` and `test_images` do."""
    with open(path, "rb") as file:
        with within(path):
            archive = Archive(file)
        keys = archive.array_names
        key = _images_key(keys, split, path)
        source = f"{path}:{key}" if split_of(key) else path
        alike = [x for x in keys if split_of(x) == split_of(key)] if wants_labels else []
        labels, names = _only_key(alike, _LABEL_KEYS, path), _only_key(keys, _CLASS_KEYS, path)
        with within(path):
            pixels = archive.array(key)
            values = archive.array(labels) if labels else None
            classes = archive.array(names).astype(str).ravel() if labels and names else None
    store = numbered(standardised(pixels, source), source)
    return labelled_by(store, values, None if classes is None else classes.tolist(), source)


def idx_array(path: str) -> Array:
    with open_bytes(path) as file:
        start = file.read(4)
        axes = idx_axes(start)
        if axes is None or len(sizes := file.read(4 * axes)) < 4 * axes:
            raise ValueError(f"{path} is not an IDX file: it begins with {start!r}")
        shape, dtype = struct.unpack(f">{axes}I", sizes), np.dtype(_IDX_TYPES[start[2]])
        claimed = math.prod(shape) * dtype.itemsize
        content = bytearray()  # grows with what is there, never with what is claimed
        while len(content) <= claimed and (chunk := file.read(_CHUNK)):
            content += chunk
    if len(content) != claimed:
        held = f"only {len(content):,}" if len(content) < claimed else "more"
        raise ValueError(
            f"{path} is damaged: its header promises the shape {shape}, which is {claimed:,} "
            f"bytes, but it holds {held}"
        )
    return np.frombuffer(content, dtype).reshape(shape)


def _cifar_classes(path: str) -> list[str] | None:
    if not os.path.exists(path):
        return None
    return [line.strip() for _, line in filled_lines(read_text(path))]


def _images_key(keys: Sequence[str], split: Split | None, path: str) -> str:
    candidates = keys if len(keys) == 1 else _keys_among(keys, _IMAGE_KEYS)
    if not candidates:
        raise ValueError(
            f"{path}: call the arrays 'images' and 'labels', or 'x' and 'y'; "
            f"it holds {', '.join(keys) or 'none'}"
        )
    splits = {key: split_of(key) for key in candidates}
    if split is None and len(set(splits.values())) > 1:
        raise ValueError(
            f"{path} holds several splits ({', '.join(candidates)}); choose one with split, "
            "or save it in a file of its own"
        )
    first, *others = chosen(splits, split, path)
    if others:
        raise ValueError(f"{path}: the images may be {first!r} or {others[0]!r}; rename one")
    return first


def _only_key(keys: Sequence[str], usual: Sequence[str], path: str) -> str | None:
    first, *others = _keys_among(keys, usual) or [""]
    if others:
        raise ValueError(f"{path}: the {usual[0]} may be {first!r} or {others[0]!r}; rename one")
    return first or None


def _keys_among(keys: Sequence[str], usual: Collection[str]) -> list[str]:
    affix = "[_-]?(train(ing)?|test(ing)?|val(id(ation)?)?|dev)[_-]?"
    return [key for key in keys if re.sub(affix, "", key.lower()) in usual]
