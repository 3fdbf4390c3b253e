"""Windows of a timeline, and what should be said at the end of each."""

from __future__ import annotations

import numpy as np

from sampan.data import Dataset, Loader
from sampan.ir.node import Array
from sampan.tasks.series.scaling import Scaling
from sampan.tasks.series.timeline import Timeline


class History:
    """What a network may know at each row: that row and those before it in its series."""

    def __init__(self, timeline: Timeline, values: Array, scaling: Scaling, window: int) -> None:
        self.timeline = timeline
        self.scaling = scaling
        self.values = values  # (rows, features)
        self._offsets = np.arange(1 - window, 1)
        # A gap repeats the last value, or at first the mean. Interpolation would look ahead.
        positions = np.arange(len(values))[:, None]
        latest = np.maximum.accumulate(np.where(np.isnan(values), -1, positions))
        is_known = latest >= timeline.first[:, None]
        usual = scaling.undone(np.zeros(values.shape[1]))
        self.filled = np.where(is_known, np.take_along_axis(values, latest, 0), usual)
        self._scaled = scaling.applied(self.filled).astype(np.float32)

    def windows(self, ends: Array) -> Array:
        """(len(ends), window, features). A series' first row stands in for those before it."""
        rows = np.maximum(ends[:, None] + self._offsets, self.timeline.first[ends, None])
        return np.asarray(self._scaled[rows])

    def futures(self, wanted: Array, horizon: int, targets: int) -> Dataset:
        """Each full window's "end", and the "target" (horizon, targets) that follows it.

        A target is NaN where it is missing, beyond its series, or not in a `wanted` row.
        """
        ends = np.flatnonzero(self.timeline.age >= len(self._offsets) - 1)
        ahead = ends[:, None] + np.arange(1, horizon + 1)
        rows = ahead.clip(max=len(wanted) - 1)
        counts = (ahead < self.timeline.end[ends, None]) & wanted[rows]
        target = np.where(counts[..., None], self.values[rows, :targets], np.nan)
        useful = ~np.isnan(target).all((1, 2))
        return Dataset({"end": ends[useful], "target": target[useful]})

    def batches(self, examples: Dataset, size: int, shuffle: bool = False, seed: int = 0) -> Loader:
        """Of windows, and of targets if the examples have them."""

        def collate(batch: Dataset) -> list[Array]:
            ends, *targets = (np.asarray(batch[name]) for name in batch.names)
            return [self.windows(ends), *targets]

        return Loader(examples, (), size, shuffle=shuffle, seed=seed, collate=collate, prefetch=0)
