"""The vector forms of exp, log, tanh and sigmoid, against float64, over all of float32."""

import numpy as np
import pytest

import sampan as sp

REFERENCES = {
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}
SMALLEST = np.finfo(np.float32).tiny


@pytest.mark.parametrize("name", REFERENCES)
def test_within_three_units_in_the_last_place(backend, name):
    x = np.arange(0, 2**32, 1021, dtype=np.uint64).astype(np.uint32).view(np.float32)
    with np.errstate(all="ignore"):
        x = x[np.abs(x) >= SMALLEST]  # compiled code takes subnormal numbers for zero
        exact = REFERENCES[name](x.astype(np.float64))
        rounded = exact.astype(np.float32)
    actual = sp.compile(getattr(sp, name))(sp.tensor(x)).numpy()

    is_finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~is_finite], rounded[~is_finite])
    error = np.abs(actual[is_finite] - exact[is_finite])
    unit = np.spacing(np.abs(rounded[is_finite])).astype(np.float64)
    is_normal = np.abs(exact[is_finite]) >= 2 * SMALLEST
    assert (error / unit)[is_normal].max() <= 3
    assert error[~is_normal].max(initial=0) <= 2 * SMALLEST


def test_long_float32_sums_keep_their_digits(backend):
    x = sp.full((3_000_001,), 0.1)
    columns = sp.full((1_000_003, 3), 0.1)
    total, column_totals = sp.compile(lambda x, y: (x.sum(), y.sum(0)))(x, columns)
    tenth = float(np.float32(0.1))
    assert total.item() == np.float32(3_000_001 * tenth)
    assert column_totals.tolist() == [np.float32(1_000_003 * tenth)] * 3
