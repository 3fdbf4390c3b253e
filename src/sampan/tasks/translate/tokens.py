"""Text to tokens and back, with nothing lost but the kind and amount of whitespace.

A token is a word, or one symbol: a mark of punctuation, or a character of a script that is written
without spaces. Two words always have a space between them. Any other space belongs to a symbol, so
that a word is the same token wherever it stands: "Hi, you!" is "Hi", ", ", "you" and "!".
"""

from __future__ import annotations

import functools
import unicodedata
from collections.abc import Iterable
from itertools import groupby

from sampan.data.files import normalized
from sampan.tasks.memo import remembered

# How Unicode's names for the characters of those scripts begin
_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "HALFWIDTH KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")


def split(text: str) -> list[str]:
    tokens: list[str] = []
    for chunk in normalized("NFC", text).split():
        first, *others = _pieces(chunk)
        if tokens and _is_symbol(first[0]):
            first = " " + first
        elif tokens and not _is_word(tokens[-1]):
            tokens[-1] += " "
        tokens += [first, *others]
    return tokens


def join(tokens: Iterable[str]) -> str:
    runs = (" ".join(run) if words else "".join(run) for words, run in groupby(tokens, _is_word))
    return " ".join("".join(runs).split())


@remembered
def _pieces(chunk: str) -> tuple[str, ...]:
    runs = groupby(chunk, _is_symbol)
    return tuple(piece for symbols, run in runs for piece in (run if symbols else ["".join(run)]))


def _is_word(token: str) -> bool:
    return not _is_symbol(token.lstrip()[:1] or ".")


@functools.lru_cache(maxsize=2**16)
def _is_symbol(character: str) -> bool:
    is_mark = unicodedata.category(character)[0] in "PS"
    return is_mark or unicodedata.name(character, "").startswith(_UNSPACED)
