"""CSV and TSV text as rows of cells."""

from __future__ import annotations

import contextlib
import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from sampan.data.text import split_lines

# Where several fit equally well the first wins, since it is the least likely to be part of a cell.
DELIMITERS = "\t;,|"
DECLARATION = re.compile(r'"?sep=(.)"?[\t;,]*\n', re.IGNORECASE)  # as Excel reads it

_SAMPLE_ROWS = 200
_SAMPLE_CHARACTERS = 1 << 20


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        """How many cells are not blank."""
        return sum(1 for cell in self.cells if cell.strip())


def sample_rows(text: str, delimiter: str) -> list[Row]:
    """The first rows that are not blank, read without complaint."""
    with _unlimited_cells():
        rows = _quoted_rows(text[:_SAMPLE_CHARACTERS], delimiter, strict=False)
        return list(islice((row for row in rows if row.filled), _SAMPLE_ROWS))


def evenness(rows: list[Row]) -> float:
    """The share of rows that have the commonest number of cells above one."""
    widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    return max(widths.values()) / len(rows) if widths else 0.0


def split_rows(text: str, delimiter: str, name: str) -> list[Row]:
    """Every row, the blank ones too."""
    try:
        with _unlimited_cells():
            rows = list(_quoted_rows(text, delimiter, strict=True))
    except csv.Error as error:
        if delimiter != "\t":
            raise ValueError(f"{name}, {error}") from None
        return _tabbed_rows(text)
    if delimiter == "\t" and len(rows) < len(split_lines(text)):
        # Many TSV files know no quoting. If each line is a whole row, a quote joins none of them.
        plain = _tabbed_rows(text)
        widths = {row.line: len(row.cells) for row in plain if row.filled}
        joined = widths.keys() - {row.line for row in rows}
        if joined and all(widths[line] == len(rows[-1].cells) > 1 for line in joined):
            return plain
    return rows


def _tabbed_rows(text: str) -> list[Row]:
    return [Row(number, line.split("\t")) for number, line in enumerate(split_lines(text), 1)]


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
