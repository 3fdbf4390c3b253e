"""The worked example of docs/architecture.md, as a user outside the package would run it."""

import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ON_NUMPY
from manual_pages import ROOT, blocks_of

from sampan import tasks
from sampan.cli import main
from sampan.tasks import registry

pytestmark = pytest.mark.on_numpy

TRAIN = ["train", "curve", "points.csv", "--epochs", "30", "--set", "hidden=16"]


@pytest.fixture(scope="module", autouse=True)
def _trained(tmp_path_factory):
    (code,) = (x.code for x in blocks_of(ROOT / "docs/architecture.md") if x.file_name)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("own"))
        patch.setenv("SAMPAN_TASKS", str(Path("curve.py").absolute()))
        patch.setattr(sys, "path", list(sys.path))
        Path("curve.py").write_text(code)
        rows = (f"{x},{math.sin(x)}\n" for x in np.linspace(-2, 2, 200))
        Path("points.csv").write_text("x,y\n" + "".join(rows))
        assert main([*TRAIN, "--out", "run"]) == 0
        yield
    del registry._registered["curve"]


def curve(path, inputs=(-1, 0.5)):
    return [answer["y"] for answer in tasks.load(path).predict(inputs)]


def in_a_new_process(*words, **variables):
    environment = os.environ | ON_NUMPY | variables
    command = [sys.executable, "-P", "-m", "sampan", *words]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


def test_it_learns_and_is_scored(capsys):
    assert curve("run") == pytest.approx(np.sin([-1, 0.5]), abs=0.1)
    assert main(["evaluate", "run", "points.csv", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["mae"] < 0.1


def test_it_answers_for_a_file_without_labels(capsys):
    Path("new.csv").write_text("x\n-1\n0.5\n")
    assert main(["predict", "run", "new.csv"]) == 0
    assert [json.loads(x)["y"] for x in capsys.readouterr().out.splitlines()] == curve("run")


def test_it_resumes_exactly(capsys):
    assert main([*TRAIN, "--out", "broken"]) == 0
    max(Path("broken/checkpoints").iterdir()).unlink()
    assert main(["train", "curve", "points.csv", "--out", "broken", "--resume"]) == 0
    assert "resuming after step 174" in capsys.readouterr().err
    assert curve("broken") == curve("run")


def test_it_continues_from_an_earlier_run():
    tasks.train("curve", "points.csv", "later", model="run", lr=0, steps=1)
    assert curve("later") == curve("run")


def test_it_trains_on_two_ranks():
    pytest.importorskip("mpi4py", reason="install the mpi extra")
    process = in_a_new_process(*TRAIN, "--out", "shared", "--workers", "2")
    assert process.returncode == 0, process.stderr
    assert curve("shared") == pytest.approx(curve("run"), abs=1e-3)


def test_it_and_its_config_are_outlined(capsys):
    Path("job.toml").write_text('task = "curve"\ndata = "points.csv"\nhidden = 7\n')
    for path, weights in ("run", 49), ("job.toml", 22):
        assert main(["inspect", path]) == 0
        assert re.search(f"parameters +{weights}\n", capsys.readouterr().out)


def test_it_is_exported():
    runtime = pytest.importorskip("onnxruntime", reason="install the peers extra")
    assert main(["export", "run", "curve.onnx"]) == 0
    (y,) = runtime.InferenceSession("curve.onnx").run(None, {"x": np.float32([[-1], [0.5]])})
    assert y[:, 0] == pytest.approx(curve("run"), abs=1e-5)


def test_it_is_served():
    pytest.importorskip("fastapi", reason="install the serve extra")
    from served import running

    from sampan.serving import create_app

    with running(create_app(tasks.load("run"))) as client:
        outputs = client.post("/predict", json={"inputs": [-1, 0.5]}).json()["outputs"]
        assert [x["y"] for x in outputs] == pytest.approx(curve("run"), abs=1e-5)
        assert client.post("/predict", json={"inputs": ["a"]}).status_code == 422


def test_an_installed_package_offers_it_and_a_model_never_asks_for_code():
    unknown = in_a_new_process("inspect", "run", "--json", SAMPAN_TASKS="")
    assert json.loads(unknown.stdout)["format"] == "Sampan snapshot"
    unknown = in_a_new_process("evaluate", "run", "points.csv", SAMPAN_TASKS="")
    assert "name the file that defines that task in SAMPAN_TASKS" in unknown.stderr

    (folder := Path("curves-1.dist-info")).mkdir()
    (folder / "METADATA").write_text("Name: curves\nVersion: 1\n")
    (folder / "entry_points.txt").write_text("[sampan.tasks]\ncurve = curve\n")
    paths = os.pathsep.join([".", os.environ.get("PYTHONPATH", "")])
    found = in_a_new_process("evaluate", "run", "points.csv", SAMPAN_TASKS="", PYTHONPATH=paths)
    assert "mae" in found.stdout


def test_it_cannot_take_the_name_of_one_of_sampans():
    with pytest.raises(ValueError, match="Sampan has a task named 'tag'"):
        tasks.register(type("Mine", (type(tasks.load("run")),), {"task": "tag"}))


@pytest.mark.parametrize("name", ["warm_up", "workers", "out"])
def test_its_settings_cannot_take_the_names_of_a_jobs(name):
    with pytest.raises(TypeError, match=f"every job has its own '{name}'"):
        type("Settings", (tasks.TaskSettings,), {"__annotations__": {name: int}, name: 1})
