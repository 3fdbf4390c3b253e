"""Folders of image files, with a subfolder for each class or without labels."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from sampan.data.images.decoding import EXTENSIONS, begins_like_an_image
from sampan.data.images.labelling import Labels, Part
from sampan.data.images.splits import Split, chosen, is_split_name, split_folders
from sampan.data.images.stores import Files, Strings

MAX_FOLDER_DEPTH = 64

_EXTENSIONS = tuple(EXTENSIONS)
# Images that cannot be decoded. They stay in a set, so that none is lost without an error.
_OF_OTHER_IMAGES = re.compile(
    r"\.(jp2|j2k|jpx|jxl|tga|pcx|psd|exr|hdr|pam|pfm|dcm|dng|cr[23]|nef|arw|orf|raf|rw2)$", re.I
)
_CLUTTER = {"thumbs.db", "desktop.ini", "icon\r", "__macosx", "__pycache__", "@eadir"}


def is_image_name(name: str) -> bool:
    return name.lower().endswith(_EXTENSIONS)


def is_clutter(name: str) -> bool:
    """What systems and editors leave in folders unasked."""
    return name.startswith(".") or name.lower() in _CLUTTER


def listed(folder: str) -> tuple[list[str], list[str]]:
    """The names of the files and of the subfolders, sorted and without clutter."""
    files: list[str] = []
    folders: list[str] = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if not is_clutter(entry.name):
                is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
                (folders if is_folder else files).append(entry.name)
    return sorted(files), sorted(folders)


class Walk:
    """The images under a folder, and apart from them the other files.

    Wherever subfolders are splits, it enters only those of `split`, or all if `every_split`.
    An image's class is the first folder below its split, or failing that below the root.
    """

    def __init__(self, root: str, split: Split | None, every_split: bool) -> None:
        self._root, self._split, self._every_split = root, split, every_split
        paths, labels = Strings(), Labels()
        self.others = Strings()
        for path, label in self._images("", None, False, [Path(root).resolve()]):
            paths.append(path)
            labels.append(label)
        self.part: Part = labels.of(Files(root, paths))

    def _images(
        self, below: str, label: str | None, is_settled: bool, trail: list[Path]
    ) -> Iterator[tuple[str, str | None]]:
        folder = os.path.join(self._root, below)
        if len(trail) - 1 > MAX_FOLDER_DEPTH:
            raise ValueError(f"{self._root} has folders nested over {MAX_FOLDER_DEPTH} deep")
        files, folders = listed(folder)
        splits = {} if self._every_split else split_folders(folders)
        if splits:
            for name in sorted(set(folders) - set(splits)):
                self.others.append(below + name + os.sep)
            paths = {folder + name: split for name, split in splits.items()}
            folders = [os.path.basename(x) for x in chosen(paths, self._split, folder)]
        images = set() if splits else _images_among(files, folder)
        for name in files:
            if name in images:
                yield below + name, label
            else:
                self.others.append(below + name)
        # Unpacking an archive often gives a folder that holds only its namesake.
        has_classes = not splits and folders != [Path(folder).name]
        if has_classes and not is_settled and not self._every_split:
            _refuse_splits_among(folders, folder)
        for name in folders:
            real = Path(folder, name).resolve()
            if any(visited.is_relative_to(real) for visited in trail):
                continue  # a link that leads back up
            inner = name if has_classes and not is_settled else label
            settles = has_classes or (is_settled and not splits)
            yield from self._images(below + name + os.sep, inner, settles, [*trail, real])


def _images_among(files: list[str], folder: str) -> set[str]:
    """By name, or else by content. A backup or a raw file beside its image is not another one."""
    images = set(filter(is_image_name, files))
    if len(images) == len(files):
        return images
    originals = images | {os.path.splitext(name)[0] for name in images}
    others = (x for x in files if x not in images and os.path.splitext(x)[0] not in originals)
    return images | {x for x in others if _is_an_image(os.path.join(folder, x))}


def _is_an_image(path: str) -> bool:
    if _OF_OTHER_IMAGES.search(path):
        return True
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        return begins_like_an_image(file.read(12))


def _refuse_splits_among(classes: list[str], folder: str) -> None:
    for name in filter(is_split_name, classes):
        path = os.path.join(folder, name)
        if len(listed(path)[1]) > 1:
            raise ValueError(
                f"{path} may be a split with classes of its own, or one class of {folder}; "
                "if it is a split, name it alone, and if it is a class, give it another name"
            )
