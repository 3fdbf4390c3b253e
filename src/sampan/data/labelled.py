"""Texts with labels, from whichever kind of file holds them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from sampan.data import roles
from sampan.data.dataset import Dataset
from sampan.data.files import Files, name_of, paths_of, read_text
from sampan.data.json_lines import as_text
from sampan.data.label_lines import parse_label_lines
from sampan.data.labels import labels_of, opens_with_a_header, warn_of_strays
from sampan.data.recognition import recognise, warn_of_a_lone_name
from sampan.data.table import (
    file_of,
    find_column,
    has_header,
    join_tables,
    matching_columns,
    parse_table,
)
from sampan.data.text.corpora import parse_lines

FORMATS = ("table", "label-text", "text")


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
    format: str | None = None,
    separator: str | None = None,
    encoding: str = "utf-8",
) -> Dataset:
    """The fields "texts" and "labels", a tuple of strings each, of tables or `label text` lines.

    `text` and `label` name columns, and `format` is "table" or "label-text"; by default they are
    worked out from the files. `separator` splits a cell into several labels.
    """
    return read_with_roles(
        files, text=text, label=label, format=format, separator=separator, encoding=encoding
    ).examples


def read_with_roles(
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
    """As `read_labelled`; without `need_labels`, also unlabelled tables and plain lines.

    The `known_` arguments are the columns and classes that a model was trained with, and are used
    where they fit.
    """
    if format and format not in FORMATS:
        raise ValueError(f"the format must be one of {', '.join(FORMATS)}, not {format!r}")
    if format == "text" and need_labels:
        raise ValueError("labels are needed here, but the format 'text' has none")
    text, label = ([names] if isinstance(names, str) else names for names in (text, label))
    chosen = [*text, *label]
    names = [*chosen, *known_text, *known_label, *roles.USUAL_NAMES]
    classes = frozenset(known_classes)

    def read(path: str) -> Dataset:
        content, name = read_text(path, encoding), name_of(path)
        found = format or recognise(content, name, names, chosen, classes, need_labels)
        if found == "label-text":
            return parse_label_lines(content, name, names, keep_blank=not need_labels)
        if found == "table":
            table = parse_table(content, name, names, chosen=chosen)
        else:
            table = parse_lines(content, name)
        if not (need_labels or format or (found == "table" and has_header(table))):
            warn_of_a_lone_name(table, name)
        return table

    inputs = join_tables([read(path) for path in paths_of(files)])
    if not need_labels:
        label = [name for name in label if matching_columns(inputs, name)]
        if len(inputs.names) == 1 and len(text or known_text) <= 1:
            text = inputs.names
    old_text, old_label = roles.remembered(inputs, known_text, known_label, classes)
    text = [find_column(inputs, name) for name in text or old_text]
    label = [find_column(inputs, name) for name in label or old_label]
    label = label or roles.obvious_label(inputs, text, classes)
    try:
        text = text or roles.choose_text(inputs, label, len(known_text) or 1)
    except ValueError as error:
        if need_labels or has_header(inputs) or len(known_text) > 1:
            raise
        raise ValueError(f"{error}; or if each line is one text, use --set format=text") from None
    if need_labels:
        label = label or roles.choose_label(inputs, text)
        if both := set(text) & set(label):
            raise ValueError(f"{file_of(inputs)}: {both.pop()!r} cannot be both text and label")

    columns = ([as_text(value).strip() for value in inputs[name]] for name in text)
    examples = inputs.with_fields(texts=zip(*columns, strict=True)).select("texts")
    if need_labels and not any(map(any, examples["texts"])):
        raise ValueError(f"{file_of(inputs)}: every text is empty (column {text[0]!r})")
    if label:
        examples = examples.with_fields(labels=labels_of(inputs, label, separator, need_labels))
    if need_labels and not has_header(inputs) and opens_with_a_header(examples, classes):
        inputs, examples = inputs[1:], examples[1:]
    if need_labels and not classes:
        warn_of_strays(examples)
    return Labelled(inputs, examples, tuple(text), tuple(label))
