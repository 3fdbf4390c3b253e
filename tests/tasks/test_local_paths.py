"""What leaves this machine holds none of its paths, and works as before while it stays."""

import dataclasses
import gzip
import importlib.util
import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from published_bert import write_tiny

import sampan as sp
from sampan import tasks
from sampan.cli import main
from sampan.tasks import classify_text, local_paths
from sampan.tasks.registry import TASKS, task_named

pytestmark = pytest.mark.on_numpy

STORED = Path(__file__).parents[1] / "stored" / "v1"
SECRET = "secret-client"
PROVIDER = """
from sampan.data import integer_value, integer_value_sequence, provider

def start(settings, dictionary, **others):
    with open(dictionary) as file:
        settings.words = file.read().split()

@provider({"words": integer_value_sequence(5), "label": integer_value(2)}, init_hook=start)
def process(settings, filename):
    with open(filename, encoding="utf-8") as file:
        for line in file:
            yield [int(word in settings.words) for word in line.split()], len(line) % 2
"""
CONFIG = """data = "data/words.txt"
out = "new"
steps = 2
network = "data/own.py:Network"
provider = "reading.py:process"
provider_args = { dictionary = "dict.txt" }
"""
SMALL = {"embedding": 3, "hidden": 2}
TEXT = "train classify-text data/reviews.csv --model average --steps 2 --out new"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    folder = shutil.copytree(STORED, tmp_path / SECRET)
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("data/vectors.txt").write_text("the 1 2 3\nfood 3 2 1\n")
    Path("labels.txt").write_text("dark\nlight\n")
    Path("dict.txt").write_text("the food")
    Path("reading.py").write_text(PROVIDER)
    Path("job.toml").write_text(CONFIG)
    return folder


@pytest.fixture
def sampan(capsys):
    return lambda command: (main(shlex.split(command)), *capsys.readouterr())


def assert_no_path(*paths):
    assert paths
    for path in paths:
        assert SECRET.encode() not in Path(path).read_bytes(), path


def assert_run_has_no_path(run="new"):
    assert_no_path(*Path(run).rglob("*.safetensors"))


def cases(home):
    vectors, size = {"vectors": home / "data/vectors.txt", "hidden": 2}, {"size": 4}
    code = {"network": f"{home}/data/own.py:Network", "provider": f"{home}/reading.py:process"}
    return {
        "language-model": ("text.txt", SMALL | {"batch_size": 2, "window": 8}),
        "classify-text": ("reviews.csv", vectors | {"model": "average"}),
        "classify-images": ("images", size | {"model": "mlp"}),
        "tag": ("chunks.txt", vectors | {"filters": 2, "layers": 1}),
        "translate": ("pairs.csv", {"hidden": 2, "beam": 1, "max_length": 5}),
        "recommend": ("ratings.csv", {"factors": 2}),
        "series": ("series.csv", {"label": "sales", "hidden": 2, "window": 2}),
        "rbm": ("images", size | {"hidden": 2}),
        "custom": ("words.txt", code | {"provider_args": {"dictionary": home / "dict.txt"}}),
        "network": (
            "images",
            {"model": home / "models/network.caffe.safetensors", "labels": home / "labels.txt"},
        ),
    }


@pytest.mark.parametrize("task", TASKS)
def test_no_task_stores_a_path(task, home):
    data, settings = cases(home)[task]
    model, _ = tasks.train(task, home / "data" / data, home / "new", steps=1, **settings)
    assert_run_has_no_path()
    if importlib.util.find_spec("onnx"):
        model.export(home / "new.onnx")
        assert_no_path("new.onnx")
    assert tasks.load(shutil.copy("new/model.safetensors", "alone.safetensors")).task == task


def test_every_setting_of_free_text_is_known_to_be_a_path_or_not():
    no_paths = {"device", "encoding", "split", "layer", "output", "separator", "since"}
    no_paths |= {"text", "label", "user", "item", "group", "loss_args", "optimizer_args"}
    free = {
        field.name
        for kind in (task_named(task).settings_type for task in TASKS)
        for field in dataclasses.fields(kind)
        if field.type.startswith(("str", "Table")) and not kind.choices(field.name)
    }
    assert free - no_paths == set(local_paths.NAMES)


def test_an_encoders_folder_is_dropped_even_if_it_has_a_networks_name(home):
    pytest.importorskip("tokenizers", reason="install the hub extra")
    write_tiny(home / "lstm", _name_or_path=f"/home/{SECRET}/bert")
    train = classify_text.train
    model, _ = train("data/reviews.csv", "new", model=home / "lstm", steps=1)
    assert_run_has_no_path()
    alone = tasks.load(shutil.copy("new/model.safetensors", "alone.safetensors"))
    assert alone.predict(["the food"]) == model.predict(["the food"])


