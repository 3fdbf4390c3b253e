"""How delimited text is written: its delimiter, its quoting, and where its header is.

A header may lie under a title, or be absent. The names that a reader expects are the best evidence
for both it and the delimiter; without them, the contents decide.
"""

from __future__ import annotations

import contextlib
import csv
import io
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from sampan.data.files import split_lines
from sampan.data.tables.cells import is_figure, is_missing, plain_name

# Where several fit equally well the first wins, since it is the least likely to be part of a cell.
DELIMITERS = "\t;,|"
NO_DELIMITER = "\0"  # which no text holds, so that each row is one cell
DECLARATION = re.compile(r'"?sep=(.)"?[\t;,]*\n', re.IGNORECASE)  # as Excel reads it

MAX_COLUMNS = 16_384  # as in a spreadsheet
MAX_TITLE_ROWS = 20

_TOP_ROWS = 200  # that show the delimiter
_TOP_CHARACTERS = 1 << 20
_SAMPLE = 1000  # rows that a header is compared with
_OFTEN = 5  # times
_NAME = re.compile(r"[^\W\d][\w.()/%#-]{0,30}( [\w.()/%#-]{1,20}){0,2}(?<!\.)")


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        """How many cells are not blank."""
        return sum(1 for cell in self.cells if cell.strip())


class HeaderNames:
    """The names that a header may hold.

    Those that the user has `chosen` outweigh the `usual` ones. `hints` may well be values, and so
    count only where a table's first row has nothing else.
    """

    def __init__(
        self, usual: Iterable[str] = (), chosen: Iterable[str] = (), hints: Iterable[str] = ()
    ) -> None:
        self.chosen, self.hints = _plain_names(chosen), _plain_names(hints)
        self.all = self.chosen | _plain_names(usual)

    def count(self, cells: Iterable[str], only_chosen: bool = False) -> int:
        """How many of them are among these cells."""
        return len((self.chosen if only_chosen else self.all).intersection(map(plain_name, cells)))


class Dialect(NamedTuple):
    """What the top of a text shows."""

    delimiter: str
    top: list[Row]  # the first rows that are not blank
    named: int | None  # the position among them of a header with expected names

    @property
    def evenness(self) -> float:
        """That of the rows under any title."""
        return _evenness(self.top[self.named or 0 :])


def sniff_dialect(text: str, names: HeaderNames) -> Dialect:
    """The delimiter is the one that is declared, shows names in a header, or splits most evenly."""

    def split_at(delimiter: str) -> Dialect:
        top = _top_rows(text, delimiter)
        return Dialect(delimiter, top, _named_header(top, names))

    def merit(dialect: Dialect) -> tuple[bool, float]:
        if dialect.named is not None and len(dialect.top[dialect.named].cells) > 1:
            return True, dialect.evenness
        return False, _evenness(dialect.top)

    if declared := DECLARATION.match(text):
        return split_at(declared[1])
    best = max(map(split_at, DELIMITERS), key=merit)
    is_named, evenness = merit(best)
    if is_named:
        return best
    whole = split_at(NO_DELIMITER)
    is_one_name = any(names.count(row.cells) for row in whole.top[:1])
    return best if evenness >= 0.5 and not is_one_name else whole


def split_rows(text: str, delimiter: str, name: str) -> list[Row]:
    """Every row, the blank ones too."""
    try:
        with _unlimited_cells():
            rows = _narrow(_quoted_rows(text, delimiter, strict=True), name)
    except csv.Error as error:
        if delimiter != "\t":
            raise ValueError(f"{name}, {error}") from None
        return _narrow(_tabbed_rows(text), name)
    if delimiter == "\t" and len(rows) < len(split_lines(text)):
        # Many TSV files know no quoting: two stray quotes must not join lines that are whole rows.
        plain = list(_tabbed_rows(text))
        [(width, _)] = Counter(len(row.cells) for row in rows if row.cells).most_common(1)
        ends = [*(row.line for row in rows[1:]), len(plain) + 1]
        spans = (plain[row.line - 1 : end - 1] for row, end in zip(rows, ends, strict=True))
        joined = (line for span in spans if len(span) > 1 for line in span if line.filled)
        if width > 1 and all(len(line.cells) == width for line in joined):
            return plain
    return rows


def find_header(rows: Sequence[Row], names: HeaderNames, path: str, is_sure: bool) -> int | None:
    """The header's position among all rows that are not blank, by `names` or else by contents.

    A guess gets a warning, unless the user `is_sure` that there is a header.
    """
    named = _named_header(rows, names)  # the rows below the top may show a name to be a class
    start = _first_full_row(rows) if named is None else named
    head, body = rows[start], rows[start + 1 :]
    columns = _columns(head, body)
    like_names = all(is_like_a_name(column.top) for column in columns)
    if named is not None and (like_names or names.count(head.cells) > 1):
        return start
    if any(map(_heads_figures, columns)):
        return start
    if is_numbered(head) and body and all(is_figure(row.cells[0]) for row in _sample(body)):
        return start
    distinct = not any(column.top in column.below for column in columns)
    stands_out = any(map(_stands_out if like_names else _heads_classes, columns))
    is_hinted = bool(body and columns) and all(plain_name(x.top) in names.hints for x in columns)
    if named is not None or is_hinted or (distinct and stands_out):
        if not is_sure:
            warnings.warn(
                f"{path}, line {head.line} is taken for the header, starting "
                f"{columns[0].top[:40]!r}; if it is an example, add a header above it",
                stacklevel=2,
            )
        return start
    return None


