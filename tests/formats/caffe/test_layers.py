"""Each kind of layer against OpenCV, or against Caffe's formula where OpenCV lacks it."""

import json

import numpy as np
import pytest
from caffe_files import caffemodel, inputs, layer, normal, opencv, prototxt, run
from helpers import assert_close, assert_same, weighted_total

import sampan as sp
from sampan.formats import caffe

X, OTHER = normal(2, 2, 4, 7, 8)
ARRAYS = {
    "data": X,
    "other": OTHER,
    "positive": abs(X) + 0.1,
    "small": normal(2, 3, 4, 5),
    "planes": normal(2, 4),
    "signal": normal(2, 4, 9),
}
STATISTICS = [normal(4), abs(normal(4)) + 1, [2.5]]
CONV, POOL = "convolution_param", "pooling_param"

# Type, group, settings; and then, where needed, the bottoms, the weights and the number of tops
IN_OPENCV = [
    ("Convolution", CONV, "num_output: 3 kernel_size: 3", "data", [(3, 4, 3, 3), (3,)]),
    (
        "Convolution",
        CONV,
        "num_output: 6 group: 2 kernel_h: 3 kernel_w: 2 stride_h: 1 stride_w: 2 pad_h: 2 pad_w: 1 "
        "dilation: 2 bias_term: false",
        "data",
        [(6, 2, 3, 2)],
    ),
    ("Convolution", CONV, "num_output: 3 kernel_size: [1, 3]", "data", [(3, 4, 1, 3), (3,)]),
    ("Convolution", CONV, "num_output: 3 kernel_size: 2", "signal", [(3, 4, 2), (3,)]),
    (
        "Deconvolution",
        CONV,
        "num_output: 6 group: 2 kernel_size: 4 stride: 2 pad: 1",
        "data",
        [(4, 3, 4, 4), (6,)],
    ),
    *[
        ("Pooling", POOL, f"pool: {pool} {window}")
        for pool in ("MAX", "AVE")
        for window in (
            "kernel_size: 3 stride: 2",
            "kernel_size: 3 stride: 2 pad: 1",
            "kernel_size: 2 stride: 2 pad: 1",
            "kernel_h: 2 kernel_w: 5 stride_h: 3 stride_w: 2 pad_h: 1 pad_w: 2",
            "kernel_size: 3 stride: 2 ceil_mode: false",
            "global_pooling: true",
        )
    ],
    ("InnerProduct", "inner_product_param", "num_output: 3", "data", [(3, 224), (3,)]),
    ("InnerProduct", "inner_product_param", "num_output: 3 axis: 2", "data", [(3, 56), (3,)]),
    ("LRN", "lrn_param", "local_size: 3 alpha: 0.5 beta: 0.6"),
    ("LRN", "lrn_param", "local_size: 3 alpha: 0.5 norm_region: WITHIN_CHANNEL"),
    ("BatchNorm", "batch_norm_param", "eps: 0.01", "data", STATISTICS),
    ("BatchNorm", "batch_norm_param", "use_global_stats: true", "data", STATISTICS),
    ("BatchNorm", "batch_norm_param", "eps: 0.5", "data", [*STATISTICS[:2], [0.0]]),
    ("Scale", "scale_param", "bias_term: true", "data", [(4,), (4,)]),
    ("Scale", "scale_param", "axis: 2 num_axes: 2", "data", [(7, 8)]),
    ("Scale", "scale_param", "axis: 0", "data planes"),
    ("Eltwise", "eltwise_param", "coeff: [2, 1, -0.5]", "data other positive"),
    ("Eltwise", "eltwise_param", "operation: PROD", "data other"),
    ("Eltwise", "eltwise_param", "operation: MAX", "data other positive"),
    ("Concat", "concat_param", "", "data other"),
    ("Concat", "concat_param", "axis: -1", "data other"),
    ("Slice", "slice_param", "", "data", [], 2),
    ("Slice", "slice_param", "axis: 3 slice_point: [1, 5]", "data", [], 3),
    ("Split", "", "", "data", [], 2),
    ("Flatten", "flatten_param", ""),
    ("Flatten", "flatten_param", "axis: 1 end_axis: -2"),
    ("Reshape", "reshape_param", "shape { dim: [0, -1, 0, 2] }"),
    ("Reshape", "reshape_param", "shape { dim: [2, 2] } axis: 1 num_axes: 1"),
    ("Crop", "crop_param", "offset: 2", "data small"),
    ("Crop", "crop_param", "axis: 1 offset: [1, 0, 3]", "data small"),
    ("Softmax", "softmax_param", ""),
    ("Softmax", "softmax_param", "axis: 2"),
    ("Dropout", "dropout_param", "dropout_ratio: 0.3"),
    ("ReLU", "relu_param", ""),
    ("ReLU", "relu_param", "negative_slope: 0.2"),
    ("PReLU", "prelu_param", "", "data", [(4,)]),
    ("PReLU", "prelu_param", "channel_shared: true", "data", [(1,)]),
    ("ELU", "elu_param", "alpha: 0.7"),
    *[(kind, "", "") for kind in ("Sigmoid", "TanH", "AbsVal", "BNLL")],
    ("Power", "power_param", "power: 2 scale: -0.5 shift: 1"),
    ("Power", "power_param", "power: -0.5", "positive"),
    ("Exp", "exp_param", "base: 2 scale: 0.5 shift: 1"),
]

