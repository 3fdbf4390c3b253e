"""Random attributes of the arithmetic and neural-network operators, against ONNX Runtime."""

import numpy as np
import pytest
from exported import runtime_session
from helpers import assert_close, assert_is_gradient, examples, weighted_total

import sampan as sp
from sampan.formats.onnx import OnnxNet, UnsupportedError
from sampan.formats.onnx.graph import Operation, OperatorGraph
from sampan.nn.net.interface import Port

SAME = ["SAME_UPPER", "SAME_LOWER"]


class Case:
    """One operation. Its first input is the graph's, and the others are stored."""

    def __init__(self, kind, x, *stored, opset=21, outputs=1, **attributes):
        self.kind, self.x, self.opset, self.attributes = kind, x, opset, attributes
        self.names = ["x", *("" if a is None else f"w{n}" for n, a in enumerate(stored))]
        self.stored = {name: a for name, a in zip(self.names[1:], stored, strict=True) if name}
        self.outputs = [f"y{n}" for n in range(outputs)]

    def __repr__(self):
        stored = [a.shape if a.size > 8 else a.tolist() for a in self.stored.values()]
        return f"{self.kind}-{self.opset} {self.x.shape} {stored} {self.attributes}"

    def network(self):
        operation = Operation(self.kind, tuple(self.names), tuple(self.outputs), self.attributes)
        outputs = list(map(Port, self.outputs))
        return OnnxNet(
            OperatorGraph(self.opset, [Port("x")], outputs, [operation], self.stored)
        ).eval()

    def expected(self):
        onnx = pytest.importorskip("onnx", reason="install the onnx extra")
        make = onnx.helper
        graph = make.make_graph(
            [make.make_node(self.kind, self.names, self.outputs, **self.attributes)],
            "case",
            [make.make_tensor_value_info("x", make.np_dtype_to_tensor_dtype(self.x.dtype), None)],
            list(map(make.make_empty_tensor_value_info, self.outputs)),
            [onnx.numpy_helper.from_array(array, name) for name, array in self.stored.items()],
        )
        model = make.make_model(
            graph, opset_imports=[make.make_opsetid("", self.opset)], ir_version=9
        )
        return runtime_session(model)(self.x)


def normal(rng, *shape):
    return rng.normal(size=shape).astype("float32")


def choice(rng, *options):
    return options[rng.integers(len(options))]


def integers(rng, least, most, count):
    return rng.integers(least, np.add(most, 1), count).tolist()


def geometry(rng, widest_pad):
    """Windows, and the size of an image that has room for one."""
    axes = choice(rng, 1, 2, 2)
    taps = integers(rng, 1, 4, axes)
    attributes = {"kernel_shape": taps, "strides": integers(rng, 1, 3, axes)}
    auto_pad = choice(rng, "NOTSET", "NOTSET", "NOTSET", "VALID", *SAME)
    if auto_pad == "NOTSET":
        attributes["pads"] = integers(rng, 0, [widest_pad(n) for n in taps * 2], 2 * axes)
    if auto_pad not in SAME:  # where ONNX Runtime refuses dilations, or leaves them out of the pads
        attributes["dilations"] = integers(rng, 1, 2, axes)
    return attributes | {"auto_pad": auto_pad}, integers(rng, 7, 12, axes)


def convolution(rng):
    attributes, size = geometry(rng, lambda taps: taps + 1)
    groups, inputs, outputs = choice(rng, (1, 3, 2), (2, 2, 3), (4, 1, 1))
    weight = normal(rng, groups * outputs, inputs, *attributes["kernel_shape"])
    bias = choice(rng, [], [normal(rng, groups * outputs)])
    x = normal(rng, 2, groups * inputs, *size)
    return Case("Conv", x, weight, *bias, group=groups, **attributes)


def transposed_convolution(rng):
    attributes, size = geometry(rng, lambda taps: 2)
    taps, strides = attributes["kernel_shape"], attributes["strides"]
    if attributes["auto_pad"] in SAME:  # ONNX Runtime falls short of the specified size otherwise
        attributes["strides"] = list(map(min, taps, strides))
    elif rng.random() < 0.5:
        attributes["output_padding"] = integers(rng, 0, np.subtract(strides, 1), len(size))
    if attributes["auto_pad"] != "VALID" and rng.random() < 0.3:
        attributes.pop("pads", None)
        attributes["output_shape"] = [
            (n - 1) * stride + choice(rng, 0, 1)
            for n, stride in zip(size, attributes["strides"], strict=True)
        ]
    groups = choice(rng, 1, 2)
    stored = normal(rng, 4, 3, *taps), normal(rng, 3 * groups)
    return Case("ConvTranspose", normal(rng, 2, 4, *size), *stored, group=groups, **attributes)


