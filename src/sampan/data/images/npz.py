"""NumPy's .npz files, with an array of images and perhaps one of labels. Nothing is unpickled."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from sampan.data.archives import Archive
from sampan.data.images.labelling import Part, labelled_by
from sampan.data.images.pixels import standardised
from sampan.data.images.splits import Split, chosen, split_of
from sampan.data.images.stores import numbered
from sampan.untrusted import within

_IMAGES = ("images", "x", "image", "imgs", "data", "pixels", "features", "inputs", "arr_0")
_LABELS = ("labels", "y", "label", "targets", "target", "arr_1")
_CLASSES = ("classes", "class_names", "label_names", "target_names")


def read_npz(path: str, split: Split | None, wants_labels: bool) -> Part:
    """Keys may name their split, as `x_train` and `test_images` do."""
    with open(path, "rb") as file:
        with within(path):
            archive = Archive(file)
        keys = archive.array_names
        key = _images_key(keys, split, path)
        source = f"{path}:{key}" if split_of(key) else path
        alike = [x for x in keys if split_of(x) == split_of(key)] if wants_labels else []
        labels, names = _only(alike, _LABELS, path), _only(keys, _CLASSES, path)
        with within(path):
            pixels = archive.array(key)
            values = archive.array(labels) if labels else None
            classes = archive.array(names).astype(str).ravel() if labels and names else None
    store = numbered(standardised(pixels, source), source)
    return labelled_by(store, values, None if classes is None else classes.tolist(), source)


def _images_key(keys: Sequence[str], split: Split | None, path: str) -> str:
    candidates = keys if len(keys) == 1 else _among(keys, _IMAGES)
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


def _only(keys: Sequence[str], usual: Sequence[str], path: str) -> str | None:
    first, *others = _among(keys, usual) or [""]
    if others:
        raise ValueError(f"{path}: the {usual[0]} may be {first!r} or {others[0]!r}; rename one")
    return first or None


def _among(keys: Sequence[str], usual: Collection[str]) -> list[str]:
    affix = "[_-]?(train(ing)?|test(ing)?|val(id(ation)?)?|dev)[_-]?"
    return [key for key in keys if re.sub(affix, "", key.lower()) in usual]
