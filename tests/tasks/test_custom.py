import csv
import dataclasses
import json
import random
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import assert_close

import sampan as sp
from sampan import tasks
from sampan.cli import main
from sampan.data import read_config
from sampan.tasks import custom, user_code
from sampan.tasks.job import Job

PAGE = (Path(__file__).parents[2] / "docs/config.md").read_text(encoding="utf-8")
PROVIDER = "--set provider=reviews.py:process"
NETWORK = "--set network=convolution.py:Network"
WORDS = ["bad", "good", "the", "phone", "is", "a"]

NUMBERS = """
from sampan.data import *

@provider({"x": sparse_vector(3), "y": dense_vector(1)}, check=True, check_fail_continue=True)
def linear(settings, filename):
    for n in range(200):
        yield ({n % 3: n / 64} if n else {7: 1}), [(n % 3 - 1) * n / 64]

@provider({"x": integer_value_sequence(3), "y": integer_value_sequence(3)})
def following(settings, filename):
    for n in range(200):
        x = [n // 3**k % 3 for k in range(5 + n % 4)]
        yield x, [(k + 1) % 3 for k in x]

@provider([integer_value(3), integer_value(3)])
def broken(settings, filename):
    yield 0, 0
    exit() if settings.quits else {}[4]

@provider([integer_value(3), integer_value(3)])
def nothing(settings, filename):
    return []

@provider([integer_value(3), integer_value(3)])
def beyond(settings, filename):
    yield 5 if "train" in filename else 0, 0
"""
TABLE = '{ name = "out", type = "Embedding", inputs = "%s", embedding_dim = 3 }'
BAG = """{ name = "out", type = "EmbeddingBag", mode = "sum", embedding_dim = 1, \
inputs = { input = "x", per_sample_weights = "x_weights" } }"""


def config(provider, layer):
    return f"""provider = "numbers_.py:{provider}"\ndata = "train.list"\nout = "runs/{provider}"
lr = 0.1\nnetwork.layers = [{layer}]\n"""


def reviews(count):
    """No two are alike."""
    rng, lines = random.Random(0), {}
    while (number := len(lines)) < count:
        words = [*rng.choices(WORDS[2:], k=rng.randint(1, 5)), WORDS[number % 2]]
        lines[f"{number % 2}\t{' '.join(rng.sample(words, len(words)))}\n"] = None
    return list(lines)


@pytest.fixture(scope="module", autouse=True)
def _own_import_path():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", list(sys.path))
        yield


@pytest.fixture(scope="module")
def project(tmp_path_factory, _own_import_path):
    """The page's files, with narrower layers, and its first run, made from another folder."""
    folder = tmp_path_factory.mktemp("project")
    for name, text in re.findall(r"```\w+\n# (\S+)\n(.*?)```", PAGE, re.DOTALL):
        (folder / name).write_text(text.replace("128", "16").replace("512", "16"))
    for name, lines in [("train", reviews(192)[:96]), ("test", reviews(192)[96:])]:
        (folder / f"{name}.txt").write_text("".join(lines))
        (folder / f"{name}.list").write_text(f"{name}.txt\n")
    (folder / "dict.txt").write_text("\n".join(WORDS))
    (folder / "new.txt").write_text("the phone is good\nbad phone\ngood unheard\n")
    (folder / "numbers_.py").write_text(NUMBERS)
    (folder / "linear.toml").write_text(config("linear", BAG))
    (folder / "following.toml").write_text(config("following", TABLE % "x"))
    for name in ("broken", "nothing", "beyond"):
        (folder / f"{name}.toml").write_text('valid = "test.list"\n' + config(name, TABLE % "1"))
    assert main(["train", str(folder / "lstm.toml"), "--lr", "0.02", "--epochs", "10"]) == 0
    return folder


@pytest.fixture
def sampan(project, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "project"))
    capsys.readouterr()
    return lambda command: (main(shlex.split(command)), *capsys.readouterr())


def scores_in(result):
    status, out, err = result
    assert status == 0, err
    numbers = out.partition("\n\n")[0]
    return {name: float(value) for name, value in map(str.split, numbers.splitlines())}


