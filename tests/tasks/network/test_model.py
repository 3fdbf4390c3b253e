"""Running networks: images and arrays in, answers and scores out."""

import csv
import dataclasses
import io
import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from exported import Function
from helpers import examples
from PIL import Image

import sampan as sp
from sampan import nn, tasks
from sampan.cli import main
from sampan.formats.onnx import OnnxNet
from sampan.formats.onnx.graph import Operation, OperatorGraph
from sampan.nn.net.interface import Port
from sampan.tasks.network import NetworkModel, Settings
from sampan.tasks.settings import TaskSettings

pytestmark = pytest.mark.on_numpy

PIXELS = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
ROWS = np.array([[3, 1, 0], [0, 2, 1], [0, 0, 5], [1, 4, 0]], np.float32)


def model_of(shape, *types, dtype="float32", classes=None, attributes=None, **settings):
    """Of operators without weights, one after another."""
    names = ["x", *(f"y{n}" for n in range(1, len(types))), "y"]
    operations = [
        Operation(kind, (before,), (after,), attributes or {})
        for kind, before, after in zip(types, names, names[1:], strict=False)
    ]
    keeps_shape = set(types) <= {"Identity", "Softmax", "LogSoftmax"}
    ports = [Port("x", np.dtype(dtype), shape)], [Port("y", None, shape if keeps_shape else None)]
    return NetworkModel(
        Settings(**settings), OnnxNet(OperatorGraph(17, *ports, operations)), classes
    )


def adder():
    inputs = [Port(name, np.dtype("int64"), ("batch", "time")) for name in "ab"]
    operations = [Operation("Add", ("a", "b"), ("sum",)), Operation("Sub", ("a", "b"), ("rest",))]
    graph = OperatorGraph(17, inputs, [Port("sum"), Port("rest")], operations)
    return NetworkModel(Settings(), OnnxNet(graph))


def outputs(model, examples, **settings):
    return [answer["outputs"]["y"] for answer in model.predict(examples, **settings)]


