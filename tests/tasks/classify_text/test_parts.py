"""Tokens, n-grams, labels and scores, without training."""

import numpy as np
import pytest
from helpers import assert_close

import sampan as sp
from sampan.data import Dataset
from sampan.tasks.classes import score_classes
from sampan.tasks.classify_text import Settings
from sampan.tasks.classify_text.labels import Labels
from sampan.tasks.classify_text.methods import Bag
from sampan.tasks.classify_text.ngrams import Kind, keys_of, split


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("Don't stop!", "Don ' t stop !"),
        ("iPhone15很好\uff0c\uff2f\uff2b", "iPhone15 很 好 , OK"),
        ("cafe\u0301 हिन्दी।", "caf\u00e9 हिन्दी ।"),
        ("すし 한국어\r\n👍👍", "す し 한국어 👍 👍"),
        (" \n", ""),
    ],
)
def test_any_script_is_split(text, tokens):
    assert split(text) == tokens.split()


def test_keys_tell_n_grams_apart_as_strings_do():
    tokens = [str(x) for x in np.random.default_rng(0).choice(list("abcdefgh"), 300)]
    keys, marked = keys_of([tokens]), ["<", *tokens, ">"]
    for kind, size in [(Kind.WORD, 1), (Kind.PAIR, 2), (Kind.TRIPLE, 3)]:
        grams = {tuple(marked[at : at + size]) for at in range(len(marked) - size + 1)}
        assert (keys & 15 == kind).sum() == len(grams)
    assert set(keys_of([["a"], ["b"]])) != set(keys_of([["b"], ["a"]]))


def test_keys_stay_those_that_saved_models_hold():
    keys = keys_of([split("Is NASA older than 60 years, Ann?"), split("很好 older")])
    assert (len(keys), int(keys.astype(np.int64).sum())) == (235, 12705919481)


def test_an_n_gram_that_tells_classes_apart_counts_for_more():
    texts = [("a x",), ("a y",), ("b x",), ("b y",)] * 5
    examples = Dataset({"texts": texts, "labels": [(text[0],) for (text,) in texts]})
    network = Bag.start(Settings(), examples, Labels(("a", "b")), None).network
    scales = dict(zip(network.keys.tolist(), network.scales.tolist(), strict=True))

    def scale(word):
        (key,) = {x for x in keys_of([[word]]).tolist() if x & 15 == Kind.WORD} - {*keys_of([[]])}
        return scales[key]

    assert scale("a") == pytest.approx(np.sqrt((np.log(21 / 11) + 1) * np.log(11)))
    assert scale("x") < scale("a") / 10


def test_scores_by_class():
    scores = score_classes(["2", "2", ["10"], "2", "c"], ["2", ["10"], ["10"], "b", "c"])
    assert list(scores["classes"]) == ["2", "10", "b", "c"]
    assert scores["classes"]["2"] == {"precision": 1 / 3, "recall": 1, "f1": 0.5, "count": 1}
    assert scores["accuracy"] == 0.6
    assert scores["f1"] == pytest.approx((1 / 2 + 2 / 3 + 0 + 1) / 4)
    several = score_classes(["ab", "a", ""], ["ba", "ab", ""], micro=True)
    assert (several["accuracy"], several["micro_f1"]) == (2 / 3, 6 / 7)


def test_the_loss_of_several_labels_matches_pytorch(torch):
    labels, rows = Labels(("a", "b", "c"), several=True), [("c", "a"), (), ("a", "unseen"), ("b",)]
    weights, logits = labels.weights(["balanced"], rows), sp.randn(4, 3)
    expected = torch.nn.functional.binary_cross_entropy_with_logits(
        torch.tensor(logits.numpy()),
        torch.tensor([[1.0, 0, 1], [0, 0, 0], [1, 0, 0], [0, 1, 0]]),
        pos_weight=torch.tensor([1.0, 3, 3]),
    )
    assert_close(labels.loss(weights)(logits, sp.tensor(labels.targets(rows))), 3 * expected)


def test_class_weights():
    labels, rows = Labels(("a", "b:c")), [("a",)] * 4 + [("b:c",)]
    assert labels.weights(["balanced"], rows).tolist() == [0.625, 2.5]
    assert labels.weights(["b:c:3"], rows).tolist() == [1, 3]
    for entry in ["z:2", "a:0", "a:nan", "a"]:
        with pytest.raises(ValueError, match=f"not '{entry}'; the classes are: a, b:c"):
            labels.weights([entry], rows)


def test_a_row_gets_no_label_only_if_some_had_none():
    low = np.array([0.2, 0.4])
    assert Labels(()).extended([("a", "b")]).choose(low, 0.5) == ["b"]
    assert Labels(()).extended([("a", "b"), ()]).choose(low, 0.5) == []
    assert Labels(()).extended([("a", "b"), ()]).choose(low, 0.1) == ["b", "a"]
