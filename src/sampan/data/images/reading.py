"""`read_images`: one reader for every way of keeping images."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from sampan.data.files import Files, open_bytes, paths_of, suffix_of
from sampan.data.images import shards
from sampan.data.images.arrays import (
    CIFAR_COMPANIONS,
    idx_axes,
    idx_labels_beside,
    is_cifar_name,
    is_idx_name,
    read_cifar,
    read_idx,
    read_npz,
)
from sampan.data.images.collection import Images, images_of
from sampan.data.images.decoding import begins_like_an_image
from sampan.data.images.folders import (
    TITLES,
    Split,
    Walk,
    chosen,
    is_clutter,
    is_image_name,
    listed,
    read_list,
    split_of,
)
from sampan.data.images.stores import (
    NO_LABEL,
    Part,
    Strings,
    in_order,
    joined,
    labelled_by,
    renumbered,
)
from sampan.data.images.stores import Files as FileStore


def read_images(
    paths: Files,
    *,
    labelled: bool | None = None,
    split: Split | None = None,
    grey: bool | None = None,
    encoding: str = "utf-8",
) -> Images:
    """Folders, image files, list files, IDX, CIFAR batches, .npz files and tar shards, in order.

    The result has labels if every image has one. With `labelled=True` an image without one is an
    error, and with False labels are not looked for.

    Where a folder or an .npz file holds several splits, `split` says which to take: "train",
    "valid" or "test". Without it that is an error which names them, unless `labelled` is False and
    they are folders. Data that is not divided is read whole, whatever `split` says.

    Images come in colour, except from arrays that are grey; `grey` decides otherwise. `encoding`
    is that of list files.
    """
    if split is not None and split not in TITLES:
        raise ValueError(f"read_images: split is one of {', '.join(TITLES)}, not {split!r}")
    named = paths_of(paths)
    if split == "train":
        _refuse_test_beside_training(named)
    part = _together(list(_Reader(labelled, split, encoding).parts(named)))
    if labelled is False:
        return images_of(labelled_by(part.store, None, None, ""), grey)
    if (lacking := np.flatnonzero(part.labels == NO_LABEL)).size:
        first = part.store.name(int(lacking[0]))
        fault = f"{len(lacking):,} of {len(part.store):,} images have no label, such as {first}"
        if labelled:
            raise ValueError(
                f"{fault}; name a folder whose images all lie in a subfolder for each class, a "
                "list of 'path label' lines, or an IDX, .npz or tar file together with its labels"
            )
        if len(lacking) < len(part.store):
            warnings.warn(f"{fault}; so all labels are left out", stacklevel=2)
    return images_of(part, grey)


@dataclass(frozen=True)
class _Reader:
    labelled: bool | None
    split: Split | None
    encoding: str

    def parts(self, paths: Sequence[str]) -> Iterator[Part]:
        kinds = {path: _kind(path) for path in paths}
        if "cifar" in kinds.values() or "shard" in kinds.values():  # as a wildcard would name them
            companions = {*CIFAR_COMPANIONS, shards.INDEX}
            paths = [path for path in paths if os.path.basename(path) not in companions]
        labels = _idx_labels(kinds)
        for kind, run in groupby(paths, kinds.__getitem__):
            match kind:
                case "image":
                    yield labelled_by(FileStore("", Strings(run)), None, None, "")
                case "folder":
                    yield from (part for path in run for part in self._folder(path))
                case "shard":
                    yield from _shards(list(run))
                case "idx":
                    wanted = self.labelled is not False
                    yield from (read_idx(x, labels[x] if wanted else None) for x in run)
                case "cifar":
                    yield from map(read_cifar, run)
                case "npz":
                    yield from (read_npz(x, self.split, self.labelled is not False) for x in run)
                case "list":
                    yield from (read_list(path, self.encoding) for path in run)

    def _folder(self, folder: str) -> Iterator[Part]:
        if shards.has_index(folder):
            yield from shards.read_indexed(folder).values()
            return
        if batches := [name for name in listed(folder)[0] if _is_batch_name(name)]:
            yield from self._download(folder, batches)
            return
        walk = Walk(folder, self.split, every_split=self.labelled is False and not self.split)
        others = [walk.others[at] for at in range(len(walk.others))]
        if len(walk.part.store):
            if others:
                warnings.warn(
                    f"{folder}: left out {len(others):,} other file{'s' * (len(others) > 1)}, "
                    f"such as {others[0]}",
                    stacklevel=2,
                )
            yield walk.part
        elif held := [x for x in others if _is_batch_name(x) or suffix_of(x) in (".npz", ".tar")]:
            yield from self._download(folder, held)
        elif any(os.path.basename(name) == "data_batch_1" for name in others):
            raise _pickled(folder)
        else:
            found = f", only other files such as {others[0]}" if others else ""
            raise ValueError(f"{folder} holds no images{found}")

    def _download(self, folder: str, names: Sequence[str]) -> Iterator[Part]:
        """Files that each hold many images. A packed file beside its unpacked self is left out."""
        names = [x for x in names if not (x.endswith(".gz") and x[:-3] in names)]
        splits = {os.path.join(folder, name): split_of(name) for name in names}
        files = {path: split for path, split in splits.items() if _kind(path) != "idx labels"}
        return self.parts(chosen(files, self.split, folder) if files else list(splits))


def _is_batch_name(path: str) -> bool:
    name = os.path.basename(path)
    return is_idx_name(name) or is_cifar_name(name)


def _kind(path: str) -> str:
    if path == "-":
        return "list"
    if os.path.isdir(path):
        return "folder"
    os.stat(path)  # a missing file should not take most of an epoch to show
    if is_image_name(path):
        return "image"
    if is_clutter(os.path.basename(path)):
        return "clutter"
    if path.lower().endswith((".tar.gz", ".tgz", ".zip")):
        raise ValueError(f"{path} is a compressed archive; unpack it, and name what it holds")
    if kind := {".npz": "npz", ".tar": "shard", ".bin": "cifar"}.get(suffix_of(path)):
        return kind
    if not os.path.isfile(path):  # a pipe can be read only once
        return "list"
    with open_bytes(path) as file:
        start = file.read(12)
    if (axes := idx_axes(start)) or is_idx_name(path):
        return "idx labels" if axes == 1 else "idx"
    if start.startswith(b"\x80\x02"):
        raise _pickled(path)
    if start.startswith(b"\x93NUMPY"):
        raise ValueError(f"{path}: save it with numpy.savez(FILE, images=..., labels=...)")
    return "image" if begins_like_an_image(start) or start[4:8] == b"ftyp" else "list"


def _pickled(path: str) -> ValueError:
    return ValueError(
        f"{path} holds pickles, which could run code and are not read; "
        "of CIFAR, download the binary version"
    )


def _idx_labels(kinds: dict[str, str]) -> dict[str, str | None]:
    """For each IDX file of images its labels: those named, in order, or those found beside it."""
    images = [path for path, kind in kinds.items() if kind == "idx"]
    given = [path for path, kind in kinds.items() if kind == "idx labels"]
    found = {path: idx_labels_beside(path) for path in images}
    if set(given) <= set(found.values()):
        return found
    if len(given) != len(images):
        stray = next(path for path in given if path not in found.values())
        raise ValueError(f"{stray} holds labels; name one file of images for each file of labels")
    return dict(zip(images, given, strict=True))


def _shards(paths: Sequence[str]) -> Iterator[Part]:
    for folder, run in groupby(paths, os.path.dirname):
        names = list(map(os.path.basename, run))
        indexed = shards.read_indexed(folder, names) if shards.has_index(folder) else {}
        for name in names:
            yield indexed.get(name) or shards.read_shard(os.path.join(folder, name))


def _refuse_test_beside_training(paths: Sequence[str]) -> None:
    """A wildcard over a whole download names both."""
    names = {path: os.path.basename(os.path.normpath(path)) for path in paths}
    splits = {split_of(name): path for path, name in names.items() if not is_image_name(name)}
    if "train" in splits and "test" in splits:
        raise ValueError(
            f"{splits['test']} is named as training data beside {splits['train']}, but looks like "
            "test data; leave it out, or rename it if you mean to train on it"
        )


def _together(parts: Sequence[Part]) -> Part:
    if not parts:
        raise ValueError("none of the files that are named holds images")
    classes = parts[0].classes
    if any(part.classes != classes for part in parts):
        classes = in_order({name for part in parts for name in part.classes})
    labels = np.concatenate([renumbered(part.labels, part.classes, classes) for part in parts])
    return Part(joined([part.store for part in parts]), labels, classes)
