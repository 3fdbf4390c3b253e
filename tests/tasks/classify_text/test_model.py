import csv
import json
import random
import shutil
import sys

import pytest
from helpers import real_data
from published_bert import MINI_LM, from_hub, write_tiny

import sampan as sp
from sampan import tasks
from sampan.cli import main
from sampan.ir.node import allows_tf32
from sampan.tasks import classify_text
from sampan.training.trainer import Loop

pytestmark = pytest.mark.on_numpy

SMALL = {"embedding": 8, "hidden": 8, "dropout": 0, "lr": 0.05}
CUES = {"pos": ["good", "好"], "neg": ["bad", "差"]}


def sentence(rng, *cues):
    words = [*rng.choices(["the", "food", "was", "very"], k=rng.randint(1, 4)), *cues]
    return " ".join(rng.sample(words, len(words)))


def reviews(count, seed=0, cues=CUES):
    rng = random.Random(seed)
    labels = [list(cues)[n % len(cues)] for n in range(count)]
    return [(sentence(rng, rng.choice(cues[label])), label) for label in labels]


def table(path, rows, header=("review", "label"), encoding="utf-8"):
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file).writerows([header, *rows])
    return path


def train(files, out, valid=None, **settings):
    return classify_text.train(files, out, valid, **{"steps": 30, "device": "cpu", **settings})


def labels_of(model, texts):
    return [answer["label"] for answer in model.predict(texts)]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return table(tmp_path_factory.mktemp("data") / "reviews.csv", reviews(100))


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    train(data, out)
    return out


@pytest.fixture
def tiny(tmp_path):
    pytest.importorskip("tokenizers", reason="install the hub extra")
    return write_tiny(tmp_path / "tiny")


@pytest.mark.parametrize("name", ["bow", "average", "cnn", "lstm", "gru"])
def test_each_model_learns_and_answers_alike_from_its_file_in_any_batch(name, data, tmp_path):
    model, scores = train(data, tmp_path, model=name, **({} if name == "bow" else SMALL))
    assert (scores["accuracy"], scores["f1"], scores["examples"]) == (1, 1, 10)
    assert [row["count"] for row in scores["classes"].values()] == [5, 5]

    texts = ["the food was very very good", "", "菜很差", "never seen", "BAD", "was 好 the"]
    together = model.predict(texts)
    assert [together[n]["label"] for n in (0, 2, 4, 5)] == ["pos", "neg", "neg", "pos"]
    loaded = tasks.load(tmp_path, "cpu")
    for text, answer in zip(texts, together, strict=True):
        (alone,) = loaded.predict([text])
        assert alone["probabilities"] == pytest.approx(answer["probabilities"], abs=2e-6)
        assert sum(alone["probabilities"].values()) == pytest.approx(1, abs=2e-6)


def test_tf32_is_on_while_a_task_trains_with_it(data, tmp_path, monkeypatch):
    seen, fit = [], sp.Trainer.fit
    monkeypatch.setattr(
        sp.Trainer, "fit", lambda *a, **k: seen.append(allows_tf32()) or fit(*a, **k)
    )
    train(data, tmp_path, model="bow", precision="tf32")
    assert (set(seen), allows_tf32()) == ({True}, False)
    assert tasks.load(tmp_path, "cpu").settings.precision == "tf32"


def test_a_table_without_its_label_column_gets_a_prediction_for_each_row(run, tmp_path, capsys):
    rows = [(1, "very bad"), (2, ""), (3, "the food\nwas good")]
    path = table(tmp_path / "new.csv", rows, ("id", "Review"))
    assert main(["predict", str(run), str(path)]) == 0
    first, _, last = capsys.readouterr().out.splitlines()
    assert (first, last) == ("neg", "pos")

    assert main(["predict", str(run), str(path), "--out", str(tmp_path / "out.csv")]) == 0
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *written = csv.reader(file)
    assert header == ["id", "Review", "label", "probabilities_neg", "probabilities_pos"]
    assert [row[:2] for row in written] == [[str(number), text] for number, text in rows]


def test_other_layouts_are_read(run, tmp_path):
    model = tasks.load(run, "cpu")
    (tmp_path / "plain.txt").write_text("good food\nvery bad\n")
    assert model.predict_files(tmp_path / "plain.txt").lines == ["pos", "neg"]
    (tmp_path / "marked.txt").write_text("__label__pos good food\n__label__pos very bad\n")
    assert model.evaluate(tmp_path / "marked.txt")["accuracy"] == 0.5
    path = table(tmp_path / "gb.csv", [("差", "好\n好", "pos")], ("甲", "乙", "丙"), "gb18030")
    assert model.evaluate(path, text="乙", label="丙", encoding="gb18030")["accuracy"] == 1