@pytest.mark.parametrize(
    ("name", "value", "stored"),
    [
        ("model", "owner/name", "owner/name"),
        ("model", "data/images", "<local>/images"),
        ("model", "~", "~"),
        ("model", f"{Path.home()}/", "<local>/~"),
        ("vectors", "v.txt", "v.txt"),
        ("vectors", "../ann/v.txt", "<local>/v.txt"),
        ("vectors", r"C:\Users\ann\v.txt", "<local>/v.txt"),
        ("provider", "/home/ann/own.py:process", "<local>/own.py:process"),
        ("output", "/fc/Gemm_output_0", "/fc/Gemm_output_0"),
        ("network_args", {"a": [{"b": "~/x/y"}]}, {"a": [{"b": "<local>/y"}]}),
        ("provider_args", {"a": "data/images"}, {"a": "<local>/images"}),
        ("provider_args", *[{"a": ["/", "/n", "</s>", "%d/%m", "km/h", r"\w+", 1]}] * 2),
    ],
)
def test_what_counts_as_a_path(name, value, stored):
    once = local_paths.concealed({"settings": {name: value}})
    assert once == local_paths.concealed(once) == {"settings": {name: stored}}


def test_a_providers_file_is_found_again_and_no_other_is_taken_for_it(sampan, home, monkeypatch):
    assert sampan("train job.toml")[0] == 0
    elsewhere = shutil.copytree("data", home.parent / "elsewhere")
    shutil.copy("new/model.safetensors", elsewhere)
    shutil.copy("reading.py", elsewhere)
    monkeypatch.chdir(elsewhere)
    Path("dict.txt").write_text("was very")
    here, there = (f"words.txt --set provider={x}/reading.py:process" for x in (elsewhere, home))
    expected = sampan(f"evaluate {home}/new {here}")
    assert expected[0] == 0
    assert sampan(f"evaluate model.safetensors {there}") == expected
    assert "give it again with --set provider_args" in sampan(f"evaluate . {here}")[2]
    given = f"--set 'provider_args={{dictionary=\"{home}/dict.txt\"}}'"
    assert sampan(f"evaluate . {here} {given}") == expected
    Path("lists").mkdir()
    shutil.move(home / "dict.txt", "lists")
    assert sampan(f"evaluate . {here}") == expected


def test_resuming_remembers_a_file_lets_it_move_and_notices_a_change(sampan):
    assert sampan(f"{TEXT} --set vectors=data/vectors.txt")[0] == 0
    assert sampan(f"{TEXT} --resume")[0] == 0
    moved = shutil.move("data/vectors.txt", "models")
    assert "give it again with --set vectors" in sampan(f"{TEXT} --resume")[2]
    assert sampan(f"{TEXT} --resume --set vectors={moved}")[0] == 0
    Path(moved).write_text("the 0 0 0\n")
    assert "settings.vectors was" in sampan(f"{TEXT} --resume --set vectors={moved}")[2]


def test_a_run_that_was_begun_with_paths_resumes_without_them(sampan, home, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(local_paths, "concealed", dict)
        assert sampan(f"{TEXT} --set vectors={home}/data/vectors.txt --set keep=1")[0] == 0
    (checkpoint,) = Path("new/checkpoints").iterdir()
    assert SECRET.encode() in checkpoint.read_bytes()
    assert "resuming after step 2" in sampan(f"{TEXT} --resume")[2]
    assert_no_path(checkpoint, "new/model.safetensors")


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("classify-text.average.safetensors", "vectors"),
        ("classify-images.mlp.safetensors.gz", "confusion"),
        ("network.caffe.safetensors", "model"),
    ],
)
def test_a_model_that_holds_a_path_loses_it_when_saved_again(file, name):
    content = Path("models", file).read_bytes()
    Path("old.safetensors").write_bytes(gzip.decompress(content) if "gz" in file else content)
    snapshot = sp.Snapshot.load("old.safetensors")
    snapshot.metadata["settings"][name] = f"/home/{SECRET}/file"
    snapshot.save("old.safetensors")
    tasks.load("old.safetensors").save("new.safetensors")
    assert_no_path("new.safetensors")
    assert "<local>/file" in json.dumps(sp.Snapshot.load("new.safetensors").metadata)
