"""Whole definitions: names, phases, shapes, weights and the objective."""

import numpy as np
import pytest
from caffe_files import SCHEMA, caffemodel, inputs, layer, normal, opencv, prototxt, run
from helpers import assert_close, assert_same

import sampan as sp
from sampan.formats import caffe

IMAGE = inputs(data=(2, 3, 6, 6))
X = normal(2, 3, 6, 6)
FILTERS = [normal(3, 3, 3, 3), normal(3)]


def conv(name="conv", bottom="data", extra=""):
    settings = f"convolution_param {{ num_output: 3 kernel_size: 3 pad: 1 }} {extra}"
    return layer("Convolution", settings, bottom, name)


def dense(name, bottom="data", extra="", size=4):
    settings = f"inner_product_param {{ num_output: {size} }} {extra}"
    return layer("InnerProduct", settings, bottom, name)


def data(transform="", extra=""):
    settings = f"data_param {{ batch_size: 5 }} transform_param {{ {transform} }} {extra}"
    return layer("Data", settings, "", "data label")


def test_branches_and_layers_in_place(tmp_path, mode):
    path = prototxt(
        tmp_path,
        IMAGE,
        conv("a/b"),
        layer("TanH", "", "a/b", "a/b", "squash"),
        layer("Power", "power_param { scale: 2 }", "a/b", "a/b", "double"),
        conv("side", "a/b"),
        layer("Eltwise", "", "a/b side", "outputs"),
        layer("Softmax", "", "outputs", "prob"),
    )
    weights = caffemodel(tmp_path, {"a/b": FILTERS, "side": FILTERS})
    net = caffe.load(path, weights)
    assert_close([run(mode(net), X)], opencv(path, weights, {"data": X}, ["prob"]))
    first, last = run(net, X, outputs=["a/b@a/b", "a/b"])
    assert_close(last, 2 * first.tanh())
    assert list(net.state_dict()) == ["a/b.weight", "a/b.bias", "side.weight", "side.bias"]


def test_an_input_can_be_overwritten_and_layers_can_have_one_name(tmp_path):
    step = layer("Power", "power_param { shift: 1 }", "data", "data", "step")
    net = caffe.load(prototxt(tmp_path, IMAGE, step, step))
    assert list(net.shapes()) == ["data", "data@step", "data@step#2"]
    assert_close(run(net, X), X + 2)


def test_the_outputs_are_what_is_neither_read_nor_silenced(tmp_path):
    cut = layer("Slice", "", "data", "red green blue")
    net = caffe.load(prototxt(tmp_path, IMAGE, cut, layer("Silence", "", "green", "", "hush")))
    assert_same(run(net, X), (X[:, :1], X[:, 2:]))


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        (conv(), ("batch", 3, "height", "width")),
        (dense("y"), ("batch", 3, 6, 6)),
        (layer("Reshape", "reshape_param { shape { dim: [2, 108] } }"), (2, 3, 6, 6)),
    ],
)
def test_axes_are_open_where_the_layers_allow(tmp_path, text, shape):
    model = caffe.read_model(prototxt(tmp_path, IMAGE, text))
    assert model.net.shapes()["data"] == shape
    assert (model.input_shapes, model.batch_size) == ({"data": (3, 6, 6)}, 2)


@pytest.mark.parametrize(
    "source",
    [
        'input: "data" input_dim: 2 input_dim: 3 input_dim: 6 input_dim: 6',
        layer("Input", "input_param { shape { dim: [2, 3, 6, 6] } }", "", "data"),
        layer(
            "DummyData", "dummy_data_param { num: 2 channels: 3 height: 6 width: 6 }", "", "data x"
        ),
        layer("MemoryData", "memory_data_param { channels: 3 height: 6 width: 6 }", "", "data"),
        layer("ImageData", "image_data_param { new_height: 6 new_width: 6 }", "", "data label"),
        layer("Data", "data_param { crop_size: 6 force_encoded_color: true }", "", "data"),
        data("crop_size: 6 mean_value: [1, 2, 3]"),
        data('mean_file: "examples/mean.binaryproto"'),
    ],
)
def test_the_ways_to_give_a_shape(tmp_path, source):
    mean = SCHEMA.new("Blob", num=1, channels=3, height=6, width=6, data=X[0].ravel().tolist())
    (tmp_path / "mean.binaryproto").write_bytes(mean.SerializeToString())
    model = caffe.read_model(prototxt(tmp_path, source, conv()))
    assert model.input_shapes == {"data": (3, 6, 6)}
    if "mean_file" in source:
        assert_same(model.transform.mean_image, X[0])