def test_the_quick_start_learns_and_answers(sampan):
    scores = scores_in(sampan(f"evaluate runs/lstm test.list {PROVIDER}"))
    assert scores | {"loss": 0} == {"loss": 0, "accuracy": 1, "f1": 1, "examples": 96, "skipped": 0}
    assert sampan(f"predict runs/lstm new.txt {PROVIDER}")[:2] == (0, "1\n0\n1\n")
    assert sampan(f"predict runs/lstm new.txt --out a.csv {PROVIDER}")[0] == 0
    rows = list(csv.reader(Path("a.csv").read_text("utf-8-sig").splitlines()))
    assert [row[:2] for row in rows] == [["input", "label"], ["1", "1"], ["2", "0"], ["3", "1"]]

    Path("reviews.py").unlink()
    model = tasks.load("runs/lstm")
    together = model.predict([[3, 4, 5, 2], [1, 4]])
    assert [answer["label"] for answer in together] == [1, 0]
    assert model.predict([[1, 4]])[0]["probabilities"] == pytest.approx(
        json.loads(rows[2][2]), abs=1e-5
    )


def test_a_network_in_python_is_run_only_when_the_user_names_it(sampan):
    arguments = '--set "network_args={vocabulary=7}" --lr 0.02 --epochs 4'
    trained = scores_in(sampan(f"train lstm.toml --out cnn {NETWORK} {arguments}"))
    assert trained["accuracy"] == 1
    assert scores_in(sampan(f"evaluate cnn test.list {PROVIDER} {NETWORK}")) == trained
    more = f"train lstm.toml --out again --model cnn {NETWORK} --steps 1 --lr 0"
    assert scores_in(sampan(more)) == trained
    wider = '--set "network_args={vocabulary=9}"'
    assert "do not fit" in sampan(f"evaluate cnn test.list {PROVIDER} {NETWORK} {wider}")[2]

    for name in ("reviews.py", "convolution.py"):
        Path(name).write_text("open('ran', 'w').close()")
    snapshot = sp.Snapshot.load("cnn/model.safetensors")
    snapshot.metadata["settings"]["provider"] = "reviews.py:process"
    snapshot.save("cnn/model.safetensors")
    assert "--set provider=FILE.py:NAME" in sampan("predict cnn new.txt")[2]
    assert "needs a network" in sampan("train custom train.list --out more --model cnn")[2]
    assert not Path("ran").exists()


@pytest.mark.on_numpy
def test_a_network_in_python_is_saved_with_its_graph(sampan, monkeypatch):
    runtime = pytest.importorskip("onnxruntime")
    job = Job.read("lstm.toml").with_settings({"steps": 2, "network_args": {"vocabulary": 7}})
    job = dataclasses.replace(job, out=Path("cnn"))
    model, scores = job.with_settings({"network": "convolution.py:Network"}).run()
    Path("convolution.py").unlink()
    assert (
        sp.Snapshot.load("cnn/model.safetensors").tensors.keys()
        == model.network.state_dict().keys()
    )

    tasks.load("cnn").save("again.safetensors")
    monkeypatch.setenv("SAMPAN_CC", "none")
    words = f"-m sampan evaluate again.safetensors test.list --json {PROVIDER}".split()
    printed = subprocess.run([sys.executable, *words], stdout=subprocess.PIPE, check=True).stdout
    assert json.loads(printed)["loss"] == pytest.approx(scores["loss"], rel=1e-5)

    assert sampan("export cnn cnn.onnx")[0] == 0
    words, lengths = sp.tensor([[1, 2, 3, 4, 5]]), sp.tensor([4])
    inputs = {"words": words.numpy(), "words_lengths": lengths.numpy()}
    (found,) = runtime.InferenceSession("cnn.onnx").run(None, inputs)
    assert_close(found, model.network(words, lengths))


@pytest.mark.filterwarnings("default::UserWarning")
@pytest.mark.on_numpy
def test_a_network_that_cannot_be_traced_keeps_its_weights(sampan):
    source = Path("convolution.py").read_text()
    unrolled = "sum(features[..., t, None] for t in range(words.shape[1])).transpose"
    source = source.replace("features.transpose", unrolled).replace("), lengths))", ")))")
    Path("convolution.py").write_text(source)
    arguments = '--set "network_args={vocabulary=7}" --steps 1'
    status, _, err = sampan(f"train lstm.toml --out cnn {NETWORK} {arguments}")
    assert (status, "cannot be traced" in err) == (0, True), err
    assert "--set network=FILE.py:NAME" in sampan(f"evaluate cnn test.list {PROVIDER}")[2]
    assert scores_in(sampan(f"evaluate cnn test.list {PROVIDER} {NETWORK}"))["examples"] == 96