@pytest.fixture
def sampan(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return lambda command: (main(shlex.split(command)), *capsys.readouterr())


@pytest.mark.parametrize(
    ("shape", "settings", "expected"),
    [
        (("n", 3, 6, 8), {}, PIXELS.transpose(2, 0, 1) / 255),
        ((1, 6, 8, 3), {"scale": "1/2"}, PIXELS / 2),
        (("n", "h", "w", 3), {"colour": "bgr", "scale": 1}, PIXELS[..., ::-1]),
        (("n", 6, 8, 3), {"mean": "0.1,0.2,0.3", "std": 2}, (PIXELS / 255 - [0.1, 0.2, 0.3]) / 2),
        (("n", 6, 6, 3), {"crop": "centre"}, PIXELS[:, 1:7] / 255),
        (("n", 4, 4, 3), {"resize": 6}, PIXELS[1:5, 2:6] / 255),
        (("n", 144), {"size": "6,8"}, PIXELS.transpose(2, 0, 1).ravel() / 255),
        (("n", 6, 8), {"size": "6,8"}, np.array(Image.fromarray(PIXELS).convert("L")) / 255),
    ],
)
def test_an_image_becomes_the_input_that_the_settings_describe(shape, settings, expected, tmp_path):
    model_of(shape, "Identity", classify=False, **settings).save(tmp_path / "model.safetensors")
    Image.fromarray(PIXELS).save(path := tmp_path / "a.png")
    given = [path, path.read_bytes(), Image.fromarray(PIXELS), PIXELS]
    np.testing.assert_allclose(outputs(tasks.load(tmp_path), given), [expected] * 4, atol=1e-6)


def test_a_resized_crop_is_that_of_the_image_tasks():
    image = Image.fromarray(PIXELS).resize((53, 40))
    expected = np.array(sp.data.CentreCrop(16, 19)(image))
    assert outputs(model_of(("n", 16, 16, 3), "Identity", dtype="uint8", resize=19), [image]) == [
        expected.tolist()
    ]


def test_files_of_labels_and_means_are_stored_and_never_read_again(tmp_path):
    (labels := tmp_path / "labels.txt").write_bytes(b"\xef\xbb\xbfa\r\n b\r\na\r\n\r\n")
    np.save(mean := tmp_path / "mean.npy", np.arange(27).reshape(3, 3, 3))
    model = model_of(("n", 3, 1, 1), "Identity", labels=labels, mean_image=mean, scale=1)
    model.save(path := tmp_path / "model.safetensors")
    snapshot = sp.Snapshot.load(path)
    snapshot.metadata["settings"] |= {"labels": "absent.txt", "mean_image": "absent.npy"}
    snapshot.save(path)
    (answer,) = tasks.load(path).predict([Image.new("RGB", (1, 1), (20, 30, 20))], top_k=3)
    assert answer["outputs"]["y"] == [[[16]], [[17]], [[-2]]]
    assert list(answer["probabilities"]) == ["b", "a (0)", "a (2)"]


@pytest.mark.parametrize("kind", ["Identity", "Softmax", "LogSoftmax"])
def test_a_softmax_is_applied_once(kind):
    answers = model_of(("n", 3), kind, classes=["a", "b", "c"]).predict(ROWS)
    assert [answer["label"] for answer in answers] == ["a", "b", "c", "b"]
    assert answers[0]["probabilities"]["a"] == pytest.approx(0.843795, rel=1e-5)


def test_a_sigmoids_values_are_its_probabilities():
    (answer,) = model_of(("n", 3), "Sigmoid", classes=["a", "b", "c"]).predict(ROWS[:1])
    assert answer["probabilities"] == {"a": 0.952574, "b": 0.731059, "c": 0.5}


@pytest.mark.parametrize(
    ("forward", "has_classes"),
    [
        (lambda x: x.softmax(1), True),
        (lambda x: x.exp() * x.exp().sum(1, keepdim=True), False),
        (lambda x: x.exp() / x.sum(1, keepdim=True), False),
    ],
)
def test_a_traced_softmax_is_known_for_one(forward, has_classes):
    module = nn.Sequential(nn.Linear(3, 4), Function(forward))
    (answer,) = NetworkModel.from_module(module, sp.ones(2, 3)).predict(ROWS[:1])
    assert ("label" in answer) == has_classes


@pytest.mark.parametrize("batch", ["n", None, 1])
def test_any_form_of_examples_gives_the_same_answers(batch):
    model = model_of((batch, 3), "Neg")
    forms = [ROWS, {"x": ROWS}, sp.tensor(ROWS), ROWS.tolist(), [{"x": x[None]} for x in ROWS]]
    assert [outputs(model, form) for form in forms] == [(-ROWS).tolist()] * 5
    assert outputs(model, ROWS[0]) == [[-3, -1, 0]]
    assert model.predict([]) == []


def test_examples_may_differ_in_length():
    answers = adder().predict([{"a": [1], "b": [2]}, {"b": [1, 1], "a": [5, 6]}])
    assert answers[1] == {"outputs": {"sum": [6, 7], "rest": [4, 5]}}


def test_a_fixed_batch_is_one_example_unless_told_otherwise():
    model = model_of((3, 3), "Neg")
    assert outputs(model, ROWS[:3]) == [(-ROWS[:3]).tolist()]
    with pytest.raises(ValueError, match="set batched=true"):
        model.predict(ROWS)
    assert outputs(model, ROWS, batched=True) == (-ROWS).tolist()


def test_shapes_that_depend_on_the_data_keep_each_example_apart():
    rows = np.array([[1, 0], [0, 1]], np.float32)  # whose joint answer would have two rows too
    assert outputs(model_of(("n", 2), "NonZero"), rows) == [[[0], [0]], [[0], [1]]]


def test_rows_that_affect_each_other_run_alone():
    model = model_of(("n", 3), "Softmax", attributes={"axis": 0}, classify=False)
    with pytest.warns(UserWarning, match="set batched=false"):
        assert outputs(model, ROWS) == [[1, 1, 1]] * 4
    (whole,) = outputs(model, ROWS, batched=False)
    np.testing.assert_allclose(whole, np.exp(ROWS) / np.exp(ROWS).sum(0), rtol=1e-5)


def test_rows_that_the_first_batch_happens_not_to_mix_run_alone_too():
    model = NetworkModel.from_module(Function(lambda x: x / x.amax()), sp.zeros(2, 2))
    rows = [[1, 2], [1, 1], [2, 1]]  # the first and the last both hold the maximum
    with pytest.warns(UserWarning, match="each example runs alone"):
        assert [x["outputs"]["output"] for x in model.predict(rows)] == [[0.5, 1], [1, 1], [1, 0.5]]


def test_copies_of_one_example_do_not_show_that_rows_are_independent():
    ports = [Port("x", np.dtype("f"), ("n", 3))], [Port("y")]
    operations = [
        Operation("ReduceMax", ("x",), ("peak",)),
        Operation("Div", ("x", "peak"), ("y",)),
    ]
    model = NetworkModel(Settings(), OnnxNet(OperatorGraph(17, *ports, operations)))
    assert outputs(model, [[1, 1, 1]] * 3) == [[1, 1, 1]] * 3  # as a server warms up
    with pytest.warns(UserWarning, match="set batched=false"):  # the last alone would not tell
        assert outputs(model, [[1, 1, 2], [2, 2, 4]]) == [[0.5, 0.5, 1]] * 2


def test_a_fixed_batch_that_is_too_large_to_fill_is_refused():
    with pytest.raises(ValueError, match="batch of 2,000,000,000 is too large to fill"):
        model_of((2 * 10**9, 3, 6, 8), "Neg").predict([PIXELS])


def test_an_axis_called_batch_that_is_not_first_leaves_the_array_whole():
    assert outputs(model_of(("time", "batch"), "Neg"), ROWS) == [(-ROWS).tolist()]


def test_any_inner_value_can_be_the_output():
    answers = model_of(("n", 3), "Neg", "Softmax").predict(ROWS[:1], output="y1")
    assert answers == [{"outputs": {"y1": [-3, -1, 0]}}]


def test_predict_prints_and_writes_arrays(sampan):
    adder().save("add.safetensors")
    np.savez("in.npz", a=[[1, 2], [3, 4]], b=[[1, 1], [1, 1]])
    lines = "in.npz[0]\tsum\t2 3\trest\t0 1\nin.npz[1]\tsum\t4 5\trest\t2 3\n"
    assert sampan("predict add.safetensors in.npz")[1] == lines
    first = json.loads(sampan("predict add.safetensors in.npz --json")[1].splitlines()[0])
    assert first == {"input": "in.npz[0]", "outputs": {"sum": [2, 3], "rest": [0, 1]}}
    sampan("predict add.safetensors in.npz --out out.npy --set output=rest")
    assert np.load("out.npy").tolist() == [[0, 1], [2, 3]]
    sampan("predict add.safetensors in.npz --out out.csv")
    with open("out.csv", encoding="utf-8-sig") as file:
        header, row, _ = csv.reader(file)
    assert (header[:2], row) == (["input", "sum_0"], ["in.npz[0]", "2", "3", "0", "1"])


def test_predict_takes_images_and_arrays_in_order(sampan):
    model_of(("n", 3, 1, 1), "Identity", classes=["red", "green", "blue"]).save("m.safetensors")
    Path("folder").mkdir()
    Image.new("RGB", (5, 4), (0, 51, 255)).save("folder/a.png")
    np.save("numbers.npy", ROWS[:2, :, None, None])
    np.save("pixels.npy", np.array(Image.new("RGB", (5, 4), (51, 255, 0))))
    out = sampan("predict m.safetensors numbers.npy folder pixels.npy --set top_k=1")[1]
    assert out.splitlines() == [
        "numbers.npy[0]\tred\t0.8438",
        "numbers.npy[1]\tgreen\t0.6652",
        f"{Path('folder/a.png')}\tblue\t0.5503",
        "pixels.npy[0]\tgreen\t0.5503",
    ]


def test_evaluate_scores_classes_and_numbers(tmp_path):
    model = model_of(("n", 3), "Softmax", classes=["a", "b", "c"])
    expected = nn.functional.cross_entropy(sp.tensor(ROWS), sp.tensor([0, 1, 2, 0])).item()
    for labels in ([0, 1, 2, 0], list("abca"), np.eye(3)[[0, 1, 2, 0]]):
        np.savez(path := tmp_path / "data.npz", x=ROWS, labels=labels)
        scores = model.evaluate(path)
        assert (scores["accuracy"], scores["loss"]) == (0.75, pytest.approx(expected, rel=1e-5))
    np.savez(path, x=ROWS, y=2 - ROWS)
    assert model_of(("n", 3), "Neg").evaluate(path) == {"loss": 4, "rmse": 2, "examples": 4}


def test_a_class_cannot_control_the_terminal(sampan):
    model_of(("n", 3), "Softmax", classes=["\x1b[2Ja", "b", "c"]).save("m.safetensors")
    np.savez("in.npz", x=ROWS, y=[0, 1, 2, 0])
    for command in "predict", "evaluate":
        assert "\\x1b[2Ja" in sampan(f"{command} m.safetensors in.npz")[1]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": [[1]]}, "it holds 'a', not 'a', 'b'"),
        ({"a": [[1.5]], "b": [[1]]}, "'a' takes int64, which cannot hold 1.5"),
        ({"a": [["1"]], "b": [[1]]}, "'a' takes numbers"),
        ({"a": [[[1], [2]]] * 2, "b": [[1]]}, "takes 'a' int64 (batch, time), not (2, 2, 1)"),
        ({"a": [[1], [2]], "b": [[1]]}, "the numbers of examples differ"),
        ({"a": np.zeros((10**12, 0)), "b": np.zeros((10**12, 0))}, "an input is empty"),
        ({"a": [[1, 2]], "b": [[1, 2, 3]]}, "in.npz: "),
        ({"a": np.array([None]), "b": [[1]]}, "it holds pickled objects"),
    ],
)
def test_arrays_that_do_not_fit_are_refused_in_one_line(sampan, arrays, message):
    adder().save("add.safetensors")
    np.savez("in.npz", **arrays)
    status, _, err = sampan("predict add.safetensors in.npz")
    assert (status, err.count("\n")) == (1, 1)
    assert message in err


