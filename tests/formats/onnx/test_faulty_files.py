"""A faulty file or description gives a ValueError that says why, and nothing else."""

import copy
import random
import re

import numpy as np
import pytest
from helpers import assert_same, examples
from onnx_suite import floats, imported, model_of

import sampan as sp
from sampan.formats.onnx import OnnxNet, UnsupportedError, limits, load

onnx = pytest.importorskip("onnx", reason="it writes the models; install the onnx extra")

SCALE = "(float[3] x) => (float[3] y) { y = Mul(x, w) }"


@pytest.fixture
def path(tmp_path):
    (tmp_path / "folder").mkdir()
    return tmp_path / "folder" / "model.onnx"


def _loaded(model, path):
    path.write_bytes(model.SerializeToString())
    return load(path)


@pytest.mark.parametrize(
    "kind", ["float32", "float64", "float16", "bfloat16", "int32", "int64", "uint8", "bool"]
)
@pytest.mark.parametrize("raw", [True, False])
def test_every_way_to_store_elements(path, kind, raw):
    array = np.array([-2, 0, 100]).astype(getattr(sp, kind).numpy)
    number = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    model = model_of("() => (float[3] y) { y = Identity(w) }")
    elements = array.tobytes() if raw else array
    model.graph.initializer.append(onnx.helper.make_tensor("w", number, [3], elements, raw))
    assert_same(_loaded(model, path)(), array)


@pytest.mark.parametrize(
    ("text", "opset", "message"),
    [
        ("(float[2, 2] x) => (float y) { y = Det(x) }", 18, "the operator 'Det'"),
        ("(float[2] x) => (float[2] y) { y = com.example.Relu(x) }", 18, "'com.example.Relu'"),
        ("(float[2] x) => (float[2] y) { y = Relu<slope = 1>(x) }", 18, "the attribute 'slope'"),
        ("(float[2] x) => (float[2] y) { y = Relu(x) }", 99, "opset 99"),
        ("(int8[2] x) => (int8[2] y) { y = Relu(x) }", 18, "'x': the element type int8"),
        ("(float[n] x) => (float[] y) { u = Cast<to = 4>(x) y = Cast<to = 1>(u) }", 18, "uint16"),
        ("(seq(float) x) => (seq(float) y) { y = Identity(x) }", 18, "the type sequence"),
        ('(float[2] x) => (float[] y) { y = Pad<mode = "odd", pads = [1, 1]>(x) }', 9, "'odd'"),
    ],
)
def test_what_is_lacking_is_refused_by_name(path, text, opset, message):
    with pytest.raises(UnsupportedError, match=f"model.onnx: .*{message}"):
        _loaded(model_of(text, opset), path)


@pytest.mark.parametrize(
    ("operations", "message"),
    [
        ("y = Neg(z)", "'z' is read, but nothing before defines it"),
        ("a = Neg(y) y = Neg(a)", "'y' is read, but nothing before defines it"),
        ("y = Neg(x) y = Abs(x)", "defined twice"),
        ("y = Neg(x, x)", "1 inputs at most"),
        ("y = Concat(x, x)", "lacks its axis"),
        ('y = Concat<axis = "last">(x, x)', "axis has the wrong type"),
        ("y = Reshape(x, two)", r"Reshape 'y': .*\(3,\) does not fit \(2,\)"),
        ("y = ConstantOfShape(huge)", "beyond the limit"),
        ("c = Unsqueeze(x, last) y = Expand(x, huge)", "beyond the limit"),
        ("y = Tile(x, many)", "beyond the limit"),
        ("s = Range(last, long, two) y = Reshape(x, s)", "beyond the limit of 4,096"),
        ("y = Range(last, many, two)", "beyond the limit"),
        ("p = Concat<axis = 0>(many, many) y = Pad(x, p)", "beyond the limit"),
        ("a = ConstantOfShape(long) b = Unsqueeze(a, last) y = Add(a, b)", "beyond the limit"),
        (
            " ".join(f"c{n} = ConstantOfShape(long) d{n} = Neg(c{n})" for n in range(20))
            + f" y = Sum({', '.join(f'd{n}' for n in range(20))})",
            "the values come to more than the limit",
        ),
    ],
    ids=lambda text: text[:40],
)
def test_a_faulty_or_monstrous_graph_is_refused_as_it_is_loaded(path, operations, message):
    numbers = {
        "two": [2],
        "last": [-1],
        "huge": [10**6, 10**6, 3],
        "many": [10**12],
        "long": [2**30],
    }
    text = f"(float[3] x) => (float[] y) {{ {operations} }}"
    with pytest.raises(ValueError, match=f"model.onnx: .*{message}"):
        _loaded(model_of(text, **{name: np.array(x) for name, x in numbers.items()}), path)