def test_regression_on_sparse_vectors_holds_out_a_share_and_reports_drops(sampan, caplog):
    scores = scores_in(sampan("train linear.toml --epochs 20 --set held_out=0.25"))
    assert scores["rmse"] < 0.05
    assert (35 < scores["examples"] < 65, scores["skipped"]) == (True, 1)
    assert any(message.startswith("linear: dropped 1 of") for message in caplog.messages)
    weights = tasks.load("runs/linear").network["out"].weight.flatten().tolist()
    assert weights == pytest.approx([-1, 0, 1], abs=0.05)
    status, _, err = sampan("predict runs/linear train.list --set provider=numbers_.py:linear")
    assert status == 1
    assert "sample 1 (yielded by numbers_.py, line 7)" in err


def test_sequences_of_labels_ignore_their_padding(sampan):
    assert scores_in(sampan("train following.toml --set metrics=accuracy,f1"))["f1"] == 1
    answers = tasks.load("runs/following").predict([[0, 1, 2], [2], []])
    assert answers == [{"labels": [1, 2, 0]}, {"labels": [0]}, {"labels": []}]


PASSAGES = """
from pathlib import Path
from sampan import nn
from sampan.data import *

words = integer_value_sequence(3)

@provider({"question": words, "passage": words, "y": words})
def copied(settings, filename):
    for n in range(60):
        passage = [(n + k * k) % 3 for k in range(1 + n % 4)]
        yield [0] * (1 + n % 2), passage, passage

class Reader(nn.Module):
    def __init__(self):
        self.table = nn.Embedding(3, 3)

    def forward(self, question, question_lengths, passage, passage_lengths):
        return self.table(passage)

@provider({"x": dense_vector(1), "y": integer_value(2)})
def measured(settings, filename):
    for line in Path(filename).read_text().split():
        yield [float(line)], int(float(line) > 0)
"""


@pytest.mark.on_numpy
def test_labels_are_as_many_as_the_steps_of_the_input_that_they_follow(tmp_path):
    (code := tmp_path / "passages.py").write_text(PASSAGES)
    names = {"network": f"{code}:Reader", "provider": f"{code}:copied"}
    custom.train(code, tmp_path / "run", lr=0.5, steps=12, **names)
    model = tasks.load(tmp_path / "run", "cpu")
    for questions in ([0], [0]), ([0], [0, 0, 0]):  # the second pad to the passages' length
        passages = [[2, 1, 0], [1]]
        answers = model.predict(zip(questions, passages, strict=True))
        assert [answer["labels"] for answer in answers] == passages


@pytest.mark.on_numpy
def test_a_sample_that_gives_nan_gets_no_label_and_any_edit_stops_resuming(tmp_path):
    (code := tmp_path / "passages.py").write_text(PASSAGES)
    rows = ("1".ljust(999) + "\n") * 70
    (data := tmp_path / "a.txt").write_text(rows + "+1\n")
    layer = {"name": "out", "type": "Linear", "inputs": "x", "in_features": 1, "out_features": 2}
    names = {"network": {"layers": [layer]}, "provider": f"{code}:measured"}
    (valid := tmp_path / "b.txt").write_text("2\n")
    model, _ = custom.train(data, tmp_path / "run", valid, steps=1, lr=0.5, **names)
    (tmp_path / "new.txt").write_text("nan\n1\n")
    assert [x["label"] for x in model.predict_files(tmp_path / "new.txt").outputs] == [None, 1]

    data.write_text(rows + "-1\n")
    with pytest.raises(ValueError, match="examples with the hash"):
        custom.train(data, tmp_path / "run", valid, resume=True, **names)


NOISE = """
from pathlib import Path
from sampan.data import *

@provider({"x": integer_value(400), "jitter": dense_vector(1), "y": integer_value(2)})
def noise(settings, filename):
    for line in Path(filename).read_text().splitlines():
        x, y = map(int, line.split())
        yield x, [settings.rng.random() * settings.is_train], y
"""


