"""Metrics that are functions of a mean over examples."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

import numpy as np

from sampan.ir.node import Array
from sampan.metrics.labels import ClassTally
from sampan.metrics.metric import Tally


class Perplexity(ClassTally):
    """The exponential of the mean cross-entropy."""

    @np.errstate(all="ignore")
    def _tally(self, output: Array, target: Array) -> dict[str, Any]:
        scores, classes = self._scores(output, target, is_ranking=False)
        shifted = scores.astype(np.float64) - scores.max(axis=1, keepdims=True)
        own = shifted[np.arange(len(classes)), classes]
        return _totals(np.log(np.exp(shifted).sum(axis=1)) - own)

    @np.errstate(over="ignore")
    def compute(self) -> dict[str, float]:
        self._require_settled()
        return {"perplexity": float(np.exp(self._mean()))}


class RMSE(Tally):
    """The root of the mean squared error over all elements."""

    @np.errstate(all="ignore")
    def _tally(self, output: Array, target: Array) -> dict[str, Any]:
        if output.shape not in (target.shape, (*target.shape, 1)):
            raise ValueError(
                f"an output of shape {output.shape} does not fit a target of shape {target.shape}"
            )
        errors = output.reshape(target.shape).astype(np.float64) - target
        return _totals(np.square(errors.ravel()))

    def compute(self) -> dict[str, float]:
        return {"rmse": math.sqrt(self._mean())}


def _totals(values: Array) -> dict[str, Any]:
    return {"sum": _exact_sum(values), "count": values.size}


def _exact_sum(values: Array) -> Fraction | float:
    """`fsum` rounds only once, so summing again with its result taken off finds what it lost."""
    if not np.isfinite(rough := float(values.sum())):
        return rough
    terms, total = values.tolist(), Fraction()
    while part := math.fsum(terms):
        total += Fraction(part)
        terms.append(-part)
    return total
