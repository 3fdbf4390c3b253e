"""From a column's own units to the network's, and back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sampan.ir.node import Array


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
        values = np.where(flags, root(values), values)
        is_constant = np.nanmin(values, 0) == np.nanmax(values, 0)
        return Scaling(flags, np.nanmean(values, 0), np.where(is_constant, 1, np.nanstd(values, 0)))

    def applied(self, values: Array) -> Array:
        rooted, mean, deviation = (part[: values.shape[-1]] for part in self)
        return np.asarray((np.where(rooted, root(values), values) - mean) / deviation)

    def undone(self, scaled: Array, error: Array | float = 0) -> Array:
        """The expected values, if `scaled` is off by `error` as a standard deviation."""
        rooted, mean, deviation = (part[: scaled.shape[-1]] for part in self)
        values = scaled * deviation + mean
        return np.where(rooted, expected_square(values, error * deviation), values)


def root(values: Array) -> Array:
    """It keeps the sign, in case a column that was never negative becomes so."""
    return np.asarray(np.sign(values) * np.sqrt(np.abs(values)))


def expected_square(roots: Array, error: Array | float) -> Array:
    return np.asarray(roots * np.abs(roots) + error**2)
