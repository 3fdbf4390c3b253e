"""Predicted tags against true ones. Both are text, so a tag that the model lacks is an error."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean

from sampan.data import Dataset
from sampan.metrics.classification import f1_scores
from sampan.tasks.class_scores import score_counts
from sampan.tasks.model import Scores
from sampan.tasks.tag.scheme import Span, spans_of


def score(sentences: Dataset, predicted: Sequence[Sequence[str]], has_spans: bool) -> Scores:
    """Accuracy over tokens, and F1 for each class: a type of span, or without spans a tag."""
    items: Callable[[Sequence[str]], list[Span]] = spans_of if has_spans else _single_tokens
    counts: tuple[Counter[str], ...] = Counter(), Counter(), Counter()  # correct, predicted, true
    for tags, true in zip(predicted, sentences.map(items, "tags")["tags"], strict=True):
        found = items(tags)
        for counter, spans in zip(counts, ({*found} & {*true}, found, true), strict=True):
            counter.update(kind or "span" for _, _, kind in spans)
    pairs = zip(predicted, sentences["tags"], strict=True)
    scores: Scores = {"accuracy": fmean(a == b for x in pairs for a, b in zip(*x, strict=True))}
    if has_spans:
        pooled = f1_scores(*(counter.total() for counter in counts))
        scores |= {f"span_{name}": value for name, value in pooled.items()}
    return scores | score_counts(*counts)


def _single_tokens(tags: Sequence[str]) -> list[Span]:
    return [(position, position, tag) for position, tag in enumerate(tags)]