@pytest.mark.parametrize(
    ("shape", "settings", "message"),
    [
        (("n", 3), {"mean": 0.5}, "are for a network with one input of images"),
        (("n", 3, 4, 4), {"size": 5}, "cannot take rgb images of 5 by 5"),
        (("n", 3, "h", "w"), {"colour": "grey"}, "cannot take grey images"),
        (("n", 3, 4, 4), {"size": 2.5}, "size must be a side"),
        (("n", 3, 4, 4), {"resize": 3}, "resize is 3"),
        (("n", 3, 4, 4), {"mean": "0,0"}, "one for each channel"),
        (("n", 3, 4, 4), {"mean": 104}, "subtracted after scaling"),
        (("n", 3, 4, 4), {"std": 0}, "std must not be 0"),
        (("n", 3, 4, 4), {"scale": "1/0"}, "scale must be a number"),
        (("n", 3), {"classes": ["a", "b"]}, "there are 2 labels, but 'y' has 3 scores"),
        (("n", 3), {"output": "yy"}, "no value 'yy'; did you mean 'y'"),
    ],
)
def test_settings_that_do_not_fit_are_refused(shape, settings, message):
    with pytest.raises(ValueError, match=message):
        model_of(shape, "Identity", **settings)


@pytest.mark.parametrize("suffix", [".npy", ".npz"])
@pytest.mark.filterwarnings("ignore")
def test_damaged_arrays_are_answered_or_refused_by_name(suffix, tmp_path):
    model, rng, whole = model_of(("n", 3), "Neg"), np.random.default_rng(0), io.BytesIO()
    (np.save if suffix == ".npy" else np.savez_compressed)(whole, ROWS)
    path, refusals = tmp_path / f"in{suffix}", []
    for case in range(examples(150)):
        content = bytearray(whole.getvalue())
        content[rng.integers(len(content))] = rng.integers(256)
        path.write_bytes(content[: rng.integers(len(content))] if case % 3 == 0 else content)
        try:
            model.predict_files(path)
        except ValueError as error:
            refusals.append(str(error))
    assert refusals
    assert all(str(path) in message for message in refusals)


