"""Faulty, unsupported, oversized and damaged files."""

import random
import re
import tracemalloc

import pytest
from caffe_files import SCHEMA, caffemodel, inputs, layer, normal, prototxt, run
from helpers import assert_same, examples

from sampan.formats import caffe

IMAGE = inputs(data=(1, 2, 8, 8))
CONV = layer("Convolution", "convolution_param { num_output: 2 kernel_size: 3 }", tops="conv")
FILTERS = {"conv": [normal(2, 2, 3, 3), normal(2)]}


def only(kind, group, settings, **blobs):
    return layer(kind, f"{group}_param {{ {settings} }}", **blobs)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no layer that computes"),
        (layer("Python"), r"layer 'y' \(Python\) is of a type that is not supported"),
        (layer("Relu"), "did you mean 'ReLU'"),
        (layer("\\033[2J"), r"\(\\x1b\[2J\)"),
        (only("ReLU", "relu", "slope: 1"), 'line 2: .* no field named "slope"'),
        (only("ReLU", "elu", "alpha: 1"), "elu_param does not apply"),
        (layer("ReLU", bottoms="date"), "bottom 'date'; did you mean 'data'"),
        (layer("ReLU", bottoms="y"), "no earlier layer gives"),
        (layer("ReLU") + layer("TanH"), "comes from an earlier layer too"),
        (layer("ReLU", tops="a b"), "2 tops, but gives 1"),
        (layer("ReLU", "param { }"), "1 params for 0 blobs"),
        (layer("ReLU", "include { } exclude { }"), "both include and exclude"),
        (CONV + layer("ReLU", "propagate_down: false", "conv"), "propagate_down"),
        (CONV + layer("Bias", name="conv"), "2 layers with weights are named 'conv'"),
        (layer("Accuracy", "", "data data", "a") + layer("ReLU", "", "a"), "an accuracy"),
        (layer("ReLU") + "layers { }", "use one form"),
        (only("Convolution", "convolution", "num_output: 2"), "needs kernel_size"),
        (only("Convolution", "convolution", "num_output: 3 kernel_size: 1 group: 2"), "groups 2"),
        (only("Convolution", "convolution", "num_output: 1 kernel_size: 9"), "too small"),
        (only("Pooling", "pooling", "pool: STOCHASTIC kernel_size: 2"), "STOCHASTIC"),
        (only("Pooling", "pooling", "kernel_size: 1 stride: 2"), "last window would be empty"),
        (only("Slice", "slice", "axis: 2 slice_point: [5, 3]", tops="a b c"), "must rise"),
        (only("Softmax", "softmax", "axis: 7"), "7"),
        (only("Bias", "bias", 'filler { type: "gausian" }'), "did you mean 'gaussian'"),
        (only("Power", "power", "scale: 1e99"), "finite"),
    ],
)
def test_a_faulty_definition(tmp_path, text, message):
    with pytest.raises(ValueError, match=f"net.prototxt.*{message}"):
        caffe.load(prototxt(tmp_path, IMAGE, text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            inputs(data=(1, 10**6)) + only("InnerProduct", "inner_product", "num_output: 1000000"),
            "weights",
        ),
        (inputs(data=(1, 2**28)) + layer("BatchNorm"), "elementwise weights"),
        (
            inputs(data=(1, 2**14))
            + "".join(
                only("InnerProduct", "inner_product", "num_output: 16384", tops=f"y{n}")
                for n in range(9)
            ),
            "weights",
        ),
        (inputs(data=(1, 3, 10**6, 10**6)) + layer("ReLU"), "elements"),
        (IMAGE + only("Tile", "tile", "tiles: 2000000000"), "elements"),
        (IMAGE + only("LRN", "lrn", "local_size: 999999999"), "at most 255"),
        (inputs(data=(1,) * 33) + layer("ReLU"), "32 axes"),
        (IMAGE + layer("Concat", 'bottom: "data" ' * 1025), "may have 1024 bottoms"),
        ("layer { }" * 10_001, "10,001 layers"),
        ("#" * 2**22 + "\n", "bytes"),
    ],
    ids=lambda value: value[:20],
)
def test_a_small_file_cannot_ask_for_much(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        caffe.load(prototxt(tmp_path, text))


def test_weights_are_counted_before_any_is_made(tmp_path):
    huge = only("InnerProduct", "inner_product", "num_output: 1000000")
    path = prototxt(tmp_path, inputs(data=(1, 10**6)), huge)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="1,000,001,000,000 weights"):
            caffe.load(path)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"conv": [normal(2, 2, 9), normal(2)]}, r"shape \(2, 2, 9\), but the layer needs"),
        ({"conv": FILTERS["conv"][:1]}, "1 blobs are saved, but the layer has 2"),
        ({"other": [normal(1)]}, "none of the layers"),
    ],
)
def test_weights_that_do_not_fit(tmp_path, weights, message):
    with pytest.raises(ValueError, match=f"net.caffemodel.*{message}"):
        caffe.load(prototxt(tmp_path, IMAGE, CONV), caffemodel(tmp_path, weights))