@pytest.mark.on_numpy
@pytest.mark.filterwarnings("ignore:there are no validation scores")
def test_random_labels_are_never_validated_on_what_was_learnt(tmp_path, monkeypatch):
    """A table learns them by heart. The provider varies its samples for training."""
    monkeypatch.chdir(tmp_path)
    Path("noise.py").write_text(NOISE)
    labels = random.Random(0).choices("01", k=400)
    for name, numbers in {"a": range(300), "copy": range(299, -1, -1), "more": range(400)}.items():
        Path(name).write_text("".join(f"{n} {labels[n]}\n" for n in numbers))
    table = {"name": "out", "type": "Embedding", "inputs": "x", "embedding_dim": 2}
    names = {"network": {"layers": [table]}, "provider": "noise.py:noise"}

    def train(*arguments, **settings):
        return custom.train(*arguments, lr=3, epochs=2, batch_size=300, **names, **settings)

    model, scores = train(["a", "copy"], "doubled", held_out=0.4)
    assert (scores["examples"], scores["accuracy"] < 0.65) == (240, True)
    assert model.evaluate("a")["accuracy"] > 0.7
    _, scores = train("a", "continued", model="doubled", held_out=0.4, seed=1)
    assert (scores["examples"], scores["accuracy"] < 0.65) == (60, True)
    model, scores = train("a", "overlapping", "more")
    assert (scores["examples"], scores["accuracy"] < 0.65) == (100, True)
    assert model.evaluate("a")["accuracy"] > 0.95
    assert train("copy", "known", model="overlapping")[1] == {}


@pytest.mark.on_numpy
def test_distinct_samples_are_held_out_as_a_stream_splits_them(sampan):
    Path("both.list").write_text("train.txt\ntest.txt")
    job = dataclasses.replace(Job.read("lstm.toml"), data=[Path("both.list")], valid=[], out="a")
    model, scores = job.with_settings({"steps": 1, "seed": 3}).run()
    process = user_code.load("reviews.py:process", "provider")
    _, held = process("both.list", is_train=False, dictionary="dict.txt").split(0.1, 3)
    batches = sp.data.Loader(held, [*held.fields.values()], 100)
    ((words, lengths, labels),) = batches
    expected = sp.nn.functional.cross_entropy(model.network(words, lengths), labels)
    assert (scores["examples"], scores["loss"]) == (len(labels), pytest.approx(expected.item()))


def test_each_class_is_scored(sampan):
    Path("mixed.txt").write_text("1\tgood\n" * 3 + "0\tgood\n" + "0\tbad\n" * 2)
    scores = json.loads(sampan(f"evaluate runs/lstm mixed.txt --json {PROVIDER}")[1])
    assert scores["classes"] == {
        "0": {"precision": 1, "recall": 2 / 3, "f1": 4 / 5, "count": 3},
        "1": {"precision": 3 / 4, "recall": 1, "f1": 6 / 7, "count": 3},
    }
    assert scores["f1"] == pytest.approx((4 / 5 + 6 / 7) / 2)


def test_class_weights_reach_the_loss(sampan):
    def loss(arguments):
        command = f"train following.toml --lr 0 --steps 1 --out {len(arguments)} {arguments}"
        return scores_in(sampan(command))["loss"]

    assert loss("--set loss_args={weight=[2,2,2]}") == loss("")
    assert loss("--set loss_args={weight=[10,1,1]}") != loss("--seed 0")


def test_a_resumed_run_ends_as_an_unbroken_one(sampan, monkeypatch):
    command = "train following.toml --epochs 3 --set save_every=4 --resume --out"
    assert sampan(f"{command} whole")[0] == 0

    def crash(self, run, loss):
        if run.step == 9:
            raise OSError("power cut")

    with monkeypatch.context() as patch:
        patch.setattr("sampan.training.Callback.on_step", crash)
        assert sampan(f"{command} broken")[0] == 1
    assert "resuming after step 8" in sampan(f"{command} broken")[2]
    whole, broken = (Path(name, "model.safetensors").read_bytes() for name in ("whole", "broken"))
    assert whole == broken


def test_training_continues_with_a_longer_dictionary(sampan):
    Path("dict.txt").write_text("\n".join([*WORDS, "unheard"]))
    scores = scores_in(sampan("train lstm.toml --model runs/lstm --out more --steps 1"))
    assert scores["accuracy"] == 1
    assert tasks.load("more").network["embed"].weight.shape[0] == 8
    Path("dict.txt").write_text("good")
    assert "has the shape (7, 16)" in sampan("train lstm.toml --model runs/lstm --out less")[2]


