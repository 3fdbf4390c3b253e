"""Batches for predicting each token of one long stream from those before it."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sampan.core.creation import tensor
from sampan.core.tensor import Tensor
from sampan.nn.functional.losses import IGNORE_INDEX


class Windows:
    """A stream of token numbers, cut into `rows` consecutive parts that are read side by side.

    Each batch is `(inputs, targets)`, both (time, rows), and goes on where the last one ended.
    Every token is a target exactly once; `start` is the input that comes before the first.
    All batches have one shape, padded with targets that cross-entropy ignores.
    """

    def __init__(self, stream: ArrayLike, rows: int, window: int, start: int) -> None:
        targets = np.asarray(stream, np.int32)
        if targets.ndim != 1 or min(targets.size, rows, window) < 1:
            raise ValueError("Windows: expected a flat stream of tokens, and positive sizes")
        inputs = np.roll(targets, 1)
        inputs[0] = start
        self._inputs = _cut(inputs, rows, window, padding=start)
        self._targets = _cut(targets, rows, window, padding=IGNORE_INDEX)

    def __len__(self) -> int:
        return len(self._inputs)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return zip(map(tensor, self._inputs), map(tensor, self._targets), strict=True)


def _cut(stream: NDArray[np.int32], rows: int, window: int, padding: int) -> NDArray[np.int32]:
    """The stream as (batches, time, rows)."""
    longest = math.ceil(len(stream) / rows)
    time = min(window, longest)
    table = np.full((math.ceil(longest / time) * time, rows), padding, np.int32)
    for row, part in enumerate(np.array_split(stream, rows)):
        table[: len(part), row] = part
    return table.reshape(-1, time, rows)
