"""Tables: CSV, TSV and JSON Lines."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Collection, Sequence

from sampan.data.dataset import Dataset, Origin
from sampan.data.delimited import DECLARATION, DELIMITERS, Row, evenness, sample_rows, split_rows
from sampan.data.files import Files, name_of, paths_of, read_text
from sampan.data.header import column_names, find_header, named_header, plain_name
from sampan.data.json_lines import is_json, parse_json_lines

NO_DELIMITER = "\0"  # which no text holds, so that each row is one cell

_MOST_LISTED = 50  # columns, in a message
_TITLE_ROWS = 3  # of one cell each, that are skipped without a warning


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
    names = [columns] if isinstance(columns, str) else columns
    return join_tables(
        [parse_table(read_text(p, encoding), name_of(p), names, header) for p in paths_of(files)]
    )


def find_column(dataset: Dataset, name: str | int) -> str:
    """The field that is meant by a name, in any letter case, or by a number from 1."""
    name = str(name)
    found = matching_columns(dataset, name)
    if len(found) == 1:
        return found[0]
    if found:
        numbers = " or ".join(str(dataset.names.index(each) + 1) for each in found)
        raise ValueError(
            f"{file_of(dataset)} has {len(found)} columns called {name!r}; "
            f"choose one by its number, {numbers}"
        )
    raise ValueError(f"{file_of(dataset)} has no column {name!r}; {list_columns(dataset)}")


def matching_columns(dataset: Dataset, name: str) -> list[str]:
    names = dataset.names
    if name in names:
        return [name]
    if name.isdecimal():
        return names[int(name) - 1 : int(name)] if int(name) else []
    return [
        each
        for number, each in enumerate(names, 1)
        if plain_name(each.removesuffix(f" ({number})")) == plain_name(name)
    ]


def has_header(dataset: Dataset) -> bool:
    return dataset.names != column_names([""] * len(dataset.names))


def list_columns(dataset: Dataset) -> str:
    names, others = dataset.names[:_MOST_LISTED], len(dataset.names) - _MOST_LISTED
    more = f" and {others:,} more" if others > 0 else ""
    if has_header(dataset) or not len(dataset):
        return f"its columns are {', '.join(map(repr, names))}{more}"
    cells = ", ".join(f"{name} ({str(dataset[name][0])[:30]!r})" for name in names)
    return f"it has no header, so its columns go by number: {cells}{more}"


def file_of(dataset: Dataset) -> str:
    path, found, _ = dataset.where(0).rpartition(", line ")
    return path if found else "the dataset"


def join_tables(tables: Sequence[Dataset]) -> Dataset:
    """One table from several, whose columns may differ in order and letter case."""
    spelling = {plain_name(name): name for name in tables[0].names}

    def respelled(table: Dataset) -> Dataset:
        fields = {spelling.get(plain_name(name), name): table[name] for name in table.names}
        same = len(fields) == len(table.names)
        return table.with_fields(**fields).select(*fields) if same else table

    return Dataset.concatenate([tables[0], *map(respelled, tables[1:])])


def choose_delimiter(text: str, names: Collection[str], chosen: Collection[str] = ()) -> str:
    """The one that is declared, that shows the names in a header, or that splits most evenly."""
    if declared := DECLARATION.match(text):
        return declared[1]

    def merit(delimiter: str) -> tuple[bool, float]:
        rows = sample_rows(text, delimiter)
        header = named_header(rows, names, chosen)
        if header is not None and len(rows[header].cells) > 1:
            return True, evenness(rows[header:])
        return False, evenness(rows)

    merits = {delimiter: merit(delimiter) for delimiter in DELIMITERS}
    best = max(merits, key=merits.__getitem__)
    named, even = merits[best]
    if not named and named_header(sample_rows(text, NO_DELIMITER)[:1], names) == 0:
        return NO_DELIMITER
    return best if named or even >= 0.5 else NO_DELIMITER


def parse_table(
    text: str,
    name: str,
    names: Collection[str] = (),
    header: bool | None = None,
    chosen: Collection[str] = (),
) -> Dataset:
    """`names` are those that a header may hold, and `chosen` those that the user asked for."""
    if is_json(text, name):
        return parse_json_lines(text, name)
    delimiter = choose_delimiter(text, names, chosen)
    if declared := DECLARATION.match(text):
        text = text[declared.end() - 1 :]  # a blank line keeps the others' numbers
    every_row = split_rows(text, delimiter, name)
    rows = [row for row in every_row if "".join(row.cells).strip()]
    if not rows or not text.strip(DELIMITERS + "\n"):
        raise ValueError(f"{name} holds only empty cells")
    position = None if header is False else find_header(rows, names, name, chosen, bool(header))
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
    names = column_names(head.cells[:width])
    return {column: [row.cells[k] for row in body] for k, column in enumerate(names)}
