"""Metrics of classes and of tagged spans, and how they read a model's output."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, Self

import numpy as np

from sampan.ir.node import Array
from sampan.metrics.metric import Tally, mean_totals
from sampan.nn.functional.losses import IGNORE_INDEX

_OUTCOMES = ("correct", "predicted", "true")

# Each prefix as the one of BIOES that means the same
_ROLES = {"B": "B", "I": "I", "M": "I", "E": "E", "L": "E", "S": "S", "U": "S"}


class ClassTally(Tally):
    """A tally of a classifier's outputs, which are logits or probabilities as `from_logits` says.

    Where that is not said, they are read as logits. `compute` refuses if it would have made a
    difference, and all of them may as well have been probabilities.
    """

    def __init__(self, *, from_logits: bool | None = None) -> None:
        super().__init__()
        self._from_logits = from_logits
        self._loss_takes_logits: bool | None = None  # a Trainer says so, for one evaluation
        self._evidence: Counter[str] = Counter()  # of batches

    def merge(self, other: Self) -> None:
        super().merge(other)
        self._evidence.update(other._evidence)

    def reset(self) -> None:
        super().reset()
        self._evidence.clear()
        self._loss_takes_logits = None

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"evidence": dict(self._evidence)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._evidence = Counter(state_dict.get("evidence", {}))

    def _require_settled(self) -> None:
        if self._evidence["doubtful"] and not self._evidence["logits"]:
            raise ValueError(
                f"{type(self).__name__}: the outputs look like probabilities, which score "
                "differently from logits; say which they are with from_logits=False or True"
            )

    def _scores(self, output: Array, target: Array, is_ranking: bool = True) -> tuple[Array, Array]:
        """The logits (examples, classes) and true classes (examples,) of the targets that count.

        One output for each target stands for two classes. With `is_ranking`, only the order of an
        example's scores need be right.
        """
        if output.dtype.kind != "f":
            raise ValueError(f"the output must hold scores in floating point, not {output.dtype}")
        is_binary = output.shape in (target.shape, (*target.shape, 1))
        if not is_binary and output.shape[:-1] != target.shape:
            raise ValueError(
                f"an output of shape {output.shape} does not fit a target of shape {target.shape}; "
                "the classes go on its last axis"
            )
        counts = target != IGNORE_INDEX
        scores = (output.reshape(*target.shape, 1) if is_binary else output)[counts]
        if is_binary or not is_ranking:
            scores = self._as_logits(scores, is_ranking)
        return scores, _classes(target[counts], scores.shape[1])

    @np.errstate(divide="ignore")
    def _as_logits(self, scores: Array, is_ranking: bool) -> Array:
        is_binary = scores.shape[1] == 1
        is_outside = ((scores < 0) | (scores > 1)).any()
        from_logits = self._loss_takes_logits if self._from_logits is None else self._from_logits
        if from_logits is None and scores.size:
            sums_to_one = is_binary or np.allclose(scores.sum(axis=1), 1, atol=1e-2)
            matters = not is_ranking or ((scores > 0) & (scores <= 0.5)).any()
            self._evidence["logits"] += bool(is_outside or not sums_to_one)
            self._evidence["doubtful"] += bool(matters)
        if from_logits is not False:
            return np.hstack([np.zeros_like(scores), scores]) if is_binary else scores
        if is_ranking:  # a regression on 0 and 1 may go beyond them
            return np.hstack([1 - scores, scores])
        if is_outside:
            raise ValueError("the output must hold probabilities, or else from_logits be True")
        scores = scores.astype(np.float64)
        logits: Array = np.log(np.hstack([1 - scores, scores]) if is_binary else scores)
        return logits

    def _predictions(self, output: Array, target: Array) -> tuple[Array, Array]:
        """The predicted and the true classes of the targets that count, from scores or classes."""
        if output.dtype.kind == "f":
            scores, classes = self._scores(output, target)
            return scores.argmax(axis=1), classes
        if output.shape != target.shape:
            raise ValueError(
                f"predicted classes of shape {output.shape} do not fit a target of shape "
                f"{target.shape}"
            )
        counts = target != IGNORE_INDEX
        return output[counts].astype(np.int64), _classes(target[counts], np.inf)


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


class Perplexity(ClassTally):
    """The exponential of the mean cross-entropy."""

    @np.errstate(all="ignore")
    def _tally(self, output: Array, target: Array) -> dict[str, Any]:
        scores, classes = self._scores(output, target, is_ranking=False)
        shifted = scores.astype(np.float64) - scores.max(axis=1, keepdims=True)
        own = shifted[np.arange(len(classes)), classes]
        return mean_totals(np.log(np.exp(shifted).sum(axis=1)) - own)

    @np.errstate(over="ignore")
    def compute(self) -> dict[str, float]:
        self._require_settled()
        return {"perplexity": float(np.exp(self._mean()))}


def assume_logits(metric: ClassTally, takes_logits: bool | None) -> None:
    """Until it is reset, read outputs as the loss does, unless `from_logits` was given."""
    metric._loss_takes_logits = takes_logits


def f1_scores(correct: int, predicted: int, true: int) -> dict[str, float]:
    """A score with nothing to divide by is 0."""
    return {
        "precision": correct / max(predicted, 1),
        "recall": correct / max(true, 1),
        "f1": 2 * correct / max(predicted + true, 1),
    }


class SpanF1(ClassTally):
    """Precision, recall and F1 of spans with the right type and both ends right.

    `tags` names the classes in order, in the BIO, BIOES, BILOU or BMES scheme, typed or not:
    "O", "B-PER", "S". The target is (batch, time). As in CoNLL's scorer, a span that lacks its
    "B" or its "E" still counts as a span.
    """

    def __init__(self, tags: Sequence[str], *, from_logits: bool | None = None) -> None:
        super().__init__(from_logits=from_logits)
        self.tags = tuple(tags)
        try:
            self._parts = [split_tag(tag) for tag in self.tags]
        except ValueError as error:
            raise ValueError(f"SpanF1: {error}") from None

    def _tally(self, output: Array, target: Array) -> Counter[str]:
        if target.ndim != 2:
            raise ValueError(f"the target must have shape (batch, time), not {target.shape}")
        classes = np.stack(self._predictions(output, target))  # (2, positions that count)
        unknown = classes[(classes < 0) | (classes >= len(self.tags))]
        if unknown.size:
            raise ValueError(f"class {unknown[0]} has no name among the {len(self.tags)} tags")
        totals: Counter[str] = Counter()
        for sentence in np.split(classes, (target != IGNORE_INDEX).sum(axis=1).cumsum(), axis=1):
            predicted, true = map(self._spans, sentence.tolist())
            totals.update(correct=len(predicted & true), predicted=len(predicted), true=len(true))
        return totals

    def compute(self) -> dict[str, float]:
        self._require_settled()
        totals = self._totals
        scores = f1_scores(totals["correct"], totals["predicted"], totals["true"])
        return {f"span_{name}": score for name, score in scores.items()}

    def _spans(self, classes: list[int]) -> set[tuple[int, int, str]]:
        return set(find_spans(self._parts[number] for number in classes))


def find_spans(parts: Iterable[tuple[str, str]]) -> list[tuple[int, int, str]]:
    """The first position, last position and type of each span, from what `split_tag` gives."""
    spans: list[tuple[int, int, str]] = []
    open_kind = None  # the type of the span that the next tag may continue
    for position, (role, kind) in enumerate(parts):
        if role in "IE" and kind == open_kind:
            spans[-1] = spans[-1][0], position, kind
        elif role != "O":
            spans.append((position, position, kind))
        open_kind = kind if role in "BI" else None
    return spans


def split_tag(tag: str) -> tuple[str, str]:
    """A tag's role, which is one of B, I, O, E and S, and its type."""
    prefix, _, kind = tag.partition("-")
    if tag != "O" and prefix not in _ROLES:
        raise ValueError(
            f"tag {tag!r} must be O, or one of {', '.join(_ROLES)} with an optional -TYPE"
        )
    return _ROLES.get(prefix, "O"), kind


def _classes(target: Array, bound: float) -> Array:
    is_class = (target >= 0) & (target < bound) & (target == np.floor(target))
    if not is_class.all():
        raise ValueError(
            f"target {target[~is_class][0]} is not a whole number from 0 to below {bound}, "
            f"nor {IGNORE_INDEX}"
        )
    return target.astype(np.int64)
