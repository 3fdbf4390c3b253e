"""Metrics of predicted classes."""

from __future__ import annotations

from collections import Counter
from statistics import fmean

import numpy as np

from sampan.ir.node import Array
from sampan.metrics.labels import ClassTally

_OUTCOMES = ("correct", "predicted", "true")


class Accuracy(ClassTally):
    """The share of targets among the `top_k` highest scores. The lower class wins a tie."""

    def __init__(self, top_k: int = 1, *, from_logits: bool | None = None) -> None:
        if not isinstance(top_k, int) or top_k < 1:
            raise ValueError(f"Accuracy: top_k must be a positive whole number, not {top_k!r}")
        super().__init__(from_logits=from_logits)
        self.top_k = top_k

    def _tally(self, output: Array, target: Array) -> dict[str, int]:
        if self.top_k == 1 and output.dtype.kind != "f":
            is_hit = np.equal(*self._predictions(output, target))
        else:
            scores, classes = self._scores(output, target)
            own = np.take_along_axis(scores, classes[:, None], axis=1)
            is_lower = np.arange(scores.shape[1]) < classes[:, None]
            ahead = np.where(is_lower, scores >= own, scores > own).sum(axis=1)
            is_hit = (ahead < self.top_k) & ~np.isnan(scores).any(axis=1)
        return {"sum": int(is_hit.sum()), "count": is_hit.size}

    def compute(self) -> dict[str, float]:
        self._require_settled()
        return {"accuracy" if self.top_k == 1 else f"top{self.top_k}_accuracy": self._mean()}


class F1(ClassTally):
    """Precision, recall and F1: of class 1 ("binary"), of all classes' counts pooled ("micro"),
    or the mean of each over the classes that were predicted or true ("macro").
    """

    def __init__(self, average: str = "macro", *, from_logits: bool | None = None) -> None:
        if average not in ("binary", "micro", "macro"):
            raise ValueError(f"F1: average must be 'binary', 'micro' or 'macro', not {average!r}")
        super().__init__(from_logits=from_logits)
        self.average = average

    def _tally(self, output: Array, target: Array) -> Counter[tuple[str, int]]:
        predicted, true = self._predictions(output, target)
        highest = max(predicted.max(initial=0), true.max(initial=0))
        if self.average == "binary" and highest > 1:
            raise ValueError(f"class {highest} is not binary; use average='macro' or 'micro'")
        outcomes = zip(_OUTCOMES, (true[predicted == true], predicted, true), strict=True)
        return Counter((name, label) for name, labels in outcomes for label in labels.tolist())

    def compute(self) -> dict[str, float]:
        self._require_settled()
        labels = {label for _, label in self._totals}
        if self.average == "macro" and labels:
            each = [self._pooled({label}) for label in labels]
            return {name: fmean(scores[name] for scores in each) for name in each[0]}
        return self._pooled({1} if self.average == "binary" else labels)

    def _pooled(self, labels: set[int]) -> dict[str, float]:
        return f1_scores(*(sum(self._totals[name, x] for x in labels) for name in _OUTCOMES))


def f1_scores(correct: int, predicted: int, true: int) -> dict[str, float]:
    """A score with nothing to divide by is 0."""
    return {
        "precision": correct / max(predicted, 1),
        "recall": correct / max(true, 1),
        "f1": 2 * correct / max(predicted + true, 1),
    }
