"""Metrics against their definitions, and their independence of batching."""

import itertools
import math
import re

import numpy as np
import pytest

import sampan as sp
from sampan import metrics

TAGS = ["O", "B-X", "I-X", "E-X", "S-X", "B-Y", "I-Y"]


def score(metric, output, target):
    metric.update(sp.tensor(output), sp.tensor(target))
    return metric.compute()


def tagging():
    """Scores (batch, time, tags), and targets of which some are ignored."""
    rng = np.random.default_rng(0)
    target = rng.integers(len(TAGS), size=(23, 6))
    output = rng.standard_normal((23, 6, len(TAGS))) + 2 * np.eye(len(TAGS))[target]
    target[rng.random(target.shape) < 0.2] = -100
    target[4] = -100
    return output.astype(np.float32), target


def regression():
    rng = np.random.default_rng(0)
    return rng.standard_normal((2, 23, 6)) * 10.0 ** rng.integers(-4, 4, (23, 6))


@pytest.mark.parametrize(
    ("make", "data"),
    [
        (metrics.Accuracy, tagging),
        (lambda: metrics.Accuracy(3), tagging),
        (metrics.F1, tagging),
        (lambda: metrics.SpanF1(TAGS), tagging),
        (metrics.Perplexity, tagging),
        (metrics.RMSE, regression),
    ],
)
def test_any_split_order_or_merge_gives_the_same_bits(make, data):
    output, target = data()
    expected = score(make(), output, target)
    rng = np.random.default_rng(1)
    for _ in range(10):
        first, second = make(), make()
        score(first, output, target)
        first.reset()
        for n, rows in enumerate(np.split(rng.permutation(23), np.sort(rng.integers(23, size=5)))):
            score(first if n % 2 else second, output[rows], target[rows])
        first.merge(second)
        assert first.compute() == expected


@pytest.mark.parametrize(("k", "name"), [(1, "accuracy"), (3, "top3_accuracy")])
def test_accuracy_ranks_as_a_stable_sort_does(k, name):
    output, target = tagging()
    output = output.round()  # many ties
    hits = (np.argsort(-output, kind="stable")[..., :k] == target[..., None]).any(-1)
    assert score(metrics.Accuracy(k), output, target) == {name: hits[target != -100].mean()}


def test_scores_that_are_not_numbers_are_never_right():
    assert score(metrics.Accuracy(), [[math.nan, math.nan], [1, 0]], [0, 0]) == {"accuracy": 0.5}


@pytest.mark.parametrize(
    "output",
    [[1, 1, 1, 0, 0, 1], [2.0, 0.1, 3, -1, 0, 1], [[2.0], [0.1], [3], [-1], [0], [1]]],
    ids=["classes", "logits", "a column of logits"],
)
def test_binary_scores(output):
    target = [1.0, 0, 0, 1, 0, -100]
    assert score(metrics.Accuracy(), output, target) == {"accuracy": 2 / 5}
    expected = {"precision": 1 / 3, "recall": 1 / 2, "f1": 2 / 5}
    assert score(metrics.F1("binary"), output, target) == expected


def test_micro_and_macro_averages():
    output, target = [0, 0, 0, 1, 5, 1], [0, 0, 1, 1, 1, 2]  # 2 is never predicted, 5 never true
    expected = {"precision": (2 / 3 + 1 / 2) / 4, "recall": (1 + 1 / 3) / 4, "f1": (0.8 + 0.4) / 4}
    assert score(metrics.F1(), output, target) == pytest.approx(expected)
    assert score(metrics.F1("micro"), output, target) == dict.fromkeys(expected, 0.5)


def spans_by_pattern(classes):
    text = "".join("obiesBI"[n] for n in classes)  # one letter for each of TAGS
    return {(x.span(), x[0].isupper()) for x in re.finditer("[bi]i*e?|e|s|[BI]I*", text)}


def test_spans_of_every_short_sentence_match_a_regular_expression():
    target = np.array(list(itertools.product(range(len(TAGS)), repeat=4)))
    output = target.copy()
    rng = np.random.default_rng(0)
    output[np.arange(len(target)), rng.integers(4, size=len(target))] = rng.integers(7, size=7**4)
    found, true = ([spans_by_pattern(row) for row in rows] for rows in (output, target))
    correct = sum(len(a & b) for a, b in zip(found, true, strict=True))
    precision, recall = (correct / sum(map(len, spans)) for spans in (found, true))
    f1 = 2 * precision * recall / (precision + recall)
    expected = {"span_precision": precision, "span_recall": recall, "span_f1": f1}
    assert score(metrics.SpanF1(TAGS), output, target) == pytest.approx(expected, rel=1e-12)


