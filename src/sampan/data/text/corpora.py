"""Corpora in plain text: lines, line-aligned files, and three ways of writing tagged sentences.

CoNLL and CoNLL-U have a token a line, and a blank line after each sentence. Segmented Chinese has a
sentence a line, with spaces between its words. The People's Daily has `word/pos` items, with
entities in brackets as `[a/x b/y]nt`.
"""

from __future__ import annotations

import re
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from itertools import groupby

from sampan.data.dataset import Dataset, Origin
from sampan.data.files import Files, name_of, paths_of, read_text, split_lines, suffix_of
from sampan.data.tables.cells import plain_name
from sampan.data.tables.dialect import Row, is_like_a_name, require_narrow

CONLLU_FIELDS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")

_CONLLU_START = re.compile(r"(?:#.*\n|[ \t]*\n)*+1(?:-\d+)?(?:\t[^\t\n]+){9}\t*$", re.MULTILINE)
_NOT_A_WORD = re.compile(r"\d+[-.]\d+")  # the id of a multiword range or an empty node
_CELL = re.compile(r"[^ \t]+")  # other kinds of space can be tokens
_TOKEN_NAMES = {"word", "words", "token", "tokens", "form", "text", "char", "character", "字", "词"}
_TAG_NAMES = ("tag", "tags", "label", "labels", "pos", "ner", "chunk", "标签")  # or end so
_ENOUGH_ROWS, _OFTEN = 20, 5  # to tell an unknown name from a rare tag
_IDENTIFIER = re.compile(r"^\s*\d{8}-\d+-\d+-\d+(/m)?")
_ITEM = re.compile(r"(?P<opens>\[)?(?P<word>.+?)/(?P<pos>\w+)(?:\]/?(?P<kind>\w+))?")


def read_lines(files: Files, *, encoding: str = "utf-8") -> Dataset:
    """The field "text". A blank line is an example too."""
    return read_corpus(files, parse_lines, encoding)


def read_aligned(fields: Mapping[str, Files], *, encoding: str = "utf-8") -> Dataset:
    """A field for each entry, whose files match those of the other entries line by line."""
    paths = {field: paths_of(files) for field, files in fields.items()}
    if len({len(each) for each in paths.values()}) != 1:
        counts = " and ".join(f"{len(each)} for {field}" for field, each in paths.items())
        raise ValueError(f"line-aligned files must be equally many, but there are {counts}")
    groups = (dict(zip(paths, group, strict=True)) for group in zip(*paths.values(), strict=True))
    return Dataset.concatenate([_side_by_side(group, encoding) for group in groups])


def read_conll(files: Files, *, encoding: str = "utf-8") -> Dataset:
    """A sentence an example, with a list of strings for each column.

    The fields are "1", "2" and so on, or for CoNLL-U "id", "form", "lemma", "upos" and the rest.
    """
    return read_corpus(files, parse_conll, encoding)


def read_segmented(files: Files, *, encoding: str = "utf-8") -> Dataset:
    """The fields "characters" and "tags".

    B, M and E tag the beginning, middle and end of a word, and S a word of a single character.
    """
    return read_corpus(files, parse_segmented, encoding)


def read_peoples_daily(files: Files, *, encoding: str = "utf-8") -> Dataset:
    """The fields "words", "pos" and "entities", without the identifier that begins a line.

    Entities are the bracketed spans, tagged B-, I-, L- or U- and their kind; the rest is O.
    """
    return read_corpus(files, parse_peoples_daily, encoding)


def read_corpus(files: Files, parse: Callable[[str, str], Dataset], encoding: str) -> Dataset:
    """The examples that `parse(text, name)` finds in each file."""
    return Dataset.concatenate([parse(read_text(x, encoding), name_of(x)) for x in paths_of(files)])


def parse_lines(text: str, name: str) -> Dataset:
    lines = split_lines(text)
    return Dataset({"text": lines}, [Origin(name, number + 1) for number in range(len(lines))])


def parse_conll(text: str, name: str) -> Dataset:
    universal = suffix_of(name) == ".conllu" or bool(_CONLLU_START.match(text))
    rows = _universal_rows(text) if universal else _without_header(_plain_rows(text), name)
    sentences = [list(run) for filled, run in groupby(rows, lambda row: bool(row.cells)) if filled]
    if not sentences:
        raise ValueError(f"{name} holds no sentences")
    [(usual, _)] = Counter(len(row.cells) for row in rows if row.cells).most_common(1)
    require_narrow(usual, name)
    fields = CONLLU_FIELDS if universal else [str(column + 1) for column in range(usual)]
    for line, cells in rows:
        if cells and len(cells) != len(fields):
            expected = "as CoNLL-U has, with tabs between them" if universal else "as on most lines"
            raise ValueError(
                f"{name}, line {line}: expected {len(fields)} columns, {expected}, "
                f"but found {len(cells)} in {' '.join(cells)[:60]!r}"
            )
    columns = {
        field: [[row.cells[column] for row in sentence] for sentence in sentences]
        for column, field in enumerate(fields)
    }
    return Dataset(columns, [Origin(name, sentence[0].line) for sentence in sentences])


