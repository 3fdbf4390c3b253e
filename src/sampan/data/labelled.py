"""Texts with labels, from whichever kind of file holds them."""

from __future__ import annotations

import ast
import json
import warnings
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from sampan.data import roles
from sampan.data.dataset import Dataset
from sampan.data.delimited import DECLARATION, evenness, sample_rows
from sampan.data.header import named_header, plain_name
from sampan.data.json_lines import is_json
from sampan.data.label_lines import begin_with_labels, is_marked, known_share, parse_label_lines
from sampan.data.lines import parse_lines
from sampan.data.table import (
    NO_DELIMITER,
    choose_delimiter,
    file_of,
    find_column,
    has_header,
    join_tables,
    matching_columns,
    parse_table,
)
from sampan.data.text import Files, filled_lines, name_of, paths_of, read_text, suffix_of

FORMATS = ("table", "label-text", "text")

_ENOUGH_LINES = 5  # fewer may all begin with a label's word by chance


class Labelled(NamedTuple):
    inputs: Dataset  # the files' own columns
    examples: Dataset  # "texts" and, if there are any, "labels": a tuple of strings each
    text: tuple[str, ...]  # the columns that were chosen
    label: tuple[str, ...]


def read_labelled(
    files: Files,
    *,
    text: Sequence[str] = (),
    label: Sequence[str] = (),
    encoding: str = "utf-8",
    need_labels: bool = True,
    format: str | None = None,
    separator: str | None = None,
    known_text: Sequence[str] = (),
    known_label: Sequence[str] = (),
    known_classes: Collection[str] = (),
) -> Labelled:
    """Read tables or `label text` lines; without `need_labels`, unlabelled ones and plain lines.

    `text` and `label` name columns, and `format` is one of `FORMATS`; by default they are worked
    out from the files. `separator` splits a cell into several labels. The `known_` arguments are
    the columns and classes that a model was trained with, and are used where they fit.
    """
    if format and format not in FORMATS:
        raise ValueError(f"the format must be one of {', '.join(FORMATS)}, not {format!r}")
    text, label = ([names] if isinstance(names, str) else names for names in (text, label))
    names = [*text, *label, *known_text, *known_label, *roles.USUAL_NAMES]
    classes = frozenset(known_classes)
    tables, formats = [], set()
    for path in paths_of(files):
        content, name = read_text(path, encoding), name_of(path)
        found = format or _recognise(content, name, names, [*text, *label], classes, need_labels)
        tables.append(_parse(content, name, found, names, need_labels))
        formats.add(found)
    inputs = join_tables(tables)

    if "table" not in formats and len(text) < 2:
        text, label = ["text"], inputs.names[:-1]
    if not need_labels:
        label = [name for name in label if matching_columns(inputs, name)]
    text = [find_column(inputs, name) for name in text]
    label = [find_column(inputs, name) for name in label]
    if not text and _fit(inputs, known_text, known_label):
        text = [find_column(inputs, name) for name in known_text]
    if not label and _fit(inputs, known_label, known_text):
        label = [find_column(inputs, name) for name in known_label]
    if not label and len(inputs.names) > 1:
        label = roles.obvious_label(inputs, text, classes)
        label = label if len(label) == 1 else []
    text = text or roles.choose_text(inputs, label, len(known_text) or 1)
    if need_labels and not label:
        label = roles.choose_label(inputs, text)
    if need_labels and (both := set(text) & set(label)):
        raise ValueError(f"{file_of(inputs)}: column {both.pop()!r} cannot be both text and label")

    fields = {"texts": list(zip(*(map(_as_text, inputs[name]) for name in text), strict=True))}
    if label:
        fields["labels"] = _labels(inputs, label, separator, need_labels)
    return Labelled(inputs, inputs.with_fields(**fields).select(*fields), (*text,), (*label,))


def _fit(table: Dataset, columns: Sequence[str], others: Sequence[str]) -> bool:
    """Whether a table has a model's columns. Numbers hold only if no other column has gone."""
    if any(name.isdecimal() for name in columns):
        return not has_header(table) and {*columns, *others} <= set(table.names)
    return bool(columns) and all(len(matching_columns(table, name)) == 1 for name in columns)