@pytest.mark.parametrize("key", ["kind", "network", "classes", "mean_image", "lesson"])
@pytest.mark.parametrize("value", [7, "x", [10**6] * 3, {"a": 1}])
def test_a_damaged_model_is_refused(key, value, tmp_path):
    model_of(("n", 3), "Softmax").save(path := tmp_path / "model.safetensors")
    snapshot = sp.Snapshot.load(path)
    snapshot.metadata[key] = value
    snapshot.save(path)
    with pytest.raises(ValueError, match="is a damaged model"):
        tasks.load(path)


def test_a_mask_of_infinities_is_no_damage(tmp_path):
    ports = [Port("x", np.dtype("f"), ("n", 3))], [Port("y")]
    tensors = {"mask": np.array([0, -np.inf, 0], "f")}
    graph = OperatorGraph(17, *ports, [Operation("Add", ("x", "mask"), ("y",))], tensors)
    NetworkModel(Settings(), OnnxNet(graph)).save(tmp_path / "model.safetensors")
    assert outputs(tasks.load(tmp_path), ROWS[:1]) == [[3, -np.inf, 0]]


class Own(nn.Module):
    def __init__(self):
        self.conv = nn.Conv2d(3, 4, 3)
        self.norm = nn.BatchNorm2d(4)

    def forward(self, photo):
        return self.norm(self.conv(photo)).tanh().mean((2, 3)).softmax(1)


