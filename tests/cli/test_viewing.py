import json
import shlex
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest

import sampan as sp
from sampan import nn
from sampan.cli import main
from sampan.inspection import views

pytestmark = pytest.mark.on_numpy
needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")

NET = """
inputs = [{ name = "x", shape = ["batch", 2, "time"] }]
layers = [
    { name = "a", type = "Conv1d", out_channels = 4, kernel_size = 3, padding = 1 },
    { name = "bn", type = "BatchNorm1d" },
    { name = "join", type = "Concat", inputs = ["bn", "x"], dim = 1 },
    { name = "pool", type = "MaxPool1d", kernel_size = 2 },
]
"""
CONFIG = """
task = "language-model"
data = "text.txt"
out = "run"
embedding = 4
hidden = 5
layers = 1
window = 4
batch_size = 2
steps = 1
"""
ODD_NAMES = ['<b>&"\\N{x}|', "two\nlines", "\x1b[31m\x9b0m", "&lt; [é] \\", "]"]
AS_SHOWN = ['<b>&"\\N{x}|', "two\\nlines", "\\x1b[31m\\x9b0m", "&lt; [é] \\", "]"]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command among the sample files. It gives the output, or else the error."""
    monkeypatch.chdir(tmp_path)
    odd = [f'{{ name = {json.dumps(x)}, type = "Linear", out_features = 1 }}' for x in ODD_NAMES]
    (tmp_path / "odd.toml").write_text(
        f'inputs = [{{ name = "x", shape = ["<i>\\u0007", 1] }}]\nlayers = [{", ".join(odd)}]'
    )
    (tmp_path / "net.toml").write_text(NET)
    (tmp_path / "job.toml").write_text(CONFIG)
    (tmp_path / "text.txt").write_text("".join(f"{n}\n" for n in range(80)))

    def run(command, status=0):
        found, printed = main(shlex.split(command)), capsys.readouterr()
        assert found == status, printed.err
        return printed.err if status else printed.out

    return run


def test_a_described_network(run):
    assert [" ".join(line.split()) for line in run("inspect net.toml").splitlines()] == [
        "format FeedForwardNet",
        "parameters 36",
        "size 184 B",
        "",
        "# layer type from shape parameters size settings",
        "0 x input (batch, 2, time) dtype=float32",
        "1 a Conv1d 0 (batch, 4, time) 28 112 B "
        "in_channels=2 out_channels=4 kernel_size=3 padding=1",
        "2 bn BatchNorm1d 1 (batch, 4, time) 8 72 B num_features=4",
        "3 join Concat 2,0 (batch, 6, time)",
        "4 pool MaxPool1d 3 (batch, 6, ?) kernel_size=2 stride=2",
        "5 pool output 4 (batch, 6, ?)",
    ]


def test_a_config_shows_the_network_that_it_trains(run, tmp_path):
    planned = json.loads(run("inspect job.toml --json --set hidden=6"))
    assert not (tmp_path / "run").exists()
    run("train job.toml --set hidden=6")
    trained = json.loads(run("inspect run --json"))
    assert trained == planned | {"format": "Sampan model", "format_version": 1}
    assert (trained["task"], trained["settings"]["hidden"]) == ("language-model", 6)
    stored = sp.Snapshot.load("run/model.safetensors").tensors
    assert trained["parameters"] == sum(x.numel() for x in stored.values())
    assert trained["layers"][-3]["shapes"] == [["time", "batch", len(stored["out.bias"])]]

    (checkpoint,) = (tmp_path / "run/checkpoints").iterdir()
    listing = json.loads(run(f"inspect {checkpoint} --json"))
    assert listing["format"] == "Sampan checkpoint"
    assert "model/out.weight" in [x["name"] for x in listing["tensors"]]


def test_bare_weights(run):
    sp.Snapshot(dict.fromkeys(["a", "b\x1b"], sp.ones(2, 3))).save("own.safetensors")
    assert run("inspect own.safetensors").splitlines()[2:] == [
        "elements        6",
        "size            24 B",
        "",
        "tensor  dtype    shape   size",
        "a       float32  (2, 3)  24 B",
        "b\\x1b   float32  (2, 3)  24 B  same as a",
    ]
    np.savez("other.npz", w=np.zeros(5))
    assert json.loads(run("inspect other.npz --json"))["format"] == "NumPy .npz"
    assert "does not describe their network" in run("diagram other.npz --out a.dot", 1)


def test_files_to_import(run, tmp_path):
    pytest.importorskip("onnx")
    (tmp_path / "a.prototxt").write_text(
        'input: "x" input_shape { dim: 1 dim: 3 } layer { name: "fc" type: "InnerProduct" '
        'bottom: "x" top: "fc" inner_product_param { num_output: 2 } }'
    )
    sp.formats.onnx.export(
        nn.Linear(3, 2), (sp.ones(4, 3),), "a.onnx", ["x"], ["y"], {"x": {0: "batch"}}
    )
    for name in ("a.prototxt", "a.onnx"):
        found = json.loads(run(f"inspect {name} --json"))
        assert (found["parameters"], found["layers"][-1]["shapes"]) == (8, [["batch", 2]])


def test_mistakes(run, tmp_path, monkeypatch):
    (tmp_path / "no data.toml").write_text('task = "tag"')
    (tmp_path / "slip.toml").write_text(NET.replace("Concat", "Concatt"))
    assert "names no data" in run("inspect 'no data.toml'", 1)
    assert "slip.toml: " in run("inspect slip.toml", 1)
    assert "absent: No such file" in run("inspect absent", 1)
    assert "--set is for" in run("inspect net.toml --set hidden=3", 1)
    assert "did you mean 'hidden'" in run("inspect job.toml --set hiden=3", 1)
    assert ".svg, .png" in run("diagram net.toml --out a.jpg", 2)
    pytest.importorskip("graphviz")
    monkeypatch.setenv("PATH", "")
    assert "apt install graphviz" in run("diagram net.toml --out a.svg", 1)
    monkeypatch.setattr(views, "MAX_BOXES", 4)
    assert "has 5 boxes" in run("diagram net.toml --out a.svg", 1)
    run("diagram net.toml --out a.dot")
    assert (tmp_path / "a.dot").read_text().startswith("digraph")


def test_names_stay_text_in_a_terminal(run):
    listing, as_json = run("inspect odd.toml"), run("inspect odd.toml --json")
    assert all(f" {name} " in listing for name in AS_SHOWN)
    assert all(line.isprintable() for line in (listing + as_json).split("\n"))
    assert [x["name"] for x in json.loads(as_json)["layers"][1:-1]] == ODD_NAMES


def svg_parts(path, tag):
    return [x.text for x in ElementTree.parse(path).iter(f"{{http://www.w3.org/2000/svg}}{tag}")]


@needs_dot
def test_diagrams(run, tmp_path):
    pytest.importorskip("graphviz")
    run("diagram odd.toml --out odd.svg")
    assert {*AS_SHOWN, "(<i>\\x07, 1)"} <= set(svg_parts("odd.svg", "text"))
    run("diagram net.toml --out net.svg")
    assert {"(batch, 6, time)", "then BatchNorm1d · 8 parameters"} <= {
        *svg_parts("net.svg", "text")
    }
    edges = {title for title in svg_parts("net.svg", "title") if "->" in title}
    assert edges == {"0->1", "1->3", "0->3", "3->4", "4->5"}
    for kind, start in [("png", b"\x89PNG"), ("pdf", b"%PDF")]:
        run(f"diagram net.toml --out net.{kind}")
        assert (tmp_path / f"net.{kind}").read_bytes().startswith(start)
