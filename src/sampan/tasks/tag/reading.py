"""Files of any of the task's formats, and the choice of their columns."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from sampan.data import Dataset, read_conll, read_lines, read_peoples_daily, read_segmented
from sampan.data.files import Files, name_of, paths_of, read_text, read_text_bytes, suffix_of
from sampan.data.labelled import read_with_roles
from sampan.data.table import find_column
from sampan.tasks.tag.lexicon import Columns
from sampan.tasks.tag.recognising import labelled_format
from sampan.tasks.tag.scheme import nearly_all_mark_spans, spans_of
from sampan.tasks.tag.settings import Settings

_READERS = {
    "conll": read_conll,
    "segmented": read_segmented,
    "peoples-daily": read_peoples_daily,
    "text": read_lines,
}
_TOKEN_FIELDS = ("form", "words", "characters")  # as each reader calls them
_TAG_FIELDS = ("upos", "pos", "tags")


def read_tagged(files: Files, settings: Settings) -> Dataset:
    """The fields "columns" and "tags"."""
    if settings.format == "text":
        raise ValueError("the format text has no tags, so it is only for predict")
    table = read_files(files, settings, labelled_format)
    text = _text_columns(table, settings)
    usual = next((name for name in _TAG_FIELDS if name in table.names), table.names[-1])
    label = find_column(table, settings.label or usual)
    if label in text:
        raise ValueError(
            f"{table.where(0)}: column {label} cannot be both read and learnt; "
            "the tags need a column of their own, which --label names"
        )
    fields = {"columns": columns_of(table, settings), "tags": table[label]}
    sentences = table.with_fields(**fields).select(*fields)
    if nearly_all_mark_spans(sentences["tags"]):
        sentences.map(spans_of, "tags")  # which names a sentence that has another
    return sentences


def are_tables(files: Files) -> bool:
    """A .tsv file is not one: it is more often a token a line."""
    return all(suffix_of(path) in (".csv", ".jsonl", ".ndjson") for path in paths_of(files))


def read_sentence_table(files: Files, settings: Settings) -> tuple[Dataset, Sequence[str]]:
    """A table's own columns, and the plain sentences in one of them."""
    read = read_with_roles(
        files, text=settings.text[:1], encoding=settings.encoding, need_labels=False, format="table"
    )
    return read.inputs, [texts[0] for texts in read.examples["texts"]]


def read_files(files: Files, settings: Settings, recognise: Callable[[str, str], str]) -> Dataset:
    """All the files' own columns. `recognise(text, name)` gives a format unless settings do."""
    encoding = settings.encoding
    if settings.format:
        return _READERS[settings.format](files, encoding=encoding)
    parts = []
    for path in paths_of(files):
        with _rereadable(path) as file:
            reader = _READERS[recognise(read_text(file, encoding), name_of(path))]
            parts.append(reader(file, encoding=encoding))
    return Dataset.concatenate(parts)


def columns_of(table: Dataset, settings: Settings) -> list[Columns]:
    """Each sentence's tokens and features."""
    return list(zip(*(table[name] for name in _text_columns(table, settings)), strict=True))


def _text_columns(table: Dataset, settings: Settings) -> list[str]:
    if settings.text:
        return [find_column(table, name) for name in settings.text]
    first, *others = table.names
    is_numbered = all(x == [str(n + 1) for n in range(len(x))] for x in table[first])
    usual = others[0] if is_numbered and others else first
    return [next((name for name in _TOKEN_FIELDS if name in table.names), usual)]


@contextlib.contextmanager
def _rereadable(path: str) -> Iterator[str | Path]:
    if path != "-":
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, name_of(path))
        copy.write_bytes(read_text_bytes(path))
        yield copy
