"""NumPy's .npz files, with an array of images and perhaps one of labels. Nothing is unpickled."""

from __future__ import annotations

import math
import re
import tokenize
import zipfile
import zlib
from collections.abc import Collection, Sequence
from typing import IO

from numpy.lib import format as npy

from sampan.data.images.labelling import Part, labelled_by
from sampan.data.images.pixels import standardised
from sampan.data.images.splits import Split, chosen, split_of
from sampan.data.images.stores import numbered
from sampan.data.unpacking import MAX_EXPANSION, most_unpacked
from sampan.ir.node import Array

_IMAGES = ("images", "x", "image", "imgs", "data", "pixels", "features", "inputs", "arr_0")
_LABELS = ("labels", "y", "label", "targets", "target", "arr_1")
_CLASSES = ("classes", "class_names", "label_names", "target_names")


def read_npz(path: str, split: Split | None, wants_labels: bool) -> Part:
    """Keys may name their split, as `x_train` and `test_images` do."""
    try:
        with zipfile.ZipFile(path) as archive:
            keys = [x.removesuffix(".npy") for x in archive.namelist() if x.endswith(".npy")]
            key = _images_key(keys, split, path)
            source = f"{path}:{key}" if split_of(key) else path
            store = numbered(standardised(_array(archive, key, path), source), source)
            alike = [x for x in keys if split_of(x) == split_of(key)] if wants_labels else []
            labels, names = _only(alike, _LABELS, path), _only(keys, _CLASSES, path)
            values = _array(archive, labels, path) if labels else None
            classes = _array(archive, names, path).astype(str).ravel() if labels and names else None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError) as error:
        raise ValueError(f"{path} is not a readable .npz file ({error})") from None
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


def _array(archive: zipfile.ZipFile, key: str, path: str) -> Array:
    return read_member(archive, archive.getinfo(f"{key}.npy"), f"{path}: cannot read {key!r}")


def read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, failure: str) -> Array:
    """The array in a member of an .npz file. An error begins with `failure`."""
    if member.file_size > most_unpacked(member.compress_size):
        raise ValueError(
            f"{failure}: it unpacks to over {MAX_EXPANSION} times its size; if you trust it, "
            "save it again with numpy.savez"
        )
    with archive.open(member) as file:
        return read_array(file, member.file_size, failure)


def read_array(file: IO[bytes], size: int, failure: str) -> Array:
    """The array in the `size` bytes of an .npy file. An error begins with `failure`."""
    try:
        is_first = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
        if dtype.hasobject:
            raise ValueError("it holds pickled objects; save it as numbers or strings")
        if math.prod(shape) * dtype.itemsize > size:
            raise ValueError(f"its {size:,} bytes cannot hold the shape {shape}")
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        raise ValueError(f"{failure}: {error}") from None
