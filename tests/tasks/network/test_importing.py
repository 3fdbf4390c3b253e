"""Importing other frameworks' files, training them further, and exporting them."""

import dataclasses
import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from caffe_files import caffemodel
from exported import Function
from helpers import assert_close, real_data
from PIL import Image
from tiny_models import make

import sampan as sp
from sampan import nn, tasks, zoo
from sampan.cli import main
from sampan.formats import caffe, onnx
from sampan.formats.onnx.graph import Operation, OperatorGraph
from sampan.nn import functional as F
from sampan.nn.net.interface import Port
from sampan.tasks import network
from sampan.tasks.network import NetworkModel

pytest.importorskip("onnx", reason="install the onnx extra")
pytestmark = pytest.mark.on_numpy

COLOURS = {"blue": (0, 0, 200), "green": (0, 200, 0), "red": (200, 0, 0)}
SCORES = """layer { name: "%s" type: "InnerProduct" bottom: "data" top: "%s" %s
  inner_product_param { num_output: 2 weight_filler { type: "gaussian" std: 0.1 } } }
"""
FILES = {
    "deploy.prototxt": 'input: "data" input_shape { dim: [1, 3, 2, 2] }\n'
    + SCORES % ("fc", "fc", "")
    + 'layer { name: "prob" type: "Softmax" bottom: "fc" top: "prob" }',
    "train.prototxt": """layer { name: "data" type: "Data" top: "data" top: "label"
  data_param { batch_size: 4 } transform_param { scale: 0.01 mean_value: [10, 20, 30] } }
"""
    + SCORES % ("side", "side", "")
    + SCORES % ("fc", "fc", "param { lr_mult: 2 decay_mult: 3 } param { lr_mult: 0 }")
    + """layer { name: "a" type: "SoftmaxWithLoss" bottom: ["side", "label"] loss_weight: 0.3 }
layer { name: "b" type: "SoftmaxWithLoss" bottom: ["fc", "label"] }""",
    "solver.prototxt": """net: "examples/train.prototxt" base_lr: 0.1 lr_policy: "step" gamma: 0.5
stepsize: 1 max_iter: 2 weight_decay: 0.1""",
    "net.toml": """inputs = [{ name = "x", shape = ["batch", 3] }]
layers = [{ name = "fc", type = "Linear", out_features = 2 }]""",
}
SHAPE = "--set size=2 --set colour=bgr"


@pytest.fixture
def sampan(tmp_path, monkeypatch, capsys):
    """Runs a command that must end with `status`, and returns its output and its errors."""
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).write_text(text)
    np.savez("weights.npz", **{"fc.weight": np.eye(2, 3, dtype="f"), "fc.bias": np.ones(2, "f")})
    for name, colour in COLOURS.items():
        Path("photos", name).mkdir(parents=True)
        for number in range(4):
            shade = tuple(x and x + 10 * number for x in colour)
            Image.new("RGB", (5, 4), shade).save(f"photos/{name}/{number}.png")

    def run(command, status=0):
        found, (out, err) = main(shlex.split(command)), capsys.readouterr()
        assert found == status, err
        return out, err

    return run


def small_network(*last):
    return nn.Sequential(nn.Flatten(), nn.Linear(12, 8), nn.Tanh(), nn.Linear(8, 5), *last)


def test_an_onnx_file_predicts_with_or_without_importing_and_exports(sampan):
    runtime = pytest.importorskip("onnxruntime")
    module, x = small_network(), sp.randn(3, 3, 2, 2)
    onnx.export(module, x, "net.onnx", ["x"], ["y"], {"x": {0: "batch"}})
    assert "input 'x' float32 (batch, 3, 2, 2)" in sampan("import net.onnx --out a/model")[1]
    direct = sampan("predict net.onnx photos --set scale=1/255")[0]
    assert direct == sampan("predict a/model photos --set scale=1/255")[0] != ""
    sampan("export a/model again.onnx")
    (found,) = runtime.InferenceSession("again.onnx").run(None, {"x": x.numpy()})
    assert_close(found, module(x))