def test_a_module_predicts_without_its_source_or_the_onnx_package(tmp_path, monkeypatch):
    monkeypatch.setenv("SAMPAN_CC", "none")
    module = Own()
    module(sp.randn(4, 3, 6, 8) + 1)  # which moves the statistics
    model = NetworkModel.from_module(module, sp.zeros(2, 3, 6, 8), classes=list("abcd"), mean=0.5)
    model.save(tmp_path / "model.safetensors")
    Image.fromarray(PIXELS.repeat(2, 0)).save(tmp_path / "a.png")
    script = (
        "import sys; sys.modules.update(onnx=None, google=None); from sampan.cli import main; "
        "sys.exit(main('predict . a.png --json --device cpu --set interpolation=nearest'.split()))"
    )
    command = [sys.executable, "-c", script]
    answer = json.loads(
        subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout
    )
    expected = module.eval()(sp.tensor(PIXELS).permute(2, 0, 1)[None] / 255 - 0.5)[0].tolist()
    assert answer["probabilities"] == pytest.approx(dict(zip("abcd", expected, strict=True)), 1e-4)


def test_the_page_lists_every_setting():
    page = (Path(__file__).parents[3] / "docs/importing.md").read_text(encoding="utf-8")
    shared = {field.name for field in dataclasses.fields(TaskSettings)}
    own = [field.name for field in dataclasses.fields(Settings) if field.name not in shared]
    assert [name for name in own if f"`{name}`" not in page] == []