def _recognise(
    content: str,
    name: str,
    names: Sequence[str],
    chosen: Sequence[str],
    classes: Collection[str],
    need_labels: bool,
) -> str:
    """The file's format. `names` may be in a header, and `chosen` are columns the user named."""
    if is_json(content, name) or DECLARATION.match(content):
        return "table"
    lines = [line for _, line in filled_lines(content)]
    if is_marked(lines[:1000]):
        return "label-text"
    delimiter = choose_delimiter(content, names)
    rows = sample_rows(content, delimiter)
    header = named_header(rows, names)
    declared = suffix_of(name) in (".csv", ".tsv")
    if delimiter == NO_DELIMITER:
        if header == 0 and (declared or named_header(rows, chosen) == 0):
            return "table"
    elif delimiter == "\t" or (header is not None and (declared or evenness(rows[header:]) > 0.9)):
        return "table"

    known = known_share(lines, classes) >= 0.9
    if need_labels:
        if known or begin_with_labels(lines):
            quoted = delimiter != NO_DELIMITER and evenness(rows) == 1
            return "table" if declared and quoted else "label-text"
        if declared or evenness(rows) > 0.9:
            return "table"
        raise ValueError(
            f"{name} has no labels that can be recognised: it is not a table, and its lines begin "
            "with too many different words; if those are labels, use --set format=label-text"
        )
    if known and len(lines) >= _ENOUGH_LINES:
        warnings.warn(
            f"{name}: the first word of each line is taken for its label; "
            "if it is part of the text, use --set format=text",
            stacklevel=3,
        )
        return "label-text"
    labelled = all(any(cell.strip() in classes for cell in row.cells) for row in rows)
    if evenness(rows) == 1 and (declared or chosen or (labelled and len(rows) >= _ENOUGH_LINES)):
        return "table"
    if known or header == 0:
        doubt = "a label" if known else "a header"
        warnings.warn(
            f"{name} begins with what could be {doubt}, but is read as text; "
            f"if that is wrong, use --set format={'label-text' if known else 'table'}",
            stacklevel=3,
        )
    return "text"


def _parse(content: str, name: str, format: str, names: list[str], need_labels: bool) -> Dataset:
    if format == "table":
        return parse_table(content, name, names)
    if format == "text":
        if need_labels:
            raise ValueError(f"{name}: labels are needed here, but the format 'text' has none")
        return parse_lines(content, name)
    marked = is_marked([line for _, line in filled_lines(content)][:1000])
    table = parse_label_lines(content, name, marked=marked, need_labels=need_labels)
    first = {plain_name(str(cell)) for cell in table[0].values()}
    is_header = first <= set(map(plain_name, names)) and table["label"].count(table["label"][0]) < 2
    return table[1:] if is_header and len(table) > 1 else table


def _as_text(value: Any) -> str:
    """A cell or a JSON value. A list is taken for tokens."""
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return " ".join(map(_as_text, value))
    return "" if value is None else json.dumps(value, ensure_ascii=False)


def _labels(
    table: Dataset, columns: Sequence[str], separator: str | None, needed: bool
) -> list[tuple[str, ...]]:
    """Several columns either each say yes or no to their own name, or each hold a label."""
    flags = len(columns) > 1 and all(roles.are_flags(table[name]) for name in columns)
    labels = []
    for position, cells in enumerate(zip(*(table[name] for name in columns), strict=True)):
        if flags:
            answers = dict(zip(columns, (_as_text(x).strip().lower() for x in cells), strict=True))
            for name, answer in answers.items():
                if needed and answer not in roles.YES and answer not in roles.NO:
                    where = f"{table.where(position)}, column {name!r}"
                    raise ValueError(f"{where}: expected 0 or 1, but found {answer!r}")
            labels.append(tuple(name for name, answer in answers.items() if answer in roles.YES))
            continue
        found = [x for cell in cells for x in _split(cell, separator) if x]
        if needed and not found and not any(cell in ([], "[]") for cell in cells):
            raise ValueError(
                f"{table.where(position)}: the label is empty (column {columns[0]!r}); "
                "fill it in, or remove the row"
            )
        labels.append(tuple(dict.fromkeys(found)))
    return labels


def _split(cell: Any, separator: str | None) -> list[str]:
    if isinstance(cell, str) and cell.startswith("[") and cell.endswith("]"):
        try:
            cell = ast.literal_eval(cell)  # a list as JSON or pandas writes it
        except (ValueError, SyntaxError, TypeError, RecursionError):
            pass
    if isinstance(cell, list):
        return [_as_text(item).strip() for item in cell]
    written = _as_text(cell)
    return [part.strip() for part in (written.split(separator) if separator else [written])]
