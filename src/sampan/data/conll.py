"""CoNLL columns and CoNLL-U: a token a line, and a blank line after each sentence."""

from __future__ import annotations

import re
from collections import Counter
from itertools import groupby

from sampan.data.dataset import Dataset, Origin
from sampan.data.delimited import Row, require_narrow
from sampan.data.text import Files, name_of, paths_of, read_text, split_lines, suffix_of

CONLLU_FIELDS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")

_CONLLU_START = re.compile(r"(?:#.*\n|[ \t]*\n)*+1(?:-\d+)?(?:\t[^\t\n]+){9}\t*$", re.MULTILINE)
_NOT_A_WORD = re.compile(r"\d+[-.]\d+")  # the id of a multiword range or an empty node
_CELL = re.compile(r"[^ \t]+")  # other kinds of space can be tokens


def read_conll(files: Files, *, encoding: str = "utf-8") -> Dataset:
    """A sentence an example, with a list of strings for each column.

    The fields are "1", "2" and so on, or for CoNLL-U "id", "form", "lemma", "upos" and the rest.
    """
    return Dataset.concatenate(
        [_parse(read_text(path, encoding), name_of(path)) for path in paths_of(files)]
    )


def _parse(text: str, name: str) -> Dataset:
    universal = suffix_of(name) == ".conllu" or bool(_CONLLU_START.match(text))
    rows = _universal_rows(text) if universal else _plain_rows(text)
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
