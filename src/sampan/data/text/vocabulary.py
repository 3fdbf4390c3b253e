"""Numbers for tokens."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import repeat

import numpy as np
from numpy.typing import NDArray


class Vocabulary:
    """Distinct tokens, numbered from 0. The first stands for every token that is not listed."""

    UNKNOWN = 0

    def __init__(self, tokens: Iterable[str]) -> None:
        self.tokens = tuple(tokens)
        if not self.tokens or not all(isinstance(token, str) for token in self.tokens):
            raise ValueError("a vocabulary needs one token or more, all of them strings")
        self._reserved = 1  # how many of the first tokens came from no corpus
        self._numbers = {token: number for number, token in enumerate(self.tokens)}
        if len(self._numbers) < len(self.tokens):
            raise ValueError("a vocabulary cannot list a token twice")

    @classmethod
    def build(
        cls,
        corpus: Iterable[str],
        max_size: int | None = None,
        reserved: Sequence[str] = (),
        min_count: int = 1,
    ) -> Vocabulary:
        """List "<unk>", then `reserved`, then the tokens of `corpus`, the commonest first."""
        first = list(dict.fromkeys(["<unk>", *reserved]))[:max_size]
        return cls(first)._reserving(len(first)).extended(corpus, max_size, min_count)

    def extended(
        self, corpus: Iterable[str], max_size: int | None = None, min_count: int = 1
    ) -> Vocabulary:
        """With the new tokens of `corpus` after these, which all stay and keep their numbers.

        `max_size` limits the new tokens and the reserved ones together, as in `build`. Those of an
        earlier corpus do not count, so a full vocabulary can still learn.
        """
        counts = Counter(corpus).most_common()
        new = [token for token, count in counts if count >= min_count and token not in self]
        room = None if max_size is None else max(max_size - self._reserved, 0)
        return type(self)([*self.tokens, *new[:room]])._reserving(self._reserved)

    def _reserving(self, count: int) -> Vocabulary:
        self._reserved = count
        return self

    def __len__(self) -> int:
        return len(self.tokens)

    def __contains__(self, token: object) -> bool:
        return token in self._numbers

    def encode(self, tokens: Iterable[str]) -> NDArray[np.int32]:
        """Each token's number, or 0 if it is not listed."""
        return np.fromiter(map(self._numbers.get, tokens, repeat(self.UNKNOWN)), np.int32)

    def decode(self, numbers: Iterable[int]) -> list[str]:
        """Each number's token."""
        listed = list(numbers)
        if (lowest := min(listed, default=0)) < 0:  # which would count from the end
            raise IndexError(f"no token has the number {lowest}; leave padding out of decode")
        return [self.tokens[number] for number in listed]

    def count_unknown(self, tokens: Iterable[str]) -> int:
        """How many of `tokens` are not listed."""
        return sum(token not in self._numbers for token in tokens)
