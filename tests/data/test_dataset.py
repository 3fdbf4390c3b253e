from collections import Counter

import numpy as np
import pytest

import sampan as sp
from sampan.data import Dataset
from sampan.data.dataset import Origin

WORDS = Dataset(
    {"word": iter(["1", "2", "x"]), "size": np.arange(3)}, [Origin("a", n) for n in (2, 4, 5)]
)


def test_a_key_gives_a_field_an_example_or_a_dataset():
    assert (len(WORDS), WORDS.names, WORDS["word"]) == (3, ["word", "size"], ["1", "2", "x"])
    assert WORDS[-1] == WORDS[np.int64(2)] == {"word": "x", "size": 2}
    assert list(WORDS[::-2]) == list(WORDS[np.array([2, 0])]) == [WORDS[2], WORDS[0]]
    assert len(WORDS[[]]) == 0
    with pytest.raises(KeyError, match="no field 'text'; there are: word, size"):
        WORDS["text"]


def test_examples_keep_their_origins_and_the_original_is_unchanged():
    changed = WORDS.map(str.upper, "word").filter(lambda row: row["size"] > 0).select("word")
    joined = Dataset.concatenate([changed.with_fields(size=[7, 8]), WORDS])
    assert joined["word"] == ["2", "X", "1", "2", "x"]
    assert [joined.where(k) for k in (0, 1, 2)] == ["a, line 4", "a, line 5", "a, line 2"]
    assert Dataset({"a": [1]}).where(0) == "example 1"


def test_a_failing_function_is_placed_at_its_line():
    with pytest.raises(ValueError, match="a, line 5, word: invalid literal"):
        WORDS.map(int, "word", into="number")


def test_fields_must_agree():
    with pytest.raises(ValueError, match="equally long"):
        WORDS.with_fields(short=[1])
    with pytest.raises(ValueError, match="the fields are word, but before they were word, size"):
        Dataset.concatenate([WORDS, WORDS.select("word")])


def test_a_split_is_a_seeded_partition_in_order():
    numbers = Dataset({"n": range(100)})
    rest, held = (part["n"] for part in numbers.split(0.2, seed=1))
    assert (len(held), sorted(rest + held)) == (20, numbers["n"])
    assert (rest, held) == (sorted(rest), sorted(held))
    assert numbers.split(0.2, seed=1)[1]["n"] == held != numbers.split(0.2, seed=2)[1]["n"]


def test_a_stratified_split_takes_each_share_and_leaves_every_class():
    rest, held = Dataset({"y": "a" * 70 + "b" * 30 + "c"}).split(0.1, stratify="y")
    assert Counter(held["y"]) == {"a": 7, "b": 3}
    assert set(rest["y"]) == set("abc")


@pytest.mark.parametrize(("share", "message"), [(0.5, "too few"), (0, "between"), (1, "between")])
def test_an_impossible_split_is_refused(share, message):
    with pytest.raises(ValueError, match=message):
        WORDS[:1].split(share)


def test_no_class_pays_for_those_too_small_to_give_a_share():
    labels = [*range(200), *["mid"] * 21, *["seventy"] * 70, *["big"] * 800]
    _, held = Dataset({"y": labels}).split(0.1, stratify="y")
    assert Counter(held["y"]) == {"mid": 3, "seventy": 7, "big": 80}


def test_values_that_never_recur_are_split_as_if_unstratified():
    users = Dataset({"user": range(500)})
    assert users.split(0.1, 3, "user")[1]["user"] == users.split(0.1, 3)[1]["user"]


@pytest.mark.parametrize("kind", [list, np.array, sp.tensor])
def test_booleans_are_a_mask_and_not_positions(kind):
    rows = Dataset({"x": [10, 20, 30]})
    assert rows[kind([True, False, True])]["x"] == [10, 30]
    assert rows[kind([1, 0, 1])]["x"] == [20, 10, 20]
    with pytest.raises(IndexError, match="2 entries, for 3"):
        rows[kind([True, False])]