BIAS, MATRIX = normal(4), normal(224, 3)
ORDER = np.argsort(-X.reshape(2, 1, -1, 1), 2)[:, :, :3]
BEST = np.take_along_axis(X.reshape(2, 1, -1, 1), ORDER, 2)
SQUARES = np.pad(X**2, [(0, 0), (1, 1), (0, 0), (0, 0)])
CENTRED = X - X.mean((2, 3), keepdims=True)
BY_FORMULA = [
    (CENTRED / (X.std((2, 3), keepdims=True) + 0.5), "MVN", "mvn_param", "eps: 0.5"),
    (CENTRED, "MVN", "mvn_param", "normalize_variance: false"),
    (np.stack([(x - x.mean()) / x.std() for x in X]), "MVN", "mvn_param", "across_channels: true"),
    (X + BIAS[:, None, None], "Bias", "bias_param", "", "data", [BIAS]),
    (X + ARRAYS["planes"][..., None, None], "Bias", "bias_param", "axis: 0", "data planes"),
    (X * 3, "Scale", "scale_param", "num_axes: 0", "data", [np.array(3.0)]),
    (
        X * OTHER + X,
        *("Scale", "scale_param", "axis: 0 bias_term: true", "data other", [X]),
    ),
    (
        X.reshape(2, -1) @ MATRIX,
        *("InnerProduct", "inner_product_param", "num_output: 3 transpose: true bias_term: false"),
        *("data", [MATRIX]),
    ),
    (
        (X - X.mean((0, 2, 3), keepdims=True)) / np.sqrt(X.var((0, 2, 3), keepdims=True) + 1e-5),
        *("BatchNorm", "batch_norm_param", "use_global_stats: false", "data", STATISTICS),
    ),
    (
        X / (2 + (SQUARES[:, :-2] + SQUARES[:, 1:-1] + SQUARES[:, 2:]) / 3) ** 0.75,
        *("LRN", "lrn_param", "local_size: 3 k: 2"),
    ),
    (np.log10(2 * abs(X) + 1.2), "Log", "log_param", "base: 10 scale: 2 shift: 1", "positive"),
    (X > 0.25, "Threshold", "threshold_param", "threshold: 0.25"),
    (X.clip(-0.5, 1), "Clip", "clip_param", "min: -0.5 max: 1"),
    (X / (1 + np.exp(-2 * X)), "Swish", "swish_param", "beta: 2"),
    (X.sum(), "Reduction", "reduction_param", ""),
    (2 * abs(X).sum((2, 3)), "Reduction", "reduction_param", "operation: ASUM axis: 2 coeff: 2"),
    ((X**2).sum(3), "Reduction", "reduction_param", "operation: SUMSQ axis: -1"),
    (X.mean((1, 2, 3)), "Reduction", "reduction_param", "operation: MEAN axis: 1"),
    (np.tile(X, (1, 1, 3, 1)), "Tile", "tile_param", "axis: 2 tiles: 3"),
    (X[..., None], "Reshape", "reshape_param", "shape { dim: 1 } axis: -1"),
    (np.concatenate([X, OTHER]), "Concat", "concat_param", "concat_dim: 0", "data other"),
    (X.argmax(1, keepdims=True), "ArgMax", "argmax_param", "axis: 1"),
    (X.max(3, keepdims=True), "ArgMax", "argmax_param", "axis: -1 out_max_val: true"),
    (ORDER, "ArgMax", "argmax_param", "top_k: 3"),
    (np.concatenate([ORDER, BEST], 1), "ArgMax", "argmax_param", "top_k: 3 out_max_val: true"),
]


def generate(folder, kind, group, settings, bottoms="data", weights=(), tops=1):
    arrays = {name: ARRAYS[name] for name in bottoms.split()}
    names = [f"top{n}" for n in range(tops)]
    definition = prototxt(
        folder,
        inputs(**{name: x.shape for name, x in arrays.items()}),
        layer(kind, f"{group} {{ {settings} }}" if group else "", bottoms, " ".join(names), "it"),
        *(layer("Power", "", name, f"copy{n}") for n, name in enumerate(names)),
    )
    blobs = [normal(*x) if isinstance(x, tuple) else x for x in weights]
    return definition, caffemodel(folder, {"it": blobs}) if blobs else None, arrays


