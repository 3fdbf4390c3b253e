"""CSV and TSV text as rows of cells."""

from __future__ import annotations

import contextlib
import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from sampan.data.files import split_lines

# Where several fit equally well the first wins, since it is the least likely to be part of a cell.
DELIMITERS = "\t;,|"
DECLARATION = re.compile(r'"?sep=(.)"?[\t;,]*\n', re.IGNORECASE)  # as Excel reads it

MAX_COLUMNS = 16_384  # as in a spreadsheet

_SAMPLE_ROWS = 200
_SAMPLE_CHARACTERS = 1 << 20


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        """How many cells are not blank."""
        return sum(1 for cell in self.cells if cell.strip())


def require_narrow(columns: int, where: str) -> None:
    if columns > MAX_COLUMNS:
        raise ValueError(f"{where}: there are {columns:,} columns; the limit is {MAX_COLUMNS:,}")


def sample_rows(text: str, delimiter: str) -> list[Row]:
    """The first rows that are not blank, read without complaint."""
    top = text[:_SAMPLE_CHARACTERS]
    readings: list[Iterable[Row]] = [_quoted_rows(top, delimiter, strict=False)]
    if delimiter == "\t":
        readings.append(_tabbed_rows(top))
    with _unlimited_cells():
        samples = [list(islice((x for x in rows if x.filled), _SAMPLE_ROWS)) for rows in readings]
    return max(samples, key=evenness)


def evenness(rows: list[Row]) -> float:
    """The share of rows that have the commonest number of cells above one."""
    widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    return max(widths.values()) / len(rows) if widths else 0.0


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
