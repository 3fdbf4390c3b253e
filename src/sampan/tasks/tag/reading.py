"""Sentences and their tags from files, whose format is told from their first lines."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import pairwise

from sampan.data import Dataset
from sampan.data.files import Files, paths_of, split_lines, suffix_of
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

# For telling a file's format from its first lines
_LINES = 2000  # how many are looked at
_NEARLY_ALL = 0.9  # a few faulty lines are left for the format's reader to report
_WORD_AND_POS = re.compile(r".+/[A-Za-z]\w*(\]/?\w+)?")
_CODE = re.compile(r"[BIESLUM]-.+|[!-`{-~]+")  # a span's tag, or ASCII without a small letter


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


def labelled_format(text: str, name: str) -> str:
    """The format of a file that holds tags."""
    rows = _rows(text)
    if _is_conll(rows, name):
        return "conll"
    if _is_peoples_daily(rows):
        return "peoples-daily"
    ends_in_tag = 2 * sum(row[-1].isascii() for row in rows if row) > sum(map(bool, rows))
    if ends_in_tag and (_width(rows) > 1 or _is_tabbed(text)):
        return "conll"
    if _width(rows) > 1 and _is_in_sentences(rows):  # with tags in another script
        return "conll"
    if not ends_in_tag and any(len(row) > 1 for row in rows):
        return "segmented"
    raise ValueError(
        f"{name} is not clearly columns of a token and its tag, segmented Chinese or People's "
        "Daily; say which with --set format=conll, segmented or peoples-daily"
    )


def input_format(text: str, name: str, tags: Collection[str], unit: str) -> str:
    """The format of a file to predict, which is plain text unless it clearly is not."""
    rows = _rows(text)
    filled = [row for row in rows if row]
    endings = (cell.rpartition("/")[2] for row in filled for cell in row)
    # "and/or", paths and links have slashes too.
    if _is_peoples_daily(rows) and (not text.isascii() or _nearly_all(x in tags for x in endings)):
        return "peoples-daily"
    if _is_conll(rows, name):
        return "conll"
    # A full stop is a tag in some schemes, but it also ends most plain sentences.
    worded = [row for row in filled if any(map(str.isalnum, row[-1]))]
    is_tagged = _nearly_all(len(row) > 1 and row[-1] in tags for row in worded)
    if len(filled) > 1 and is_tagged and 2 * len(worded) >= len(filled):
        return "conll"
    if unit == "character":
        is_token_a_line = _nearly_all(len(row) == len(row[0]) == 1 for row in filled)
        return "conll" if len(filled) > 1 and is_token_a_line else "text"
    if not (_width(rows) and _is_in_sentences(rows)):
        return "text"
    if _width(rows) > 1 and not (_is_tabbed(text) or _has_codes(rows)):
        raise ValueError(
            f"{name} may be sentences of {_width(rows)} words each, or a token a line in columns; "
            "say which with --set format=text or format=conll"
        )
    return "conll"


def _find_columns(table: Dataset, roles: list[Role], settings: Settings) -> dict[str, Names]:
    """Without names, the tags are last, and the tokens first unless that column numbers them."""
    first, *others = table.names
    is_numbered = all(x == [str(n + 1) for n in range(len(x))] for x in table[first])
    usual = {"text": others[0] if is_numbered and others else first, "label": table.names[-1]}
    return resolve(table, roles, vars(settings), None if has_header(table) else usual)


def _side_by_side(table: Dataset, names: Names) -> list[Columns]:
    return list(zip(*(table[name] for name in names), strict=True))


def _has_codes(rows: list[list[str]]) -> bool:
    """Whether some column holds tags or numbers, as no place in sentences would."""
    width = _width(rows)
    columns = zip(*(row for row in rows if len(row) == width), strict=True)
    return any(_nearly_all(map(_CODE.fullmatch, x)) for x in columns if not set(x) <= {*".!?"})


def _rows(text: str) -> list[list[str]]:
    return [line.split() for line in split_lines(text.lstrip())[:_LINES] if line[:2] != "# "]


def _is_conll(rows: list[list[str]], name: str) -> bool:
    """By its name, or by CoNLL-U's ten columns with a number first."""
    is_universal = _nearly_all(len(row) >= 10 and row[0][0].isdigit() for row in rows if row)
    return suffix_of(name) in (".conll", ".conllu") or (is_universal and _width(rows) == 10)


def _is_in_sentences(rows: list[list[str]]) -> bool:
    """Whether blank lines part the others into groups of several."""
    breaks = sum(bool(row) and not following for row, following in pairwise(rows))
    return 0 < 2 * breaks < sum(map(bool, rows))


def _is_peoples_daily(rows: list[list[str]]) -> bool:
    return _nearly_all(bool(_WORD_AND_POS.fullmatch(cell)) for row in rows for cell in row)


def _is_tabbed(text: str) -> bool:
    """Between tabs, a token may hold spaces."""
    return _nearly_all("\t" in line for line in split_lines(text)[:_LINES] if line.strip())


def _width(rows: list[list[str]]) -> int:
    """How many cells nearly all rows have, or 0."""
    widths = [len(row) for row in rows if row]
    usual = max(Counter(widths).items(), key=lambda item: item[1], default=(0, 0))[0]
    return usual if _nearly_all(width == usual for width in widths) else 0


def _nearly_all(truths: Iterable[object]) -> bool:
    each = list(map(bool, truths))
    return bool(each) and sum(each) >= _NEARLY_ALL * len(each)
