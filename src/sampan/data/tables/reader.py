"""Reading CSV, TSV and JSON Lines: a file is sniffed once, and then parsed as what it is."""

from __future__ import annotations

import json
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from sampan.data.dataset import Dataset, Origin
from sampan.data.files import (
    MAX_NESTING,
    TOO_DEEP,
    Files,
    filled_lines,
    is_too_deep,
    name_of,
    paths_of,
    read_text,
    suffix_of,
)
from sampan.data.tables.cells import plain_name
from sampan.data.tables.dialect import (
    DECLARATION,
    DELIMITERS,
    NO_DELIMITER,
    Dialect,
    HeaderNames,
    Row,
    column_names,
    find_header,
    is_numbered,
    require_narrow,
    sniff_dialect,
    split_rows,
)

MAX_ABSENT_CELLS = 50_000_000  # keys that objects lack, each of which becomes a None

_TITLE_ROWS = 3  # of one cell each, that are skipped without a warning
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_SURROGATE = re.compile(r"[\ud800-\udfff]")


class TableFile(NamedTuple):
    """A file's text, and how it is written if it is a table."""

    name: str
    text: str
    dialect: Dialect | None  # JSON Lines have none
    names: HeaderNames

    @staticmethod
    def sniff(path: str, names: HeaderNames, encoding: str) -> TableFile:
        name, text = name_of(path), read_text(path, encoding)
        is_json = suffix_of(name) in (".jsonl", ".ndjson") or _JSON_START.match(text)
        return TableFile(name, text, None if is_json else sniff_dialect(text, names), names)

    def parse(self, header: bool | None = None) -> Dataset:
        """`header` says whether there is one."""
        if self.dialect is None:
            return _parse_json_lines(self.text, self.name)
        return _parse_delimited(self.text, self.name, self.dialect.delimiter, self.names, header)


def read_table(
    files: Files,
    *,
    columns: Sequence[str] = (),
    header: bool | None = None,
    encoding: str = "utf-8",
) -> Dataset:
    """All columns, under their header's names or else "1", "2" and so on.

    Cells stay text, and JSON values stay as they are. `columns` are names to expect, which help
    to find the header; `header` says whether there is one.
    """
    names = HeaderNames([columns] if isinstance(columns, str) else columns)
    return read_tables(files, names, encoding, header)


def read_tables(
    files: Files, names: HeaderNames, encoding: str, header: bool | None = None
) -> Dataset:
    """As `read_table`, for a task, whose `names` come from its roles."""
    return join_tables([TableFile.sniff(x, names, encoding).parse(header) for x in paths_of(files)])


def join_tables(tables: Sequence[Dataset]) -> Dataset:
    """One table from several, whose columns may differ in order and letter case."""
    spelling = {plain_name(name): name for name in tables[0].names}

    def respelled(table: Dataset) -> Dataset:
        fields = {spelling.get(plain_name(name), name): table[name] for name in table.names}
        same = len(fields) == len(table.names)
        return table.with_fields(**fields).select(*fields) if same else table

    return Dataset.concatenate([tables[0], *map(respelled, tables[1:])])


def _parse_delimited(
    text: str, name: str, delimiter: str, names: HeaderNames, header: bool | None
) -> Dataset:
    if declared := DECLARATION.match(text):
        text = text[declared.end() - 1 :]  # a blank line keeps the others' numbers
    every_row = split_rows(text, delimiter, name)
    rows = [row for row in every_row if "".join(row.cells).strip()]
    if not rows or not text.strip(DELIMITERS + "\n"):
        raise ValueError(f"{name} holds only empty cells")
    position = None if header is False else find_header(rows, names, name, bool(header))
    if position is None and header:
        position = 0
    if delimiter == NO_DELIMITER:  # "" is a cell, even at an end, where a blank line is none
        written = [row for row in every_row if row.filled or row.cells == [""]]
        rows, position = written, None if position is None else written.index(rows[position])
    if position is None:
        [(width, _)] = Counter(len(row.cells) for row in rows).most_common(1)
        head, body = Row(0, [""] * width), rows
    else:
        head, body = rows[position], _under_header(rows, position, name)
    if delimiter == NO_DELIMITER:  # in a lone column, a blank line is an empty cell
        body = [
            Row(line, cells or [""])
            for line, cells in every_row
            if body[0].line <= line <= body[-1].line
        ]
    fields = _columns(head, body, delimiter, name)
    return Dataset(fields, [Origin(name, row.line) for row in body])


