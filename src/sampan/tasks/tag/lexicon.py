"""Tokens and their features as the numbers that the network reads."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby, pairwise
from typing import Any, TypeAlias

import numpy as np

from sampan.data import Vocabulary

Columns: TypeAlias = Sequence[Sequence[str]]  # one sentence: its tokens, and then each feature

_MARKS = _START, _END, _PADDING = "<w>", "</w>", "<pad>"
_SPELT = 12  # characters of a word; a longer one loses its middle
_SINGLE_SHARE = 0.98  # of tokens that are one character, for the unit to be the character


def _shapes(tokens: Sequence[str]) -> list[str]:
    """The shape of "McCoy's" is XxXx'x, and that of "3.14" is 9.9."""
    return ["".join(kind for kind, _ in groupby(map(_kind, token))) for token in tokens]


def _endings(tokens: Sequence[str]) -> list[str]:
    return [token[-3:].lower() for token in tokens]


def _pairs(tokens: Sequence[str]) -> list[str]:
    return [a + b for a, b in pairwise([*tokens, _END])]


# The features that are derived from the tokens, by unit
_DERIVED = {"word": [_shapes, _endings], "character": [_pairs]}


@dataclass(frozen=True)
class Lexicon:
    """`features` are those of the files' columns, and then those that the `unit` derives."""

    unit: str
    words: Vocabulary  # in lower case; the spelling has the capitals
    characters: Vocabulary
    features: Sequence[Vocabulary]

    def __post_init__(self) -> None:
        if self.unit not in _DERIVED or self.num_columns < 1:
            raise ValueError(f"the unit {self.unit!r} does not fit {len(self.features)} features")

    @staticmethod
    def empty(sentences: Sequence[Columns]) -> Lexicon:
        """For sentences like these."""
        is_single = [len(token) == 1 for tokens, *_ in sentences for token in tokens]
        unit = "character" if sum(is_single) >= _SINGLE_SHARE * len(is_single) else "word"
        blank = Vocabulary.build([])
        features = [blank] * (len(sentences[0]) - 1 + len(_DERIVED[unit]))
        characters = Vocabulary.build([], reserved=_MARKS)
        return Lexicon(unit, blank, characters, features)

    @staticmethod
    def from_json(values: Mapping[str, Any]) -> Lexicon:
        words, characters = Vocabulary(values["words"]), Vocabulary(values["characters"])
        return Lexicon(values["unit"], words, characters, [*map(Vocabulary, values["features"])])

    def to_json(self) -> dict[str, Any]:
        return {
            "unit": self.unit,
            "words": self.words.tokens,
            "characters": self.characters.tokens,
            "features": [each.tokens for each in self.features],
        }

    @property
    def num_columns(self) -> int:
        return 1 + len(self.features) - len(_DERIVED[self.unit])

    def extended(self, sentences: Sequence[Columns], max_size: int) -> Lexicon:
        """Characters and features that occur once are left out, so that "unknown" is learnt."""
        words, *features = (chain(*x) for x in zip(*map(self._read, sentences), strict=True))
        characters = "".join(token for tokens, *_ in sentences for token in tokens)
        return Lexicon(
            self.unit,
            self.words.extended(words, max_size),
            self.characters.extended(characters, max_size, min_count=2),
            [x.extended(new, max_size, 2) for x, new in zip(self.features, features, strict=True)],
        )

    def encode(self, sentences: Sequence[Columns]) -> dict[str, list[Any]]:
        """The network's inputs after the lengths, in its order, with an array for each sentence."""
        distinct = {token for tokens, *_ in sentences for token in tokens}
        spelt = {token: self.spelling(token) for token in distinct}
        fields = {"spellings": [np.array([spelt[x] for x in tokens]) for tokens, *_ in sentences]}
        names = ["words", *(f"feature {number + 1}" for number in range(len(self.features)))]
        columns = zip(*map(self._read, sentences), strict=True)
        vocabularies = self.words, *self.features
        for name, vocabulary, column in zip(names, vocabularies, columns, strict=True):
            fields[name] = list(map(vocabulary.encode, column))
        return fields

    def count_words(self, sentences: Sequence[Columns]) -> Any:
        numbers = self.words.encode(token.lower() for tokens, *_ in sentences for token in tokens)
        return np.bincount(numbers, minlength=len(self.words))

    def knows(self, token: str) -> bool:
        return token.lower() in self.words

    def split(self, text: str) -> list[str]:
        """The tokens of a plain sentence."""
        if self.unit == "character":
            return list("".join(text.split()))
        return [token for chunk in text.split() for token in self._peeled(chunk)]

    def _peeled(self, chunk: str) -> Iterator[str]:
        """Punctuation comes off the ends of a word until the word is one that is known."""
        start, stop = 0, len(chunk)
        growth = len(chunk.lower()) - len(chunk)  # "İ" becomes two characters
        while stop - start > 1:
            # Looking up every remainder of a long run of punctuation would take quadratic time.
            if stop - start + growth in self._word_lengths and self.knows(chunk[start:stop]):
                break
            if _is_punctuation(chunk[start]):
                start += 1
            elif _is_punctuation(chunk[stop - 1]):
                stop -= 1
            else:
                break
        return chain(chunk[:start], [chunk[start:stop]], chunk[stop:])

    @cached_property
    def _word_lengths(self) -> set[int]:
        return set(map(len, self.words.tokens))

    def _read(self, sentence: Columns) -> Columns:
        """The text for each vocabulary but that of the characters."""
        tokens, *features = sentence
        derived = (derive(tokens) for derive in _DERIVED[self.unit])
        return [[token.lower() for token in tokens], *features, *derived]

    def spelling(self, token: str) -> Any:
        """Of one width for all words, so that no batch changes what the convolution sees."""
        width = 1 if self.unit == "character" else _SPELT
        if len(token) > width:
            token = token[: width // 2] + token[width // 2 - width :]
        return self.characters.encode([_START, *token, _END, *[_PADDING] * (width - len(token))])


def _kind(character: str) -> str:
    if character.isalpha():
        return "X" if character.isupper() else "x"
    return "9" if character.isdigit() else character


def _is_punctuation(character: str) -> bool:
    return unicodedata.category(character).startswith("P")