def test_words_span_ignored_positions_but_not_sentences():
    metric = metrics.SpanF1("BMES")
    scores = score(metric, [[0, 3, 1, 1], [2, 3, 3, 3]], [[0, -100, 1, 2], [3, 0, 2, -100]])
    assert scores == {"span_precision": 2 / 4, "span_recall": 2 / 3, "span_f1": 4 / 7}


def test_perplexity_is_the_exponential_of_pytorchs_cross_entropy(torch):
    output, target = tagging()
    output += 1000
    logits = torch.tensor(output).double().flatten(0, 1)
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(target).flatten())
    expected = pytest.approx({"perplexity": loss.exp().item()}, rel=1e-12)
    assert score(metrics.Perplexity(), output, target) == expected


def test_rmse_does_not_broadcast_a_column():
    assert score(metrics.RMSE(), [[1.0], [9]], [2.0, 2]) == {"rmse": 5}


def test_rmse_takes_minus_a_hundred_as_a_number_like_any_other():
    assert score(metrics.RMSE(), [-93.0, 1], [-100.0, 0]) == {"rmse": 5}


def test_a_diverged_model_or_no_data_shows_in_the_score():
    assert score(metrics.Perplexity(), [[0.0, 1e4]], [0]) == {"perplexity": math.inf}
    assert math.isnan(score(metrics.RMSE(), [math.nan, 1], [0, 0])["rmse"])
    assert math.isnan(score(metrics.Accuracy(), [[1.0, 2]], [-100])["accuracy"])
    assert metrics.F1().compute() == {"precision": 0, "recall": 0, "f1": 0}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: metrics.Accuracy(0), "top_k"),
        (lambda: metrics.F1("weighted"), "'binary', 'micro' or 'macro'"),
        (lambda: metrics.SpanF1(["O", "NOUN"]), "tag 'NOUN'"),
        (lambda: metrics.Accuracy().merge(metrics.Accuracy(2)), r"merge Accuracy\(top_k=2\) into"),
        (lambda: score(metrics.Accuracy(), [[1.0, 2, 3]], [3]), "Accuracy: target 3 is not"),
        (lambda: score(metrics.Accuracy(), [0.5], [0.3]), "is not a whole number"),
        (lambda: score(metrics.Accuracy(2), [1], [1]), "must hold scores"),
        (lambda: score(metrics.Perplexity(), np.ones((2, 5, 3)), [[0] * 3] * 2), "its last axis"),
        (lambda: score(metrics.F1(), [1, 2], [1]), "do not fit"),
        (lambda: score(metrics.F1("binary"), [2], [1]), "class 2 is not binary"),
        (lambda: score(metrics.SpanF1("BIO"), [[3]], [[1]]), "class 3 has no name"),
        (lambda: score(metrics.SpanF1("BIO"), [1], [1]), r"\(batch, time\)"),
        (lambda: score(metrics.RMSE(), [1.0, 2], [1.0]), "does not fit"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()


@pytest.mark.parametrize(
    ("make", "output", "as_probabilities", "as_logits"),
    [
        (metrics.Accuracy, [0.1, 0.4, 0.9], 1, 1 / 3),
        (
            metrics.Perplexity,
            [[1.0, 0], [0.5, 0.5], [0, 1]],
            2 ** (1 / 3),
            (2 * (1 + 1 / math.e) ** 2) ** (1 / 3),
        ),
    ],
)
def test_what_may_be_probabilities_is_not_taken_for_logits(
    make, output, as_probabilities, as_logits
):
    with pytest.raises(ValueError, match="from_logits=False or True"):
        score(make(), output, [0, 0, 1])
    for from_logits, expected in (False, as_probabilities), (True, as_logits):
        (found,) = score(make(from_logits=from_logits), output, [0, 0, 1]).values()
        assert found == pytest.approx(expected, rel=1e-5)


def test_one_logit_beyond_the_range_of_probabilities_settles_all_batches():
    first, second = metrics.Accuracy(), metrics.Accuracy()
    first.update(sp.tensor([0.3]), sp.tensor([1]))
    second.update(sp.tensor([-2.0]), sp.tensor([0]))
    first.merge(second)
    assert first.compute() == {"accuracy": 1}