def test_images_are_refused_until_something_says_how_they_are_scaled(sampan):
    module, x = small_network(), sp.randn(3, 3, 2, 2)
    onnx.export(module, x, "net.onnx")
    np.save("x.npy", x.numpy())
    assert "images are refused for now" in sampan("import net.onnx --out a")[1]
    sampan("export a again.onnx")
    for model in "net.onnx", "a", "again.onnx":
        assert "set scale" in sampan(f"predict {model} photos", 1)[1]
        sampan(f"predict {model} x.npy")
    assert "set scale" in sampan("evaluate a photos --set top_k=2", 1)[1]
    sampan("import net.onnx --out b --set mean=0.5")
    (answer,) = tasks.load("b").predict(["photos/red/0.png"])
    pixels = sp.tensor([200 / 255 - 0.5, -0.5, -0.5])[None, :, None, None].expand(1, 3, 2, 2)
    assert_close(sp.tensor(answer["outputs"]["output"]), module(pixels)[0])
    network.train("photos", "run", model="a", steps=2)
    assert tasks.load("run").settings.scale == 1 / 255
    sampan("predict run photos")


@pytest.mark.filterwarnings("default::UserWarning")
def test_images_are_refused_while_their_mean_image_is_missing(sampan):
    text = FILES["train.prototxt"].replace("mean_value: [10, 20, 30]", 'mean_file: "absent"')
    Path("train.prototxt").write_text(text)
    sampan("import deploy.prototxt train.prototxt --out a")
    assert "set mean_image" in sampan("predict a photos --set scale=1", 1)[1]


def test_a_run_on_an_onnx_file_resumes_with_the_graph_that_it_began_with(sampan, monkeypatch):
    """As when a later release finds other parameters in the file."""
    onnx.export(nn.Linear(3, 2), sp.zeros(4, 3), "net.onnx")
    np.savez("data.npz", x=np.linspace(0, 1, 120).reshape(40, 3), y=np.eye(40, 2))
    with monkeypatch.context() as patch:
        patch.setattr(OperatorGraph, "learn_only", lambda graph, _: graph.frozen.add("bias"))
        _, scores = network.train("data.npz", "run", model="net.onnx", steps=3)
    model, again = network.train("data.npz", "run", model="net.onnx", steps=3, resume=True)
    assert (again, list(dict(model.body.named_parameters()))) == (scores, ["weight"])


