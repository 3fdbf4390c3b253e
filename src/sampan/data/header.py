"""Finding a table's header, which may lie under a title or be absent."""

from __future__ import annotations

import re
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from sampan.data.delimited import Row
from sampan.data.files import normalized

MAX_TITLE_ROWS = 20

_SAMPLE = 1000  # rows
_OFTEN = 5  # times
_FIGURES = re.compile(r"[-+\u2212$€£(]?[.,]?\d[-+\d.,:/'%$€£)eETZ\s]*")
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?"}
_NAME = re.compile(r"[^\W\d][\w.()/%#-]{0,30}( [\w.()/%#-]{1,20}){0,2}(?<!\.)")


class _Column(NamedTuple):
    top: str
    below: list[str]


def plain_name(name: str) -> str:
    """A column's name without what people vary: letter case, and the gaps between words."""
    return re.sub(r"[\s_\ufeff-]+", "", normalized("NFKC", name)).casefold()


def is_figure(cell: str) -> bool:
    """Whether a cell is a number, a date or a time."""
    return bool(_FIGURES.fullmatch(cell.strip()))


def is_missing(cell: object) -> bool:
    """Whether a cell among numbers stands for one that is not known."""
    return str(cell).strip().casefold() in _MISSING


def count_names(row: Row, names: Collection[str]) -> int:
    wanted = {plain_name(name) for name in names if not name.isdecimal()} - {""}
    return len(wanted.intersection(map(plain_name, row.cells)))


def is_like_a_name(cell: str) -> bool:
    return bool(_NAME.fullmatch(cell.strip()))


def named_header(
    rows: Sequence[Row], names: Collection[str], chosen: Collection[str] = ()
) -> int | None:
    """The position of the first of the top rows that holds the most of these names.

    Those of them that the user has `chosen` outweigh all the others.
    """
    merits = {
        # A title may be a column's name too, but then the header below it is wider.
        position: (count_names(row, chosen), count, row.filled > 1)
        for position, row in enumerate(rows[:MAX_TITLE_ROWS])
        if (count := count_names(row, names)) and not _is_an_example(rows, position, names)
    }
    if not merits:
        return None
    best = max(merits, key=merits.__getitem__)
    head, above = rows[best], rows[:best]
    if count_names(head, names) > 1:
        return best
    set_apart = head.line > best + 1 or all(row.cells[0].startswith("#") for row in above)
    titles = all(row.filled < head.filled or (row.filled == 1 and set_apart) for row in above)
    return best if titles else None


def find_header(
    rows: Sequence[Row], names: Collection[str], path: str, chosen: Collection[str], is_sure: bool
) -> int | None:
    """The header's position among rows that are not blank, by `names` or else by contents.

    A guess gets a warning, unless the user `is_sure` that there is a header.
    """
    named = named_header(rows, names, chosen)
    start = _first_full_row(rows) if named is None else named
    head, body = rows[start], rows[start + 1 :]
    columns = _columns(head, body)
    like_names = all(is_like_a_name(column.top) for column in columns)
    if named is not None and (like_names or count_names(head, names) > 1):
        return start
    if any(map(_heads_figures, columns)):
        return start
    distinct = not any(column.top in column.below for column in columns)
    stands_out = any(map(_stands_out if like_names else _heads_classes, columns))
    if named is not None or (distinct and stands_out):
        if not is_sure:
            warnings.warn(
                f"{path}, line {head.line} is taken for the header, starting "
                f"{columns[0].top[:40]!r}; if it is an example, add a header above it",
                stacklevel=2,
            )
        return start
    return None


def column_names(cells: Sequence[str]) -> list[str]:
    """A column without a name is called by its number, which also tells repeated names apart."""
    names = [" ".join(cell.split()) or str(k) for k, cell in enumerate(cells, 1)]
    counts = Counter(names)
    numbered = [f"{name} ({k})" for k, name in enumerate(names, 1)]
    distinct = [x if counts[x] == 1 else new for x, new in zip(names, numbered, strict=True)]
    return distinct if len(set(distinct)) == len(names) else numbered  # "a (2)" beside two of "a"


def _first_full_row(rows: Sequence[Row]) -> int:
    """A title fills fewer cells than most rows do. So may a header, but not its last."""
    [(usual, _)] = Counter(row.filled for row in rows[:_SAMPLE]).most_common(1)
    for position, row in enumerate(rows[:MAX_TITLE_ROWS]):
        spans = row.filled > 1 and len(row.cells) == len(rows[-1].cells) and row.cells[-1].strip()
        if row.filled >= usual or spans:
            return position
    return 0


def _is_an_example(rows: Sequence[Row], position: int, names: Collection[str]) -> bool:
    """Whether a row's names are only values, such as the class "question"."""
    row = rows[position]
    count = count_names(row, names)
    others = [  # without a header's repeats, which are reported as such
        other
        for other in _sample(rows)
        if other is not row and (count == 1 or other.cells != row.cells)
    ]
    classes = [column.top for column in _columns(row, others) if _is_a_class(column)]
    if row.filled == 1 or not classes:
        return False
    # A header may share a name with a class, but then it opens the table, and has other names.
    has_others = count > max(count_names(Row(row.line, classes), names), 1)
    return not (has_others and position == _first_full_row(rows))


def _sample(rows: Sequence[Row]) -> list[Row]:
    return [*rows[:_SAMPLE], *rows[_SAMPLE :: len(rows) // _SAMPLE + 1]]


def _columns(head: Row, body: Sequence[Row]) -> list[_Column]:
    """Those with something at the top, over cells from the whole length of the table."""
    sample = _sample(body)
    return [
        _Column(top.strip(), [row.cells[k].strip() for row in sample if k < len(row.cells)])
        for k, top in enumerate(head.cells)
        if top.strip()
    ]


def _is_a_class(column: _Column) -> bool:
    return column.top in column.below and len(set(column.below)) <= len(column.below) / 2 + 1


def _heads_figures(column: _Column) -> bool:
    top, below = column
    values = [value for value in below if value.casefold() not in _MISSING]
    is_word = not is_figure(top) and top.casefold() not in _MISSING and top not in values
    return is_word and sum(map(is_figure, values)) > 0.9 * len(values)


def _heads_classes(column: _Column) -> bool:
    """Whether every value below comes often, so that a lone one above them is their name."""
    counts = Counter(column.below).values()
    return not is_figure(column.top) and len(counts) > 1 and min(counts) >= _OFTEN


def _stands_out(column: _Column) -> bool:
    """Whether a name would be odd among the values: they all repeat, or few are like names."""
    below = column.below
    repeating = min(Counter(below).values(), default=0) > 1
    return repeating or sum(map(is_like_a_name, below)) < 0.1 * len(below)