def test_an_unseen_label_is_an_error_of_the_model(run, data, tmp_path):
    path = table(tmp_path / "test.csv", [("good", "pos"), ("good", "meh"), ("bad", "neg")])
    scores = tasks.load(run, "cpu").evaluate(path)
    assert (scores["accuracy"], scores["unseen"], scores["examples"]) == (2 / 3, 1, 3)
    assert scores["classes"]["meh"] == {"precision": 0, "recall": 0, "f1": 0, "count": 1}
    assert train(data, tmp_path / "out", path)[1]["accuracy"] == 2 / 3


def test_limits_are_stored_and_truncations_are_counted(tmp_path, capsys):
    path = table(tmp_path / "long.csv", [(f"{x} a b c d", y) for x, y in reviews(20)])
    _, scores = train(path, tmp_path / "out", steps=2, max_length=5, max_vocabulary=20)
    assert "18 examples to learn from (18 truncated)" in capsys.readouterr().err
    assert scores["truncated"] == 2
    model = tasks.load(tmp_path / "out", "cpu")
    assert model.network.weight.shape == (20, 2)
    cut, whole = model.predict(["the food was very very bad", "the food was very very"])
    assert cut == whole
    assert "1 of 2 examples are too long" in capsys.readouterr().err


def test_a_refit_learns_the_held_out_examples_too(tmp_path):
    rows = [(f"{chr(0x4E00 + n)}", ["x", "y"][n % 2]) for n in range(40)]
    path = table(tmp_path / "arbitrary.csv", rows)
    first, _ = train(path, tmp_path / "first", refit=False)
    _, refit_scores = train(path, tmp_path / "second")
    assert first.evaluate(path)["accuracy"] < 1
    assert tasks.load(tmp_path / "second", "cpu").evaluate(path)["accuracy"] == 1
    assert refit_scores["accuracy"] < 1


@pytest.mark.parametrize("stop", [7, 40], ids=["in the first training", "in the refit"])
def test_a_resumed_run_ends_as_an_unbroken_one(stop, run, data, tmp_path, monkeypatch):
    steps, learn = iter(range(stop, -1, -1)), Loop._learn

    def dying(*arguments):
        if not next(steps):
            raise KeyboardInterrupt
        learn(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Loop, "_learn", dying)
        with pytest.raises(KeyboardInterrupt):
            train(data, tmp_path)
    resumed, _ = train(data, tmp_path, resume=True)
    assert resumed.network.weight.tolist() == tasks.load(run, "cpu").network.weight.tolist()


def test_a_resumed_run_keeps_the_settings_that_it_is_not_told(data, tmp_path):
    classify_text.train(data, tmp_path, epochs=1, lr=3, max_length=4)
    saved = (tmp_path / "model.safetensors").read_bytes()
    classify_text.train(data, tmp_path, resume=True)
    assert (tmp_path / "model.safetensors").read_bytes() == saved
    with pytest.raises(ValueError, match=r"settings\.lr was 3\.0, and is now 15\.0"):
        classify_text.train(data, tmp_path, resume=True, lr=15)


def test_any_share_is_held_out_unless_there_are_validation_files(tmp_path):
    data = table(tmp_path / "a.csv", [(f"{x} {n}", y) for n, (x, y) in enumerate(reviews(100))])
    assert train(data, tmp_path / "a", held_out=0.3, steps=1)[1]["examples"] == 30
    with pytest.raises(ValueError, match="held_out has no use with --valid"):
        train(data, tmp_path / "b", data, held_out=0.3)


@pytest.mark.parametrize("settings", [{}, {"model": "average", **SMALL}], ids=["bow", "average"])
def test_a_run_is_continued_with_new_words_and_classes(settings, data, tmp_path):
    train(data, tmp_path / "old", refit=False, **settings)
    path = table(tmp_path / "new.csv", reviews(40, cues={"ask": ["why"], "neg": ["bad"]}))
    frozen, _ = train(path, tmp_path / "frozen", model=tmp_path / "old", lr=0, steps=1)
    assert frozen.classes == ("neg", "pos", "ask")
    assert labels_of(frozen, ["good", "差"]) == ["pos", "neg"]
    train(path, tmp_path / "new", model=tmp_path / "old", lr=settings.get("lr", 15))
    assert labels_of(tasks.load(tmp_path / "new", "cpu"), ["the why", "bad"]) == ["ask", "neg"]


