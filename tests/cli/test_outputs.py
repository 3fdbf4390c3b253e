"""No command replaces a file that Sampan did not write, unless told to."""

import errno
import json
import os
import shlex
import shutil
import stat
from pathlib import Path

import pytest

import sampan as sp
from sampan.cli import main
from sampan.tasks.task import TaskModel

pytestmark = pytest.mark.on_numpy

STORED = Path(__file__).parents[1] / "stored" / "v1"
PREDICT = "predict models/recommend.factorization.safetensors"
RATINGS = f"{PREDICT} data/ratings.csv --out"
TRAIN = "train recommend data/ratings.csv --steps 2 --set factors=2 --out"
IMAGES = "data/images --steps 1 --set size=4"
NET = """inputs = [{ name = "x", shape = ["batch", 2] }]
layers = [{ name = "y", type = "Linear", out_features = 2 }]"""
posix = pytest.mark.skipif(os.name != "posix", reason="it needs links, pipes and permissions")


@pytest.fixture
def sampan(tmp_path, monkeypatch, capsys):
    """Runs a command among some data and models, and returns its errors if it fails."""
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    Path("net.toml").write_text(NET)

    def run(command):
        status = main(shlex.split(command))
        errors = capsys.readouterr().err
        return errors if status else ""

    return run


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("command", "name", "needs"),
    [
        (f"{RATINGS} ", "out.csv", "sampan"),
        ("predict models/rbm.rbm.safetensors data/images --out ", "out.npy", "sampan"),
        ("export models/rbm.rbm.safetensors ", "out.onnx", "onnx"),
        ("import net.toml --out ", "out.safetensors", "sampan"),
        ("diagram net.toml --out ", "out.dot", "graphviz"),
    ],
)
def test_only_an_unchanged_output_is_replaced_unasked(sampan, command, name, needs):
    pytest.importorskip(needs, reason="install the onnx and plot extras")
    out, command = Path(name), command + name
    out.write_text("mine")
    before = contents()
    assert "Sampan did not write it" in sampan(command)
    assert contents() == before
    assert not sampan(f"{command} --overwrite")
    assert not sampan(command)
    assert contents().keys() == before.keys()
    with out.open("r+b") as file:
        file.write(b"mine")
    assert "was edited" in sampan(command)
    assert out.read_bytes().startswith(b"mine")


def test_a_confusion_matrix_is_an_output_too(sampan, monkeypatch):
    pytest.importorskip("matplotlib", reason="install the plot extra")
    draw = "sampan.tasks.classify_images.confusion.ConfusionPicture.draw"
    monkeypatch.setattr(draw, lambda self, *_: self._path.write_text("drawn"))
    train = f"train classify-images {IMAGES} --model mlp --out new --set confusion=a.png"
    evaluate = "evaluate new data/images --set confusion=a.png"
    Path("a.png").write_text("mine")
    assert "--overwrite" in sampan(train)
    assert not sampan(f"{train} --overwrite")
    assert not sampan(evaluate)
    Path("a.png").write_text("mine")
    assert "--overwrite" in sampan(evaluate)
    assert not sampan(f"{evaluate} --overwrite")


def test_a_refusal_comes_before_the_work(sampan):
    assert "--overwrite" in sampan("predict absent absent.csv --out data/ratings.csv")
    assert "already holds a run" in sampan("train tag absent.txt --out run")


def test_a_file_that_appears_during_the_work_is_spared(sampan, monkeypatch):
    def slowly(*arguments, predict=TaskModel.predict_files):
        Path("out.csv").write_text("mine")
        return predict(*arguments)

    monkeypatch.setattr(TaskModel, "predict_files", slowly)
    assert "--overwrite" in sampan(f"{RATINGS} out.csv")
    assert Path("out.csv").read_text() == "mine"


def test_a_copy_of_an_output_and_a_trained_model_are_spared(sampan):
    assert not sampan(f"{RATINGS} out.csv")
    shutil.copy2("out.csv", "kept.csv")  # with its extended attributes
    assert "--overwrite" in sampan(f"{RATINGS} kept.csv")
    assert "--overwrite" in sampan("import net.toml --out models/rbm.rbm.safetensors")


@posix
def test_an_input_is_never_replaced(sampan):
    assert not sampan(f"{RATINGS} out.csv")
    os.link("out.csv", "hard.csv")
    Path("soft.csv").symlink_to("out.csv")
    for name in "out.csv", "hard.csv", "soft.csv":
        assert "is an input" in sampan(f"{PREDICT} {name} --out out.csv --overwrite")
    assert "is an input" in sampan(f"{RATINGS} out.csv --overwrite --set labels=out.csv")
    assert not sampan(f"{TRAIN} new")
    assert "is an input" in sampan(f"{TRAIN} new --model new --overwrite")
    own = os.dup(0)
    with open("out.csv") as file:
        os.dup2(file.fileno(), 0)
    try:
        assert "is an input" in sampan(f"{PREDICT} - --out out.csv")
    finally:
        os.dup2(own, 0)
        os.close(own)


