import csv
import io
import itertools
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import sampan as sp
from sampan.backends.interface import DeviceError
from sampan.cli import main
from sampan.optim.lr_scheduler import OneCycleLR
from sampan.tasks.job import Job

LINE = "the cat sat on the mat\n"
SMALL = "--set embedding=16 --set hidden=16 --set layers=1 --set window=8 --batch-size 4"
TRAIN = "train language-model"
RUN = f"--steps 200 --lr 0.05 {SMALL}"
RESUME = f"--out run --resume {RUN}"
CUSTOM = "train custom text.txt --out new --set provider=own.py:pairs --set network=own.py:"
OWN_CODE = """
from sampan import nn
from sampan.data import dense_vector, integer_value, provider

@provider(input_types={"x": dense_vector(1), "label": integer_value(2)})
def pairs(settings, filename):
    yield from [([n], 1) for n in range(40)]

number, nn_module = 3, nn.Module

def frozen():
    return nn.Linear(1, 2).requires_grad_(False)
"""
# Each layer is within the limit, and drawing the second's weights would take minutes.
HUGE = """
[network]
inputs = [{ name = "x", shape = ["batch", 1] }]
layers = [
    { name = "a", type = "Linear", out_features = 30000 },
    { name = "b", type = "Linear", out_features = 30000 },
    { name = "c", type = "Linear", out_features = 30000 },
]
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A folder with good and bad files, and the finished run "run"."""
    folder = tmp_path_factory.mktemp("files")
    (folder / "text.txt").write_text(LINE * 100)
    (folder / "short.txt").write_text(LINE)
    (folder / "swapped.txt").write_text(LINE * 50 + "the mat sat on the cat\n" * 50)
    (folder / "other.txt").write_text("a mat\n")
    (folder / "empty.txt").write_text("")
    (folder / "latin.txt").write_bytes((LINE * 100).replace("e", "é").encode("latin-1"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert main(shlex.split(f"{TRAIN} text.txt --out run {RUN}")) == 0
    (folder / "empty").mkdir()
    shutil.copytree(folder / "run", folder / "unfinished", ignore=lambda *_: ["model.safetensors"])
    (folder / "tags.txt").write_text("the O\ncat B-X\n\n" * 20)
    (folder / "own.py").write_text(OWN_CODE)
    (folder / "net.toml").write_text(HUGE)
    job = 'data = "text.txt"\nout = "new"\n'
    (folder / "huge.toml").write_text(f'{job}provider = "own.py:pairs"{HUGE}')
    (folder / "nobody.toml").write_text(f'{job}task = "tag"'.replace("text", "~nobody-at-all/text"))
    (folder / "cut.safetensors").write_bytes((folder / "run/model.safetensors").read_bytes()[:-1])
    return folder


@pytest.fixture
def sampan(files, tmp_path, monkeypatch, capsys):
    """Runs a command in a copy of `files`, and returns its status, output and errors."""
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "files"))
    capsys.readouterr()
    return lambda command: (main(shlex.split(command)), *capsys.readouterr())


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def test_train_prints_scores_and_keeps_progress_apart(sampan):
    flags = "--model rnn --epochs 2 --lr 0.01 --seed 3 --device cpu --encoding latin-1"
    status, out, err = sampan(
        f"{TRAIN} latin.txt text.txt --valid short.txt --out a/b {flags} {SMALL}"
    )
    assert status == 0
    assert out.split()[::2] == ["loss", "perplexity", "tokens", "unknown"]
    assert "4,600 characters to learn from, 23 held out" in err
    assert "epoch 2  step 288/288" in err
    expected = {"model": "rnn", "lr": 0.01, "seed": 3, "device": "cpu", "hidden": 16}
    assert json.loads(Path("a/b/settings.json").read_text()).items() >= expected.items()
    assert sampan("evaluate a/b short.txt") == (0, out, "")


