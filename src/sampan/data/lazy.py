"""A sequence whose items are made as they are read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar, overload

T = TypeVar("T")


class Lazy(Sequence[T]):
    def __init__(self, make: Callable[[int], T], count: int) -> None:
        self._make, self._positions = make, range(count)

    def __len__(self) -> int:
        return len(self._positions)

    @overload
    def __getitem__(self, key: int) -> T: ...
    @overload
    def __getitem__(self, key: slice) -> list[T]: ...
    def __getitem__(self, key: int | slice) -> T | list[T]:
        if isinstance(key, slice):
            return list(map(self._make, self._positions[key]))
        return self._make(self._positions[key])
