"""The binary batches of CIFAR-10 and CIFAR-100.

A record is a label, or a coarse and a fine one, and then the red, green and blue planes.
"""

from __future__ import annotations

import os
import re

import numpy as np

from sampan.data.files import filled_lines, open_bytes, read_text
from sampan.data.images.labelling import Part, labelled_by
from sampan.data.images.stores import numbered

_SHAPE = (3, 32, 32)
_PIXELS = 3 * 32 * 32
_FORMS = {1: (10, "batches.meta.txt"), 2: (100, "fine_label_names.txt")}  # by the label's bytes

COMPANIONS = {"batches.meta.txt", "fine_label_names.txt", "coarse_label_names.txt", "readme.html"}


def is_cifar_name(name: str) -> bool:
    return bool(re.fullmatch(r"(data_batch_\d+|test_batch|train|test)\.bin(\.gz)?", name.lower()))


def read_cifar(path: str) -> Part:
    with open_bytes(path) as file:
        content = np.frombuffer(file.read(), np.uint8)
    for label_bytes, (count, names_file) in _FORMS.items():
        if not len(content) or len(content) % (label_bytes + _PIXELS):
            continue
        records = content.reshape(-1, label_bytes + _PIXELS)
        labels = records[:, label_bytes - 1]
        if labels.max() < count:
            store = numbered(records[:, label_bytes:].reshape(-1, *_SHAPE), path)
            names = os.path.join(os.path.dirname(path), names_file)
            return labelled_by(store, labels, _classes(names), f"{path} and {names}")
    raise ValueError(
        f"{path} is not a whole CIFAR batch: its {len(content):,} bytes are not records of 3,073 "
        "with labels under 10, nor of 3,074 with labels under 100"
    )


def _classes(path: str) -> list[str] | None:
    if not os.path.exists(path):
        return None
    return [line.strip() for _, line in filled_lines(read_text(path))]