@posix
def test_links_pipes_and_permissions_are_treated_as_by_open(sampan):
    target, link = Path("data/out.csv"), Path("link.csv")
    target.touch(0o600)  # as mktemp leaves it
    link.symlink_to(target)
    assert not sampan(f"{RATINGS} {link}")
    assert not sampan(f"{RATINGS} {target}")
    assert (link.is_symlink(), stat.S_IMODE(target.stat().st_mode)) == (True, 0o600)
    os.mkfifo("pipe.csv")
    with open(os.open("pipe.csv", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        assert not sampan(f"{RATINGS} pipe.csv")
        assert pipe.read() == target.read_bytes()


def test_a_read_only_file_stays(sampan, monkeypatch):
    Path("out.csv").write_text("mine")
    denied = ("out.csv", os.W_OK)  # by no mode, for root
    monkeypatch.setattr(os, "access", lambda path, mode: (Path(path).name, mode) != denied)
    assert "out.csv: Permission denied" in sampan(f"{RATINGS} out.csv --overwrite")
    with pytest.raises(PermissionError):
        sp.save({}, "out.csv")


def failing(number):
    def call(*_):
        raise OSError(number, os.strerror(number))

    return call


def test_without_extended_attributes_the_cache_knows_the_outputs(sampan, monkeypatch):
    for name in "getxattr", "setxattr":
        monkeypatch.setattr(os, name, failing(errno.ENOTSUP), raising=False)
    monkeypatch.setenv("SAMPAN_CACHE_DIR", "cache")
    assert not sampan(f"{RATINGS} out.csv")
    assert not sampan(f"{RATINGS} out.csv")
    shutil.rmtree("cache/outputs")
    assert "--overwrite" in sampan(f"{RATINGS} out.csv")


def test_a_failed_command_leaves_an_output_that_can_still_be_replaced(sampan, monkeypatch):
    assert not sampan(f"{RATINGS} out.csv")
    before = contents()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", failing(errno.ENOSPC))
        assert "No space left" in sampan(f"{RATINGS} out.csv")
    assert contents() == before
    assert not sampan(f"{RATINGS} out.csv")


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *((TRAIN, x) for x in ("settings.json", "metrics.jsonl", ".lock")),
        *((TRAIN, f"{x}.safetensors") for x in ("model", "best", "checkpoints/step-5")),
        (TRAIN.replace("--out", "--set plot=true --out"), "curve.png"),
        (f"train rbm {IMAGES} --out", "filters.png"),
        ("train classify-text data/reviews.csv --out", "refit/settings.json"),
    ],
)
def test_training_spares_what_is_in_its_way(sampan, command, name):
    Path("new", name).parent.mkdir(parents=True)
    Path("new", name).write_text("{}")
    before = contents("new")
    assert sampan(f"{command} new")
    assert sampan(f"{command} new --resume")
    assert contents("new").items() >= before.items()


def test_training_leaves_other_files_alone(sampan, monkeypatch):
    pytest.importorskip("tensorboardX", reason="install the plot extra")
    monkeypatch.setattr(sp.training.LearningCurve, "_draw", lambda self, _: self._path.touch())
    for name in "notes.txt", "checkpoints/epoch-1.pt", "tensorboard/events.out.tfevents.1.host":
        Path("new", name).parent.mkdir(exist_ok=True)
        Path("new", name).write_text("mine")
    before = contents("new")
    for flag in "", "--resume", "--overwrite":
        assert not sampan(f"{TRAIN} new --set plot=true {flag}")
    assert contents("new").items() > before.items()


def test_overwriting_a_run_gives_what_a_new_directory_would(sampan):
    train = "train classify-text data/reviews.csv --set max_vocabulary=50 --out"
    assert not sampan(f"{train} a --steps 4 --lr 1")
    before = contents("a")
    assert sampan(f"{train} a --overwrite --label absent")
    assert contents("a") == before
    assert not sampan(f"{train} a --steps 2 --overwrite")
    assert not sampan(f"{train} b --steps 2")
    found, expected = ({x.relative_to(run): y for x, y in contents(run).items()} for run in "ab")
    assert found.keys() == expected.keys()
    for name in map(Path, ["model.safetensors", "settings.json"]):
        assert found[name] == expected[name]


def test_resuming_spares_what_was_changed_in_the_run(sampan):
    assert not sampan(f"{TRAIN} new")
    record = Path("new/settings.json")
    edits = {
        record: json.dumps(json.loads(record.read_text()) | {"lr": 1}),
        Path("new/model.safetensors"): "mine",
    }
    for path, text in edits.items():
        path.write_text(text)
        assert path.name in sampan(f"{TRAIN} new --resume")
        assert path.read_text() == text
        assert not sampan(f"{TRAIN} new --resume --overwrite")