def restored(net):
    twin = sp.FeedForwardNet(**json.loads(json.dumps(net.to_config(), allow_nan=False)))
    twin.load_state_dict(net.state_dict())
    return twin.eval()


@pytest.mark.parametrize("case", IN_OPENCV, ids=lambda case: f"{case[0]} {case[2]}")
def test_a_layer_gives_what_opencv_gives_and_has_gradients(tmp_path, case):
    definition, weights, arrays = generate(tmp_path, *case)
    net = restored(caffe.load(definition, weights))
    names = [name for name in net.shapes() if name.startswith("copy")]
    tensors = [sp.tensor(x).requires_grad_() for x in arrays.values()]
    results = net(*tensors, outputs=names)
    assert_close(results, opencv(definition, weights, arrays, names))
    weighted_total(results).backward()
    assert all(x.grad.isfinite().all() for x in [tensors[0], *net.parameters()])


@pytest.mark.parametrize("case", BY_FORMULA, ids=lambda case: f"{case[1]} {case[3]}")
def test_a_layer_follows_its_formula(tmp_path, case):
    definition, weights, arrays = generate(tmp_path, *case[1:])
    net = restored(caffe.load(definition, weights))
    assert_close(run(net, *arrays.values()), np.float32(case[0]))


@pytest.mark.parametrize("pool", ["MAX", "AVE"])
@pytest.mark.parametrize(("width", "kernel", "expected"), [(8, 3, 5), (5, 2, 3)])
@pytest.mark.on_numpy
def test_pooling_rounds_up_but_drops_a_window_that_starts_in_the_padding(
    tmp_path, mode, pool, width, kernel, expected
):
    settings = f"pooling_param {{ pool: {pool} kernel_size: {kernel} stride: 2 pad: 1 }}"
    path = prototxt(tmp_path, inputs(data=(1, 1, width, width)), layer("Pooling", settings))
    result = run(mode(caffe.load(path)), np.ones((1, 1, width, width), np.float32))
    assert result.shape == (1, 1, expected, expected)
    if pool == "AVE" and width == 8:  # the divisor counts the padding, but nothing beyond it
        assert_close(result[0, 0, 1], np.float32([2 / 3, 1, 1, 1, 1 / 2]))


@pytest.mark.parametrize(
    ("setting", "learns"),
    [("", True), ("use_global_stats: false", True), ("use_global_stats: true", False)],
)
def test_batch_norm_in_training(tmp_path, setting, learns):
    case = "BatchNorm", "batch_norm_param", f"moving_average_fraction: 0.75 {setting}"
    net = caffe.load(*generate(tmp_path, *case, "data", STATISTICS)[:2], phase="train")
    run(net, X)
    before = STATISTICS[0] / 2.5
    after = 0.75 * before + 0.25 * X.mean((0, 2, 3))
    assert_close(net["it"].running_mean, after if learns else before)


def filled(folder, filler):
    settings = f"convolution_param {{ num_output: 40 kernel_size: 4 weight_filler {{ {filler} }} }}"
    path = prototxt(folder, inputs(data=(1, 10, 4, 4)), layer("Convolution", settings))
    return caffe.load(path)["y"].weight.detach().numpy()  # fans of 160 in and 640 out


@pytest.mark.parametrize(
    ("filler", "mean", "variance"),
    [
        ("value: 2", 2, 0),
        ('type: "uniform" min: 1 max: 4', 2.5, 0.75),
        ('type: "gaussian" mean: 1 std: 0.5', 1, 0.25),
        ('type: "gaussian" sparse: 10', 0, 10 / 40),
        ('type: "xavier"', 0, 1 / 160),
        ('type: "xavier" variance_norm: AVERAGE', 0, 1 / 400),
        ('type: "msra" variance_norm: FAN_OUT', 0, 2 / 640),
        ('type: "positive_unitball"', 1 / 160, 1 / 3 / 160**2),
    ],
)
def test_fillers(tmp_path, filler, mean, variance):
    weight = filled(tmp_path, filler)
    assert weight.mean() == pytest.approx(mean, abs=4 * (variance / weight.size) ** 0.5)
    assert weight.var() == pytest.approx(variance, rel=0.12)


def test_the_bilinear_filler(tmp_path):
    ramp = np.float32([0.25, 0.75, 0.75, 0.25])
    assert_same(filled(tmp_path, 'type: "bilinear"')[7, 3], np.outer(ramp, ramp))
