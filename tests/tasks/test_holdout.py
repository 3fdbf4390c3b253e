"""Validation never scores what was learnt. The tasks on images and providers test their own."""

import datetime
import random
from pathlib import Path

import numpy as np
import pytest

import sampan as sp
from sampan import tasks
from sampan.data import Dataset
from sampan.tasks import holdout
from sampan.tasks.holdout import Learnt, Part, Splitter

pytestmark = pytest.mark.on_numpy


def words(rng, count=4):
    return [f"w{rng.randrange(60)}" for _ in range(count)]


def hashes(inputs):
    return Part.of(None, ((x, None) for x in inputs)).inputs


# By task: its file's name and header, a random example, the score that counts them, and settings
CASES = {
    "classify-text": (
        "a.csv",
        "text,label\n",
        lambda rng, n: f"{' '.join(words(rng))},{'ab'[n % 2]}\n",
        "examples",
        {"refit": False},
    ),
    "tag": (
        "a.conll",
        "",
        lambda rng, n: "".join(f"{x} {rng.choice('NV')}\n" for x in words(rng)) + "\n",
        "examples",
        {"embedding": 4, "filters": 4, "hidden": 4, "layers": 1},
    ),
    "translate": (
        "a.csv",
        "source,target\n",
        lambda rng, n: f"{' '.join(words(rng))},{words(rng)[0]}\n",
        "examples",
        {"hidden": 4, "beam": 1},
    ),
    "recommend": (
        "a.csv",
        "user,item,rating\n",
        lambda rng, n: f"u{n % 2},i{rng.random()},{rng.randint(1, 5)}\n",
        "examples",
        {"factors": 2},
    ),
    "series": (
        "a.csv",
        "level\n",
        lambda rng, n: f"{rng.random()}\n",
        "examples",
        {"window": 1, "hidden": 4},
    ),
    "language-model": (
        "a.txt",
        "",
        lambda rng, n: " ".join(words(rng, 19)) + "\n",
        "tokens",
        {"unit": "word", "embedding": 4, "hidden": 4, "layers": 1},
    ),
}


class Case:
    def __init__(self, task):
        self.task = task
        self._name, self._header, draw, self._score, self._settings = CASES[task]
        rng = random.Random(0)
        self.rows = [draw(rng, n) for n in range(120)]

    def file(self, prefix, rows):
        (path := Path(prefix + self._name)).write_text(self._header + "".join(rows))
        return path

    def count_scored(self, rows, out, valid=None, **settings):
        files = self.file("", rows), out, valid and self.file("valid-", valid)
        _, scores = tasks.train(self.task, *files, steps=1, **self._settings | settings)
        return scores.get(self._score, 0) / (20 if self._score == "tokens" else 1)


@pytest.fixture(params=CASES)
def case(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Case(request.param)


def test_validation_files_lose_what_the_training_files_have(case, capsys):
    assert case.count_scored(case.rows[:100], "a", case.rows) == pytest.approx(20, abs=1)
    assert "of the validation data is left out" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="no validation scores"):
        assert case.count_scored(case.rows, "b", case.rows) == 0


def test_what_a_parent_or_a_grandparent_has_learnt_is_not_held_out(case):
    assert case.count_scored(case.rows, "first") == 12
    tasks.load("first").save("alone.safetensors")
    scored = case.count_scored(case.rows, "second", model="alone.safetensors", seed=1, held_out=0.5)
    assert 6 <= scored <= 12

    assert case.count_scored(case.rows[:100], "all", case.rows[100:])
    assert case.count_scored(case.rows[100:110], "other", case.rows[110:], model="all")
    with pytest.warns(UserWarning, match="no validation scores, since this run or the earlier"):
        assert case.count_scored(case.rows[:100], "again", model="other") == 0


@pytest.mark.parametrize("case", ["classify-text"], indirect=True)
def test_a_continued_run_resumes_with_its_split_even_if_its_parent_is_not_named(case):
    case.count_scored(case.rows, "first", model="average")
    scored = case.count_scored(case.rows, "second", model="first", seed=1)
    with pytest.raises(ValueError, match="vocabulary has changed") as refusal:
        case.count_scored(case.rows, "second", resume=True)
    assert "examples" not in str(refusal.value)
    assert case.count_scored(case.rows, "second", resume=True, model="first") == scored


@pytest.mark.parametrize("case", ["classify-text", "tag", "translate", "recommend"], indirect=True)
def test_duplicates_stay_on_one_side(case, capsys):
    assert case.count_scored(case.rows * 3, "run") == 36
    assert "left out" not in capsys.readouterr().err