def test_damaged_caffemodels(tmp_path):
    definition, path = prototxt(tmp_path, IMAGE, CONV), caffemodel(tmp_path, FILTERS, IMAGE + CONV)
    whole = path.read_bytes()
    claiming, unknown = (SCHEMA.from_bytes("Net", whole, path) for _ in range(2))
    claiming.layer[0].blobs[0].shape.dim[0] = 2**50
    unknown.layer[0].convolution_param.MergeFromString(b"\xf8\x01\x01")
    for content, files, message in [
        (whole[:-5], [definition, path], "truncated or corrupt"),
        (claiming.SerializeToString(), [definition, path], "claims the shape"),
        (unknown.SerializeToString(), [path], "field number 31 of convolution_param"),
        (b"\x12\x00" * 20_000, [path], "20,000 layers"),
        (b"\x12\x02\x0a\x00", [path], "V0"),
        (b"\x12\x03\xf8\x07\x01", [path], "field number 127 of LegacyLayer"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=f"net.caffemodel.*{message}"):
            caffe.load(*files)


def test_text_as_editors_save_it(tmp_path):
    weights, x = caffemodel(tmp_path, FILTERS), normal(1, 2, 8, 8)
    path = prototxt(tmp_path, text := f"# café\n{IMAGE}{CONV}")
    expected = run(caffe.load(path, weights), x)
    for encoding, newline in [("utf-8-sig", "\r\n"), ("cp1252", "\r")]:
        path.write_text(text, encoding, newline=newline)
        assert_same(run(caffe.load(path, weights), x), expected)
    path.write_text(text, "utf-16")
    with pytest.raises(ValueError, match="not UTF-8 text"):
        caffe.load(path)


VARIED = "".join(
    [
        IMAGE,
        layer("Data", "transform_param { crop_size: 8 force_gray: true }", "", "grey label"),
        CONV,
        only("BatchNorm", "batch_norm", "eps: 1", bottoms="conv", tops="conv", name="norm"),
        only("Scale", "scale", "axis: 1 num_axes: 1 bias_term: true", bottoms="conv", tops="a"),
        only("Pooling", "pooling", "kernel_size: 3 stride: 2 pad: 1", bottoms="a", tops="b"),
        only("Crop", "crop", "axis: 2 offset: 1", bottoms="grey b", tops="c"),
        only("Concat", "concat", "axis: 1", bottoms="b c", tops="d"),
        only("Slice", "slice", "axis: 1 slice_point: 1", bottoms="d", tops="e f"),
        only("Reshape", "reshape", "shape { dim: 0 dim: -1 } axis: 0", bottoms="e", tops="g"),
        only("ArgMax", "argmax", "top_k: 2", bottoms="f", tops="h"),
        only("InnerProduct", "inner_product", "num_output: 2 axis: 1", bottoms="g", tops="i"),
        layer("SoftmaxWithLoss", "loss_weight: 2", "i label", "loss"),
    ]
)


def loads_or_is_refused(path, read=caffe.read_model):
    try:
        read(path)
    except ValueError as error:
        message = str(error)
    else:
        return True
    assert path.name in message
    assert message.isprintable()
    return False


def mutated(text, rng):
    """With one word in the place of another of its kind, or missing."""
    words = re.findall(r'"[^"]*"|\S+', text)
    place = rng.randrange(len(words))
    if re.fullmatch(r"-?[\d.]+", words[place]):
        choices = ["0", "1", "2", "3", "-1", "-2", "-5", "9", "2147483647", "0.5"]
    else:
        choices = [
            x for x in words if (x[0] == '"', x[-1]) == (words[place][0] == '"', words[place][-1])
        ]
    words[place] = rng.choice([*choices, ""])
    return " ".join(words)


def test_fuzzed_definitions_and_solvers(tmp_path):
    rng = random.Random(0)
    solver = 'base_lr: 1 max_iter: 9 lr_policy: "step" gamma: 0.5 stepsize: 2 type: "Adam" power: 1'
    for text, read in [(VARIED, caffe.load), (solver, caffe.read_solver)]:
        assert loads_or_is_refused(prototxt(tmp_path, text), read)
        for _ in range(examples(80)):
            loads_or_is_refused(prototxt(tmp_path, mutated(text, rng)), read)


def test_fuzzed_caffemodels(tmp_path):
    rng, path = random.Random(0), caffemodel(tmp_path, FILTERS, VARIED)
    whole = path.read_bytes()
    assert loads_or_is_refused(path)
    for _ in range(examples(80)):
        damaged = bytearray(whole[: rng.choice([None] * 9 + [rng.randrange(1, len(whole))])])
        for _ in range(rng.randint(1, 2)):
            damaged[rng.randrange(len(damaged))] = rng.choice([0, 1, 2, 127, rng.randrange(256)])
        path.write_bytes(damaged)
        loads_or_is_refused(path)


def test_many_layers_of_many_tops_are_refused_before_they_are_built(tmp_path):
    splits = [layer("Split", tops=" ".join(f"t{n}_{i}" for i in range(1000))) for n in range(40)]
    with pytest.raises(ValueError, match="40,040 bottoms and tops; the limit is 40,000"):
        caffe.load(prototxt(tmp_path, inputs(data=(1, 2)), *splits))
