"""Classes by name, and the scores that classifiers report."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Collection, Sequence
from statistics import fmean

import numpy as np

from sampan.ir.node import Array
from sampan.metrics.classification import f1_scores
from sampan.tasks.task import Answer, Scores


def score_classes(
    predicted: Sequence[Collection[str]], true: Sequence[Collection[str]], micro: bool = False
) -> Scores:
    """From each example's labels: "accuracy", the macro "f1", and a table of the "classes".

    An example is right if all its labels are. The classes are those that were predicted or true.
    `micro` adds "micro_f1", which differs from the accuracy only if examples have several labels.
    """
    pairs = [(set(given), set(wanted)) for given, wanted in zip(predicted, true, strict=True)]
    correct = Counter(label for given, wanted in pairs for label in given & wanted)
    claimed = Counter(label for given, _ in pairs for label in given)
    support = Counter(label for _, wanted in pairs for label in wanted)
    scores: Scores = {"accuracy": fmean(given == wanted for given, wanted in pairs)}
    scores |= score_counts(correct, claimed, support)
    if micro:
        scores["micro_f1"] = f1_scores(correct.total(), claimed.total(), support.total())["f1"]
    return scores


def score_rankings(
    ranked: Sequence[Sequence[str]], true: Sequence[str], top_k: int, classes: int
) -> Scores:
    """As `score_classes`, from each example's `top_k` likeliest labels, and with their accuracy."""
    by_class = score_classes([labels[:1] for labels in ranked], [(label,) for label in true])
    scores = {"accuracy": by_class.pop("accuracy")}
    if 1 < top_k <= classes / 2:  # or else guessing would do as well
        scores[f"top{top_k}_accuracy"] = fmean(map(operator.contains, ranked, true))
    return scores | by_class | {"examples": len(true)}


def score_counts(correct: Counter[str], claimed: Counter[str], support: Counter[str]) -> Scores:
    """The macro "f1" and the "classes", from how often each was right, predicted and true."""
    table = {
        label: {
            **f1_scores(correct[label], claimed[label], support[label]),
            "count": support[label],
        }
        for label in in_natural_order({*claimed, *support})
    }
    return {"f1": fmean(row["f1"] for row in table.values()) if table else 0.0, "classes": table}


def require_distinct(classes: Collection[object]) -> None:
    if not all(isinstance(name, str) for name in classes) or len(set(classes)) < len(classes):
        raise ValueError("the classes are not distinct names")


def in_natural_order(labels: Collection[str]) -> list[str]:
    """Whole numbers by their value, and then the rest by their characters."""
    return sorted(labels, key=lambda x: (False, len(x), x) if x.isdecimal() else (True, 0, x))


def ranking(log_probabilities: Array, count: int) -> list[int]:
    """The likeliest classes. The lower one wins a tie."""
    order: list[int] = np.argsort(-log_probabilities, kind="stable")[:count].tolist()
    return order


def likeliest(log_probabilities: Array, classes: Sequence[str], top_k: int) -> Answer:
    best = ranking(log_probabilities, top_k)
    top = {classes[n]: float(f"{np.exp(log_probabilities[n]):.6g}") for n in best}
    return {"label": next(iter(top)), "probabilities": top}


def count_through(names: Sequence[str], classes: Sequence[str]) -> bool:
    """Whether `names` may be positions in `classes`: they are numbers, and those are all words."""
    are_positions = all(x.isdecimal() and int(x) < len(classes) for x in names)
    return are_positions and not any(map(str.isdecimal, classes))