def parse_segmented(text: str, name: str) -> Dataset:
    sentences = parse_lines(text, name).map(str.split, "text", into="words")
    sentences = sentences.filter(lambda sentence: bool(sentence["words"]))
    return sentences.with_fields(
        characters=[list("".join(words)) for words in sentences["words"]],
        tags=[list("".join(map(_character_tags, words))) for words in sentences["words"]],
    ).select("characters", "tags")


def parse_peoples_daily(text: str, name: str) -> Dataset:
    lines = parse_lines(text, name).map(_daily_items, "text", into="items")
    lines = lines.filter(lambda line: bool(line["items"][0]))
    names = ("words", "pos", "entities")
    fields = {field: [items[k] for items in lines["items"]] for k, field in enumerate(names)}
    return lines.with_fields(**fields).select(*names)


def _side_by_side(paths: Mapping[str, str], encoding: str) -> Dataset:
    sides = {field: read_lines(path, encoding=encoding) for field, path in paths.items()}
    shortest = min(sides.values(), key=len)
    count = len(shortest)
    # Blank lines after the end of the shortest file have no partner and nothing to lose.
    if any(line.strip() for side in sides.values() for line in side["text"][count:]):
        counts = " and ".join(f"{name_of(paths[f])} has {len(s):,}" for f, s in sides.items())
        raise ValueError(
            f"line-aligned files must have equally many lines, but {counts}; "
            "look for a missing line, or for a line break or carriage return within a sentence"
        )
    fields = {field: side["text"][:count] for field, side in sides.items()}
    return next(iter(sides.values()))[:count].with_fields(**fields).select(*fields)


def _universal_rows(text: str) -> list[Row]:
    rows = (
        Row(number, line.rstrip(" \t").split("\t") if line.strip() else [])
        for number, line in enumerate(split_lines(text), 1)
        if not line.startswith("#")
    )
    return [row for row in rows if not (row.cells and _NOT_A_WORD.fullmatch(row.cells[0]))]


def _plain_rows(text: str) -> list[Row]:
    """A document marker counts as a blank line."""
    lines = ["" if line.startswith("-DOCSTART-") else line for line in split_lines(text)]
    cells = list(map(_CELL.findall, lines))
    if "\t" in text and len({len(row) for row in cells if row}) > 1:
        # Where tabs alone give even columns, tokens may hold spaces or be spaces.
        tabbed = [line.rstrip(" \t").split("\t") if line.strip(" \t") else [] for line in lines]
        if len({len(row) for row in tabbed if row}) == 1 and max(map(len, tabbed)) > 1:
            cells = [[cell.strip(" ") or cell for cell in row] for row in tabbed]
    return [Row(number, row) for number, row in enumerate(cells, 1)]


def _without_header(rows: list[Row], name: str) -> list[Row]:
    """A header has usual names, or else ends in a name that stands out from the tags below it."""
    head, *body = [row for row in rows if row.cells] or [Row(0, [])]
    tags = Counter(row.cells[-1] for row in body)
    if not body or len(head.cells) < 2 or head.cells[-1] in tags:
        return rows
    *others, last = map(plain_name, head.cells)
    if _TOKEN_NAMES.intersection(others) and last.endswith(_TAG_NAMES):
        return rows[head.line :]
    in_capitals = "".join(tags).isupper() and not head.cells[-1].isupper()
    stands_out = in_capitals or min(tags.values()) >= _OFTEN
    if not (stands_out and len(body) >= _ENOUGH_ROWS and all(map(is_like_a_name, head.cells))):
        return rows
    warnings.warn(
        f"{name}, line {head.line}: the tag {head.cells[-1]!r} occurs only here, so the line is "
        "left out as a header; if it is a token, add a header above it",
        stacklevel=2,
    )
    return rows[head.line :]


def _character_tags(word: str) -> str:
    return "S" if len(word) == 1 else f"B{'M' * (len(word) - 2)}E"


def _daily_items(line: str) -> tuple[list[str], list[str], list[str]]:
    words: list[str] = []
    parts_of_speech: list[str] = []
    entities: list[str] = []
    start = None  # of the entity that is open
    for written in _IDENTIFIER.sub("", line).split():
        item = _ITEM.fullmatch(written)
        if not item:
            raise ValueError(f"expected word/pos, but found {written!r}")
        if item["opens"]:
            if start is not None:
                raise ValueError(f"{written!r} opens an entity within another")
            start = len(words)
        words.append(item["word"])
        parts_of_speech.append(item["pos"])
        entities.append("O")
        if item["kind"]:
            if start is None:
                raise ValueError(f"{written!r} closes an entity that no [ opened")
            length = len(words) - start
            places = "U" if length == 1 else f"B{'I' * (length - 2)}L"
            entities[start:] = [f"{place}-{item['kind']}" for place in places]
            start = None
    if start is not None:
        raise ValueError(f"the entity that opens at {words[start]!r} is never closed")
    return words, parts_of_speech, entities