def _under_header(rows: list[Row], position: int, name: str) -> list[Row]:
    head, body = rows[position], rows[position + 1 :]
    if not body:
        raise ValueError(f"{name} has a header on line {head.line}, but no rows under it")
    if sum(row.filled for row in rows[:position]) > position or position > _TITLE_ROWS:
        warnings.warn(
            f"{name}: all that is above the header on line {head.line} is skipped as a title",
            stacklevel=2,
        )
    for row in body:
        if row.cells == head.cells and head.filled > 1:
            raise ValueError(
                f"{name}, line {row.line} repeats the header; remove it, or give the parts "
                "as separate files"
            )
    return body


def _columns(head: Row, body: list[Row], delimiter: str, name: str) -> dict[str, list[str]]:
    """Columns at the right that have neither a name nor any contents are left out."""
    width = len(head.cells)
    while width > 1 and not head.cells[width - 1].strip():
        if any(row.cells[width - 1].strip() for row in body if len(row.cells) >= width):
            break
        width -= 1
    for line, cells in body:
        if len(cells) < width or "".join(cells[width:]).strip():
            model = f"the header on line {head.line} has" if head.line else "most rows have"
            advice = f"a cell that holds {delimiter!r} needs double quotes around it"
            if len(cells) < width:
                advice = "complete or remove it, or put a cell with a line break in double quotes"
            raise ValueError(
                f"{name}, line {line}: {model} {width} cells, but this row has {len(cells)}; "
                f"{advice}"
            )
    # An empty name would become the number 1, which is then another column's name.
    names = column_names(["index", *head.cells[1:]] if is_numbered(head) else head.cells[:width])
    return {column: [row.cells[k] for row in body] for k, column in enumerate(names)}


def _parse_json_lines(text: str, name: str) -> Dataset:
    """A field for each key, which holds None where an object lacks the key."""
    lines = {Origin(name, number): line for number, line in filled_lines(text)}
    objects = [_object(line, origin) for origin, line in lines.items()]
    keys = dict.fromkeys(key for each in objects for key in each)
    if not keys:
        raise ValueError(f"{name} holds only empty objects")
    require_narrow(len(keys), name)
    if len(keys) * len(objects) - sum(map(len, objects)) > MAX_ABSENT_CELLS:
        raise ValueError(
            f"{name}: its objects have {len(keys):,} keys among them, and lack over "
            f"{MAX_ABSENT_CELLS:,} in all; a key is a column, so give them the same few"
        )
    return Dataset({key: [each.get(key) for each in objects] for key in keys}, list(lines))


def _object(line: str, origin: Origin) -> dict[str, Any]:
    advice = "JSON Lines has one whole {...} object on each line, without [ ] around them all"
    try:
        value = json.loads(line, strict=False)
    except json.JSONDecodeError as error:
        fault = error.msg.removesuffix(" at")
        raise ValueError(f"{origin}: {fault} at character {error.colno}; {advice}") from None
    except RecursionError:
        raise ValueError(f"{origin}: {TOO_DEEP}") from None
    except ValueError:  # Python's own limit
        raise ValueError(f"{origin}: a number is too long") from None
    if not isinstance(value, dict):
        raise ValueError(f"{origin}: this is not an object; {advice}")
    if line.count("[") + line.count("{") > MAX_NESTING and is_too_deep(value):
        raise ValueError(f"{origin}: {TOO_DEEP}")
    if "\\u" in line and _SURROGATE.search(json.dumps(value, ensure_ascii=False)):
        raise ValueError(f"{origin}: a \\u escape holds half a character; remove it")
    return value