@pytest.mark.parametrize("settings", [{}, {"model": "average", **SMALL}], ids=["bow", "average"])
def test_a_pair_of_texts_is_compared(settings, tmp_path):
    words = ["red", "green", "blue"]
    rows = [(a, b, "same" if a == b else "other") for a in words for b in words] * 10
    path = table(tmp_path / "pairs.csv", rows, ("left", "right", "label"))
    model, _ = train(path, tmp_path / "out", text="left,right", **settings, steps=60)
    assert labels_of(model, [("red", "red"), ("red", "blue")]) == ["same", "other"]
    assert tasks.load(tmp_path / "out", "cpu").evaluate(path)["accuracy"] == 1
    with pytest.raises(ValueError, match="example 1 must be 2 texts, not"):
        model.predict(["red"])
    with pytest.raises(ValueError, match="reads the columns left, right, but is given left;"):
        model.evaluate(path, text="left")


def test_a_full_bag_still_learns_new_words(data, tmp_path):
    train(data, tmp_path / "old", max_vocabulary=50, steps=1)
    rows = [("退款", "refund"), ("发票", "invoice")] * 20
    path = table(tmp_path / "new.csv", rows)
    model, _ = train(path, tmp_path / "new", model=tmp_path / "old", max_vocabulary=50)
    assert labels_of(model, ["退款", "发票"]) == ["refund", "invoice"]


def test_with_validation_files_the_best_epoch_is_kept(data, tmp_path):
    opposite = table(tmp_path / "valid.csv", reviews(20, cues={"neg": ["good"], "pos": ["bad"]}))
    _, scores = train(data, tmp_path / "out", opposite)
    records = map(json.loads, (tmp_path / "out/metrics.jsonl").read_text().splitlines())
    losses = [record["valid_loss"] for record in records if "valid_loss" in record]
    assert scores["loss"] == pytest.approx(min(losses), rel=1e-4)
    assert min(losses) < losses[-1]


def test_labels_of_which_the_model_knows_none_are_refused(run, tmp_path):
    path = table(tmp_path / "other.csv", [("good", "1.0"), ("bad", "0.0")])
    with pytest.raises(ValueError, match=r"no label, such as '0\.0', is one of the model's"):
        tasks.load(run, "cpu").evaluate(path)


def test_several_labels_a_row(run, tmp_path):
    rng = random.Random(0)
    topics = [rng.sample(["rice", "tea", "soup"], rng.randint(1, 3)) for _ in range(100)]
    path = table(tmp_path / "topics.csv", [(sentence(rng, *x), "|".join(x)) for x in topics])
    _, scores = train(path, tmp_path / "out", separator="|", steps=60)
    assert (scores["accuracy"], scores["micro_f1"]) == (1, 1)
    predictions = tasks.load(tmp_path / "out", "cpu").predict_files(path)
    assert [set(line.split("|")) for line in predictions.lines] == list(map(set, topics))
    with pytest.raises(ValueError, match=r"line \d+ has \d labels, but the model learnt from"):
        tasks.load(run, "cpu").evaluate(path, separator="|")


def test_class_weights_change_the_odds(tmp_path):
    path = table(tmp_path / "skewed.csv", [("same", "common")] * 27 + [("same", "rare")] * 3)
    for number, (weights, share) in enumerate([("", 0.1), ("balanced", 0.5), ("rare:27", 0.75)]):
        with pytest.warns(UserWarning, match="no validation scores"):
            model, _ = train(path, tmp_path / str(number), class_weights=weights, lr=4, steps=20)
        assert model.predict(["same"])[0]["probabilities"]["rare"] == pytest.approx(share, abs=0.02)


def test_embeddings_start_from_given_vectors(data, tmp_path, capsys):
    (tmp_path / "vectors.txt").write_text("good 1 2 3\nbad 4 5 6\nabsent 7 8 9\n")
    train(data, tmp_path / "out", model="average", vectors=tmp_path / "vectors.txt", lr=0, steps=1)
    assert "2 with given vectors" in capsys.readouterr().err
    saved = sp.Snapshot.load(tmp_path / "out/model.safetensors")
    assert saved.tensors["embed.weight"][saved.metadata["vocabulary"].index("bad")].tolist() == [
        4,
        5,
        6,
    ]
    (tmp_path / "vectors.txt").unlink()
    assert len(tasks.load(tmp_path / "out", "cpu").predict(["good"])) == 1