@pytest.mark.filterwarnings("default::UserWarning")
def test_caffes_files_say_how_to_read_images_in_any_order(sampan):
    runtime = pytest.importorskip("onnxruntime")
    err = sampan("import solver.prototxt deploy.prototxt --out a")[1]
    assert "the deployed network lacks what 'a' would read" in err
    sampan("import deploy.prototxt train.prototxt solver.prototxt --out b")
    assert Path("a/model.safetensors").read_bytes() == Path("b/model.safetensors").read_bytes()
    out, err = sampan("predict a photos/red/0.png --json")
    assert "its answers are random" in err
    bgr = (np.array([0, 0, 200]) - [10, 20, 30]) * 0.01
    sampan("export a a.onnx")
    data = np.tile(bgr[:, None, None], (1, 1, 2, 2)).astype("f")
    ((expected,),) = runtime.InferenceSession("a.onnx").run(None, {"data": data})
    assert json.loads(out)["outputs"]["prob"] == pytest.approx(expected, rel=1e-5)
    again = json.loads(sampan("predict a.onnx photos/red/0.png --json")[0])
    assert again["outputs"]["prob"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.filterwarnings("default::UserWarning")
def test_layers_without_weights_are_named_at_each_use_until_they_are_trained(sampan):
    weights = caffemodel(Path(), {"side": [np.ones((2, 12), "f"), np.ones(2, "f")]})
    sampan(f"import train.prototxt {weights} {SHAPE} --out a")
    assert "without weights for 'fc', so its" in sampan("predict a photos/red/0.png")[1]
    sampan("train network photos --model a --out b --steps 1")
    assert "random" not in sampan("predict b photos/red/0.png")[1]


def test_an_inner_output_survives_exporting(sampan):
    Path("deep.toml").write_text(FILES["net.toml"][:-1] + ', { name = "last", type = "Tanh" }]')
    np.save("x.npy", np.eye(3, dtype="f"))
    assert "output 'fc'" in sampan("import deep.toml weights.npz --set output=fc --out a")[1]
    sampan("export a a.onnx")
    assert sampan("predict a.onnx x.npy")[0] == sampan("predict a x.npy")[0] != ""


@pytest.mark.parametrize("crop", ["whole", "centre"])
def test_an_exported_classifier_keeps_its_classes_and_its_frame(sampan, crop):
    small = make("classify-images")
    settings = dataclasses.replace(small.settings, crop=crop)
    model = type(small)(settings, "mlp", small.network, small.classes)
    model.export("a.onnx")
    image = Image.effect_mandelbrot((30, 20), (-2, -1, 1, 1), 50)
    (found,), (expected,) = tasks.load("a.onnx").predict([image]), model.predict([image])
    assert found["probabilities"] == pytest.approx(expected["probabilities"], rel=1e-4)


def test_definitions_of_two_networks_are_refused(sampan):
    Path("other.prototxt").write_text(FILES["train.prototxt"].replace("output: 2", "output: 3"))
    assert (
        "defines another network" in sampan("import deploy.prototxt other.prototxt --out a", 1)[1]
    )


def test_a_name_of_weights_must_be_text(sampan):
    err = sampan("import net.toml weights.npz --set names={fc=0} --out a", 1)[1]
    assert "a name in quotes, not 0" in err


def test_a_caffemodel_says_how_its_images_were_scaled():
    files = [
        real_data("caffe/lenet") / x for x in ("lenet.prototxt", "lenet_iter_10000.caffemodel")
    ]
    assert network.import_files(files).settings.scale == 1 / 256


def test_bytes_that_a_network_takes_itself_are_trained_on_as_they_are(sampan):
    pixels = np.random.default_rng(0).integers(256, size=(8, 2, 2, 3), dtype=np.uint8)
    module = Function(lambda x: module.rest(x.float() / 255), rest=small_network())
    model = NetworkModel.from_module(module, sp.tensor(pixels), colour="bgr")
    model.save("own.safetensors")
    np.savez("data.npz", x=pixels, y=np.arange(8) % 5)
    np.savez("new.npz", x=255 - pixels, y=np.arange(8) % 5)
    sampan(
        "train network data.npz --valid new.npz --model own.safetensors --out r --steps 1 --lr 0"
    )
    logged = json.loads(Path("r/metrics.jsonl").read_text().splitlines()[-1])
    assert logged["valid_loss"] == pytest.approx(model.evaluate("new.npz")["loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ({"gamma": 0.5}, {"gamma": "x"}, "lesson.solver.gamma must be a number"),
        ({"stepsize": 1}, {"stepsize": 0}, "must be a solver that Caffe has"),
        ({"inputs": ["fc", "label"]}, {"inputs": [0, "label"]}, "inputs[0] must be text"),
        ({"type": "SoftmaxWithLoss"}, {"type": "Odd"}, "must be a loss that Caffe has"),
        ({"axis": 1}, {"axis": 9}, "the loss 'a' cannot be computed"),
    ],
)
def test_a_damaged_solver_or_loss_is_refused(sampan, old, new, message):
    sampan("import solver.prototxt --set size=2 --set colour=bgr --out a")
    snapshot = sp.Snapshot.load("a/model.safetensors")
    text = json.dumps(snapshot.metadata).replace(json.dumps(old)[1:-1], json.dumps(new)[1:-1])
    sp.Snapshot(snapshot.tensors, json.loads(text)).save("a/model.safetensors")
    assert message in sampan("train network photos --model a --out run", 1)[1]


def test_a_larger_mean_image_gives_the_size_before_the_crop(sampan):
    np.save("mean.npy", np.zeros((3, 4, 4)))
    err = sampan("import mean.npy deploy.prototxt --out a")[1]
    assert "size=2,2 resize=4 crop=whole" in err
    assert "less a mean image" in err
    sampan("export a a.onnx")
    again = network.import_files("a.onnx")
    assert (again.settings.resize, again.network.mean_image.shape) == (4, (3, 4, 4))
    Path("a.onnx").write_bytes(Path("a.onnx").read_bytes().replace(b'"whole"', b'"whale"'))
    assert "a.onnx: the metadata 'sampan' is damaged" in sampan("import a.onnx --out b", 1)[1]


def test_weights_become_a_snapshot_alone_and_a_model_with_a_network(sampan):
    sampan("import weights.npz --out weights.safetensors")
    assert sp.Snapshot.load("weights.safetensors").tensors["fc.bias"].tolist() == [1, 1]
    sampan("import weights.npz net.toml --out model")
    assert tasks.load("model").predict([[1, 2, 3]]) == [{"outputs": {"fc": [2, 3]}}]


def test_weights_go_into_a_network_of_the_zoo(sampan):
    body = zoo.image_network("lenet", 3).eval()
    np.savez("lenet.npz", **{f"module.{k}": x.numpy() for k, x in body.state_dict().items()})
    Path("labels.txt").write_text("a\nb\nc\n")
    settings = "--set labels=labels.txt --set scale=0.5 --set mean=10 --set std=100"
    sampan(f"import lenet.npz --out model --set network=lenet {settings}")
    (answer,) = tasks.load("model").predict([Image.new("L", (30, 30), 120)])
    expected = body(sp.ones(1, 1, 28, 28) * 0.5).softmax(1)[0].tolist()
    assert answer["probabilities"] == pytest.approx(dict(zip("abc", expected, strict=True)), 1e-4)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("import net.toml deploy.prototxt --out a", "do not make one model"),
        ("import deploy.prototxt --out a --set network=lenet", "do not make one model"),
        ("import net.toml ./net.toml --out a", "are both taken for the network description"),
        ("import weights.npz --out a --set size=3", "have no setting size"),
        ("import weights.npz --out a --set network=mlp", "does not fit this ImageNetwork"),
        ("import weights.npz --out a --set network=mlp --set layout=nhwc", "but not layout"),
        ("import net.toml --out a --set lr=1", "lr is a setting of training"),
        ("import net.toml --out a --set color=rgb", "did you mean 'colour'"),
        ("import train.prototxt --out a", "--set size=28 --set colour=grey"),
        ("import absent.onnx --out a", "absent.onnx: No such file"),
        ("predict deploy.prototxt photos", "sampan import deploy.prototxt WEIGHTS.caffemodel"),
        ("train network photos --out a", "name the network to train with --model"),
    ],
)
def test_a_mistake_is_told_in_one_line(sampan, command, message):
    err = sampan(command, status=1)[1]
    assert message in err
    assert err.count("\n") == 1
    assert not Path("a").exists()


