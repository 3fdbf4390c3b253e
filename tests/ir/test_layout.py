"""Layouts against NumPy's strides."""

import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sampan.ir import sizes
from sampan.ir.layout import Layout
from sampan.ir.primitives.views import EXPAND, PERMUTE, RESHAPE, SLICE
from sampan.ir.sizes import Symbol


def addresses(layout):
    positions = np.indices(layout.shape)
    steps = (axis * stride for axis, stride in zip(positions, layout.strides, strict=True))
    return sum(steps, np.full(layout.shape, layout.offset))


@st.composite
def views_of(draw, shape):
    op = draw(st.sampled_from([RESHAPE, PERMUTE, EXPAND, SLICE] if shape else [RESHAPE]))
    if op is PERMUTE:
        return op, {"order": tuple(draw(st.permutations(range(len(shape)))))}
    if op is EXPAND:
        return op, {"shape": tuple(draw(st.integers(1, 3)) if n == 1 else n for n in shape)}
    if op is SLICE:
        axis = draw(st.integers(0, len(shape) - 1))
        chosen = range(shape[axis])[draw(st.slices(shape[axis]).filter(lambda s: range(9)[s]))]
        chosen = chosen or range(1)
        return op, {"axis": axis, "start": chosen.start, "length": len(chosen), "step": chosen.step}
    factors, rest = [], math.prod(shape)
    for _ in range(draw(st.integers(0, 3))):
        factors.append(draw(st.sampled_from([n for n in range(1, rest + 1) if rest % n == 0])))
        rest //= factors[-1]
    return op, {"shape": (*factors, rest)}


@given(st.lists(st.sampled_from([1, 2, 3, 4, 6]), max_size=4).map(tuple), st.data())
def test_views_address_what_numpy_does_and_copy_when_it_does(shape, data):
    memory = np.arange(math.prod(shape))
    array, layout = memory.reshape(shape), Layout.contiguous(shape)
    for _ in range(5):
        op, attrs = data.draw(views_of(array.shape))
        array, layout = op.evaluate(array, **attrs), layout.viewed(op, attrs)
        assert (layout is not None) == np.shares_memory(array, memory)
        if layout is None:
            return
        np.testing.assert_array_equal(addresses(layout), array, strict=True)
        assert layout.is_contiguous == array.flags.c_contiguous
        assert layout.is_broadcast == (np.unique(array).size < array.size)


@given(st.integers(1, 5), st.integers(1, 5))
def test_a_symbolic_layout_holds_at_every_size(rows, columns):
    symbols = {Symbol("rows", 2): rows, Symbol("columns", 3): columns}
    m, n = (symbol.size for symbol in symbols)
    layout = Layout.contiguous((m, n, 6)).sliced(2, 1, 4).reshaped((m * n, 2, 2))
    layout = layout.permuted((2, 0, 1)).sliced(1, m * n - 1, m * n, -1).reshaped((2, n, m, 2))
    array = np.arange(rows * columns * 6).reshape(rows, columns, 6)[..., 1:5].reshape(-1, 2, 2)
    array = array.transpose(2, 0, 1)[:, ::-1].reshape(2, columns, rows, 2)
    bound = sizes.map_sizes(tuple(layout), lambda size: sizes.evaluate(size, symbols))
    np.testing.assert_array_equal(addresses(Layout(*bound)), array, strict=True)
    assert Layout.contiguous((m, n)).permuted((1, 0)).reshaped((m * n,)) is None
