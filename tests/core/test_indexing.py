"""Indexing and assignment against NumPy."""

import math

import numpy as np
import pytest
from helpers import assert_same
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import sampan as sp

shapes = npst.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4)


def numbered(shape):
    return np.arange(math.prod(shape), dtype=np.float32).reshape(shape)


def basic_keys(shape):
    return npst.basic_indices(shape, allow_newaxis=True)


@st.composite
def advanced_keys(draw, shape):
    """Slices, integers, arrays that broadcast together, `None` and an ellipsis; or one mask."""
    common = draw(npst.array_shapes(min_dims=1, max_dims=2, min_side=0, max_side=3))
    key = []
    for size in shape:
        options = [st.slices(size)]
        if size:
            positions = st.integers(-size, size - 1)
            own = st.sampled_from([common, common[-1:], (1,)])
            options += [positions, npst.arrays(np.int64, own, elements=positions)]
        key.append(draw(st.one_of(options)))
    start = draw(st.integers(0, len(shape)))
    stop = draw(st.integers(start, len(shape)))
    if start < stop and draw(st.booleans()):
        key = [slice(None) if isinstance(item, np.ndarray) else item for item in key]
        key[start:stop] = [draw(npst.arrays(bool, shape[start:stop]))]
    elif draw(st.booleans()):
        key[start:stop] = [...]
    for _ in range(draw(st.integers(0, 2))):
        key.insert(draw(st.integers(0, len(key))), None)
    return tuple(key)


def any_keys(shape):
    return basic_keys(shape) | advanced_keys(shape)


@given(shapes, st.data())
def test_reading_and_its_gradient(shape, data):
    array, key = numbered(shape), data.draw(any_keys(shape))
    x = sp.tensor(array, requires_grad=True)
    assert_same(x[key], array[key])

    weights, expected = numbered(array[key].shape) + 1, np.zeros(array.size, np.float32)
    np.add.at(expected, array[key].astype(int), weights)
    x[key].backward(sp.tensor(weights))
    assert_same(x.grad, expected.reshape(shape))


@given(shapes, st.data())
def test_assignment(shape, data):
    array, key = numbered(shape), data.draw(any_keys(shape))
    selected = array[key].shape
    values = -1 - numbered(selected[data.draw(st.integers(0, len(selected))) :])
    x = sp.tensor(array)
    x[key], array[key] = sp.tensor(values), values
    assert_same(x, array)


@given(shapes, st.data())
def test_a_write_through_a_chain_of_views_reaches_the_base_and_its_gradient(shape, data):
    array, source = numbered(shape), sp.tensor(numbered(shape), requires_grad=True)
    view = x = source.clone()
    positions = np.arange(array.size).reshape(shape)
    for _ in range(3):
        key = data.draw(basic_keys(positions.shape))
        view, positions = view[key].T, np.asarray(positions[key]).T
    factors = np.ones(array.size, np.float32)
    factors[positions] = 3
    view *= 3
    x.sum().backward()
    assert_same([x, source.grad], [array * factors.reshape(shape), factors.reshape(shape)])


def test_index_arrays_parted_by_an_empty_ellipsis_go_first():
    array, key = numbered((2, 3, 4)), (slice(None), [0, 1, 2], ..., [3, 2, 1])
    assert_same(sp.tensor(array)[key], array[key])


def test_overlapping_assignment_reads_before_it_writes(mode, device):
    @mode
    def shift(x):
        x[1:] = x[:-1]
        x += x.flip(0)

    x = sp.arange(70.0, device=device)
    shifted = np.maximum(np.arange(-1, 69, dtype=np.float32), 0)
    shift(x)
    assert_same(x, shifted + shifted[::-1])


@pytest.mark.sampled(0.5)
def test_a_number_can_be_assigned_through_a_mask(mode, device):
    @mode
    def clear(x):
        x[x.sum(1) > 1] = 0
        x[x < 0] = 9

    x = sp.tensor([[1, 2], [-1, 1]], device=device)
    clear(x)
    assert x.tolist() == [[0, 0], [9, 1]]


@pytest.mark.parametrize("index", [3, -4, 2**31, 2**62, -(2**63)])
@pytest.mark.parametrize(
    "use",
    [
        lambda x, i: x[i],
        lambda x, i: x[i * 0, i],
        lambda x, i: x.gather(1, i[None]),
        lambda x, i: x.__setitem__(i, 5),
    ],
    ids=["rows", "second axis", "gather", "assignment"],
)
@pytest.mark.parametrize("place", [1, 34], ids=["lane", "tail"])
def test_an_index_out_of_range_is_an_error(use, index, place, mode, device):
    x, indices = sp.ones(3, 3, device=device), sp.zeros(35, dtype=sp.int64)
    indices[place] = index
    with pytest.raises(IndexError, match=f"index {index} is out of range for size 3"):
        mode(use)(x, indices)
    assert_same(x, sp.ones(3, 3))


@pytest.mark.parametrize(
    ("key", "error", "message"),
    [
        (2, IndexError, "index 2 is out of range for size 2"),
        ((0, 0, 0), IndexError, r"shape \(2, 3\) with 3 indices"),
        ((..., ...), IndexError, "more than one ellipsis"),
        (np.ones(3, bool), IndexError, r"mask of shape \(3,\) does not match shape \(2, 3\)"),
        (([0, 1], [0, 1, 2]), ValueError, r"index: shapes \(2,\) and \(3,\)"),
        ([0.0], TypeError, "must be an integer"),
        (1.0, TypeError, "with a float"),
        (slice(None, None, 0), ValueError, "step cannot be zero"),
    ],
)
def test_a_bad_key_is_named(key, error, message):
    with pytest.raises(error, match=message):
        sp.ones(2, 3)[key]
