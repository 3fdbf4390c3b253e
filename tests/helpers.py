"""Comparisons and oracles that tests share."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import sampan as sp

# By item size: about a hundred roundings in float32, and what a series expansion gives in float64
TOLERANCES = {4: 1e-5, 8: 1e-11}

EFFORT = float(os.environ.get("SAMPAN_TEST_EFFORT", "1"))
# Whether every kernel is built: "1" is `make test-native`, and "all" leaves no test out.
NATIVE = os.environ.get("SAMPAN_TEST_NATIVE") in ("1", "all")
ON_NUMPY = {} if NATIVE else {"SAMPAN_CC": "none"}  # for an `on_numpy` test's subprocesses


def examples(usual):
    """How many random cases to try. SAMPAN_TEST_EFFORT=10 makes it ten times as many."""
    return max(1, round(usual * EFFORT))


def real_data(name):
    """The path of a file or folder in the one that SAMPAN_TEST_DATA names, or else a skip."""
    folder = os.environ.get("SAMPAN_TEST_DATA")
    if not folder or not Path(folder, name).exists():
        pytest.skip(f"SAMPAN_TEST_DATA names no folder with {name}")
    return Path(folder, name)


def in_threads(functions, repeats):
    """All that the functions return, each called in a thread of its own, which is often paused."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(len(functions)) as pool:
            batches = pool.map(lambda function: [function() for _ in range(repeats)], functions)
            return [result for batch in batches for result in batch]
    finally:
        sys.setswitchinterval(interval)


def arrays_in(tree):
    """Copies of the tensors (Sampan's or PyTorch's), arrays and Nones in nested containers."""
    if isinstance(tree, dict):
        tree = [tree[key] for key in sorted(tree)]
    if isinstance(tree, tuple | list):
        return [array for item in tree for array in arrays_in(item)]
    if tree is None:
        return [None]
    return [np.array(tree.detach().cpu().numpy() if hasattr(tree, "detach") else tree)]


def array_pairs(actual, expected):
    """The matching arrays of two trees, which must agree in their shapes and dtypes."""
    for position, (got, wanted) in enumerate(
        zip(arrays_in(actual), arrays_in(expected), strict=True)
    ):
        label = f"array {position}"
        assert (got is None) == (wanted is None), f"{label}: {got} is not {wanted}"
        if got is not None:
            assert got.shape == wanted.shape, f"{label}: shape {got.shape} is not {wanted.shape}"
            assert got.dtype == wanted.dtype, f"{label}: {got.dtype} is not {wanted.dtype}"
            yield label, got, wanted


def peak(array):
    """The largest finite magnitude."""
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


def assert_close(actual, expected, tolerance=None, scale=None):
    """Floats agree within `tolerance` of their own size plus `scale`; all else is equal.

    Sums cancel, so `scale` defaults to the expected array's peak. Zero makes the test relative.
    """
    for label, got, wanted in array_pairs(actual, expected):
        if wanted.dtype.kind == "f":
            rtol = tolerance or TOLERANCES[wanted.itemsize]
            flushed = np.finfo(wanted.dtype).tiny  # compiled code treats subnormals as zero
            atol = rtol * (peak(wanted) if scale is None else scale) + flushed
            np.testing.assert_allclose(got, wanted, rtol, atol, err_msg=label)
        else:
            np.testing.assert_array_equal(got, wanted, label)


def assert_same(actual, expected):
    """The values are equal, and so are the signs of zeros."""
    for label, got, wanted in array_pairs(actual, expected):
        np.testing.assert_array_equal(got, wanted, label)
        zeros = wanted == 0
        np.testing.assert_array_equal(
            np.signbit(got[zeros]), np.signbit(wanted[zeros]), f"{label}: signs of zeros"
        )


def weighted_total(tensors):
    """One number, in which each element of each floating-point tensor has a weight of its own."""
    total = 0
    for position, x in enumerate(tensors):
        if x.is_floating_point():
            weights = (sp.arange(x.numel(), device=x.device) * 7 + position) % 11 - 4.5
            total = total + (x * weights.reshape(x.shape)).sum()
    return total


def assert_is_gradient(grads, function, inputs, directions=3):
    """`grads` predict the central differences of a scalar float64 function along random lines."""
    rng = np.random.default_rng(0)
    points, step = arrays_in(inputs), 1e-6

    def value_at(position, offset):
        moved = [x + offset if n == position else x for n, x in enumerate(points)]
        return function(*map(sp.tensor, moved)).item()

    for position, grad in enumerate(arrays_in(grads)):
        assert grad.shape == points[position].shape
        for _ in range(directions):
            direction = rng.uniform(-1, 1, grad.shape)
            ahead, behind = (value_at(position, sign * step * direction) for sign in (1, -1))
            rounding = 1e-14 * max(abs(ahead), 1) / step
            np.testing.assert_allclose(
                (grad * direction).sum(),
                (ahead - behind) / (2 * step),
                rtol=1e-6,
                atol=1e-6 * peak(grad) + rounding,
                equal_nan=False,
                err_msg=f"the gradient of input {position}",
            )