def test_a_shape_from_the_weights_or_from_the_caller(tmp_path):
    path = prototxt(tmp_path, data("crop_size: 6 mirror: true scale: 0.1"), conv())
    with pytest.raises(ValueError, match=r"give input_shape=\(CHANNELS, 6, 6\)"):
        caffe.load(path)
    model = caffe.read_model(path, caffemodel(tmp_path, {"conv": FILTERS}))
    assert model.input_shapes == {"data": (3, 6, 6)}
    assert model.transform == caffe.Transform(scale=0.1, crop_size=6, mirror=True)
    assert caffe.read_model(path, input_shape={"data": (1, 8, 9)}).input_shapes["data"] == (1, 8, 9)
    with pytest.raises(ValueError, match="'label', which is no input"):
        caffe.load(path, input_shape={"label": (1,)})
    flat = (
        prototxt(tmp_path, data(), dense("y")),
        caffemodel(tmp_path, {"y": [normal(4, 9), normal(4)]}),
    )
    assert caffe.read_model(*flat).input_shapes == {"data": (9,)}


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        ({}, "always testing"),
        ({"phase": "train"}, "always training"),
        ({"level": 2, "stages": ["a"]}, "always testing deep staged"),
        ({"level": 4, "stages": ["a", "b"]}, "always testing"),
    ],
)
def test_phases_levels_and_stages(tmp_path, state, expected):
    rules = {
        "always": "",
        "training": "include { phase: TRAIN }",
        "testing": "exclude { phase: TRAIN }",
        "deep": "include { min_level: 1 max_level: 3 }",
        "staged": 'include { stage: "c" } include { stage: "a" not_stage: "b" }',
    }
    layers = [layer("ReLU", rule, tops=name) for name, rule in rules.items()]
    net = caffe.load(prototxt(tmp_path, IMAGE, *layers), **state)
    assert net.to_config()["outputs"] == expected.split()
    assert net.training == ("training" in expected)


def test_legacy_layers_in_either_file(tmp_path):
    text = """layers { name: "y" type: INNER_PRODUCT bottom: "data" top: "y" blobs_lr: [1, 2]
        weight_decay: [3, 0] inner_product_param { num_output: 4 } }
        layers { name: "relu" type: RELU bottom: "y" top: "y" }"""
    weight, bias = normal(4, 108), normal(4)
    old = SCHEMA.from_text("Net", IMAGE + text, "")
    for array in (weight, bias[None]):
        sizes = dict(zip(("num", "channels", "height", "width"), (1, 1, *array.shape), strict=True))
        old.layers[0].blobs.add(data=array.ravel().tolist(), **sizes)
    (binary := tmp_path / "old.caffemodel").write_bytes(old.SerializeToString())
    legacy = prototxt(tmp_path, IMAGE, text, name="old.prototxt")
    modern = prototxt(tmp_path, IMAGE, dense("y"), layer("ReLU", "", "y", "y", "relu"))
    fresh = caffemodel(tmp_path, {"y": [weight, bias]})
    for files in [(legacy, binary), (legacy, fresh), (modern, binary), (binary,)]:
        assert_close(run(caffe.load(*files), X), np.maximum(X.reshape(2, -1) @ weight.T + bias, 0))
    assert caffe.read_model(legacy).multipliers == {"y.weight": (1, 3), "y.bias": (2, 0)}


