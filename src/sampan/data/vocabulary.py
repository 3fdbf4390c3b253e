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
        self._numbers = {token: number for number, token in enumerate(self.tokens)}
        if len(self._numbers) < len(self.tokens):
            raise ValueError("a vocabulary cannot list a token twice")

    @classmethod
    def build(
        cls, corpus: Iterable[str], max_size: int | None = None, reserved: Sequence[str] = ()
    ) -> Vocabulary:
        """List "<unk>", then `reserved`, then the tokens of `corpus`, the commonest first."""
        common = (token for token, _ in Counter(corpus).most_common())
        return cls(list(dict.fromkeys(["<unk>", *reserved, *common]))[:max_size])

    def __len__(self) -> int:
        return len(self.tokens)

    def __contains__(self, token: object) -> bool:
        return token in self._numbers

    def encode(self, tokens: Iterable[str]) -> NDArray[np.int32]:
        return np.fromiter(map(self._numbers.get, tokens, repeat(self.UNKNOWN)), np.int32)

    def decode(self, numbers: Iterable[int]) -> list[str]:
        return [self.tokens[number] for number in numbers]
