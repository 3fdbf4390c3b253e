"""Each kind of model's export gives Sampan's answers through examples/run_exported.py alone."""

import gzip
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from exported import Function
from PIL import Image
from tiny_models import make

import sampan as sp
from sampan import nn, tasks
from sampan.data import dense_vector, integer_value, integer_value_sub_sequence, sparse_vector
from sampan.tasks import classify_text, custom
from sampan.tasks.network import NetworkModel
from sampan.tasks.registry import TASKS

pytest.importorskip("onnx", reason="install the onnx extra")
pytest.importorskip("onnxruntime", reason="install the peers extra")
pytestmark = pytest.mark.on_numpy

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests/stored/v1"
RECORDS = json.loads((STORED / "answers.json").read_text("utf-8"))
TEXTS = ["The \uff26OOD was very good, in 2024!", "(Lantau) was unheard-of-everywhere: 很差 I", "a"]
REPEATS = r"alexnet|convnet|resnet|\.onnx$"  # read and answered as another case is
PROGRAM = """
import json, sys
sys.modules["sampan"] = None
from run_exported import Model
answers = {}
for name, (examples, options) in json.load(sys.stdin).items():
    model = Model(name + ".onnx")
    answers[name] = [model.answer(x, **options) for x in examples]
print(json.dumps(answers))
"""


def stored(name):
    """A trained model, with the examples that were recorded for it and some harder ones."""
    path, examples = Path("models", name), RECORDS[name]["examples"]
    if not path.exists():
        path.write_bytes(gzip.decompress(Path(f"{path}.gz").read_bytes()))
    model = tasks.load(path, "cpu")
    if model.task == "custom":
        examples = [{"words": words} for words in examples]
    elif isinstance(examples[0], str):
        examples = [*examples, *(["photo.png"] if examples[0].endswith(".png") else TEXTS)]
    return model, examples, {}


def unsure_translator():
    model = make("translate")
    with sp.no_grad():
        model.network.out.bias[0] = 2  # so that it copies words
    return model, TEXTS, {}


def custom_of_nested_inputs():
    types = {"text": integer_value_sub_sequence(9), "tags": sparse_vector(7)}
    types |= {"x": dense_vector(2), "label": integer_value(3)}
    words, tags, out = nn.Embedding(9, 2), nn.Embedding(7, 2), nn.Linear(2, 3)

    def forward(text, lengths, inner_lengths, indices, weights, x):
        is_real = sp.arange(text.shape[2]) < inner_lengths[..., None]
        text = (words(text) * is_real[..., None]).sum((1, 2)) / lengths[:, None]
        return out(text + (tags(indices) * weights[..., None]).sum(1) + x)

    model = custom.CustomModel(custom.Settings(), types)
    model.network = Function(forward, words=words, tags=tags, out=out)
    return model, [{"text": [[1, 2, 3], [4]], "tags": [(5, 0.5), (1, 2.0)], "x": [1, -2]}], {}


def inner_value_of_an_image_less_its_mean():
    module = nn.Sequential(nn.Flatten(), nn.Linear(48, 3), nn.Tanh(), nn.Linear(3, 2))
    whole = NetworkModel.from_module(module, sp.zeros(2, 3, 4, 4))
    (inner,) = (x.outputs[0] for x in whole.body.graph.operations if x.type == "Tanh")
    np.save("mean.npy", np.random.default_rng(0).uniform(0, 255, (3, 6, 6)))
    settings = {"output": inner, "resize": 6, "colour": "bgr", "mean_image": "mean.npy"}
    return NetworkModel.from_module(module, sp.zeros(2, 3, 4, 4), **settings), ["photo.png"], {}


CASES = {
    **{name: lambda name=name: stored(name) for name in RECORDS if not re.search(REPEATS, name)},
    "tag plain text": lambda: (make("tag"), ["(the) boat-left, at... McLantau's 3.14", *TEXTS], {}),
    "bow of pairs": lambda: (
        classify_text.train(
            "data/pairs.csv", "pairs", text="source,target", label="label", steps=5
        )[0],
        [TEXTS[:2], ["the food was good", "the food was bad"]],
        {},
    ),
    "translate copying": unsure_translator,
    "recommend lists": lambda: (
        stored("recommend.factorization.safetensors")[0],
        [{"user": 1}, {"user": "new"}],
        {"top_k": 3},
    ),
    "images centred": lambda: (centred_classifier(), ["photo.png"], {}),
    "custom nested": custom_of_nested_inputs,
    "network arrays": lambda: (make("network", shape=[2]), [{"x": [1.0, -2.0]}], {}),
    "network inner": inner_value_of_an_image_less_its_mean,
}


def centred_classifier():
    small = make("classify-images")
    settings = type(small.settings)(size=8, crop="centre")
    return type(small)(settings, "mlp", small.network, small.classes)


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    """By case: those of the exported file, from one process without Sampan; and Sampan's."""
    folder = shutil.copytree(STORED, tmp_path_factory.mktemp("exports") / "v1")
    shutil.copy(ROOT / "examples/run_exported.py", folder)
    jobs, expected = {}, {}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        pixels = np.random.default_rng(0).integers(256, size=(23, 37, 3), dtype=np.uint8)
        Image.fromarray(pixels).save("photo.png")
        for name, case in CASES.items():
            try:
                model, examples, options = case()
            except ImportError:
                continue
            model.export(f"{name}.onnx")
            jobs[name], expected[name] = (examples, options), model.predict(examples, **options)
    command = [sys.executable, "-c", PROGRAM]
    printed = subprocess.check_output(command, input=json.dumps(jobs), text=True, cwd=folder)
    return {name: (found, expected[name]) for name, found in json.loads(printed).items()}


def assert_agree(found, expected):
    """Of two dicts, on the keys that both have."""
    if isinstance(found, dict):
        assert found.keys() & expected.keys()
        for key in found.keys() & expected.keys():
            assert_agree(found[key], expected[key])
    elif isinstance(found, list):
        for pair in zip(found, expected, strict=True):
            assert_agree(*pair)
    elif isinstance(found, float):
        assert found == pytest.approx(expected, rel=1e-4, abs=1e-5)
    else:
        assert found == expected


@pytest.mark.parametrize("name", CASES)
def test_the_file_and_the_recipe_give_the_models_answers(name, answers):
    if name not in answers:
        pytest.skip("install the hub extra")
    found, expected = answers[name]
    assert all(x.keys() <= y.keys() for x, y in zip(found, expected, strict=True))
    assert_agree(found, expected)


def test_every_task_has_a_case(answers):
    assert [task for task in TASKS if not any(name.startswith(task) for name in answers)] == []
