"""Cases that ONNX's own suite leaves out, against ONNX Runtime."""

import itertools

import numpy as np
import pytest
from helpers import assert_is_gradient, weighted_total
from onnx_suite import assert_like_runtime, floats, imported, model_of

import sampan as sp

pytest.importorskip("onnx", reason="it writes the models; install the onnx extra")

pytestmark = pytest.mark.on_numpy


def _check(mode, text, *inputs, opset=18, functions="", **weights):
    model = model_of(text, opset, functions, **{k: np.asarray(x) for k, x in weights.items()})
    assert_like_runtime(mode(imported(model)), model, *inputs)


def test_slices_clamp_their_bounds_as_onnx_does():
    model = model_of(
        """(float[4] x, int64[1] a, int64[1] b, int64[1] c) => (float[] y) {
        y = Slice(x, a, b, axes, c) }""",
        axes=np.array([0]),
    )
    net, bounds = imported(model), (-(2**63), -5, -4, -1, 0, 2, 4, 9)
    for numbers in itertools.product(bounds, bounds, (-2, -1, 1, 3)):
        assert_like_runtime(net, model, floats(4), *np.array(numbers)[:, None])


@pytest.mark.parametrize(
    ("opset", "operations"),
    [
        (9, "y = Slice<starts = [1], ends = [-1], axes = [1]>(x)"),
        (9, "y = Pad<pads = [1, 0, 0, 2], value = 1.5>(x)"),
        (11, "u = Unsqueeze<axes = [-1, 0]>(x) y = Squeeze<axes = [0]>(u)"),
        (11, "a, y = Split<axis = 1, split = [1, 3]>(x)"),
        (9, "i = Constant<value = int64[2] {0, 2}>() y = Gather<axis = 1>(x, i)"),
        (13, "i = Constant<value_int = -1>() y = Gather<axis = -1>(x, i)"),
        (13, "c = Constant<value_floats = [1.0, 2.0, 3.0, 4.0]>() y = Mul(x, c)"),
    ],
)
def test_older_opsets_and_constants(mode, opset, operations):
    _check(mode, f"(float[3, 4] x) => (float[] y) {{ {operations} }}", floats(3, 4), opset=opset)


@pytest.mark.parametrize("kind", ["constant", "edge", "reflect", "wrap"])
@pytest.mark.parametrize("pads", [[2, 0, 1, 3], [-1, 2, 1, -1]])
def test_padding(mode, kind, pads):
    text = f'(float[4, 5] x) => (float[] y) {{ y = Pad<mode = "{kind}">(x, pads) }}'
    _check(mode, text, floats(4, 5), opset=19, pads=pads)


@pytest.mark.parametrize("reduction", ["add", "max", "min"])
def test_repeated_indices_of_a_scatter_are_reduced_and_differentiated(mode, reduction):
    text = f"""(double[4, 3] x, double[5, 3] u) => (double[] y) {{
        y = ScatterND<reduction = "{reduction}">(x, rows, u) }}"""
    rows = np.array([[1], [-1], [1], [3], [1]])
    inputs = floats(4, 3).astype(float), floats(5, 3).astype(float)
    _check(mode, text, *inputs, rows=rows)
    net, tensors = (
        imported(model_of(text, rows=rows)),
        [sp.tensor(x, requires_grad=True) for x in inputs],
    )
    weighted_total([net(*tensors)]).backward()
    assert_is_gradient([x.grad for x in tensors], lambda *x: weighted_total([net(*x)]), tensors)


@pytest.mark.parametrize("kind", ["Gather", "GatherElements", "GatherND"])
def test_an_index_out_of_range_is_an_error(mode, kind):
    net = imported(model_of(f"(float[3] x, int64[1] i) => (float[] y) {{ y = {kind}(x, i) }}"))
    with pytest.raises((ValueError, IndexError), match="out of range"):
        mode(net)(sp.zeros(3), sp.tensor([3]))


