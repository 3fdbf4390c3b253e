"""The dtypes of results against PyTorch's, and their shapes against NumPy's."""

import itertools
import operator

import numpy as np
import pytest
from helpers import assert_close
from hypothesis import given
from hypothesis.extra import numpy as npst
from operation_table import ALL

import sampan as sp

# Tensors with and without dimensions rank differently, and Python's numbers differently again.
OPERANDS = [np.full(shape, 3, dtype) for dtype in ALL for shape in [(2,), ()]] + [True, 2, 2.5]


def outcome(library, function, *operands):
    """The result, or None if the library refuses the operands."""
    tensors = [library.tensor(x) if isinstance(x, np.ndarray) else x for x in operands]
    try:
        return function(library, *tensors)
    except (TypeError, ValueError, RuntimeError):
        return None


def pairs():
    for pair in itertools.product(OPERANDS, repeat=2):
        if any(isinstance(x, np.ndarray) for x in pair):
            yield pair


@pytest.mark.parametrize(
    "name", ["add", "mul", "truediv", "lt", "eq", "and_", "xor", "iadd", "imul", "itruediv"]
)
def test_operators_accept_refuse_and_promote_as_pytorch_does(name, torch):
    def function(library, left, right):
        return getattr(operator, name)(left, right)

    for pair in pairs():
        assert_close(outcome(sp, function, *pair), outcome(torch, function, *pair), 1e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda lib, x, y: x - y,
        lambda lib, x, y: x // y,
        lambda lib, x, y: x % y,
        lambda lib, x, y: x**y,
        lambda lib, x, y: lib.where(lib.tensor([True, False]), x, y),
        lambda lib, x, y: lib.stack([x, y]),
    ],
    ids=["subtract", "floor_divide", "remainder", "power", "where", "stack"],
)
def test_numbers_promote_as_in_pytorch(function, torch):
    compared = 0
    for pair in pairs():
        expected = outcome(torch, function, *pair)
        if expected is not None and all(np.result_type(x).kind != "b" for x in pair):
            assert_close(outcome(sp, function, *pair), expected, 1e-6)
            compared += 1
    assert compared >= 50


@given(npst.mutually_broadcastable_shapes(num_shapes=3, min_side=0, max_side=3, max_dims=4))
def test_shapes_broadcast_as_in_numpy(shapes):
    rng = np.random.default_rng(0)
    x, y, z = (np.asarray(rng.standard_normal(shape)) for shape in shapes.input_shapes)
    assert_close(sp.where(sp.tensor(x) > 0, sp.tensor(y), sp.tensor(z)), np.where(x > 0, y, z))


@given(npst.mutually_broadcastable_shapes(signature=np.matmul.signature, min_side=0, max_side=3))
def test_matmul_takes_the_shapes_that_numpy_does(shapes):
    rng = np.random.default_rng(0)
    x, y = (rng.standard_normal(shape) for shape in shapes.input_shapes)
    assert_close(sp.tensor(x) @ sp.tensor(y), x @ y)


def test_bytes_compare_with_any_number():
    x = sp.tensor([0, 156], dtype=sp.uint8)
    assert ((x == -100).tolist(), (x < 256).tolist()) == ([False, False], [True, True])


@pytest.mark.parametrize("number", [2**31, float("inf"), float("nan")])
def test_a_number_that_does_not_fit_is_refused(number, mode):
    x = sp.ones(2, dtype=sp.int32)
    with pytest.raises(OverflowError, match=f"{number} does not fit in int32"):
        mode(lambda x: x.masked_fill(x > 0, number))(x)


def test_a_fraction_is_truncated_before_it_is_used(mode):
    function = mode(lambda: (sp.full((2,), 2.7, dtype=sp.int64) * 10, sp.ones(1).bool().fill_(0.5)))
    assert [result.tolist() for result in function()] == [[20, 20], [True]]