def pooling(rng):
    attributes, size = geometry(rng, lambda taps: taps - 1)
    if attributes["auto_pad"] in SAME:  # ONNX Runtime's pads would be negative otherwise
        attributes["strides"] = list(map(min, attributes["kernel_shape"], attributes["strides"]))
    kind, extra = choice(
        rng,
        ("MaxPool", {}),
        ("MaxPool", {"outputs": 2, "storage_order": choice(rng, 0, 1)}),
        ("AveragePool", {"count_include_pad": 0}),
        ("AveragePool", {"count_include_pad": 1}),
        ("LpPool", {"p": choice(rng, 1, 2, 3)}),
    )
    return Case(kind, normal(rng, 2, 3, *size), ceil_mode=choice(rng, 0, 1), **attributes, **extra)


def resizing(rng):
    mode = choice(rng, "nearest", "linear", "cubic")
    coordinates = choice(
        rng,
        *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"),
        *("align_corners", "asymmetric", "tf_crop_and_resize"),
    )
    attributes = {"mode": mode, "coordinate_transformation_mode": coordinates}
    if mode == "nearest":
        attributes["nearest_mode"] = choice(
            rng, "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
        )
    elif mode == "cubic":
        attributes |= {
            "exclude_outside": choice(rng, 0, 1),
            "cubic_coeff_a": choice(rng, -0.5, -0.75),
        }
    if mode != "nearest" and coordinates == "half_pixel":
        attributes |= choice(rng, {}, {"antialias": 1, "exclude_outside": 1})
    x, roi, scales, sizes = normal(rng, 2, 2, *integers(rng, 4, 9, 2)), None, None, None
    if coordinates == "tf_crop_and_resize":
        roi = np.float32([0, 0, *rng.uniform(-0.2, 0.4, 2), 1, 1, *rng.uniform(0.6, 1.2, 2)])
        attributes["extrapolation_value"] = 5.0
    if roi is None and rng.random() < 0.5:
        scales = np.float32([1, 1, *rng.choice([0.25, 0.5, 0.8, 1, 1.6, 2, 3], 2)])
    else:  # a size that is kept may still be cropped, but ONNX Runtime leaves it as it is
        sizes = np.int64([2, 2, *(choice(rng, 1, 2, 3, 10, 16) for _ in range(2))])
    return Case("Resize", x, roi, scales, sizes, opset=19, **attributes)


