"""The errors of forecasts, beside those of repeating the last value."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from sampan.ir.node import Array
from sampan.tasks.model import Scores


def forecast_names(columns: Sequence[str], horizon: int) -> list[str]:
    """In the order of a flattened (horizon, columns)."""
    return [f"{name}+{step}" for step in range(1, horizon + 1) for name in columns]


def score_forecasts(forecasts: Array, last: Array, true: Array, names: Sequence[str]) -> Scores:
    """From arrays (examples, horizon, columns); `last` has one step, and `true` may have NaNs."""
    errors, changes = ((x - true).reshape(len(true), -1) for x in (forecasts, last))
    scores = _scores(errors, changes)
    if len(names) > 1:
        scores["each"] = {x: _scores(errors[:, k], changes[:, k]) for k, x in enumerate(names)}
    return scores


def _scores(errors: Array, changes: Array) -> Scores:
    known = ~np.isnan(changes)
    count = int(known.sum())
    scores: Scores = {}
    for prefix, misses in {"": errors[known], "last_value_": changes[known]}.items():
        scores[prefix + "rmse"] = math.sqrt(np.mean(misses**2)) if count else math.nan
        scores[prefix + "mae"] = float(np.mean(np.abs(misses))) if count else math.nan
    return scores | {"forecasts": count}
