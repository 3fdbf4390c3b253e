"""Tar shards in the WebDataset layout: reading them in place, and packing images into them.

Neighbouring members whose names agree up to the first dot of the last part are one example, such as
0042.jpg and 0042.cls, which holds the class as a number.

`sampan pack` adds an index in JSON Lines. Its first line has the `classes`. Each other line has a
shard's `file`, its `bytes`, and its examples' `names`, `labels` and `spans` (offset, size).
"""

from __future__ import annotations

import io
import json
import os
import re
import tarfile
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import groupby, islice, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from sampan.data.images.collection import Images
from sampan.data.images.folders import is_clutter, is_image_name, listed
from sampan.data.images.stores import NO_LABEL, Labels, Members, Part, Strings
from sampan.data.images.transforms import shrunk
from sampan.data.images.workers import default_workers, mapped, with_progress

INDEX = "index.jsonl"
_FAMILY = "sampan-shards-"
FORMAT = f"{_FAMILY}1"
MAX_TAR_HEADER_BYTES = 1 << 20  # with a long name and extended attributes

_IN_SHARD = re.compile(r".*?\.tar\[(.*)\]$")  # the name of an image that was packed before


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


def pack_images(
    images: Images,
    out: str | Path,
    *,
    size: int = 256,
    quality: int = 90,
    per_shard: int = 10_000,
    seed: int = 0,
    overwrite: bool = False,
) -> list[Path]:
    """Write JPEGs with a short side of at most `size` into a new or empty folder.

    The shards, whose paths are returned, have the WebDataset layout. They appear only once all are
    whole, and `read_images(out)` reads them. With `overwrite`, they replace any that `out` holds.
    """
    for name, value, least in [
        ("size", size, 1),
        ("per_shard", per_shard, 1),
        ("seed", seed, 0),
        ("the number of images", len(images), 1),
    ]:
        if value < least:
            raise ValueError(f"to pack images, {name} must be {least} or more, not {value}")
    if not 1 <= quality <= 100:
        raise ValueError(f"to pack images, quality must be from 1 to 100, not {quality}")
    out = Path(out)
    require_room(out, overwrite)
    out.mkdir(parents=True, exist_ok=True)
    images = images[np.random.default_rng(seed).permutation(len(images))].reduced(size, cache=False)

    def encode(position: int) -> tuple[int, bytes]:
        jpeg = io.BytesIO()
        shrunk(images.image(position), size).save(jpeg, "JPEG", quality=quality)
        return position, jpeg.getvalue()

    names = _without_local_folders(images.names)
    files = [f"shard-{number:06d}.tar" for number in range(-(-len(images) // per_shard))]
    encoded = mapped(encode, range(len(images)), default_workers())
    with (
        tempfile.TemporaryDirectory(dir=out, prefix=".packing-") as drafts,
        closing(with_progress(encoded, len(images), "packing")) as jpegs,
    ):
        with Path(drafts, INDEX).open("w", encoding="ascii") as index:
            head = {"format": FORMAT, "shards": len(files), "classes": images.classes}
            print(json.dumps(head), file=index)
            for file in files:
                entry = _write_shard(Path(drafts, file), images, names, islice(jpegs, per_shard))
                print(json.dumps(entry, separators=(",", ":")), file=index)
        for earlier in _shards_in(out):  # which the new index must never be taken to describe
            earlier.unlink()
        for file in [INDEX, *files]:  # the index first, since it shows if a shard is missing
            os.replace(Path(drafts, file), out / file)
    return [out / file for file in files]


def require_room(out: Path, overwrite: bool, sources: Iterable[Path] = ()) -> None:
    """Refuse a folder that holds anything, unless told to `overwrite`, or else any of `sources`."""
    if not out.is_dir():
        return
    if not overwrite and any(listed(str(out))):
        raise ValueError(
            f"{out} is not empty; pack into a new folder, or add --overwrite to replace its shards"
        )
    replaced = {path.resolve() for path in [out, out / INDEX, *_shards_in(out)]}
    for source in sources:
        if source.resolve() in replaced:
            raise ValueError(f"{source} is an input, and would be overwritten")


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


def _shards_in(out: Path) -> list[Path]:
    return list(out.glob(f"shard-{'[0-9]' * 6}.tar"))


def _without_local_folders(names: Sequence[str]) -> list[str]:
    """Each image's file name, after only as many of its folders as tell all the images apart."""
    inner = (_IN_SHARD.sub(r"\1", name) for name in names)
    paths = [tuple(re.split(r"[/\\]", name)) for name in inner]
    levels = zip(*(path[:-1] for path in paths), strict=False)
    shared = len(list(takewhile(lambda folders: len(set(folders)) == 1, levels)))
    depth, distinct = 1, len(set(paths))
    while len({path[-depth:] for path in paths}) < distinct:
        depth += 1
    return ["/".join(path[shared:][-depth:]).lstrip("/") for path in paths]


def _write_shard(
    path: Path, images: Images, all_names: Sequence[str], jpegs: Iterable[tuple[int, bytes]]
) -> dict[str, Any]:
    """Returns the shard's entry in the index."""
    names, labels, spans = [], [], []
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as archive:
        for position, jpeg in jpegs:
            label = NO_LABEL if images.labels is None else int(images.labels[position])
            names.append(all_names[position])
            labels.append(label)
            spans.append((archive.offset + tarfile.BLOCKSIZE, len(jpeg)))  # after the header
            _add(archive, f"{position:08d}.jpg", jpeg)
            if label != NO_LABEL:
                _add(archive, f"{position:08d}.cls", b"%d" % label)
    size = path.stat().st_size
    return {"file": path.name, "bytes": size, "names": names, "labels": labels, "spans": spans}


def _add(archive: tarfile.TarFile, name: str, content: bytes) -> None:
    member = tarfile.TarInfo(name)
    member.size = len(content)
    archive.addfile(member, io.BytesIO(content))