def test_spare_weights_are_ignored_and_missing_ones_reported(tmp_path):
    path = prototxt(tmp_path, IMAGE, conv(), dense("head", "conv"))
    weights = caffemodel(tmp_path, {"conv": FILTERS, "old_head": [normal(2)]})
    with pytest.raises(ValueError, match=r"no weights for 'head'.*strict=False"):
        caffe.load(path, weights)
    net = caffe.load(path, weights, strict=False)
    assert_same(net["conv"].weight, FILTERS[0])
    assert net["head"].weight.std() > 0
    assert caffe.read_model(path, weights).untrained == ("head",)


def test_dropout_with_a_phase_of_its_own_is_refused(tmp_path):
    text = 'layer { name: "drop" type: "Dropout" bottom: "data" top: "y" phase: TRAIN }'
    path = prototxt(tmp_path, IMAGE, text)
    assert caffe.load(path, phase="train").training
    with pytest.raises(ValueError, match=r"'drop'.* has a phase of its own"):
        caffe.load(path)


def test_shared_and_frozen_parameters(tmp_path):
    params = 'param { name: "w" %s } param { lr_mult: 0 }'
    layers = conv("a", extra=params % ""), conv("b", "a", params % "lr_mult: 5")
    path = prototxt(tmp_path, IMAGE, *layers)
    model = caffe.read_model(path, caffemodel(tmp_path, {"b": FILTERS}))
    twin = sp.FeedForwardNet(**model.net.to_config())
    assert twin["a"].weight is twin["b"].weight
    assert_same(model.net["a"].weight, FILTERS[0])
    assert model.multipliers == {"a.weight": (5, 1), "a.bias": (0, 1), "b.bias": (0, 1)}
    assert [x.requires_grad for x in model.net.parameters()] == [True, False, False]


def test_the_objective_weighs_its_losses(tmp_path, torch):
    path = prototxt(
        tmp_path,
        data(),
        dense("side"),
        dense("main"),
        layer("SoftmaxWithLoss", "loss_weight: 0.3", "side label", "aux"),
        layer("SoftmaxWithLoss", "", "main label", "loss"),
        layer("EuclideanLoss", "loss_weight: 0", "main side", "gap"),
        layer("AbsVal", "loss_weight: 0.01", "main", "size"),
        layer("Accuracy", "", "main label", "accuracy"),
        layer("Silence", "", "gap accuracy", "", "hush"),
    )
    model = caffe.read_model(path, input_shape=(3, 6, 6))
    assert [(x.inputs, x.weight) for x in model.losses] == [
        (("side", "label"), 0.3),
        (("main", "label"), 1),
        (("size",), 0.01),
    ]
    side, main = (torch.tensor(x.numpy()) for x in run(model.net, X, outputs=["side", "main"]))
    entropies = [torch.nn.functional.cross_entropy(x, torch.tensor([3, 1])) for x in (side, main)]
    expected = 0.3 * entropies[0] + entropies[1] + 0.01 * main.abs().sum()
    assert_close(model.loss(data=sp.tensor(X), label=sp.tensor([3, 1])), expected)
    with pytest.raises(TypeError, match=r"needs the blobs \['data', 'label'\]"):
        model.loss(data=sp.tensor(X))


A, B = normal(2, 2, 3, 2)
CLASSES = np.float32([[0, 2], [1, 2]])  # for A's axis 1
LOGS = A - np.log(np.exp(A).sum(1, keepdims=True))
SURPRISES = -np.take_along_axis(LOGS, CLASSES.astype(int)[:, None], 1)[:, 0]
BITS = np.float32(B > 0)
LOGISTIC = np.log1p(np.exp(A)) - A * BITS
MARGINS = np.maximum(0, 1 + A.reshape(2, 6) * (1 - 2 * np.eye(6)[[4, 0]]))
SQUARES = ((A - B) ** 2).sum((1, 2))
IGNORING = "loss_param {{ ignore_label: 1 {} }}".format
KEPT = SURPRISES[CLASSES != 1].sum()


