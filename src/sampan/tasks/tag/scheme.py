"""What a set of tags means: whether they mark spans, and which of them may follow which."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeAlias

from sampan.metrics.classification import find_spans, split_tag
from sampan.tasks.classes import require_distinct

Span: TypeAlias = tuple[int, int, str]  # its first position, its last, and its type
_Part: TypeAlias = tuple[str, str]  # a tag's role in BIOES, and its type

_EDGE = ("O", "")  # the start and the end of a sentence are outside every span
_SLIPS = 0.01  # the share of spans that may break a rule by mistake


def _continues(before: _Part, after: _Part) -> bool:
    return before[0] in "BI" and after[0] in "IE" and before[1] == after[1]


# BIO keeps the first rule, IOE the second, BIOES, BILOU and BMES both, and IOB1 neither.
_RULES: dict[str, Callable[[_Part, _Part], bool]] = {
    "opened": lambda before, after: after[0] not in "IE" or _continues(before, after),
    "closed": lambda before, after: before[0] not in "BI" or _continues(before, after),
}


@dataclass(frozen=True)
class Scheme:
    """The tags in the network's order, and the names of the rules that their sequences keep."""

    tags: tuple[str, ...]
    rules: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require_distinct(self.tags)
        if self.rules and not (self.has_spans and {*self.rules} <= {*_RULES}):
            raise ValueError(f"the rules {self.rules} do not fit the tags")

    @staticmethod
    def learn(sentences: Sequence[Sequence[str]], known: Sequence[str] = ()) -> Scheme:
        """The `known` tags and then the new ones, with the rules that `sentences` keep."""
        counts = Counter(tag for tags in sentences for tag in tags)
        scheme = Scheme(tuple(dict.fromkeys([*known, *sorted(counts)])))
        if not scheme.has_spans:
            return scheme
        parts = [[_EDGE, *map(split_tag, tags), _EDGE] for tags in sentences]
        moves = Counter(move for each in parts for move in pairwise(each))
        slips = _SLIPS * sum(len(find_spans(each)) for each in parts)
        kept = (
            name
            for name, allows in _RULES.items()
            if sum(count for move, count in moves.items() if not allows(*move)) <= slips
        )
        return Scheme(scheme.tags, tuple(kept))

    @property
    def has_spans(self) -> bool:
        try:
            return any(role in "BI" for role, _ in list(map(split_tag, self.tags)))
        except ValueError:
            return False

    @property
    def is_segmentation(self) -> bool:
        """Whether every token is in a span, and spans have no types."""
        return self.has_spans and all(len(tag) == 1 and tag != "O" for tag in self.tags)

    def allowed(self) -> list[list[bool]]:
        """Whether each tag may follow each, with the start and the end last, as `CRF` takes it."""
        parts = [*(split_tag(tag) if self.rules else _EDGE for tag in self.tags), _EDGE]
        rules = [_RULES[name] for name in self.rules]
        return [[all(rule(before, after) for rule in rules) for after in parts] for before in parts]


def nearly_all_mark_spans(sentences: Sequence[Sequence[str]]) -> bool:
    """If so, any other tag is a mistake, such as a header, and not a reason to ignore spans."""
    counts = Counter(tag for tags in sentences for tag in tags)
    marking = [tag for tag in counts if Scheme(tuple({tag, "B"})).has_spans]
    others = counts.total() - sum(counts[tag] for tag in marking)
    tolerated = max(_SLIPS * counts.total(), 1) if counts.total() > 10 else 0
    return Scheme(tuple(marking)).has_spans and others <= tolerated


def spans_of(tags: Iterable[str]) -> list[Span]:
    return find_spans(map(split_tag, tags))