def test_a_tensor_cannot_claim_more_than_it_holds(path):
    model = model_of(SCALE, w=floats(3))
    model.graph.initializer[0].dims[0] = 10**9
    with pytest.raises(ValueError, match=r"tensor 'w'.* needs 4000000000 bytes, but it has 12"):
        _loaded(model, path)


def _external(**entries):
    model = model_of(SCALE, w=floats(3))
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = tensor.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    return model


def test_weights_may_lie_in_a_file_beside_the_model(path):
    weights = floats(3)
    onnx.save(
        model_of(SCALE, first=floats(5), w=weights),
        path,
        save_as_external_data=True,
        size_threshold=0,
    )
    assert weights.tobytes() not in path.read_bytes()
    assert_same(load(path)(sp.ones(3)), weights)


def test_external_data_stays_inside_the_folder_and_inside_its_file(path):
    outside = path.parent.parent / "outside.bin"
    for file in (outside, path.with_name("inside.bin")):
        file.write_bytes(bytes(12))
    path.with_name("link.bin").symlink_to(outside)
    path.with_name("up").symlink_to(outside.parent)
    for entries, message in [
        *(
            ({"location": x}, "outside")
            for x in (outside, "../outside.bin", "link.bin", "up/outside.bin")
        ),
        ({"location": "absent.bin"}, "not a file"),
        ({}, "not a file"),
        ({"location": "inside.bin", "offset": 4}, "too short"),
        ({"location": "inside.bin", "offset": -4}, "whole numbers"),
        ({"location": "inside.bin", "length": 8}, "needs 12 bytes"),
    ]:
        with pytest.raises(ValueError, match=f"tensor 'w': .*{message}"):
            _loaded(_external(**entries), path)
    model = _external(location="inside.bin")
    model.graph.initializer.append(model.graph.initializer[0])
    model.graph.initializer[1].name = "again"
    with pytest.raises(ValueError, match="too short"):
        _loaded(model, path)


def test_nesting_and_inlining_are_limited(path, monkeypatch):
    header = '<domain: "own", opset_import: ["": 18, "own": 1]>'
    text = "(float[2] x) => (float[2] y) { y = own.F0(x) }"
    with pytest.raises(ValueError, match="nested more than 16 deep"):
        _loaded(model_of(text, 18, f"{header} F0 (a) => (b) {{ b = own.F0(a) }}"), path)
    doubling = "{} F{} (a) => (b) {{ t = own.F{inner}(a) b = own.F{inner}(t) }}"
    functions = " ".join(doubling.format(header, n, inner=n + 1) for n in range(12))
    monkeypatch.setattr(limits, "MAX_OPERATIONS", 1000)
    with pytest.raises(ValueError, match="more than 1,000 operations"):
        _loaded(model_of(text, 18, f"{functions} {header} F12 (a) => (b) {{ b = Neg(a) }}"), path)


def test_a_function_cannot_copy_a_tensor_without_end(path):
    copies = " ".join(f"c{n} = Constant<value: tensor = @big>()" for n in range(100))
    function = (
        f'<domain: "own", opset_import: ["": 18]> F <big> (a) => (b) {{ {copies} b = Neg(a) }}'
    )
    model = model_of("(float[2] x) => (float[2] y) { y = own.F(x) }", 18, function)
    big = onnx.numpy_helper.from_array(np.zeros(2**20, np.uint8))
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("big", big))
    with pytest.raises(ValueError, match="functions come to more than"):
        _loaded(model, path)


def test_an_endless_loop_is_stopped():
    net = imported(
        model_of("""(bool go, float x) => (float y) { y = Loop("", go, x) <
            body = step (int64 n, bool c, float s) => (bool c, float s) {}> }""")
    )
    with pytest.raises(ValueError, match=f"more than {limits.MAX_ITERATIONS:,} iterations"):
        net(sp.tensor(True), sp.tensor(1.0))