def test_evaluate_prints_json(sampan):
    status, out, _ = sampan("evaluate run/model.safetensors short.txt short.txt --json")
    scores = json.loads(out)
    assert (status, scores["tokens"], scores["unknown"]) == (0, 46, 0)
    assert 0 < scores["loss"] < 0.5


def test_generate_prints_the_prompt_and_its_continuation(sampan):
    assert sampan("generate run --prompt 'the cat' --length 15 --top-k 1") == (0, LINE, "")
    command = "generate run --length 40 --temperature 3 --seed"
    assert sampan(f"{command} 1") == sampan(f"{command} 1") != sampan(f"{command} 2")


def test_predict_answers_each_line_as_text_as_json_or_in_a_table(sampan):
    Path("lines.txt").write_text(f"{LINE}\n=mat the on\n")
    status, out, _ = sampan("predict run lines.txt")
    familiar, blank, strange = map(float, out.splitlines())
    assert (status, familiar < 1.5 < min(blank, strange)) == (0, True)
    objects = map(json.loads, sampan("predict run lines.txt --json")[1].splitlines())
    assert [(x["tokens"], x["unknown"]) for x in objects] == [(23, 0), (1, 0), (12, 1)]

    assert sampan("predict run lines.txt --out lines.csv")[:2] == (0, "")
    rows = list(csv.DictReader(Path("lines.csv").read_text("utf-8-sig").splitlines()))
    assert [row["text"] for row in rows] == [LINE[:-1], "", "'=mat the on"]
    assert float(rows[0]["perplexity"]) == pytest.approx(familiar, abs=1e-4)


def test_version_describes_each_device(sampan):
    status, out, _ = sampan("version")
    assert (status, out.splitlines()[0]) == (0, f"sampan {sp.__version__}")
    for device in sp.devices():
        facts = "".join(f"  {name}: {fact}\n" for name, fact in device.describe().items())
        assert f"device {device}\n{facts}" in out


def scores_in(outcome):
    status, out, err = outcome
    assert status == 0, err
    return [float(score) for score in out.split()[1::2]]


@pytest.mark.slow
def test_an_accelerator_trains_to_the_cpus_loss_and_either_reads_the_model(sampan, accelerator):
    expected = pytest.approx(scores_in(sampan(f"{TRAIN} text.txt {RESUME}")), abs=2e-3)
    assert scores_in(sampan(f"{TRAIN} text.txt --out new {RUN} --device {accelerator}")) == expected
    scores = pytest.approx(scores_in(sampan("evaluate run text.txt")), abs=2e-3)
    assert scores_in(sampan("evaluate new text.txt --device cpu")) == scores
    assert scores_in(sampan(f"evaluate run text.txt --device {accelerator}")) == scores
    command = f"generate run --prompt 'the cat' --length 15 --top-k 1 --device {accelerator}"
    assert sampan(command) == (0, LINE, "")


def test_a_run_moves_to_an_accelerator_and_back(sampan, accelerator, monkeypatch):
    expected = pytest.approx(scores_in(sampan(f"{TRAIN} text.txt {RESUME}")), abs=2e-3)
    command = f"{TRAIN} text.txt --out new --resume {RUN} --device"
    advance, steps = OneCycleLR.step, itertools.count(1)

    def interrupting(scheduler):
        advance(scheduler)
        if next(steps) in (30, 100):
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(OneCycleLR, "step", interrupting)
    assert sampan(f"{command} cpu")[0] == sampan(f"{command} {accelerator}")[0] == 130
    assert scores_in(sampan(f"{command} cpu")) == expected
    assert next(steps) < 210  # no run began anew


def refuse_to_build(kernels):
    raise DeviceError("could not build\nline 1: planted")