def test_no_input_or_run_is_overwritten(sampan):
    sampan("import weights.npz --out own.safetensors")
    sampan("import net.toml --out own.safetensors")  # an earlier import may be
    Path("run").mkdir()
    Path("run/settings.json").touch()
    shutil.copy("own.safetensors", "run/best.safetensors")
    Path("other.safetensors").write_text("precious")
    sampan("export own.safetensors own.onnx")
    for command, message in [
        ("import net.toml own.safetensors --out ./own.safetensors", "is an input"),
        ("import net.toml --out run", "belongs to a run"),
        ("import net.toml --out run/best.safetensors", "belongs to a run"),
        ("import net.toml --out other.safetensors", "Sampan did not write it"),
        ("import net.toml --out model.onnx", "name a .safetensors file or a directory"),
        ("export own.safetensors own.safetensors", "must end in .onnx"),
        ("export own.onnx own.onnx", "is an input"),
    ]:
        assert message in sampan(command, status=2)[1]


def test_training_follows_the_solver_its_multipliers_and_every_loss(sampan):
    sampan(f"import solver.prototxt --out start {SHAPE}")
    x, y = sp.randn(4, 3, 2, 2), sp.tensor([0, 1, 1, 0])
    np.savez("data.npz", data=x.numpy(), labels=y.numpy())
    np.savez("new.npz", data=-x.numpy(), labels=y.numpy())
    body = tasks.load("start", "cpu").body
    for rate in (0.2, 0.1):  # twice the solver's
        body.zero_grad()
        side, scores = body(x, outputs=["side", "fc"])
        (0.3 * F.cross_entropy(side, y) + F.cross_entropy(scores, y)).backward()
        with sp.no_grad():
            for name, (lr_mult, decay_mult) in {"fc.weight": (2, 3), "fc.bias": (0, 0)}.items():
                weight = dict(body.named_parameters())[name]
                weight -= rate * lr_mult * (weight.grad + 0.1 * decay_mult * weight)
            for weight in body["side"].parameters():
                weight -= rate * (weight.grad + 0.1 * weight)
    sampan("train network data.npz --valid new.npz --model start --out run --lr 0.2")
    last = sp.Snapshot.load("run/checkpoints/step-00000002.safetensors").tensors
    assert_close({k: last[f"model/body.{k}"] for k in body.state_dict()}, body.state_dict())
    assert tasks.load("run").settings.output == "fc"


