"""Files of any of the task's formats, and the choice of their columns."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from sampan.data import Dataset
from sampan.data.files import Files, paths_of, suffix_of
from sampan.data.tables.columns import has_header
from sampan.data.tables.roles import Names, Role, resolve
from sampan.data.text.corpora import (
    parse_conll,
    parse_lines,
    parse_peoples_daily,
    parse_segmented,
    read_corpus,
)
from sampan.data.text.labelled import read_with_roles
from sampan.tasks.tag.lexicon import Columns
from sampan.tasks.tag.recognising import labelled_format
from sampan.tasks.tag.scheme import nearly_all_mark_spans, spans_of
from sampan.tasks.tag.settings import Settings

# By the names that each format's reader gives.
TOKENS = Role("text", "--text ", [("form", "words", "characters", "text")], noun="token")
TAGS = Role("label", "--label ", [("upos", "pos", "tags")], noun="tag")

_PARSERS = {
    "conll": parse_conll,
    "segmented": parse_segmented,
    "peoples-daily": parse_peoples_daily,
    "text": parse_lines,
}


def read_tagged(files: Files, settings: Settings) -> Dataset:
    """The fields "columns" and "tags"."""
    if settings.format == "text":
        raise ValueError("the format text has no tags, so it is only for predict")
    table = read_files(files, settings, labelled_format)
    text, (label,) = _find_columns(table, [TOKENS, TAGS], settings).values()
    fields = {"columns": _side_by_side(table, text), "tags": table[label]}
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

    def parse(text: str, name: str) -> Dataset:
        return _PARSERS[settings.format or recognise(text, name)](text, name)

    return read_corpus(files, parse, settings.encoding)


def columns_of(table: Dataset, settings: Settings) -> list[Columns]:
    """Each sentence's tokens and features."""
    return _side_by_side(table, _find_columns(table, [TOKENS], settings)["text"])


def _find_columns(table: Dataset, roles: list[Role], settings: Settings) -> dict[str, Names]:
    """Without names, the tags are last, and the tokens first unless that column numbers them."""
    first, *others = table.names
    is_numbered = all(x == [str(n + 1) for n in range(len(x))] for x in table[first])
    usual = {"text": others[0] if is_numbered and others else first, "label": table.names[-1]}
    return resolve(table, roles, vars(settings), None if has_header(table) else usual)


def _side_by_side(table: Dataset, names: Names) -> list[Columns]:
    return list(zip(*(table[name] for name in names), strict=True))
