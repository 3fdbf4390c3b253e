"""Telling from its first lines what format a file is in."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable
from itertools import pairwise

from sampan.data.files import split_lines, suffix_of

_LINES = 2000  # how many are looked at
_NEARLY_ALL = 0.9  # a few faulty lines are left for the format's reader to report
_WORD_AND_POS = re.compile(r".+/[A-Za-z]\w*(\]/?\w+)?")
_CODE = re.compile(r"[BIESLUM]-.+|[!-`{-~]+")  # a span's tag, or ASCII without a small letter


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