@pytest.mark.parametrize("kind", ["described", "traced"])
def test_training_applies_a_final_softmax_once(sampan, kind):
    layers = [{"name": "fc", "type": "Linear", "out_features": 2}]
    layers += [{"name": "prob", "type": "Softmax", "dim": 1}]
    body = nn.FeedForwardNet([{"name": "x", "shape": ["batch", 3]}], layers)
    x, y = sp.randn(4, 3) * 5, sp.tensor([0, 1, 1, 0])
    if kind == "described":
        NetworkModel(network.Settings(), body).save("start.safetensors")
    else:
        NetworkModel.from_module(body, x, ["x"], classify=True).save("start.safetensors")
    np.savez("data.npz", x=x.numpy(), labels=y.numpy())
    np.savez("new.npz", x=-x.numpy(), labels=y.numpy())
    sampan("train network data.npz --valid new.npz --model start.safetensors --out run --steps 1")
    record = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])
    assert record["loss"] == pytest.approx(F.cross_entropy(body(x, outputs="fc"), y).item(), 1e-5)


@pytest.mark.parametrize("source", ["caffe", "traced", "fixed batch", "Gemm"])
def test_other_classes_get_a_new_head(sampan, source):
    if source == "caffe":
        sampan(f"import solver.prototxt --out start.safetensors {SHAPE}")
    elif source == "Gemm":  # whose weight is square, so that only `transB` tells its axes apart
        operations = [
            Operation("Flatten", ("x",), ("rows",)),
            Operation("Gemm", ("rows", "w", "b"), ("logits",), {"transB": 1}),
            Operation("Softmax", ("logits",), ("y",)),
        ]
        inputs, outputs = [Port("x", np.dtype("f"), ("n", 3, 2, 2))], [Port("y", None, ("n", 12))]
        tensors = {"w": np.eye(12, dtype="f"), "b": np.zeros(12, "f")}
        body = onnx.OnnxNet(OperatorGraph(17, inputs, outputs, operations, tensors))
        NetworkModel(network.Settings(), body).save("start.safetensors")
    else:
        axes = {} if source == "fixed batch" else {"x": {0: "batch"}}
        x = sp.zeros(2 if axes else 1, 3, 2, 2)
        NetworkModel.from_module(small_network(), x, ["x"], None, axes).save("start.safetensors")
    flags = "--set optimizer=adamw --lr 0.1 --steps 12 --batch-size 5 --set flip=true"
    sampan(f"train network photos --model start.safetensors --out run {flags}")
    scores = json.loads(sampan("evaluate run photos --json")[0])
    assert (scores["accuracy"], list(scores["classes"])) == (1, list(COLOURS))
    assert tasks.load("run").predict(["photos/red/0.png"])[0]["label"] == "red"