VARIED = """(float[n, 2, 4, 4] x) => (float[] y, float[] h)
    <int64[1] first = {0}, int64[2] rest = {4, -1}, int64[2] pads = {1, 0}, float half = {0.5}> {
    a = Conv<pads = [1, 1, 1, 1], strides = [1, 1]>(x, w)
    b = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(a)
    s = Shape<end = 1>(b) t = Concat<axis = 0>(s, rest) c = Reshape(b, t)
    d = Transpose<perm = [1, 0, 2]>(c) e = Pad<mode = "reflect">(d, pads, "", first)
    unused, h = GRU<hidden_size = 1, activations = ["Sigmoid", "Tanh"]>(e, u, r)
    f = Gather<axis = 1>(e, first) g = own.Leak<slope = 0.1>(f)
    y = Scan<num_scan_inputs = 1, scan_input_directions = [1],
        body = cell (float[] p) => (float[] q) {
        m = Mul(p, half) q = Softmax<axis = -1>(m) }>(g)
}"""
LEAK = """<domain: "own", opset_import: ["": 18]>
    Leak <slope> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }"""
ODD = [
    None,
    True,
    -1,
    0,
    1,
    3,
    2**31,
    -(2**63),
    10**30,
    0.5,
    "",
    "x",
    "first",
    "\x1b[2J",
    "Loop",
    "int64",
]
ODD += [[], [0], [-1, 2**40], ["a"], [[1]], {}, {"float": "nan"}, {"float": []}, {"graph": 1}]


def _varied():
    return model_of(VARIED, 18, LEAK, w=floats(2, 2, 3, 3), u=floats(1, 3, 2), r=floats(1, 3, 1))


def _refuses(make):
    """Whether loading or running is refused. Any other exception fails the test."""
    try:
        net = make()
        ports = [(port.name, port.dtype, port.shape) for port in net.inputs]
        if ports == [("x", np.float32, ("n", 2, 4, 4))]:
            net(sp.ones(3, 2, 4, 4))
    except ValueError as error:
        message = str(error)
    else:
        return False
    assert message.isprintable()
    return True


def test_fuzzed_files(path):
    rng, original = random.Random(0), _varied().SerializeToString()
    assert not _refuses(lambda: imported(_varied()))
    outcomes = set()
    for _ in range(examples(400)):
        data = bytearray(original)
        for _ in range(rng.choice([1, 1, 3])):
            place = rng.randrange(len(data))
            data[place] = rng.choice([0, 1, 2, 127, 255, data[place] ^ 1, rng.randrange(256)])
        path.write_bytes(data)
        outcomes.add(_refuses(lambda: load(path)))
    assert outcomes == {True, False}
    for length in range(0, len(original), 7):
        path.write_bytes(original[:length])
        assert _refuses(lambda: load(path))


def _places(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from _places(tree[key])


def test_fuzzed_descriptions():
    rng, original = random.Random(0), imported(_varied()).to_config()
    outcomes = set()
    for _ in range(examples(400)):
        config = copy.deepcopy(original)
        places = list(_places(config))
        (parent, key), (other, other_key) = rng.sample(places, 2)
        if rng.random() < 0.15:
            del parent[key]
        else:
            parent[key] = copy.deepcopy(rng.choice([*ODD, *[other[other_key]] * 5]))
        outcomes.add(_refuses(lambda config=config: OnnxNet.from_config(config)))
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"opset": True}, "graph.opset must be a whole number, not True"),
        ({"extra": 1}, "graph.extra is unknown"),
        ({"operations": [{}]}, "graph.operations[0].type is missing"),
        ({"tensors": {"w": {"dtype": "f", "shape": []}}}, "graph.tensors.w.dtype must be one of"),
        (
            {"inputs": [{"name": "x", "dtype": None, "shape": [1, -2]}]},
            "graph.inputs[0].shape[1] must be a size, a name or null, not -2",
        ),
    ],
)
def test_a_faulty_description_is_told_where_and_why(change, message):
    config = imported(model_of(SCALE, w=floats(3))).to_config()
    with pytest.raises(ValueError, match=re.escape(f"OnnxNet: {message}")):
        OnnxNet.from_config(config | change)


def test_a_description_cannot_ask_for_terabytes():
    config = imported(model_of(SCALE, w=floats(3))).to_config()
    config["tensors"] |= {f"w{n}": {"dtype": "float64", "shape": [2**31]} for n in range(100)}
    with pytest.raises(ValueError, match="more than the limit"):
        OnnxNet.from_config(config)
