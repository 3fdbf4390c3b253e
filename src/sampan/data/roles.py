"""Which columns of a table are the text and which the labels, by names and then by contents."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from sampan.data.dataset import Dataset
from sampan.data.header import is_figure, plain_name
from sampan.data.labels import are_flags
from sampan.data.table import file_of, has_header, list_columns, matching_columns

PAIRS = (
    ("sentence1", "sentence2"),
    ("sentence_a", "sentence_b"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("premise", "hypothesis"),
)
# A name of the first rank settles the choice, even beside names of the second.
TEXT_NAMES = (
    ("text", "文本"),
    ("sentence", "review", "comment", "content", "body", "message", "tweet", "question", "phrase",
     "document", "utterance", "review_text", "comment_text", "评论", "内容", "句子"),
)  # fmt: skip
LABEL_NAMES = (
    ("label", "labels", "gold_label", "标签"),
    ("class", "category", "categories", "target", "sentiment", "polarity", "topic", "intent",
     "tag", "tags", "类别", "分类"),
)  # fmt: skip
USUAL_NAMES = [name for names in (*PAIRS, *TEXT_NAMES, *LABEL_NAMES) for name in names]

_BOOKKEEPING = {"id", "idx", "index", "date", "time", "timestamp", "url", "split", "fold"}


def choose_text(table: Dataset, taken: Collection[str], count: int = 1) -> tuple[str, ...]:
    """The text columns among those not `taken`. By contents alone, there must be `count`."""
    if len(table.names) - len(taken) < count:
        wanted = f"{count} text columns" if count > 1 else "a text column"
        raise ValueError(f"{file_of(table)}: expected {wanted}, but {list_columns(table)}")
    for pair in PAIRS:
        if len(found := _named(table, pair, taken)) == 2:
            return found
    for names in TEXT_NAMES:
        found = _named(table, names, taken)
        if len(found) == 1 == count:
            return found
        if len(found) > 1:
            raise _undecided(table, "text", found)
    found = worded_columns(table, taken)
    for stricter in (_varies, _has_phrases):
        if len(found) > count:
            found = tuple(name for name in found if stricter(_sample(table, name))) or found
    if len(found) != count:
        raise _undecided(table, "text", found)
    return found


def worded_columns(table: Dataset, taken: Collection[str] = ()) -> tuple[str, ...]:
    """Those that could be text: not `taken`, and neither identifiers, dates nor numbers."""
    return tuple(name for name in _free(table, taken) if not _are_figures(_sample(table, name)))


def remembered(
    table: Dataset, text: Sequence[str], label: Sequence[str], classes: Collection[str]
) -> tuple[Sequence[str], Sequence[str]]:
    """A model's text and label columns, each if this table has them."""
    if any(name.isdecimal() for name in text) and not has_header(table):
        # Numbers mean the same only in the same layout, which the labels' place must confirm.
        same = {*text, *label} <= set(table.names) and all(_holds(table, x, classes) for x in label)
        return (text, label) if same else ((), ())

    def present(names: Sequence[str]) -> Sequence[str]:
        found = _named(table, [name for name in names if not name.isdecimal()], ())
        return found if len(found) == len(names) else ()

    return present(text), present(label)


def obvious_label(table: Dataset, taken: Collection[str], classes: Collection[str]) -> list[str]:
    """The one column that has a label's name or holds a model's classes, or else none."""
    by_name = (_named(table, names, taken) for names in LABEL_NAMES)
    found = next(filter(None, by_name), None) or [
        name for name in _free(table, taken) if _holds(table, name, classes)
    ]
    return list(found) if len(found) == 1 < len(table.names) else []


def choose_label(table: Dataset, text: Collection[str]) -> tuple[str, ...]:
    """The only column that could be the label, or all the columns of 0 and 1."""
    found = _free(table, text)
    if len(found) > 1:
        found = [name for name in found if _are_classes(table, name)]
    elif found and len(set(_sample(table, found[0]))) == len(_sample(table, found[0])) > 10:
        found = []  # identifiers
    flags = has_header(table) and all(are_flags(table[name]) for name in found)
    if len(found) == 1 or (found and flags):
        return tuple(found)
    raise _undecided(table, "label", found)


def _named(table: Dataset, names: Sequence[str], taken: Collection[str]) -> tuple[str, ...]:
    return tuple(x for name in names for x in matching_columns(table, name) if x not in taken)


def _free(table: Dataset, taken: Collection[str]) -> list[str]:
    """The columns that are not taken, not empty, and not named as identifiers or dates are."""
    return [
        name
        for name in table.names
        if name not in taken
        and plain_name(name) not in _BOOKKEEPING
        and not name.endswith(("_id", " id", "Id", "ID"))
        and _sample(table, name)
    ]


def _sample(table: Dataset, name: str) -> list[str]:
    """Filled cells from all over a column, since files are often sorted by class."""
    values = table[name][:: len(table) // 2000 + 1]
    return [cell for value in values if value is not None and (cell := str(value).strip())]


def _holds(table: Dataset, name: str, classes: Collection[str]) -> bool:
    cells = _sample(table, name)
    return sum(cell in classes for cell in cells) > len(cells) / 2


def _are_figures(cells: Sequence[str]) -> bool:
    return sum(map(is_figure, cells)) > 0.9 * len(cells)


def _varies(cells: Sequence[str]) -> bool:
    return len(set(cells)) > len(cells) / 2


def _has_phrases(cells: Sequence[str]) -> bool:
    """Chinese and its like have no spaces to go by."""
    phrases = sum(" " in cell or max(cell) >= "\u0e00" for cell in cells)
    return phrases > len(cells) / 2


def _are_classes(table: Dataset, name: str) -> bool:
    cells = _sample(table, name)
    filled = sum(value not in ("", None) for value in table[name]) > len(table) / 2
    dates = sum(len(cell) >= 8 and is_figure(cell) for cell in cells) > len(cells) / 2
    return filled and not dates and (len(set(cells)) <= 2 or not _varies(cells))


def _undecided(table: Dataset, role: str, candidates: Sequence[str]) -> ValueError:
    doubt = f"could be {' or '.join(map(repr, candidates))}" if candidates[1:] else "is not evident"
    return ValueError(
        f"{file_of(table)}: the {role} column {doubt}; choose with --{role} ({list_columns(table)})"
    )