@pytest.mark.parametrize(
    ("weakness", "message"),
    [
        ({"allocation_bytes": 1024}, "are needed in one piece"),
        ({"memory_bytes": 8192}, "more are needed"),
        ({"build": refuse_to_build}, "could not build line 1: planted"),
    ],
    ids=["large tensor", "little memory", "failed build"],
)
def test_what_an_accelerator_cannot_do_is_told_in_one_line(sampan, fresh, weakness, message):
    status, out, err = sampan(f"evaluate run text.txt --device {fresh(**weakness).device}")
    (line,) = err.splitlines()
    assert (status, out) == (1, "")
    assert line.startswith("sampan: ")
    assert message in line


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{TRAIN} absent.txt --out new", "absent.txt: No such file"),
        (f"{TRAIN} run --out new", "run: "),
        (f"{TRAIN} empty.txt --out new", "empty.txt is empty"),
        (f"{TRAIN} short.txt --out new", "short.txt is too short"),
        (f"{TRAIN} latin.txt --out new", "latin.txt, line 1: the byte 0xe9"),
        (f"{TRAIN} text.txt --out new --valid absent.txt", "absent.txt: No such file"),
        (f"{TRAIN} text.txt --out new --encoding klingon", "no text encoding"),
        (f"{TRAIN} text.txt --out new --set hiden=3", "did you mean 'hidden'"),
        (f"{TRAIN} text.txt --out new --set out=other", "no setting 'out'"),
        (f"{TRAIN} text.txt --out new --set hidden=wide", "must be a whole number"),
        (f"{TRAIN} text.txt --out new --set layers={10**12}", "layers must be below 101"),
        (f"{TRAIN} text.txt --out new --set hidden", "expected KEY=VALUE"),
        (f"{TRAIN} text.txt --out new --set tied=true", "equal embedding and hidden sizes"),
        (f"{TRAIN} text.txt --out new --set lr=1 --lr 2", "lr is given twice"),
        (f"{TRAIN} text.txt --out new --steps many", "--steps"),
        (f"{TRAIN} text.txt --out new --steps 0", "steps must be at least 1"),
        (f"{TRAIN} text.txt --out new --steps 1 --epochs 1", "not both"),
        (f"{TRAIN} text.txt --out new --model cnn", "one of lstm, gru, rnn"),
        (f"{TRAIN} text.txt --out new --model runs/x", "no run or network 'runs/x'"),
        ("train recommend text.txt --out new --model m9", "no run or network 'm9'"),
        ("train classify-text text.txt --out new --model m9", "no run or network 'm9'"),
        (f"{TRAIN} text.txt --out new --device tpu", "no device 'tpu'"),
        (f"{TRAIN} text.txt --out new --colour", "--colour"),
        (f"{TRAIN} text.txt --out run", "run already holds a run"),
        (f"{TRAIN} swapped.txt {RESUME}", "examples.training was 180 examples with the hash"),
        (f"{TRAIN} text.txt {RESUME} --valid other.txt", "examples.validation was 20 examples"),
        (f"{TRAIN} text.txt {RESUME} --set max_vocabulary=5", "vocabulary has changed"),
        (f"{TRAIN} text.txt {RESUME} --model gru", "settings.model was lstm, and is now gru"),
        (f"{TRAIN} text.txt --out text.txt", "cannot start a run in text.txt"),
        (f"{TRAIN} text.txt --out text.txt/new", "cannot start a run in text.txt"),
        (f"{TRAIN} text.txt", "--out"),
        ("train poetry text.txt --out new", "language-model"),
        ("evaluate absent text.txt", "absent: No such file"),
        ("evaluate empty text.txt", "empty has no model.safetensors; name the"),
        ("evaluate text.txt run", "not a safetensors file"),
        ("evaluate cut.safetensors text.txt", "truncated"),
        ("evaluate run empty.txt", "empty.txt is empty"),
        ("evaluate run text.txt --device tpu", "no device 'tpu'"),
        (f"{TRAIN} text.txt --out new --set recipe=large", "one of zaremba-small"),
        (f"{TRAIN} text.txt --out new --model run --set hidden=8", "hidden cannot change"),
        ("predict run text.txt --set hidden=8", "no setting 'hidden' to change"),
        ("predict run text.txt --out text.txt", "it writes a .csv file"),
        ("generate run --prompt 'the Cat'", "character 'C' is not in the model's vocabulary"),
        ("generate run --temperature -1", "temperature"),
        ("generate run --temperature nan", "temperature"),
        ("generate run --top-k 0", "top-k"),
        ("generate run --length -1", "length"),
        ("generate run --seed -1", "seed"),
        ("trian", "Did you mean 'train'?"),
        ("predict run", "Missing argument 'FILE...'; see sampan predict --help"),
        ("predict run text.txt --out absent/a.csv", "there is no directory absent; make it"),
        ("predict run text.txt --set files=a", "no setting 'files'"),
        ("evaluate run text.txt --set self=a", "no setting 'self'"),
        ("evaluate unfinished text.txt", "best.safetensors, the best model so far, or finish"),
        ("predict run/checkpoints/step-00000200.safetensors text.txt", "only --resume reads"),
        ("inspect unfinished", "finish the run with --resume"),
        ("export run absent/a.onnx", "there is no directory absent"),
        ("import net.toml --out new --set files=a", "no setting 'files'"),
        ("import net.toml --out new", "layer 'c' (Linear), given 'b' (batch, 30000): a tensor"),
        ("train huge.toml", "past 1,073,741,824 weights"),
        ("train nobody.toml", "~nobody-at-all/text.txt: No such file"),
        (f"{TRAIN} text.txt --out new --set hidden={10**9}", "weights are too many"),
        (f"train tag tags.txt --out new --set embedding={10**30}", "make its layers smaller"),
        (f"{CUSTOM}number", "must be a Module's class"),
        (f"{CUSTOM}nn_module", "has no `forward` method"),
        (f"generate run --length {10**30}", "the length must be at most"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_nothing(sampan, command, message):
    before = contents()
    status, out, err = sampan(command)
    assert status != 0
    assert out == ""
    (line,) = err.splitlines()
    assert line.startswith("sampan: ")
    assert message in line
    assert contents() == before


def test_a_network_that_cannot_learn_is_a_mistake(sampan):
    status, _, err = sampan(f"{CUSTOM}frozen")
    assert (status, "depends on no parameter that requires a gradient" in err) == (1, True)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="there are no named pipes")
