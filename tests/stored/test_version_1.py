"""What the first release wrote still opens, answers and resumes. See README.md before changing."""

import dataclasses
import gzip
import hashlib
import json
import shutil
import sys
import warnings
from pathlib import Path

import pytest
from helpers import assert_close
from stored import fitting

import sampan as sp
from sampan import tasks
from sampan.cli import main
from sampan.data import read_images
from sampan.tasks import language_model, stored
from sampan.tasks.language_model import LanguageModel

pytestmark = pytest.mark.on_numpy

STORED = Path(__file__).parent / "v1"
DIGEST = "23ebbcf790d7de7276dfbb3039c9edc0fae2318b53abd6ec2ea894bee380b36b"
RECORDS = json.loads((STORED / "answers.json").read_text("utf-8"))
NEEDS = {"classify-text.bert.safetensors": "tokenizers", "network.exported.onnx": "onnx"}


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "v1"))
    monkeypatch.setattr(sys, "path", list(sys.path))  # to which a provider adds its folder


def assert_still(found, recorded):
    """Within rounding. A later release may say more."""
    if isinstance(recorded, dict):
        for key, value in recorded.items():
            assert_still(found[key], value)
    elif isinstance(recorded, list):
        for pair in zip(found, recorded, strict=True):
            assert_still(*pair)
    elif isinstance(recorded, float):
        assert found == pytest.approx(recorded, rel=1e-4, abs=2e-6)
    else:
        assert found == recorded


def assert_ends_as_recorded(name, weights):
    assert_close(weights, sp.Snapshot.load(f"ends/{name}.safetensors").tensors, 1e-4)


def test_the_files_are_as_they_were_written():
    names = sorted(x.as_posix() for x in Path().rglob("*") if x.is_file())
    digests = (f"{x} {hashlib.sha256(Path(x).read_bytes()).hexdigest()}\n" for x in names)
    assert hashlib.sha256("".join(digests).encode()).hexdigest() == DIGEST


@pytest.mark.parametrize("name", RECORDS)
def test_a_model_gives_the_answers_and_scores_that_it_gave(name):
    if name in NEEDS:
        pytest.importorskip(NEEDS[name], reason="install the hub and onnx extras")
    path, record = Path("models", name), RECORDS[name]
    if not path.exists():
        path.write_bytes(gzip.decompress(Path(f"{path}.gz").read_bytes()))
    model = tasks.load(path, "cpu")
    assert_still(model.predict(record["examples"]), record["answers"])
    assert_still(model.evaluate(record["data"], **record["options"]), record["scores"])


def test_an_imported_model_still_trains_by_its_solver(capsys):
    model = "models/network.caffe.safetensors"
    warnings.simplefilter("always")
    assert main(["train", "network", "data/images", "--model", model, "--out", "out"]) == 0
    said = capsys.readouterr().err
    assert "at a rate of 0.1" in said
    assert "does not say all that it has learnt" in said


def test_a_snapshot_opens():
    snapshot = sp.Snapshot.load("snapshot.safetensors")
    assert snapshot.metadata == {"labels": ["猫", None]}
    assert snapshot.tensors["a"] is snapshot.tensors["tied"]
    values = {name: (x.dtype, x.tolist()) for name, x in snapshot.tensors.items() if name != "tied"}
    assert values == {"a": (sp.int64, [[0, 1, 2], [3, 4, 5]]), "half": (sp.bfloat16, [0.5, -3])}


def test_shards_open():
    images = read_images("shards")
    assert sorted(images.classes[n] for n in images.labels) == ["dark", "light"]
    assert [images.image(n).size for n in (0, 1)] == [(9, 7)] * 2


def test_a_config_of_a_network_trains():
    assert main(["train", "custom.toml"]) == 0
    trained, kept = map(tasks.load, ("custom", "models/custom.described.safetensors"))
    assert trained.network.to_config() == kept.network.to_config()


def test_a_trainers_checkpoint_resumes(monkeypatch):
    steps = []
    monkeypatch.setattr(sp.training.Callback, "on_step", lambda _, run, __: steps.append(run.step))
    assert_ends_as_recorded("fit", fitting.fit("fit"))
    assert steps == list(range(7, 13))


def resume(capsys):
    assert main(["train", "run.toml"]) == 0
    assert "resuming after step 7" in capsys.readouterr().err
    assert_ends_as_recorded("run", tasks.load("run").network.state_dict())


def test_a_run_resumes_from_its_config(capsys):
    assert tasks.load("run/best.safetensors").task == "language-model"
    resume(capsys)


@pytest.fixture
def _later_release(monkeypatch):
    """It has other defaults, a new setting, and a new version of the metadata."""

    @dataclasses.dataclass(frozen=True)
    class Later(language_model.Settings):
        lr: float = 0.5
        unit: str = "word"
        save_every: int = 3
        novelty: int = 1

    monkeypatch.setattr(LanguageModel, "settings_type", Later)
    monkeypatch.setattr(language_model, "_DEFAULT_EPOCHS", 3)
    monkeypatch.setattr(stored, "MODEL_VERSION", 2)


@pytest.mark.usefixtures("_later_release")
def test_new_settings_and_defaults_leave_old_models_and_runs_as_they_were(capsys):
    test_a_model_gives_the_answers_and_scores_that_it_gave("language-model.lstm.safetensors")
    resume(capsys)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_version": 2}, "has model version 2, but .* upgrade it"),
        ({"settings": {"novelty": 1}}, "has the setting 'novelty', which this Sampan lacks"),
    ],
)
def test_a_later_releases_model_asks_for_an_upgrade(change, message):
    snapshot = sp.Snapshot.load("run/best.safetensors")
    sp.Snapshot(snapshot.tensors, snapshot.metadata | change).save("later.safetensors")
    with pytest.raises(ValueError, match=message):
        tasks.load("later.safetensors")
