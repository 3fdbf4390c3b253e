"""Arithmetic on shapes is done while tracing, and leaves the sizes open."""

import numpy as np
import pytest
from onnx_suite import assert_like_runtime, floats, imported, model_of

import sampan as sp

pytest.importorskip("onnx", reason="it writes the models; install the onnx extra")

pytestmark = pytest.mark.on_numpy

PREAMBLE = """(float[batch, time, 6] x) => (float[] y)
    <int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64[1] first = {0}, int64[1] last = {-1},
     int64[1] ones = {1}, int64[1] twos = {2}, int64[1] far = {9223372036854775807}> {
    shape = Shape(x)
    batch = Gather(shape, zero)
    time = Gather(shape, one)
    batches = Unsqueeze(batch, first)
    times = Slice(shape, ones, twos)
"""
OPEN = {
    "heads": "s = Concat<axis = 0>(batches, times, twos, last) y = Reshape(x, s)",
    "copied axes": "s = Concat<axis = 0>(first, last) y = Reshape(x, s)",
    "merged axes": "n = Mul(batches, times) s = Concat<axis = 0>(n, last) y = Reshape(x, s)",
    "product": "n = ReduceProd(shape) y = Reshape(x, n)",
    "size": "n = Size(x) s = Reshape(n, last) y = Reshape(x, s)",
    "half": "n = Div(times, twos) y = Slice(x, n, far, ones)",
    "towards zero": "m = Neg(times) n = Div(m, twos) y = Slice(x, n, far, ones)",
    "remainder": """r = Mod(times, twos) n = Sub(times, r)
        y = Slice(x, first, n, ones)""",
    "positions": """p = Range(zero, time, one) f = Cast<to = 1>(p) c = Unsqueeze(f, ones)
        y = Add(x, c)""",
    "table": "t = Slice(table, first, times) y = Add(x, t)",
    "mean": "n = Cast<to = 1>(time) y = Div(x, n)",
    "narrow integers": """a = Cast<to = 6>(shape) b = Add(a, a) s = Cast<to = 7>(b)
        y = ConstantOfShape<value = float[1] {2.5}>(s)""",
    "PyTorch's expand": """s = Concat<axis = 0>(twos, batches, last, last)
        r = Shape(s) u = ConstantOfShape<value = int64[1] {1}>(r) m = Mul(u, last)
        e = Equal(s, m) t = Where(e, u, s) y = Expand(x, t)""",
    "padding": """p = Concat<axis = 0>(batches, times) a = Identity(ones)
        y = Pad(x, p, "", a)""",
    "split": """n = Sub(times, ones) s = Concat<axis = 0>(ones, n)
        a, b = Split<axis = 1>(x, s) y = Concat<axis = 1>(b, a)""",
    "branch": """c = Greater(time, one) y = If(c) <
        then_branch = a () => (float[] u) { u = Neg(x) },
        else_branch = b () => (float[] u) { u = Abs(x) }>""",
    "scaled in floats": """f = Cast<to = 1>(times) k = Constant<value_floats = [0.75]>()
        m = Mul(f, k) w = Floor(m) n = Cast<to = 7>(w) s = Slice(x, first, n, ones)
        y = Add(s, m)""",
    "rounded up in floats": """f = Cast<to = 1>(times) k = Constant<value_float = 2.0>()
        a = Add(f, k) m = Div(a, k) w = Ceil(m) n = Cast<to = 7>(w) y = Slice(x, first, n, ones)""",
    "towards zero in floats": """f = Cast<to = 11>(times) k = Constant<value = double {0.5}>()
        d = Sub(k, f) m = Mul(d, k) n = Cast<to = 7>(m) y = Slice(x, n, far, ones)""",
    "shape as data": "y = Cast<to = 1>(shape)",
}


@pytest.mark.parametrize("name", OPEN)
def test_one_trace_serves_all_sizes(name):
    model = model_of(f"{PREAMBLE} {OPEN[name]} }}", table=floats(20, 6))
    net = imported(model)
    compiled, static = sp.compile(net), sp.compile(net, static=True)
    for batch, time in [(2, 5), (3, 7), (4, 8), (7, 3), (5, 20)]:
        x = floats(batch, time, 6)
        for function in (net, compiled, sp.no_grad()(static)):
            assert_like_runtime(function, model, x)
    assert net.can_compile
    assert compiled.traces <= static.traces == 2


@pytest.mark.parametrize("inexact", ["Sqrt(f)", "Mul(f, k)", "Div(f, f)"])
def test_a_size_that_floats_may_round_is_traced_for_each_value(inexact):
    """0.7 in float32 is less than 0.7, and yet its product with 10 is 7."""
    model = model_of(f"""{PREAMBLE} f = Cast<to = 1>(times) k = Constant<value_float = 0.7>()
        r = {inexact} n = Cast<to = 7>(r) y = Slice(x, first, n, ones) }}""")
    compiled = sp.compile(imported(model))
    for time in (4, 9, 10, 20):
        assert_like_runtime(compiled, model, floats(2, time, 6))


def test_a_branch_on_a_size_is_taken_afresh_when_the_size_crosses_it():
    model = model_of(f"{PREAMBLE} {OPEN['branch']} }}")
    compiled = sp.compile(imported(model))
    for time in (4, 9, 1):
        assert_like_runtime(compiled, model, floats(2, time, 6))


def test_squaring_a_size_again_and_again_builds_no_giant_formula():
    squares = " ".join(f"n{k + 1} = Mul(n{k}, n{k})" for k in range(60))
    model = model_of(f"""{PREAMBLE} d = Sub(times, batches) n0 = Sub(d, ones) {squares}
        y = Slice(x, first, n60, ones) }}""")
    compiled = sp.compile(imported(model))
    for batch in (2, 3):
        assert_like_runtime(compiled, model, floats(batch, batch + 2, 6))


def test_a_shape_that_depends_on_data_runs_only_eagerly():
    model = model_of("(float[n] x, int64[2] s) => (float[] y) { y = Reshape(x, s) }")
    net, inputs = imported(model), (floats(6), np.array([2, 3]))
    assert not net.can_compile
    assert_like_runtime(net, model, *inputs)
    assert_like_runtime(sp.compile(net), model, *inputs)
    with pytest.raises(sp.TraceError, match="the shape of Reshape 'y' depends on the data"):
        sp.compile(net, static=True)(*map(sp.tensor, inputs))
