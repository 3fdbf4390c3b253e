"""`pack_images`: reduce and shuffle images once, into tar shards that are quicker to read."""

from __future__ import annotations

import io
import json
import os
import re
import tarfile
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import closing
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from sampan.data.images.collection import Images
from sampan.data.images.folders import listed
from sampan.data.images.geometry import shrunk
from sampan.data.images.labelling import NO_LABEL
from sampan.data.images.shards import FORMAT, INDEX
from sampan.data.images.working import default_workers, mapped, with_progress

_IN_SHARD = re.compile(r".*?\.tar\[(.*)\]$")  # the name of an image that was packed before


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
