"""Finding a table's header, which may lie under a title or be absent."""

from __future__ import annotations

import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Collection, Sequence

from sampan.data.delimited import Row

MAX_TITLE_ROWS = 20

_FIGURES = re.compile(r"[-+\u2212$€£(]?[.,]?\d[-+\d.,:/'%$€£)eETZ\s]*")
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?"}
_NAME = re.compile(r"[^\W\d][\w.()/%#-]{0,30}( [\w.()/%#-]{1,20}){0,2}")


def plain_name(name: str) -> str:
    """A column's name without what people vary: letter case, and the gaps between words."""
    return re.sub(r"[\s_\ufeff-]+", "", unicodedata.normalize("NFKC", name)).casefold()


def is_figure(cell: str) -> bool:
    """Whether a cell is a number, a date or a time."""
    return bool(_FIGURES.fullmatch(cell.strip()))


def is_missing(cell: object) -> bool:
    """Whether a cell among numbers stands for one that is not known."""
    return str(cell).strip().casefold() in _MISSING


def named_header(rows: Sequence[Row], names: Collection[str]) -> int | None:
    """The position of the first of the top rows that holds the most of these names."""
    wanted = {plain_name(name) for name in names if not name.isdecimal()} - {""}
    counts = [len(wanted.intersection(map(plain_name, row.cells))) for row in rows[:MAX_TITLE_ROWS]]
    if not any(counts):
        return None
    # A title may be a column's name too, but then the header below it is wider.
    best = max(range(len(counts)), key=lambda k: (counts[k], rows[k].filled > 1))
    title = all(row.filled < rows[best].filled or row.filled == 1 for row in rows[:best])
    return best if best == 0 or counts[best] > 1 or (title and rows[best].filled > 1) else None


def find_header(rows: Sequence[Row], names: Collection[str], path: str) -> int | None:
    """The header's position among rows that are not blank, by `names` or else by contents."""
    named = named_header(rows, names)
    if named is not None and not _repeats_below(rows[named], rows[named + 1 :]):
        return named
    [(usual, _)] = Counter(row.filled for row in rows[:1000]).most_common(1)
    start = next(k for k, row in enumerate(rows) if row.filled >= usual or _spans(row, rows[-1]))
    if start >= MAX_TITLE_ROWS:
        return None
    head, body = rows[start], rows[start + 1 :]
    columns = [
        (cell.strip(), [row.cells[k].strip() for row in body if k < len(row.cells)])
        for k, cell in enumerate(head.cells)
        if cell.strip()
    ]
    if any(_heads_figures(cell, below[:1000]) for cell, below in columns):
        return start
    if not body or any(cell in below or not _NAME.fullmatch(cell) for cell, below in columns):
        return None
    if any(_stands_out(below[:1000]) for _, below in columns):
        warnings.warn(
            f"{path}, line {head.line} is taken for a header ({', '.join(c for c, _ in columns)}); "
            "name one of its columns to confirm that, or else add a header above it",
            stacklevel=2,
        )
        return start
    return None


def column_names(cells: Sequence[str]) -> list[str]:
    """A column without a name is called by its number, which also tells repeated names apart."""
    names = [" ".join(cell.split()) or str(k) for k, cell in enumerate(cells, 1)]
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({k})" for k, name in enumerate(names, 1)]


def _spans(row: Row, last: Row) -> bool:
    """Whether a row with gaps is part of the table nonetheless, as a header over an index is."""
    return row.filled > 1 and len(row.cells) == len(last.cells) and bool(row.cells[-1].strip())


def _repeats_below(head: Row, body: Sequence[Row]) -> bool:
    """Whether a name is really a value, such as the class "review" in a table without a header."""
    return any(
        0 < sum(a == b != "" for a, b in zip(head.cells, row.cells, strict=False)) < head.filled
        for row in body[:1000]
    ) and not all(_NAME.fullmatch(cell.strip()) for cell in head.cells if cell.strip())


def _heads_figures(cell: str, below: Sequence[str]) -> bool:
    values = [value for value in below if value.casefold() not in _MISSING]
    is_word = not is_figure(cell) and cell.casefold() not in _MISSING and cell not in values
    return is_word and sum(map(is_figure, values)) > 0.9 * len(values)


def _stands_out(below: Sequence[str]) -> bool:
    """Whether a name would be odd among these values: they all repeat, or few are like names."""
    repeating = min(Counter(below).values(), default=0) > 1
    return repeating or sum(bool(_NAME.fullmatch(value)) for value in below) < 0.1 * len(below)