def other_forms(rng):
    """Older opsets, and forms that ONNX's own cases leave out."""
    x, axis = normal(rng, 2, 4, 3, 5), choice(rng, 0, 1, 2, 3)
    whole, vector = (x * 9).astype("int32"), normal(rng, 4)
    keep = {"keepdims": choice(rng, 0, 1)}
    scales, mode = np.float32([1, 1, 2, choice(rng, 1.5, 3)]), choice(rng, "nearest", "linear")
    reductions = ["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp"]
    return choice(
        rng,
        Case(choice(rng, "Softmax", "LogSoftmax", "Hardmax"), x, opset=11, axis=axis),
        Case("Reduce" + choice(rng, *reductions), x, opset=11, axes=[axis - 4], **keep),
        Case("Reduce" + choice(rng, *reductions[:7]), whole, opset=12, axes=[axis], **keep),
        Case(choice(rng, "ArgMax", "ArgMin"), whole // 9, axis=axis, select_last_index=1, **keep),
        Case("TopK", x, opset=9, outputs=2, k=2, axis=axis),
        Case("Clip", x, opset=9, **choice(rng, {"min": -0.5}, {"min": 0.0, "max": 0.5})),
        Case("Div", whole, np.int32([-4, -1, 2, 3, 7])),
        Case("Pow", whole // 3, choice(rng, np.array(3), np.array(2, "float32"))),
        Case("PRelu", x, vector[:, None, None], opset=9),
        Case("Upsample", x, opset=7, scales=scales.tolist(), mode=mode),
        Case("Upsample", x, scales, opset=9, mode=mode),
        Case(
            "Resize", x, np.float32([1, 1, 0.7, 0.6]) if axis % 2 else scales, opset=10, mode=mode
        ),
        Case("BatchNormalization", x, vector, -vector, vector, vector**2, opset=7, spatial=1),
        Case("GroupNormalization", x, vector, -vector, num_groups=2),
        Case("LRN", x, size=choice(rng, 3, 11), alpha=0.5),
        Case("Gemm", x[0, 0], x[1, 0], x[1, 1, 0], opset=7, transA=1, alpha=0.5, beta=2.0),
    )


FAMILIES = [convolution, transposed_convolution, pooling, resizing, other_forms]


def cases(family, count):
    return [family(np.random.default_rng(seed)) for seed in range(examples(count))]


@pytest.mark.parametrize("family", FAMILIES)
def test_random_attributes_agree_with_onnx_runtime(family):
    for case in cases(family, 80):
        print(case)
        assert_close(case.network()(sp.tensor(case.x)), case.expected())


def normalizing(rng):
    x, keys, vector = normal(rng, 2, 4, 3, 6), normal(rng, 2, 2, 5, 6), normal(rng, 6)
    return choice(
        rng,
        Case("LogSoftmax", x, axis=1),
        Case("LayerNormalization", x, vector, vector, axis=2),
        Case("Attention", x, keys, -keys, opset=23, is_causal=1, softcap=2.0),
    )


@pytest.mark.parametrize("family", [*FAMILIES[:4], normalizing])
def test_gradients_predict_differences(family):
    for case in cases(family, 8):
        print(case)
        network, x = case.network().double(), sp.tensor(case.x).double().requires_grad_()

        def total(x, network=network):
            return weighted_total([network(x, outputs="y0")])

        assert_is_gradient(sp.autograd.grad(total(x), [x]), total, [x], directions=1)


def with_gradients(network):
    def run(x):
        y = network(x, outputs="y0")
        return y, sp.autograd.grad(weighted_total([y]), [x, *network.parameters()])

    return run


WIDE = np.random.default_rng(0).normal(size=(2, 32, 9, 10)).astype("float32")
FILTERS = np.random.default_rng(1).normal(size=(32, 32, 3, 3)).astype("float32")


@pytest.mark.parametrize(
    "case",
    [
        Case("Conv", WIDE, FILTERS, pads=[0, 4, 3, 1]),
        Case("AveragePool", WIDE, kernel_shape=[3, 2], pads=[2, 0, 0, 1], dilations=[1, 2]),
        *(case for family in FAMILIES[:4] for case in cases(family, 1)),
    ],
    ids=lambda case: case.kind,
)
def test_kernels_take_uneven_windows(case):
    run, x = with_gradients(case.network()), sp.tensor(case.x).requires_grad_()
    assert_close(sp.compile(run)(x), run(x))


@sp.no_grad()
def count_traces(network, shapes):
    """Of a static function. Without `static`, a network of views alone needs no program."""
    static, default = sp.compile(network, static=True), sp.compile(network)
    for shape in shapes:
        x = sp.randn(shape)
        with sp.eager():
            expected = network(x)
        assert_close([static(x), default(x)], [expected] * 2)
    assert default.traces <= static.traces
    return static.traces


SIGNAL, ONES = np.zeros((2, 4, 9), "float32"), np.ones(4, "float32")
TAPS = FILTERS[:4, :4, 0].copy()


@pytest.mark.parametrize(
    "case",
    [
        Case("Conv", SIGNAL, TAPS, pads=[2, 0], strides=[2]),
        Case("Conv", SIGNAL, TAPS, auto_pad="SAME_LOWER", dilations=[2]),
        Case("ConvTranspose", SIGNAL, TAPS, auto_pad="SAME_UPPER", strides=[2]),
        Case("MaxPool", SIGNAL, outputs=2, kernel_shape=[3], strides=[2], ceil_mode=1),
        Case("AveragePool", SIGNAL, kernel_shape=[3], pads=[1, 2]),
        Case("GlobalAveragePool", SIGNAL),
        Case("Resize", SIGNAL, None, np.float32([1, 1, 2])),
        Case("Resize", SIGNAL, None, np.float32([1, 1, 0.7]), mode="cubic", antialias=1),
        Case("Resize", SIGNAL, None, None, np.int64([5]), axes=[2], mode="linear"),
        Case("InstanceNormalization", SIGNAL, ONES, ONES),
        Case("BatchNormalization", SIGNAL, ONES, ONES, ONES, ONES),
        Case("LRN", SIGNAL, size=2),
        Case("LogSoftmax", SIGNAL, opset=11),
        Case("Hardmax", SIGNAL),
        Case("ReduceMax", SIGNAL),
        Case("ArgMin", SIGNAL, axis=2, select_last_index=1),
        Case("CumSum", SIGNAL, np.array(2), exclusive=1, reverse=1),
        Case("TopK", SIGNAL, np.int64([3]), outputs=2),
        Case("Einsum", SIGNAL, TAPS, equation="bct,dck->bdt"),
        Case("Dropout", SIGNAL, outputs=2),
        Case("Gemm", SIGNAL, TAPS[0], TAPS[0, 0], opset=29, transA=1),
    ],
    ids=lambda case: case.kind,
)
@pytest.mark.on_numpy
def test_a_second_trace_serves_every_batch_and_length(case):
    assert count_traces(case.network(), [(2, 4, 9), (3, 4, 12), (5, 4, 17), (7, 4, 22)]) == 2


@pytest.mark.on_numpy
def test_same_padding_is_traced_once_for_each_remainder_of_the_stride():
    network = Case("Conv", SIGNAL, TAPS, auto_pad="SAME_UPPER", strides=[2]).network()
    assert count_traces(network, [(2, 4, length) for length in range(9, 20)]) == 3


@pytest.mark.on_numpy
def test_batch_normalization_follows_the_mode(mode, torch):
    statistics = [ONES * 2, ONES * 3, ONES * 0, ONES.copy()]
    network = Case("BatchNormalization", SIGNAL, *statistics, momentum=0.75).network()
    assert [name for name, _ in network.named_parameters()] == ["w0", "w1"]
    peer, run = torch.nn.BatchNorm1d(4, momentum=0.25), mode(network)
    for training in (True, True, False):
        x = sp.randn(3, 4, 5) + 1
        network.train(training)
        assert_close(run(x), peer.train(training)(torch.tensor(x.numpy())) * 2 + 3)


@pytest.mark.on_numpy
def test_dropout_follows_the_mode(mode):
    network = Case("Dropout", SIGNAL, np.array(0.75, "float32"), outputs=2).network()
    run, x = mode(network), sp.ones(4000)
    assert_close(run(x), [x, x.bool()])
    network.train()
    y, is_kept = run(x)
    assert_close(y, is_kept.float() * 4)
    assert 900 < is_kept.sum().item() < 1100


def test_an_even_lrn_window_reaches_further_forward():
    network = Case("LRN", SIGNAL, size=2, alpha=2.0, beta=1.0, bias=0.0).network()
    expected = np.float32([1 / (1 + 4), 2 / (4 + 9), 3 / 9])
    assert_close(network(sp.tensor([1.0, 2.0, 3.0])[None, :, None]).flatten(), expected)


def test_old_opsets_broadcast_from_an_axis():
    x, row = WIDE[:, :4, :3, :2].copy(), np.float32([1, 2, 3, 4])
    difference = Case("Sub", x, row, opset=6, broadcast=1, axis=1).network()(sp.tensor(x))
    assert_close(difference, x - row[:, None, None])


COLUMN = np.zeros((2**16, 1), "float32")


@pytest.mark.parametrize(
    ("case", "kind", "message"),
    [
        (Case("MaxPool", WIDE[None], kernel_shape=[1, 1, 1]), UnsupportedError, "3 spatial axes"),
        (Case("MaxPool", SIGNAL, kernel_shape=[2], pads=[2, 0]), UnsupportedError, "pads as wide"),
        (Case("Conv", SIGNAL, TAPS, auto_pad="SAME"), UnsupportedError, "auto_pad = 'SAME'"),
        (Case("LpNormalization", SIGNAL, p=3), UnsupportedError, "p = 3"),
        (Case("Conv", SIGNAL, TAPS, strides=[0]), ValueError, "strides must be 1 numbers from 1"),
        (Case("Conv", SIGNAL, TAPS, kernel_shape=[2]), ValueError, "does not fit the weight"),
        (Case("Conv", SIGNAL, TAPS, pads=[1, 1], auto_pad="VALID"), ValueError, "both pads and"),
        (Case("Conv", WIDE, FILTERS, pads=[2**16] * 4), ValueError, "beyond the limit"),
        (Case("ConvTranspose", WIDE, FILTERS, strides=[2**16] * 2), ValueError, "beyond the limit"),
        (Case("LpPool", WIDE, kernel_shape=[999] * 2, auto_pad=SAME[0]), ValueError, "65,536"),
        (Case("Resize", SIGNAL, None, np.float32([1, 1, 1e30])), ValueError, "beyond the limit"),
        (Case("Resize", SIGNAL, None, np.float32([1, 1, np.nan])), ValueError, "positive and"),
        (Case("Resize", SIGNAL, None, np.float32([1, 1, 1e-30])), ValueError, "would become so"),
        (Case("Resize", SIGNAL), ValueError, "either scales or sizes"),
        (Case("Add", COLUMN, COLUMN.T.copy()), ValueError, "beyond the limit"),
        (Case("MatMul", COLUMN, COLUMN.T.copy()), ValueError, "beyond the limit"),
        (Case("Einsum", COLUMN, COLUMN, equation="ik,jk"), ValueError, "beyond the limit"),
    ],
    ids=lambda value: getattr(value, "kind", ""),
)
def test_refusals_name_the_operator_and_the_cause(case, kind, message):
    with pytest.raises(kind, match=f"{case.kind} 'y0': .*{message}"):
        case.network()(sp.tensor(case.x))
