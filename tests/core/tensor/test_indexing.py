"""Indexing and assignment against NumPy, which has negative steps, and where PyTorch differs."""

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
    return basic_keys(shape) | advanced_keys(shape).filter(means_the_same)


def means_the_same(key):
    """NumPy counts an integer among the arrays, and lets an empty ellipsis part them."""
    arrays = sum(isinstance(item, np.ndarray) for item in key)
    has_integer = any(isinstance(item, int) for item in key)
    return not (arrays and has_integer) and not (arrays > 1 and any(x is ... for x in key))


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


def test_rows_are_filled_from_other_dtypes_and_from_themselves():
    x, weight = sp.zeros(3, 2), sp.ones(2, requires_grad=True)
    x[0] = sp.tensor([[1, 2]])
    x[-1] = sp.tensor([3.5, 4.5], dtype=sp.float64)
    x[1:] = x[:2]
    assert x.tolist() == [[1, 2], [1, 2], [0, 0]]
    loss = (x * weight).sum()
    assert loss.item() == 6
    x[2] = x[0]
    with pytest.raises(RuntimeError, match="overwritten"):
        loss.backward()
    with pytest.raises(RuntimeError, match="expanded"):
        sp.zeros(2, 1).expand(2, 2)[0] = x[0]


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


@pytest.mark.parametrize(
    "key",
    [
        np.s_[0, :, [2, 0, 1]],
        np.s_[:, [0, 1, 2], ..., [2, 2, 1]],
        np.s_[[1, 0], None, 2, [0, 1]],
        np.s_[True, :, [0, 1]],
        np.s_[:, False],
        np.array([1, 0, 1], np.uint8),
        [slice(None), 1],
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::UserWarning")  # PyTorch's, about forms that it deprecates
def test_keys_that_numpy_reads_in_another_way(key, torch):
    ours, peer = (library.tensor(numbered((3, 3, 3))) for library in (sp, torch))
    assert_same(ours[key], peer[key])
    values = -1 - numbered(peer[key].shape)
    ours[key], peer[key] = sp.tensor(values), torch.tensor(values)
    assert_same(ours, peer)


@pytest.mark.sampled(1)
def test_a_tensor_without_dimensions_selects_a_view(mode, device):
    @mode
    def count(table, labels, guesses):
        last_row = table[labels[-1]]
        for label, guess in zip(labels, guesses, strict=True):
            table[label][guess] += 1
        table[:, table[0].argmin()].sub_(10)
        return last_row * 1

    table = sp.zeros(2, 3, device=device)
    last_row = count(table, sp.tensor([0, 1, 1, -1]), sp.tensor([0, 1, 1, 2]))
    assert (table.tolist(), last_row.tolist()) == ([[1, -10, 0], [0, -8, 1]], [0, -8, 1])


def test_rows_can_be_assigned_from_their_own_tensor(mode):
    x = sp.arange(4.0)
    mode(lambda x: x.__setitem__([1, 2, 3], x[:3]))(x)
    assert x.tolist() == [0, 0, 1, 2]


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
        ([[0, 1], [1, 0]], IndexError, r"write tuple\(key\) or sampan.tensor\(key\)"),
        (np.ones(5, np.uint8), IndexError, r"uint8 makes a mask, so convert positions with long"),
        ([0.0], TypeError, "must be an integer"),
        (1.0, TypeError, "with a float"),
        (slice(None, None, 0), ValueError, "step cannot be zero"),
    ],
)
def test_a_bad_key_is_named(key, error, message):
    with pytest.raises(error, match=message):
        sp.ones(2, 3)[key]