def test_a_pipe_is_no_model_and_a_closed_input_no_data(sampan, monkeypatch):
    os.mkfifo("pipe")
    for command in ("predict pipe text.txt", "inspect pipe"):
        assert "pipe is a pipe; save the model to a file" in sampan(command)[2]
    monkeypatch.setattr(sys, "stdin", None)
    assert "standard input is closed" in sampan("predict run -")[2]


def test_a_network_of_countless_tensors_is_refused(sampan, monkeypatch):
    monkeypatch.setattr("sampan.nn.parameter.MAX_PARAMETERS", 20)
    status, _, err = sampan(f"{TRAIN} text.txt --out new --set hidden=2 --set layers=9")
    assert (status, err) == (1, "sampan: the network has 20 tensors or more; use fewer layers\n")


def test_a_run_that_diverges_names_the_step_and_saves_no_model(sampan):
    status, out, err = sampan(f"{TRAIN} text.txt --out new --lr 1e39 {SMALL}")
    assert (status, out) == (1, "")
    assert err.splitlines()[-1].startswith("sampan: the loss at step ")
    assert not Path("new/model.safetensors").exists()


def test_resume_starts_afresh_and_after_ctrl_c_gives_the_unbroken_runs_model(sampan, monkeypatch):
    def step(scheduler, advance=OneCycleLR.step):
        advance(scheduler)
        if scheduler.last_epoch == 120:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(OneCycleLR, "step", step)
    command = f"{TRAIN} text.txt --out new --resume {RUN}"
    status, out, err = sampan(command)
    assert (status, out) == (130, "")
    assert "interrupted after step 120; saved new/checkpoints/step-00000120" in err
    assert not Path("new/model.safetensors").exists()

    status, out, err = sampan(command)
    assert status == 0
    assert "resuming after step 120" in err
    assert Path("new/model.safetensors").read_bytes() == Path("run/model.safetensors").read_bytes()
    assert sampan(f"{command} --device cpu --set keep=5")[:2] == (0, out)  # nothing is left to do