def is_numbered(row: Row) -> bool:
    """Whether this is the header that pandas writes over an index and columns without names."""
    return len(row.cells) > 1 and row.cells == ["", *map(str, range(len(row.cells) - 1))]


def is_like_a_name(cell: str) -> bool:
    return bool(_NAME.fullmatch(cell.strip()))


def column_names(cells: Sequence[str]) -> list[str]:
    """A column without a name is called by its number, which also tells repeated names apart."""
    names = [" ".join(cell.split()) or str(k) for k, cell in enumerate(cells, 1)]
    counts = Counter(names)
    numbered = [f"{name} ({k})" for k, name in enumerate(names, 1)]
    distinct = [x if counts[x] == 1 else new for x, new in zip(names, numbered, strict=True)]
    return distinct if len(set(distinct)) == len(names) else numbered  # "a (2)" beside two of "a"


def require_narrow(columns: int, where: str) -> None:
    if columns > MAX_COLUMNS:
        raise ValueError(f"{where}: there are {columns:,} columns; the limit is {MAX_COLUMNS:,}")


# Rows


def _top_rows(text: str, delimiter: str) -> list[Row]:
    """The first rows that are not blank, read without complaint."""
    top = text[:_TOP_CHARACTERS]
    readings: list[Iterable[Row]] = [_quoted_rows(top, delimiter, strict=False)]
    if delimiter == "\t":
        readings.append(_tabbed_rows(top))
    with _unlimited_cells():
        samples = [list(islice((x for x in rows if x.filled), _TOP_ROWS)) for rows in readings]
    return max(samples, key=_evenness)


def _evenness(rows: list[Row]) -> float:
    """The share of rows that have the commonest number of cells above one."""
    widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    return max(widths.values()) / len(rows) if widths else 0.0


def _narrow(rows: Iterable[Row], name: str) -> list[Row]:
    kept, widest = [], 0
    for row in rows:
        if len(row.cells) > widest:
            widest = len(row.cells)
            require_narrow(widest, f"{name}, line {row.line}")
        kept.append(row)
    return kept


def _tabbed_rows(text: str) -> Iterator[Row]:
    return (Row(number, line.split("\t")) for number, line in enumerate(split_lines(text), 1))


def _quoted_rows(text: str, delimiter: str, strict: bool) -> Iterator[Row]:
    # Spaces before an opening quote are padding; elsewhere they are kept as written.
    padded = delimiter != "\t" and re.search(f'{re.escape(delimiter)} +"[^"{delimiter}\n]', text)
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, strict=strict, skipinitialspace=bool(padded)
    )
    line = 1
    try:
        for cells in reader:
            yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        fault = "is never closed" if "end of data" in str(error) else "closes within a cell"
        raise csv.Error(
            f"line {line}: a quote that opens a cell {fault}; "
            'put the whole cell in quotes, and write each quote within it as ""'
        ) from None


@contextlib.contextmanager
def _unlimited_cells() -> Iterator[None]:
    """The limit belongs to the whole process, so it is put back."""
    limit = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(limit)


# Headers


class _Column(NamedTuple):
    top: str
    below: list[str]


def _plain_names(names: Iterable[str]) -> set[str]:
    """A number chooses a column by its place, and says nothing of a header."""
    return {plain_name(name) for name in names if not name.isdecimal()} - {""}


def _named_header(rows: Sequence[Row], names: HeaderNames) -> int | None:
    """The position of the first of the top rows that holds the most of these names."""
    merits = {
        # A title may be a column's name too, but then the header below it is wider.
        position: (names.count(row.cells, only_chosen=True), count, row.filled > 1)
        for position, row in enumerate(rows[:MAX_TITLE_ROWS])
        if (count := names.count(row.cells)) and not _is_an_example(rows, position, names)
    }
    if not merits:
        return None
    best = max(merits, key=merits.__getitem__)
    head, above = rows[best], rows[:best]
    if names.count(head.cells) > 1:
        return best
    set_apart = head.line > best + 1 or all(row.cells[0].startswith("#") for row in above)
    titles = all(row.filled < head.filled or (row.filled == 1 and set_apart) for row in above)
    return best if titles else None


def _first_full_row(rows: Sequence[Row]) -> int:
    """A title fills fewer cells than most rows do. So may a header, but not its last."""
    [(usual, _)] = Counter(row.filled for row in rows[:_SAMPLE]).most_common(1)
    for position, row in enumerate(rows[:MAX_TITLE_ROWS]):
        spans = row.filled > 1 and len(row.cells) == len(rows[-1].cells) and row.cells[-1].strip()
        if row.filled >= usual or spans:
            return position
    return 0


def _is_an_example(rows: Sequence[Row], position: int, names: HeaderNames) -> bool:
    """Whether a row's names are only values, such as the class "question"."""
    row = rows[position]
    count = names.count(row.cells)
    others = [  # without a header's repeats, which are reported as such
        other
        for other in _sample(rows)
        if other is not row and (count == 1 or other.cells != row.cells)
    ]
    classes = [column.top for column in _columns(row, others) if _is_a_class(column)]
    if row.filled == 1 or not classes:
        return False
    # A header may share a name with a class, but then it opens the table, and has other names.
    has_others = count > max(names.count(classes), 1)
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
    values = [value for value in below if not is_missing(value)]
    is_word = not is_figure(top) and not is_missing(top) and top not in values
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
