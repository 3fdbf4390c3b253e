"""A timeline as a network sees it: scaled windows, their futures, and a linear fit to those."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sampan.core.tensor.creation import tensor
from sampan.data import Dataset, Loader
from sampan.ir.node import Array
from sampan.tasks.series.timeline import Timeline
from sampan.zoo.recurrent import Forecaster

_MOST_EXAMPLES = 10_000
_EXAMPLES_FOR_A_WEIGHT = 4
_LEAST_ERROR = 1e-4  # of the values' deviation; below this, a fit would follow float32's rounding
_CLEAR_GAIN = 2  # in log-likelihood


class Scaling(NamedTuple):
    """For each feature: whether its square root is taken, and then its mean and deviation.

    The last axis of the values has all the features, or the first few.
    """

    rooted: Array
    mean: Array
    deviation: Array

    @staticmethod
    def of(values: Array, names: Sequence[str], rooted: Sequence[bool] = ()) -> Scaling:
        for name, column in zip(names, values.T, strict=True):
            if np.isnan(column).all():
                raise ValueError(f"the column {name!r} has no values in the rows to learn from")
        flags = np.array([*rooted, *[False] * (len(names) - len(rooted))])
        values = np.where(flags, _root(values), values)
        is_constant = np.nanmin(values, 0) == np.nanmax(values, 0)
        return Scaling(flags, np.nanmean(values, 0), np.where(is_constant, 1, np.nanstd(values, 0)))

    def applied(self, values: Array) -> Array:
        rooted, mean, deviation = (part[: values.shape[-1]] for part in self)
        return np.asarray((np.where(rooted, _root(values), values) - mean) / deviation)

    def undone(self, scaled: Array, error: Array | float = 0) -> Array:
        """The expected values, if `scaled` is off by `error` as a standard deviation."""
        rooted, mean, deviation = (part[: scaled.shape[-1]] for part in self)
        values = scaled * deviation + mean
        return np.where(rooted, _expected_square(values, error * deviation), values)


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


def fit_linear_part(network: Forecaster, history: History, examples: Dataset) -> None:
    """By least squares. The examples' targets must be scaled, as the windows are."""
    windows, futures = _sample(history, examples)
    buffers = network.weight, network.bias, network.spread
    weight, bias, spread = fitted = [np.zeros(buffer.shape) for buffer in buffers]
    for step, target in np.ndindex(*bias.shape):
        known = ~np.isnan(futures[:, step, target])
        fit = _autoregression(windows[known, :, target], futures[known, step, target])
        weight[step, :, target], bias[step, target], spread[step, target] = fit
    for buffer, values in zip(buffers, fitted, strict=True):
        buffer.copy_(tensor(values, dtype=buffer.dtype))


def better_as_roots(history: History, examples: Dataset) -> list[bool]:
    """For each target, whether forecasting its square root gives clearly smaller errors.

    That is usual for counts and amounts, which vary more where they are high.
    """
    windows, futures = _sample(history, examples)
    windows = history.scaling.undone(windows)

    def is_better(pasts: Array, nexts: Array) -> bool:
        pasts, nexts = pasts[~np.isnan(nexts)], nexts[~np.isnan(nexts)]
        if not len(nexts) or nexts.min() < 0:
            return False
        *_, plain_error = _autoregression(pasts, nexts)
        weight, bias, error = _autoregression(_root(pasts), _root(nexts))
        misses = _expected_square(_root(pasts) @ weight + bias, error) - nexts
        root_error = max(np.sqrt(np.mean(misses**2)), _least_error(nexts))
        return bool(len(nexts) * np.log(plain_error / root_error) > _CLEAR_GAIN)

    return [is_better(windows[..., k], futures[:, 0, k]) for k in range(futures.shape[-1])]


def _sample(history: History, examples: Dataset) -> tuple[Array, Array]:
    """Windows (examples, window, features) and futures (examples, horizon, targets)."""
    sample = examples[np.random.default_rng(0).permutation(len(examples))[:_MOST_EXAMPLES]]
    return history.windows(np.asarray(sample["end"])), np.asarray(sample["target"])


def _autoregression(pasts: Array, futures: Array) -> tuple[Array, float, float]:
    """The weights, oldest first, the bias and the error of the order that Akaike's rule prefers.

    The change is what is fitted, so the simplest candidate is to repeat the last value.
    """
    count, window = pasts.shape
    if not count:
        return np.eye(window)[-1], 0.0, 1.0
    columns = np.column_stack([np.ones(count), pasts[:, ::-1], futures - pasts[:, -1]])
    rotated = np.asarray(np.linalg.qr(columns, mode="r"))  # few rows, the same least squares
    terms, changes = rotated[:, :-1], rotated[:, -1]

    def candidate(used: int) -> tuple[float, float, Array]:
        solution = np.linalg.lstsq(terms[:, :used], changes, rcond=1e-6)[0]
        squares = np.sum((terms[:, :used] @ solution - changes) ** 2)
        error = max(np.sqrt(squares / count), _least_error(futures))
        return count * np.log(error) + used, error, np.pad(solution, (0, window + 1 - used))

    sizes = range(min(window + 1, count // _EXAMPLES_FOR_A_WEIGHT) + 1)
    _, error, solution = min(map(candidate, sizes), key=lambda each: each[0])
    solution[1] += 1
    return solution[:0:-1], solution[0], error


def _least_error(values: Array) -> float:
    return _LEAST_ERROR * (float(values.std()) or 1)


def _root(values: Array) -> Array:
    """It keeps the sign, in case a column that was never negative becomes so."""
    return np.asarray(np.sign(values) * np.sqrt(np.abs(values)))


def _expected_square(roots: Array, error: Array | float) -> Array:
    return np.asarray(roots * np.abs(roots) + error**2)
