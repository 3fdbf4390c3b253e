"""The linear part of a forecaster, by least squares."""

from __future__ import annotations

import numpy as np

from sampan.core.tensor.creation import tensor
from sampan.data import Dataset
from sampan.ir.node import Array
from sampan.tasks.series.examples import History
from sampan.tasks.series.scaling import expected_square, root
from sampan.zoo.recurrent import Forecaster

_MOST_EXAMPLES = 10_000
_EXAMPLES_FOR_A_WEIGHT = 4
_LEAST_ERROR = 1e-4  # of the values' deviation; below this, a fit would follow float32's rounding
_CLEAR_GAIN = 2  # in log-likelihood


def fit_linear_part(network: Forecaster, history: History, examples: Dataset) -> None:
    """The examples' targets must be scaled, as the windows are."""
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
        weight, bias, error = _autoregression(root(pasts), root(nexts))
        misses = expected_square(root(pasts) @ weight + bias, error) - nexts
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