@pytest.mark.parametrize("case", ["language-model"], indirect=True)
@pytest.mark.parametrize("line_end", ["\n", " "])
def test_the_end_of_a_text_that_was_given_twice_is_not_scored(case, line_end):
    rows = [row.replace("\n", line_end) for row in case.rows]
    new = [" ".join(row.split()[::-1]) + line_end for row in case.rows[:40]]
    scored = case.count_scored([*rows, *rows, *new], "run", held_out=0.5)
    assert 35 <= scored <= 50  # of 140; a long line is told apart only piece by piece


@pytest.mark.parametrize("case", ["classify-text"], indirect=True)
def test_random_labels_validate_at_chance(case):
    path = case.file("", case.rows * 3)
    model, scores = tasks.train(case.task, path, "run", steps=200, held_out=0.4)
    assert scores["accuracy"] < 0.7 < 0.95 < model.evaluate(path)["accuracy"]
    with pytest.warns(UserWarning, match="no validation scores"):  # the refit has learnt them all
        assert tasks.train(case.task, path, "again", model="run", steps=1)[1] == {}


@pytest.mark.parametrize("case", ["classify-text"], indirect=True)
def test_a_parent_that_does_not_say_what_it_learnt_is_pointed_out(case):
    case.count_scored(case.rows, "run")
    snapshot = sp.Snapshot.load("run/model.safetensors")
    del snapshot.metadata["learnt"]
    snapshot.save("old.safetensors")
    with pytest.warns(UserWarning, match="does not say all that it has learnt"):
        case.count_scored(case.rows[:20], "later", model="old.safetensors")
    with pytest.warns(UserWarning, match="does not say all that it has learnt"):
        case.count_scored(case.rows, "grandchild", model="later")


@pytest.mark.parametrize("case", ["recommend"], indirect=True)
def test_the_best_epochs_file_remembers_what_was_learnt(case):
    case.count_scored(case.rows[:100], "run", case.rows[100:])
    with pytest.warns(UserWarning, match="no validation scores"):
        assert case.count_scored(case.rows[:100], "later", model="run/best.safetensors") == 0


def test_without_duplicates_the_split_is_that_of_a_dataset():
    rows = Dataset({"number": range(50), "class": [n % 3 for n in range(50)]})
    inputs = hashes(rows["number"])
    is_held = Splitter.of(inputs, Learnt(), seed=4).choose(0.2, rows["class"])
    assert np.flatnonzero(is_held).tolist() == rows.split(0.2, 4, "class")[1]["number"]


def test_a_sample_of_what_was_learnt_never_clears_a_learnt_input(monkeypatch):
    monkeypatch.setattr(holdout, "MAX_REMEMBERED", 200)
    inputs = hashes(range(3000))
    learnt = Learnt.from_text(Learnt().including(inputs[:500]).including(inputs[:1000]).to_text())
    assert len(learnt.lowest) == 200
    assert not learnt.may_include(inputs[1000:]).any()
    may_be = learnt.may_include(inputs)
    assert may_be[:1000].all()
    assert 300 < (~may_be).sum() < 500


def test_a_sample_does_not_vouch_for_a_few_inputs_outside_its_range(monkeypatch):
    monkeypatch.setattr(holdout, "MAX_REMEMBERED", 200)
    inputs = hashes(range(3000))
    learnt = Learnt().including(inputs[:1000])
    forgotten = np.array([x for x in inputs[:1000, None] if not learnt.may_include(x)]).ravel()
    assert len(forgotten) == 800
    assert learnt.may_miss(forgotten)
    assert not learnt.may_miss(inputs[:1000])
    assert not learnt.may_miss(inputs[1000:])
    assert not Learnt().including(inputs[:100]).may_miss(inputs[-3:])


def test_arrays_are_told_apart_by_all_their_values_and_their_shapes():
    zeros = np.zeros(2000)
    arrays = [zeros, zeros.copy(), zeros.reshape(2, -1), np.eye(2000)[1000], zeros.tobytes()]
    assert len(set(hashes([x] for x in arrays))) == 4


def test_objects_are_known_by_their_values_and_never_by_their_addresses():
    def made(width):
        return [
            datetime.date(2020, 1, 2),
            Path("a", "b"),
            np.array([[1, 2], "a"], object),
            np.array(["ab", "c"], f"U{width}"),
        ]

    first, second = made(2), made(9)
    assert hashes(first).tolist() == hashes(second).tolist()
    assert len(set(hashes(first))) == 4
    with pytest.raises(TypeError, match="hold a Random cannot be told apart"):
        hashes([random.Random()])