def test_a_fine_tuned_encoder_needs_only_its_model_file(tiny, data, tmp_path, monkeypatch):
    _, scores = train(data, tmp_path / "out", model=tiny, lr=0.02, dropout=0)
    assert scores["accuracy"] == 1
    shutil.rmtree(tiny)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    model = tasks.load(tmp_path / "out/model.safetensors", "cpu")
    assert labels_of(model, ["the food was GOOD", "差"]) == ["pos", "neg"]
    assert train(data, tmp_path / "more", model=tmp_path / "out", steps=1)[1]["accuracy"] == 1

    encoded = model._method.encode([("badly", "好"), ("the " * 20, "good")], max_length=256)
    assert [x.tolist() for x in encoded.arrays["tokens"]] == [
        [2, 9, 10, 3, 11, 3],
        [2, 4, 4, 4, 4, 4, 4, 3, 8, 3],  # the encoder has ten positions
    ]
    assert (encoded.arrays["segments"][0].tolist(), encoded.truncated) == ([0, 0, 0, 0, 1, 1], 1)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(ImportError, match=r"needs tokenizers; install the hub extra"):
        tasks.load(tmp_path / "out", "cpu")


@pytest.mark.slow
def test_a_published_encoder_brings_its_knowledge(tmp_path):
    pytest.importorskip("tokenizers", reason="install the hub extra")
    from_hub(MINI_LM, "model.safetensors")
    rows = [(x, "animal") for x in ("dog", "cat", "horse", "cow")]
    rows += [(x, "city") for x in ("paris", "rome", "tokyo", "madrid")]
    valid = table(
        tmp_path / "valid.csv",
        [("sheep", "animal"), ("rabbit", "animal"), ("berlin", "city"), ("lisbon", "city")],
    )
    path = table(tmp_path / "train.csv", rows)
    _, scores = train(path, tmp_path / "out", valid, model=MINI_LM, steps=6, batch_size=4, lr=3e-4)
    assert scores["accuracy"] == 1


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([("a b", "x")] * 9, {}, "column 'label': every example has the label 'x'"),
        ([("a b", n) for n in range(30)], {}, "30 examples have 30 different labels"),
        (reviews(20), {"model": "cnnn"}, "model must .*one of bow, average, cnn, lstm, gru"),
        (reviews(20), {"vectors": "v.txt"}, "vectors is not for bow; choose --model average"),
    ],
)
def test_mistakes_are_refused_before_training(rows, settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        train(table(tmp_path / "data.csv", rows), tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "damage",
    [{"features": 10**12}, {"features": "many"}, {"classes": ["a", "a"]}, {"classes": None}],
    ids=json.dumps,
)
def test_a_damaged_model_is_refused(damage, run, tmp_path):
    saved = sp.Snapshot.load(run / "model.safetensors")
    sp.Snapshot(saved.tensors, saved.metadata | damage).save(tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="is a damaged model"):
        tasks.load(tmp_path, "cpu")


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"threshold": 0.9}, "threshold"),
        ({"refit": True}, "refit"),
        ({"model": "cnn", "vectors": "glove.txt", "embedding": 50}, "embedding"),
        ({"model": "owner/name", "max_vocabulary": 100}, "max_vocabulary"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(data, tmp_path, settings, name):
    with pytest.raises(ValueError, match=f"the setting {name} "):
        train(data, tmp_path, data, **settings)


def test_a_model_of_single_labels_refuses_a_threshold(data, run):
    model = tasks.load(run, "cpu")
    for use, given in [(model.predict, ["good"]), (model.evaluate, data)]:
        with pytest.raises(ValueError, match="threshold is for examples with several labels"):
            use(given, threshold=0.9)


def test_the_names_of_columns_are_not_taken_for_examples(run):
    class Frame(list):
        columns = ("review",)

    for examples in ({"review": ["good", "bad"]}, Frame(["review"])):
        with pytest.raises(TypeError, match="give one of its columns"):
            tasks.load(run, "cpu").predict(examples)


@pytest.mark.slow
def test_the_default_is_level_with_a_linear_svm_on_real_data(tmp_path):
    folder = real_data("sst2")
    model, _ = classify_text.train(
        folder / "stsa.binary.train", tmp_path, folder / "stsa.binary.dev", device="cpu"
    )
    assert model.evaluate(folder / "stsa.binary.test")["accuracy"] >= 0.813
