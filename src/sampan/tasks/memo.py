"""Remembering what has been worked out about common words."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_MOST_WORDS = 1 << 16
_LONGEST_WORD = 32  # longer ones seldom come again, and a server may be sent any number of them


def remembered(function: Callable[[str], T]) -> Callable[[str], T]:
    """With a cache that is bounded in bytes, and not only in entries."""
    cached = functools.lru_cache(_MOST_WORDS)(function)

    @functools.wraps(function)
    def look_up(word: str) -> T:
        return cached(word) if len(word) <= _LONGEST_WORD else function(word)

    return look_up