@pytest.mark.parametrize(
    ("kind", "settings", "blobs", "expected"),
    [
        ("SoftmaxWithLoss", "", [A, CLASSES], SURPRISES.mean()),
        ("SoftmaxWithLoss", IGNORING(""), [A, CLASSES[:, None]], KEPT / 3),
        ("SoftmaxWithLoss", IGNORING("normalization: FULL"), [A, CLASSES], KEPT / 4),
        ("SoftmaxWithLoss", IGNORING("normalize: false"), [A, CLASSES], KEPT / 2),
        ("SoftmaxWithLoss", IGNORING("normalization: NONE"), [A, CLASSES], KEPT),
        (
            "SoftmaxWithLoss",
            "softmax_param { axis: -1 }",
            [A.swapaxes(1, 2), CLASSES],
            SURPRISES.mean(),
        ),
        ("SigmoidCrossEntropyLoss", "", [A, BITS], LOGISTIC.sum() / 2),
        (
            "SigmoidCrossEntropyLoss",
            IGNORING("normalize: true"),
            [A, BITS],
            LOGISTIC[B <= 0].mean(),
        ),
        ("EuclideanLoss", "", [A, B], SQUARES.sum() / 4),
        ("HingeLoss", "", [A, [4, 0]], MARGINS.sum() / 2),
        ("HingeLoss", "hinge_loss_param { norm: L2 }", [A, [4, 0]], (MARGINS**2).sum() / 2),
        (
            "MultinomialLogisticLoss",
            "",
            [np.exp(LOGS[..., 0]), CLASSES[:, 0]],
            SURPRISES[:, 0].mean(),
        ),
        (
            "ContrastiveLoss",
            "contrastive_loss_param { margin: 9 }",
            [A, B, [1, 0]],
            (SQUARES[0] + (9 - SQUARES[1] ** 0.5) ** 2) / 4,
        ),
        (
            "ContrastiveLoss",
            "contrastive_loss_param { margin: 90 legacy_version: true }",
            [A, B, [1, 0]],
            (SQUARES[0] + 90 - SQUARES[1]) / 4,
        ),
    ],
)
@pytest.mark.on_numpy
def test_losses_divide_as_in_caffe(tmp_path, mode, kind, settings, blobs, expected):
    named = dict(zip(("data", "target", "third"), map(sp.tensor, blobs), strict=False))
    bottoms = " ".join(["y", *list(named)[1:]])
    source = inputs(**{name: x.shape for name, x in named.items()})
    path = prototxt(tmp_path, source, layer("Power"), layer(kind, settings, bottoms, "loss"))
    assert_close(mode(caffe.read_model(path).loss)(**named), np.float32(expected))


def test_blobs_may_be_named_as_the_steps_of_a_layer_are(tmp_path):
    head = layer("InnerProduct", "inner_product_param { num_output: 4 }", "a:0", "fc:0", "fc")
    path = prototxt(tmp_path, IMAGE, layer("TanH", "", "data", "a:0", "a"), head)
    weights = caffemodel(tmp_path, {"fc": [normal(4, 108), normal(4)]})
    assert_close([run(caffe.load(path, weights), X)], opencv(path, weights, {"data": X}, ["fc"]))


def test_weights_from_a_fork_whose_settings_have_other_meanings(tmp_path):
    path, weights = prototxt(tmp_path, IMAGE, conv()), caffemodel(tmp_path, {"conv": FILTERS})
    # A layer whose field 143, which is Caffe's input_param, has text where a shape would be
    weights.write_bytes(weights.read_bytes() + b"\xa2\x06\x08\xfa\x08\x05\x0a\x03a/b")
    assert_same(caffe.load(path, weights)["conv"].weight, FILTERS[0])


def test_rounding_that_a_fork_saves_with_the_other_meaning_needs_the_prototxt(tmp_path):
    def definition(rounding):
        pooling = f"pooling_param {{ kernel_size: 3 stride: 2 {rounding} }}"
        return IMAGE + conv() + layer("Pooling", pooling, "conv")

    weights = caffemodel(tmp_path, {"conv": FILTERS}, definition("round_mode: CEIL"))
    with pytest.raises(ValueError, match="give the prototxt too"):
        caffe.load(weights)
    net = caffe.load(prototxt(tmp_path, definition("ceil_mode: false")), weights)
    assert run(net, X).shape == (2, 3, 2, 2)