@pytest.mark.parametrize("directions", list(itertools.product((0, 1), repeat=3)))
def test_a_scan_reads_outer_values_and_runs_either_way(mode, directions):
    text = f"""(float[2] start, float[2, t] a, float[t, 2] b) => (float[] final, float[] ys) {{
        doubled = Add(w, w)
        final, ys = Scan(start, a, b) <
            num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_output_axes = [1],
            scan_input_directions = {list(directions[:2])},
            scan_output_directions = {list(directions[2:])},
            body = cell (float[2] s, float[2] p, float[2] q) => (float[2] n, float[2] y)
            <float[2] own = {{0.5, -0.25}}> {{
                m = Mul(s, doubled) k = Add(m, p) n = Tanh(k) j = Mul(q, own) y = Add(n, j) }}>
    }}"""
    _check(mode, text, floats(2), floats(2, 5), floats(5, 2), w=floats(2))


def test_sibling_branches_may_use_the_same_names():
    branch = "() => (float[2] u) <float[2] w = {{{}, 2.0}}> {{ u = Mul(x, w) }}"
    model = model_of(f"""(float[2] x, bool c) => (float[2] y) {{ y = If(c) <
        then_branch = a {branch.format(3.0)}, else_branch = b {branch.format(5.0)}> }}""")
    net = imported(model)
    assert len(list(net.parameters())) == 2
    assert not net.can_compile
    for condition in (True, False):
        assert_like_runtime(net, model, floats(2), np.array(condition))


LOOP = """(float[1] x, int64 most, bool go) => (float[] grown, float[] sums) <float top = {40.0}> {
    grown, sums = Loop(most, go, x) <
        body = step (int64 n, bool c, float[] s) => (bool more, float[] t, float total) {
            t = Concat<axis = 0>(s, s) total = ReduceSum<keepdims = 0>(t) more = Less(total, top) }>
}"""


@pytest.mark.parametrize(("most", "go"), [(3, True), (100, True), (0, True), (5, False)])
def test_a_loop_ends_by_its_count_or_its_condition(most, go):
    _check(lambda net: net, LOOP, np.ones(1, np.float32), np.array(most), np.array(go))


FUNCTIONS = """
    <domain: "own", opset_import: ["": 18]>
    Leak <slope: float = 0.25> (a) => (b) { t = LeakyRelu<alpha: float = @slope>(a) b = Neg(t) }
    <domain: "own", opset_import: ["": 18, "own": 1]>
    Twice <rate> (a, floor) => (b, t) {
        t = own.Leak<slope: float = @rate>(a) u = own.Leak(t) b = Clip(u, floor) }
"""


def test_functions_are_inlined_with_their_attributes_and_defaults(mode):
    text = """(float[9] x) => (float[9] y, float[9] t) <float low = {0.1}> {
        a, t = own.Twice<rate = 0.5>(x, low) y, unused = own.Twice<rate = 2.0>(t) }"""
    _check(mode, text, floats(9), functions=FUNCTIONS)


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        ("RNN", 'activations = ["Relu", "LeakyRelu"], activation_alpha = [0.3]'),
        ("RNN", "clip = 0.7"),
        ("GRU", "linear_before_reset = 1"),
        ("GRU", "linear_before_reset = 0, clip = 0.7"),
        ("LSTM", "clip = 0.7"),
        ("LSTM", "input_forget = 1"),
        (
            "LSTM",
            """activations = ["HardSigmoid", "Softsign", "Tanh", "Sigmoid", "Elu", "Tanh"],
            activation_alpha = [0.3, 0.8], activation_beta = [0.4]""",
        ),
    ],
)
def test_recurrent_layers_in_both_directions_with_lengths(mode, kind, attributes):
    rows, is_lstm = 3 * {"RNN": 1, "GRU": 3, "LSTM": 4}[kind], kind == "LSTM"
    text = f"""(float[5, 4, 2] x, int32[4] lengths)
        => (float[] y, float[] h {", float[] c" * is_lstm}) {{
        y, h {", c" * is_lstm} = {kind}<hidden_size = 3, direction = "bidirectional", {attributes}>(
            x, w, r, b, lengths, h0 {", c0, p" * is_lstm}) }}"""
    weights = {
        "w": (rows, 2),
        "r": (rows, 3),
        "b": (2 * rows,),
        "h0": (4, 3),
        "c0": (4, 3),
        "p": (9,),
    }
    weights = {name: floats(2, *shape) / 2 for name, shape in weights.items()}
    _check(mode, text, floats(5, 4, 2), np.array([5, 2, 0, 1], np.int32), **weights)
