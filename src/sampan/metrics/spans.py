"""F1 over the spans that a sequence of tags marks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from sampan.ir.node import Array
from sampan.metrics.classification import f1_scores
from sampan.metrics.labels import predictions
from sampan.metrics.metric import Tally
from sampan.nn.functional.losses import IGNORE_INDEX


class SpanF1(Tally):
    """Precision, recall and F1 of spans with the right type and both ends right.

    `tags` names the classes in order, in the BIO, BIOES or BMES scheme, with or without types:
    "O", "B-PER", "S". The target is (batch, time). As in CoNLL's scorer, a span that lacks its
    "B" or its "E" still counts as a span.
    """

    def __init__(self, tags: Sequence[str]) -> None:
        super().__init__()
        self.tags = tuple(tags)
        self._parts = [_split(tag) for tag in self.tags]

    def _tally(self, output: Array, target: Array) -> Counter[str]:
        if target.ndim != 2:
            raise ValueError(f"the target must have shape (batch, time), not {target.shape}")
        classes = np.stack(predictions(output, target))  # (2, positions that count)
        unknown = classes[(classes < 0) | (classes >= len(self.tags))]
        if unknown.size:
            raise ValueError(f"class {unknown[0]} has no name among the {len(self.tags)} tags")
        totals: Counter[str] = Counter()
        for sentence in np.split(classes, (target != IGNORE_INDEX).sum(axis=1).cumsum(), axis=1):
            predicted, true = map(self._spans, sentence.tolist())
            totals.update(correct=len(predicted & true), predicted=len(predicted), true=len(true))
        return totals

    def compute(self) -> dict[str, float]:
        totals = self._totals
        scores = f1_scores(totals["correct"], totals["predicted"], totals["true"])
        return {f"span_{name}": score for name, score in scores.items()}

    def _spans(self, classes: list[int]) -> set[tuple[int, int, str]]:
        """The first position, last position and type of each span."""
        spans: list[tuple[int, int, str]] = []
        open_kind = None  # the type of the span that the next tag may continue
        for position, number in enumerate(classes):
            prefix, kind = self._parts[number]
            if prefix in "IME" and kind == open_kind:
                spans[-1] = spans[-1][0], position, kind
            elif prefix != "O":
                spans.append((position, position, kind))
            open_kind = kind if prefix in "BIM" else None
        return set(spans)


def _split(tag: str) -> tuple[str, str]:
    prefix, _, kind = tag.partition("-")
    if tag != "O" and prefix not in ("B", "I", "M", "E", "S"):
        raise ValueError(
            f"SpanF1: tag {tag!r} must be O, or one of B, I, M, E and S with an optional -TYPE"
        )
    return prefix, kind
