"""F1 over the spans that a sequence of tags marks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from sampan.ir.node import Array
from sampan.metrics.classification import f1_scores
from sampan.metrics.labels import ClassTally
from sampan.nn.functional.losses import IGNORE_INDEX

# Each prefix as the one of BIOES that means the same
_ROLES = {"B": "B", "I": "I", "M": "I", "E": "E", "L": "E", "S": "S", "U": "S"}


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