def test_resume_spares_a_finished_model_whose_checkpoints_were_removed(sampan):
    shutil.rmtree("run/checkpoints")
    before = contents()
    status, _, err = sampan(f"{TRAIN} text.txt {RESUME}")
    assert (status, contents()) == (1, before)
    assert "holds a run's results but no checkpoint" in err


def test_plots_without_their_extra_get_the_install_command(sampan, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    status, _, err = sampan(f"{TRAIN} text.txt --out new --set plot=true {SMALL}")
    assert (status, Path("new").exists()) == (1, False)
    assert "install the plot extra" in err


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


def test_the_process_exits_with_the_commands_status(tmp_path):
    result = python("-m", "sampan", "generate", str(tmp_path))
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)


@pytest.mark.skipif(os.name != "posix", reason="Windows has another error for a closed pipe")
@pytest.mark.parametrize("lines", [1, 5000], ids=["at the end", "midway"])
def test_a_reader_that_has_left_ends_the_command_quietly(sampan, monkeypatch, lines):
    Path("lines.txt").write_text("a\n" * lines)
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert sampan("predict run lines.txt") == (141, "", "")


@pytest.mark.parametrize(("is_terminal", "shown"), [(False, "é".encode()), (True, rb"\xe9")])
def test_results_survive_an_ascii_locale(sampan, monkeypatch, is_terminal, shown):
    sp.Snapshot({"é": sp.ones(1)}).save("accent.safetensors")
    stream = io.TextIOWrapper(io.BytesIO(), "ascii")
    stream.isatty = lambda: is_terminal
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stream)
        assert sampan("inspect accent.safetensors")[0] == 0
    assert shown in stream.buffer.getvalue()


def test_importing_the_library_loads_nothing_that_only_the_commands_need():
    modules = python("-c", "import sys, sampan; print(*sys.modules)").stdout.split()
    assert "sampan" in modules
    assert {"filelock", "matplotlib", "rich", "safetensors", "typer"}.isdisjoint(modules)


def test_a_config_may_ask_to_resume(sampan):
    text = 'task = "language-model"\ndata = "text.txt"\nout = "run"\nresume = '
    for value, status in [("true", 0), ("false", 1), ("'yes'", 1)]:
        Path("job.toml").write_text(text + value)
        assert sampan(f"train job.toml {RUN}")[0] == status


def test_a_second_file_after_valid_is_not_trained_on(sampan):
    Path("job.toml").write_text('task = "language-model"\ndata = "text.txt"')
    refusal = "b.txt would be trained on"
    for start in f"{TRAIN} text.txt --valid a.txt", f"{TRAIN} text.txt --valid=a.txt":
        assert refusal in sampan(f"{start} b.txt --out new")[2]
    assert refusal in sampan("train job.toml --valid a.txt b.txt --out new")[2]
    assert "b.txt: No such file" in sampan(f"{TRAIN} --valid a.txt b.txt --out new")[2]


def test_a_configs_paths_are_relative_to_it_and_a_networks_name_is_no_path(sampan):
    shutil.copytree("run", "jobs/lstm")
    Path("jobs/glove").touch()
    Path("jobs/a.toml").write_text('task = "tag"\nmodel = "lstm"\nvectors = "glove"')
    Path("jobs/b.toml").write_text('task = "classify-images"\nconfusion = "a.png"')
    vectors = str(Path("jobs/glove").absolute())
    assert Job.read("jobs/a.toml").settings == {"model": "lstm", "vectors": vectors}
    assert Job.read("jobs/b.toml").settings == {"confusion": str(Path("jobs/a.png"))}
