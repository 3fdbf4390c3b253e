"""A text's n-grams, as 32-bit keys. Model files hold these keys, so they must never change."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable, Sequence
from enum import IntEnum
from itertools import chain
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sampan.data.files import normalized
from sampan.tasks.memo import remembered

Keys: TypeAlias = NDArray[np.int32]
_Hashes: TypeAlias = NDArray[np.uint64]


class Kind(IntEnum):
    """The lowest four bits of a key."""

    WORD = 0
    PAIR = 1
    TRIPLE = 2
    GAPPED = 3  # two tokens with one or two between them
    LETTERS = 4  # three to five characters of a word, with its ends marked
    SHAPED = 5  # up to three tokens, with capitalised words and numbers reduced to their shape
    LOWER_CASE = 6  # a word that has no capital, and so is unlikely to be a name
    OPENING = 7  # one of the first four tokens, which tend to say what sort of text it is
    OPENING_LETTERS = 8
    SUBJECT = 9  # one of the first two long words after the very first
    LENGTH = 10  # alone, and with the first two tokens
    OVERLAP = 11  # the share of their tokens that several texts have in common
    PADDING = 15


# How much a kind counts, if not 1. In cross-validation on SST-2, TREC and waimai, the kinds after
# the first two add about 2, 1.5 and 0 points of accuracy.
_WEIGHTS: dict[int, float] = {
    Kind.PAIR: 0.7,
    Kind.TRIPLE: 0.4,
    Kind.GAPPED: 0.4,
    Kind.LETTERS: 0.4,
    Kind.SHAPED: 0.6,
    Kind.LOWER_CASE: 0.5,
    Kind.OPENING: 0.7,
    Kind.OPENING_LETTERS: 0.3,
    Kind.SUBJECT: 0.7,
    Kind.LENGTH: 0.7,
}

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # odd, so that multiplying loses nothing
_START, _END, _UPPER, _TITLE, _DIGITS = range(1, 6)  # stand-ins for tokens
_LONGEST_WORD = 30  # of a longer one, such as a link, only so many letters make n-grams

# Scripts without spaces between words: Thai and Lao, Myanmar, Khmer, kana, and Han
_UNSPACED = (
    r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff"
    r"\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
)
# `\w` leaves out the accents and vowel signs of Latin, Hebrew, Arabic and the scripts of India.
_MARKS = r"\u0300-\u036f\u0591-\u05bd\u064b-\u065f\u0900-\u0963\u0970-\u0dff"
_TOKEN = re.compile(rf"(?:[^\W{_UNSPACED}]|[{_MARKS}])+|\S")


def split(text: str) -> list[str]:
    """Words, and single characters for punctuation and for scripts such as Chinese.

    Full-width letters and their like become ordinary ones.
    """
    return _TOKEN.findall(normalized("NFKC", text))


def keys_of(texts: Sequence[Sequence[str]]) -> Keys:
    """The distinct keys of an example's token lists, sorted. Each text has keys of its own."""
    keys = [_keys(_grams(tokens), column) for column, tokens in enumerate(texts)]
    if len(texts) > 1:
        keys.append(_keys({Kind.OVERLAP: _overlap(texts)}, 0))
    joined = np.sort(np.concatenate(keys))
    return joined.compress(np.append(True, joined[1:] != joined[:-1]))


def weights_of(keys: Keys) -> NDArray[np.float32]:
    return np.array([_WEIGHTS.get(kind, 1) for kind in range(16)], np.float32).take(keys & 15)


class _Token(NamedTuple):
    word: int  # the hash of its lower-case form
    shape: int  # the same, unless it has a capital or is a number
    letters: tuple[int, ...]
    is_lower: bool
    is_long: bool


def _grams(text: Sequence[str]) -> dict[Kind, _Hashes]:
    tokens = list(map(_describe, text))
    words = _array([_START, *(token.word for token in tokens), _END])
    shapes = _array([_START, *(token.shape for token in tokens), _END])
    if shapes[1] == _TITLE:  # a first word's capital says nothing
        shapes[1] = words[1]
    plain, shaped = _runs(words), np.concatenate(_runs(shapes))
    gapped = [(words[:-step] + step) * _MULTIPLIER + words[step:] for step in (2, 3)]
    with_opening = plain[2][:1] * _MULTIPLIER + min(len(tokens), 8)
    return {
        Kind.WORD: words,
        Kind.PAIR: plain[1],
        Kind.TRIPLE: plain[2],
        Kind.GAPPED: np.concatenate(gapped),
        Kind.LETTERS: _array(chain.from_iterable(token.letters for token in tokens)),
        Kind.SHAPED: shaped[shaped != np.concatenate(plain)],
        Kind.LOWER_CASE: _array(token.word for token in tokens if token.is_lower),
        Kind.OPENING: words[1:5],
        Kind.OPENING_LETTERS: _array(chain.from_iterable(token.letters for token in tokens[:5])),
        Kind.SUBJECT: _array([token.word for token in tokens[1:] if token.is_long][:2]),
        Kind.LENGTH: _array([min(len(tokens), 12), *with_opening]),
    }


def _array(hashes: Iterable[int]) -> _Hashes:
    return np.fromiter(hashes, np.uint64)


def _runs(symbols: _Hashes) -> tuple[_Hashes, _Hashes, _Hashes]:
    """A hash of each run of one, two and three symbols."""
    pairs = symbols[:-1] * _MULTIPLIER + symbols[1:]
    return symbols, pairs, pairs[:-1] * _MULTIPLIER + symbols[2:]


def _overlap(texts: Sequence[Sequence[str]]) -> _Hashes:
    """A feature for each twentieth that is shared, and for each that is not."""
    sets = [{token.lower() for token in tokens} for tokens in texts]
    share = len(set.intersection(*sets)) / max(min(map(len, sets)), 1)
    steps = np.arange(1, 21)
    return (2 * steps + (steps <= 20 * share)).astype(np.uint64)


def _keys(grams: dict[Kind, _Hashes], column: int) -> Keys:
    hashes = np.concatenate(list(grams.values()))
    kinds = np.repeat(np.array(list(grams), np.int32), [len(x) for x in grams.values()])
    mixed = ((hashes ^ (hashes >> 29)) * _MULTIPLIER + column) * _MULTIPLIER
    keys: Keys = (mixed >> 32).astype(np.int32) & ~15 | kinds
    return keys


@remembered
def _describe(token: str) -> _Token:
    word = _hash(token.lower())
    if token.isdecimal():
        shape = _DIGITS
    elif token[0].isupper():
        shape = _UPPER if len(token) > 1 and token.isupper() else _TITLE
    else:
        shape = word
    marked = f"<{token.lower()[:_LONGEST_WORD]}>" if len(token) > 1 else ""
    runs = (marked[at : at + size] for size in (3, 4, 5) for at in range(len(marked) - size + 1))
    return _Token(word, shape, tuple(map(_hash, runs)), token.islower(), len(token) >= 4)


def _hash(text: str) -> int:
    return zlib.crc32(text.encode(errors="surrogatepass"))
