"""Tar shards in the WebDataset layout, read in place.

Neighbouring members whose names agree up to the first dot of the last part are one example, such as
0042.jpg and 0042.cls, which holds the class as a number.

`sampan pack` adds an index in JSON Lines. Its first line has the `classes`. Each other line has a
shard's `file`, its `bytes`, and its examples' `names`, `labels` and `spans` (offset, size).
"""

from __future__ import annotations

import io
import json
import os
import tarfile
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from sampan.data.images.folders import is_clutter, is_image_name
from sampan.data.images.labelling import Labels, Part
from sampan.data.images.stores import Members, Strings

INDEX = "index.jsonl"
_FAMILY = "sampan-shards-"
FORMAT = f"{_FAMILY}1"
MAX_TAR_HEADER_BYTES = 1 << 20  # with a long name and extended attributes


def has_index(folder: str) -> bool:
    path = os.path.join(folder, INDEX)
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return _FAMILY.encode() in file.read(64)


def read_indexed(folder: str, files: Sequence[str] | None = None) -> dict[str, Part]:
    """The shards that a folder's index lists, or only those of them that are in `files`."""
    path, parts = os.path.join(folder, INDEX), {}
    with open(path, "rb") as lines:
        try:
            head = json.loads(next(lines))
            if head["format"] != FORMAT:
                raise ValueError(f"this Sampan reads only {FORMAT}, so upgrade it")
            shards = 0
            for shard in map(json.loads, filter(bytes.strip, lines)):
                shards += 1
                if files is None or shard["file"] in files:
                    archive = os.path.join(folder, shard["file"])
                    spans = np.array(shard["spans"], np.int64).reshape(len(shard["names"]), 2)
                    labels = np.array(shard["labels"], np.int64).reshape(len(spans))
                    size = os.path.getsize(archive)
                    if size != shard["bytes"] or spans.min() < 0 or spans.sum(1).max() > size:
                        raise ValueError(f"{archive} was cut short or changed")
                    if labels.max() >= len(head["classes"]):
                        raise ValueError("a label has no class")
                    store = Members(archive, Strings(shard["names"]), spans)
                    parts[shard["file"]] = Part(store, labels, head["classes"])
            if shards != head["shards"]:
                raise ValueError(f"it lists {shards} of {head['shards']} shards")
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
            raise ValueError(f"{path} does not fit its shards ({error}); pack them again") from None
    return parts


def read_shard(path: str) -> Part:
    """A shard without an index, whose headers are read one by one."""
    names, spans, labels = Strings(), [], Labels()
    try:
        with _ForHeaders(io.FileIO(path)) as file, tarfile.open(fileobj=file, mode="r:") as archive:
            for _, group in groupby(_members(archive), _key):
                members = list(group)
                images, label = (
                    [x for x in members if is_image_name(x.name)],
                    _label(archive, members),
                )
                if label and len(images) > 1:
                    raise ValueError(
                        f"{path}: {images[0].name} and {images[1].name} share one label, so "
                        "either may be the example; keep one image for each key"
                    )
                for image in images:
                    names.append(image.name)
                    spans.append((image.offset_data, image.size))
                    labels.append(label)
            # At a header that is cut short or damaged, tarfile just stops.
            file.seek(archive.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError(f"it breaks off at byte {archive.offset:,}")
    except tarfile.TarError as error:
        raise ValueError(f"{path} is not a whole, uncompressed tar file ({error})") from None
    if not spans:
        raise ValueError(f"{path} holds no images")
    return labels.of(Members(path, names, np.array(spans, np.int64)))


class _ForHeaders(io.BufferedReader):
    """tarfile asks in one call for as much as a header says that it holds."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size and size > MAX_TAR_HEADER_BYTES:
            raise tarfile.ReadError(f"a header claims over {MAX_TAR_HEADER_BYTES:,} bytes")
        return super().read(size)


def _members(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    for member in archive:
        parts = [part for part in member.name.split("/") if part != "."]
        if member.isfile() and not any(map(is_clutter, parts)):
            yield member


def _key(member: tarfile.TarInfo) -> tuple[str, str]:
    folder, _, name = member.name.rpartition("/")
    return folder, name.partition(".")[0]


def _label(archive: tarfile.TarFile, members: Sequence[tarfile.TarInfo]) -> str | None:
    for member in members:
        if member.name.lower().endswith(".cls") and (file := archive.extractfile(member)):
            return file.read(1024).decode(errors="replace").strip() or None
    return None
