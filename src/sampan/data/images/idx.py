"""IDX, the format of MNIST: a file of images and a file of their labels."""

from __future__ import annotations

import math
import os
import re
import struct

import numpy as np

from sampan.data.files import open_bytes
from sampan.data.images.labelling import Part, labelled_by
from sampan.data.images.pixels import standardised
from sampan.data.images.stores import numbered
from sampan.ir.node import Array

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_CHUNK = 1 << 24


def is_idx_name(name: str) -> bool:
    return bool(re.search(r"(ubyte|\.idx\d?)(\.gz)?$", name.lower()))


def axes_of(start: bytes) -> int | None:
    """The number of axes, if a file begins as IDX does."""
    is_idx = len(start) >= 4 and start[:2] == b"\0\0" and start[2] in _TYPES and 1 <= start[3] <= 4
    return start[3] if is_idx else None


def labels_beside(path: str) -> str | None:
    folder, name = os.path.split(path)
    stem = name.lower().removesuffix(".gz")
    wanted = re.sub("idx[34]", "idx1", stem.replace("image", "label"))
    for found in sorted(os.listdir(folder or ".")):
        if found.lower().removesuffix(".gz") == wanted != stem:
            return os.path.join(folder, found)
    return None


def read_idx(path: str, labels: str | None) -> Part:
    store = numbered(standardised(_array(path), path), path)
    return labelled_by(store, _array(labels) if labels else None, None, f"{labels} and {path}")


def _array(path: str) -> Array:
    with open_bytes(path) as file:
        start = file.read(4)
        axes = axes_of(start)
        if axes is None or len(sizes := file.read(4 * axes)) < 4 * axes:
            raise ValueError(f"{path} is not an IDX file: it begins with {start!r}")
        shape, dtype = struct.unpack(f">{axes}I", sizes), np.dtype(_TYPES[start[2]])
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
