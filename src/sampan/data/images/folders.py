"""Sets of image files: folders, with a subfolder for each class, and lists of paths.

Training, validation and test data are told apart by their names.
"""

from __future__ import annotations

import csv
import io
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, TypeAlias

from sampan.data.files import MAX_LISTED_BYTES, name_of, normalized, read_text
from sampan.data.images.decoding import EXTENSIONS, begins_like_an_image
from sampan.data.images.stores import Files, Labels, Part, Strings
from sampan.data.text.labelled import plain_label

Split: TypeAlias = Literal["train", "valid", "test"]

TITLES = {"train": "training", "valid": "validation", "test": "test"}

_SPLIT_WORDS: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "val": "valid",
    "valid": "valid",
    "validation": "valid",
    "dev": "valid",
    "test": "test",
    "testing": "test",
}
_FEW_FOLDERS = 4

MAX_FOLDER_DEPTH = 64

_EXTENSIONS = tuple(EXTENSIONS)
# Images that cannot be decoded. They stay in a set, so that none is lost without an error.
_OF_OTHER_IMAGES = re.compile(
    r"\.(jp2|j2k|jpx|jxl|tga|pcx|psd|exr|hdr|pam|pfm|dcm|dng|cr[23]|nef|arw|orf|raf|rw2)$", re.I
)
_CLUTTER = {"thumbs.db", "desktop.ini", "icon\r", "__macosx", "__pycache__", "@eadir"}

_LIST_FORM = "each line is an image's path, relative to the list, and then its label"
_SEPARATOR = re.compile(r"\s*[,;]\s*|\s+")


def split_of(name: str) -> Split | None:
    """The split that the last telling word of a name stands for."""
    name = name.lower().replace("t10k", "test").replace("data_batch", "train")  # MNIST, CIFAR
    words = re.findall("[a-z]+", re.sub("(set|data|images)", " ", name))
    return next((_SPLIT_WORDS[word] for word in reversed(words) if word in _SPLIT_WORDS), None)


def is_split_name(name: str) -> bool:
    return name.lower() in _SPLIT_WORDS


def split_folders(names: Sequence[str]) -> dict[str, Split]:
    """Those among sibling folders that are splits, and none if the folders look like classes.

    "train" beside "bus" is a class, and so are "bullet train" and "test tube" among many.
    """
    exact = {name: _SPLIT_WORDS[name.lower()] for name in names if is_split_name(name)}
    loose = {name: split for name in names if (split := split_of(name))}
    if len(set(loose.values())) > 1 and (
        len(set(exact.values())) > 1 or len(names) <= _FEW_FOLDERS
    ):
        return loose
    return exact if len(exact) == len(names) else {}


def chosen(parts: Mapping[str, Split | None], split: Split | None, holder: str) -> list[str]:
    """The parts that belong to `split`. None is asked for only if the parts are of one kind."""
    kinds = set(parts.values())
    if kinds == {None} or (split is None and len(kinds) == 1):
        return list(parts)
    if split and split in kinds:
        return [name for name, kind in parts.items() if kind == split]
    listing = "; ".join(
        f"{title}: {_briefly([name for name in parts if parts[name] == kind])}"
        for kind, title in [*TITLES.items(), (None, "other")]
        if kind in kinds
    )
    fault = f"holds no {TITLES[split]} data" if split else "holds several splits"
    raise ValueError(f"{holder} {fault}; name what you mean ({listing})")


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


def read_list(path: str, encoding: str) -> Part:
    """Each line has a path and perhaps a label.

    A path is relative to the list, or failing that to the working directory.
    """
    folder = "" if path == "-" else os.path.dirname(path)
    paths, labels = Strings(), Labels()
    text = read_text(path, encoding, longest_line=MAX_LISTED_BYTES)
    for number, line in enumerate(map(str.strip, io.StringIO(text)), 1):
        if not line.strip(",;"):
            continue
        readings = list(_readings(line))
        found = next(
            ((x, rest) for name, rest in readings if (x := _find_file(folder, name))), None
        )
        if found:
            paths.append(found[0])
            labels.append(_label_in(found[1], f"{name_of(path)}, line {number}"))
        elif not line.startswith("#"):
            name = next((name for name, _ in readings if is_image_name(name)), None)
            if name or len(paths):  # before the first image, other lines are titles and headers
                raise ValueError(
                    f"{name_of(path)}, line {number}: there is no file "
                    f"{os.path.join(folder, name or readings[0][0])}; {_LIST_FORM}"
                )
    if not len(paths):
        raise ValueError(f"{name_of(path)} names no images; {_LIST_FORM}")
    part = labels.of(Files("", paths))
    _warn_of_respellings(part.classes, name_of(path))
    return part


def _briefly(names: Sequence[str]) -> str:
    return " ".join(names if len(names) <= 5 else [*names[:2], "...", names[-1]])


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


def _warn_of_respellings(classes: list[str], source: str) -> None:
    spellings: dict[str, str] = {}
    for name in classes:
        if (other := spellings.setdefault(plain_label(name), name)) != name:
            warnings.warn(
                f"{source}: the label {name!r} is much like {other!r}; they stay two classes",
                stacklevel=2,
            )
            return


def _readings(line: str) -> Iterator[tuple[str, str]]:
    """Each way to part a line into a path and the rest. Both may hold spaces and commas."""
    if quoted := re.match(r"""(["'])(.+?)\1(?:\s*[,;]\s*|\s+|$)""", line):
        yield quoted[2], line[quoted.end() :]
    for gap in _SEPARATOR.finditer(line):
        yield line[: gap.start()], line[gap.end() :]
    yield line, ""


def _find_file(folder: str, name: str) -> str | None:
    places = (os.path.join(base, x) for base in (folder, "") for x in _spellings(name))
    return next(filter(os.path.isfile, places), None)


def _spellings(name: str) -> Iterator[str]:
    """As it is written, and as it would be had the list come from Windows, or to or from macOS."""
    yield name
    portable = os.path.expanduser(name.replace("\\", "/"))
    yield from sorted({normalized(form, portable) for form in ("NFC", "NFD")} - {name})


def _label_in(rest: str, where: str) -> str | None:
    rest = rest.strip(",; \t")
    if rest.startswith('"'):
        cells = next(csv.reader([rest]))
    else:
        cells = re.split(r"[\t;]|,(?! )|(?<=\d) +(?=\d)", rest)
    if len(cells) > 1:
        raise ValueError(
            f"{where}: expected one label after the path, but found {rest!r}; remove the other "
            "columns, or put the label in double quotes"
        )
    return re.sub(r"^(\d+)\.0+$", r"\1", cells[0].strip()) or None