def test_numbers_are_learnt_and_a_finished_run_resumes(sampan):
    x = np.random.default_rng(0).normal(size=(80, 3))
    np.savez("data.npz", x=x, y=x[:, :2] * 2)
    sampan("import net.toml weights.npz --out start")
    settings = {"model": "start", "optimizer": "sgd", "lr": 0.3, "steps": 20, "momentum": 0.5}
    model, scores = network.train("data.npz", "run", **settings)
    assert scores["rmse"] < 0.05
    assert network.train("data.npz", "run", resume=True, **settings)[1] == scores
    assert model.predict([[1, 2, 3]]) == tasks.load("run").predict([[1, 2, 3]])


@pytest.mark.filterwarnings("ignore:there are no validation scores")
@pytest.mark.parametrize("kind", ["arrays", "pixels"])
def test_random_labels_are_never_validated_on_what_was_learnt(sampan, kind):
    rng = np.random.default_rng(0)
    x = rng.integers(256, size=(160, 3, 4, 4), dtype=np.uint8)
    x, y = x if kind == "pixels" else x.astype("f") / 255, rng.integers(2, size=160)
    np.savez("once.npz", x=x[:100], y=y[:100])
    np.savez("thrice.npz", x=x[:100].repeat(3, 0), y=y[:100].repeat(3))
    np.savez("overlap.npz", x=x[40:], y=y[40:])
    module = nn.Sequential(nn.Flatten(), nn.LayerNorm(48), nn.Linear(48, 64), nn.Tanh())
    NetworkModel.from_module(module.append(nn.Linear(64, 2)), sp.zeros(2, 3, 4, 4)).save("start")
    settings = {"model": "start", "lr": 0.03, "epochs": 1, "batch_size": 300}

    def examples_scored(files, out, valid=None, **others):
        return network.train(files, out, valid, **settings | others)[1].get("examples")

    assert examples_scored("thrice.npz", "a", held_out=0.3) == 90
    assert len(tasks.load("a").learnt.lowest) == 70  # and the other 30 inputs have 90 copies
    assert examples_scored("once.npz", "b", model="a", held_out=0.3, seed=1) == 15
    assert examples_scored("once.npz", "c", "overlap.npz") == 60
    assert examples_scored("once.npz", "d", model="c") is None
    sampan("export c c.onnx")
    with pytest.warns(UserWarning, match="does not say all that it has learnt"):
        examples_scored("once.npz", "e", model="c.onnx")


def test_the_published_lenet_keeps_its_weights_and_its_solver():
    names = ["lenet_iter_10000.caffemodel", "lenet_solver.prototxt", "lenet.prototxt"]
    weights, *_, definition = paths = [real_data("caffe/lenet") / name for name in names]
    model = network.import_files(paths)
    assert (model.settings.scale, model.settings.colour) == (1 / 256, "grey")
    config = model.source.training
    assert (config.batch_size, config.solver.lr_policy) == (64, "inv")
    assert_close(model.body.state_dict(), caffe.load(definition, weights).state_dict())
