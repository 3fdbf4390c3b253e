"""The small files that come beside a network: its class names and its mean image."""

from __future__ import annotations

import numpy as np

from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import tensor
from sampan.data.files import read_text, split_lines, suffix_of
from sampan.formats.caffe import read_mean
from sampan.tasks.network.arrays import read_npy
from sampan.zoo.images.published import made_distinct


def read_labels(path: str, encoding: str) -> list[str]:
    """A name on each line. Those that repeat get their numbers."""
    names = [line.strip() for line in split_lines(read_text(path, encoding).rstrip())]
    if "" in names:
        raise ValueError(
            f"{path}, line {names.index('') + 1} is blank; each line must name the next class"
        )
    return made_distinct(names)


def read_mean_image(path: str) -> Tensor:
    """As (channels, height, width), from Caffe's .binaryproto or an .npy file."""
    mean = read_npy(path) if suffix_of(path) == ".npy" else read_mean(path)
    if mean.ndim == 2:
        mean = mean[None]
    elif mean.ndim == 4 and len(mean) == 1:
        mean = mean[0]
    if mean.ndim == 3 and len(mean) not in (1, 3):
        mean = mean.transpose(2, 0, 1)
    if mean.dtype.kind not in "iuf" or not np.isfinite(mean).all():
        raise ValueError(f"{path}: a mean image must hold finite numbers")
    return tensor(np.ascontiguousarray(mean, np.float32))