def test_only_vocabularies_and_classes_may_grow(sampan):
    Path("dict.txt").write_text("\n".join([*WORDS, "unheard"]))
    text = Path("lstm.toml").read_text()
    Path("lstm.toml").write_text(text.replace("hidden_size = 16", "hidden_size = 17"))
    status, _, err = sampan("train lstm.toml --model runs/lstm --out wider")
    assert status == 1
    assert "has the shape (64, 16), but this network has (68, 16); only vocabularies" in err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("broken.toml --set provider_args={quits=false}", "line 18: KeyError: 4; while"),
        ("broken.toml --set provider_args={quits=true}", "line 18: SystemExit"),
        ("nothing.toml", "nothing yielded no samples from train.txt"),
        ("beyond.toml", "with check=True, the provider names the sample"),
        ("linear.toml --set provider=numbers_.py", "must have the form FILE.py:NAME"),
        ("linear.toml --set provider=lost.py:x", "lost.py: No such file"),
        ("linear.toml --set provider=numbers_.py:x", "no 'x'; it defines: linear, following"),
        ("linear.toml --set provider=reviews.py:start", "is not a provider"),
        ("linear.toml --set provider=reviews.py:process", "provider_args: start() missing"),
        ("linear.toml --set provider=dict.txt:x", "dict.txt, line 5: invalid syntax"),
        ("linear.toml --set provider_args=3", "provider_args must be a table"),
        ("linear.toml --set network=convolution.py:Network", "network_args: Network.__init__"),
        ("linear.toml --set loss=nll", "loss must be one of mse, l1"),
        ("linear.toml --set metrics=f1", "the metrics for mse are rmse"),
        ("linear.toml --label x", "the label is sparse_vector(3), but must be"),
        ("linear.toml --label z", "must give the label 'z'"),
        ("linear.toml --set optimizer_args={momentum=1}", "unexpected keyword argument 'momentum'"),
        ("linear.toml --set held_out=1e-6", "too few to hold any out; give --valid"),
        ("linear.toml --model lstm", "must name an earlier run"),
        ("custom train.list --out x", "the custom task needs a network"),
    ],
)
def test_a_mistake_is_told_in_one_line(sampan, command, message):
    status, out, err = sampan(f"train {command}")
    assert (status, out) == (1, "")
    assert message in err.splitlines()[-1]


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("convolution.py", ".relu()", ".relux()", "convolution.py, line 12: AttributeError"),
        ("convolution.py", "words, lengths)", "words)", "is called with (words, words_lengths)"),
        ("convolution.py", "filters, 2)", "filters, 3)", "must return one tensor of shape"),
        ("lstm.toml", "epochs", "epoks", "lstm.toml: there is no setting 'epoks'; did you mean"),
        ("lstm.toml", "= 15", "15", "lstm.toml: Expected '=' after a key"),
        ("lstm.toml", '"train.list"', "3", "data must be a path in quotes"),
        ("test.txt", "0\t", "2\t", "test.txt, sample 1 (yielded by"),
        ("train.txt", "0\t", "x\t", "reviews.py, line 19: ValueError: invalid literal"),
    ],
)
def test_a_mistake_in_a_file_is_placed(sampan, file, old, new, message):
    Path(file).write_text(Path(file).read_text().replace(old, new, 1))
    status, _, err = sampan(
        f"train lstm.toml --out x {NETWORK} --set network_args={{vocabulary=7}}"
    )
    assert status == 1
    assert message in err.splitlines()[-1]


@pytest.mark.parametrize("types", [None, [], [{"name": "x"}], [3], "text"])
def test_a_damaged_model_is_refused(sampan, types):
    snapshot = sp.Snapshot.load("runs/lstm/model.safetensors")
    snapshot.metadata["input_types"] = types
    snapshot.save("bad.safetensors")
    assert "is a damaged model" in sampan(f"evaluate bad.safetensors test.list {PROVIDER}")[2]


def test_any_task_runs_from_a_config_whose_paths_are_its_own(tmp_path):
    (tmp_path / "first").mkdir()
    (tmp_path / "first/settings.json").touch()
    text = 'task = "language-model"\ndata = ["a.txt"]\nout = "o"\nepochs = 2\nbatch-size = 4\n'
    (tmp_path / "job.toml").write_text(f'\ufeff{text}model = "first"', "utf-8", newline="\r\n")
    job = Job.read(tmp_path / "job.toml").with_settings({"steps": "3"})
    settings = {"batch_size": 4, "model": str(tmp_path / "first"), "steps": "3"}
    assert job == Job("language-model", [tmp_path / "a.txt"], [], tmp_path / "o", settings)


def test_ini_values_are_json(tmp_path):
    path = tmp_path / "config"
    path.write_text('[train]\nRate = 0.5 # a remark\nname = "50% # kept"\nsizes = [1, 2]\n')
    assert read_config(path) == {"train": {"rate": 0.5, "name": "50% # kept", "sizes": [1, 2]}}
    path.write_text("[train]\nname = bare\n")
    with pytest.raises(ValueError, match=r"\[train\] name: bare is not JSON"):
        read_config(path)
