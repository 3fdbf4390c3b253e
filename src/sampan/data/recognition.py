"""Telling a table from `label text` lines, and both from plain lines of text."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Sequence

from sampan.data.dataset import Dataset
from sampan.data.delimited import DECLARATION, Row, evenness, sample_rows
from sampan.data.files import filled_lines, suffix_of
from sampan.data.header import count_names, is_like_a_name, named_header
from sampan.data.json_lines import is_json
from sampan.data.label_lines import begin_with_labels, is_marked, known_share
from sampan.data.table import NO_DELIMITER, choose_delimiter

_ENOUGH_LINES = 5  # fewer may share a pattern by chance
_TABLE_SUFFIXES = (".csv", ".tsv")


def recognise(
    text: str,
    name: str,
    names: Collection[str],
    chosen: Collection[str],
    classes: Collection[str],
    need_labels: bool,
) -> str:
    """The format: "table", "label-text" or "text".

    `names` are those that a header may hold, and `chosen` the columns that the user asked for.
    """
    if is_json(text, name) or DECLARATION.match(text):
        return "table"
    lines = [line for _, line in filled_lines(text)]
    delimiter = choose_delimiter(text, names, chosen)
    rows = sample_rows(text, delimiter)
    header = named_header(rows, names, chosen)
    called_a_table = suffix_of(name) in _TABLE_SUFFIXES
    even = evenness(rows[header or 0 :]) > 0.9

    if is_marked(lines) and header is None and not (called_a_table and even and delimiter != "\t"):
        return "label-text"
    if delimiter == NO_DELIMITER:
        quoted = any(line.startswith('"') for line in lines)
        is_table = named_header(rows, chosen) is not None or (
            called_a_table and (header is not None or (quoted and not need_labels))
        )
    elif header is not None and (called_a_table or count_names(rows[header], names) > 1):
        is_table = True
    else:
        convincing = even and (header is not None or bool(chosen) or len(rows) >= _ENOUGH_LINES)
        is_table = delimiter == "\t" or (not _is_prose(rows) and (called_a_table or convincing))
        if is_table and not (need_labels or called_a_table or chosen or header is not None):
            warnings.warn(
                f"{name}: the lines are split into columns at {delimiter!r}; "
                "if each is one text, use --set format=text",
                stacklevel=2,
            )
    if is_table:
        return "table"

    known = known_share(lines, classes) >= 0.9
    if not need_labels:
        return _lines_to_predict(name, known, len(lines), header == 0)
    # In "spam, buy now" the first word is a cell.
    if even and (called_a_table or all(" " not in row.cells[0].strip() for row in rows)):
        return "table"
    if known or begin_with_labels(lines):
        return "label-text"
    if called_a_table or even:
        return "table"
    raise ValueError(
        f"{name} has no labels that can be recognised: it is not a table, and its lines begin "
        "with too many different words; if those are labels, use --set format=label-text"
    )


def warn_of_a_lone_name(table: Dataset, name: str) -> None:
    """For a file that was read without a header: over one column, little would give one away."""
    if suffix_of(name) in _TABLE_SUFFIXES and len(table.names) == 1 < len(table):
        first = table[table.names[0]][0].strip()
        if is_like_a_name(first):
            warnings.warn(
                f"{table.where(0)} is taken for text, not a header; "
                f"if that is wrong, use --text {first!r}",
                stacklevel=2,
            )


def _lines_to_predict(name: str, known: bool, count: int, like_a_header: bool) -> str:
    """A text may begin with a label's word or be a column's name, so say what was decided."""
    if known and count >= _ENOUGH_LINES:
        found, other, reading = "label-text", "text", "each line's first word is taken for a label"
    elif known:
        found, other, reading = "text", "label-text", "each line's first word is taken for text"
    elif like_a_header and count > 1:
        found, other, reading = "text", "table", "the first line is taken for text, not a header"
    else:
        return "text"
    warnings.warn(f"{name}: {reading}; if that is wrong, use --set format={other}", stacklevel=2)
    return found


def _is_prose(rows: Sequence[Row]) -> bool:
    """In sentences, a space follows a comma or semicolon."""
    later = [cell for row in rows for cell in row.cells[1:] if cell]
    return sum(cell.startswith(" ") for cell in later) > len(later) / 2
