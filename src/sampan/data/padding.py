"""Values of different lengths as rectangular arrays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from sampan.ir.node import Array


@dataclass(frozen=True)
class Lengths:
    """Among a loader's fields, the lengths of `field`; with `depth=2`, those of its elements."""

    field: str
    depth: int = 1


class Packed:
    """A field's numbers laid end to end, from which a few array operations pad any batch.

    Each level of nesting has a start and a length for each of its sequences. Every level ends with
    an empty sequence, and the numbers with `fill`, so that the position -1 always means padding.
    """

    def __init__(self, name: str, values: Sequence[Any] | Array, fill: float = 0) -> None:
        self._name = name
        self._levels: list[tuple[Array, Array]] = []
        try:
            numbers = self._flatten(values)
        except (TypeError, ValueError):
            raise ValueError(f"the values of {name!r} are not all nested equally deep") from None
        if numbers.dtype.kind not in "biuf":
            raise ValueError(
                f"a batch can hold only numbers, but {name!r} has values such as "
                f"{numbers.ravel()[:1].tolist()[0]!r}; a Vocabulary turns text into numbers"
            )
        if numbers.dtype == np.float64:
            numbers = numbers.astype(np.float32)
        if self._levels:
            if numbers.dtype.kind != "f" and np.array(fill).astype(numbers.dtype) != fill:
                raise ValueError(f"{name!r} is {numbers.dtype}, and cannot be padded with {fill}")
            padding = np.full((1, *numbers.shape[1:]), fill, numbers.dtype)
            numbers = np.concatenate([numbers, padding])
        self._numbers = numbers

    def padded(self, positions: Array) -> Array:
        """These examples as (batch, longest, ...). No axis is empty, even if all sequences are."""
        return self._numbers[self._descend(positions, len(self._levels))]

    def lengths(self, positions: Array, depth: int = 1) -> Array:
        if not 1 <= depth <= len(self._levels) + self._numbers.ndim - 1:
            raise ValueError(f"{self._name!r} has no sequences at depth {depth}, so no lengths")
        if depth <= len(self._levels):
            _, lengths = self._levels[depth - 1]
            return lengths.take(self._descend(positions, depth - 1))
        present = self._descend(positions, len(self._levels)) >= 0
        *between, length = self._numbers.shape[1 : depth - len(self._levels) + 1]
        equal: Array = np.multiply.outer(present, np.full(between, length))
        return equal

    def _descend(self, positions: Array, depth: int) -> Array:
        """Where the elements of these examples lie, `depth` levels down."""
        for starts, lengths in self._levels[:depth]:
            counts = lengths[positions][..., None]
            steps = np.arange(counts.max(initial=1))
            positions = np.where(steps < counts, starts[positions][..., None] + steps, -1)
        return positions

    def _flatten(self, items: Any) -> Array:
        while not isinstance(items, np.ndarray) or items.dtype == object:
            if not len(items):
                return np.zeros(0, np.int64)
            if not isinstance(items[0], list | tuple | range | np.ndarray) or _is_scalar(items[0]):
                return np.array(list(items))
            lengths = np.fromiter(chain(map(len, items), [0]), np.int64, len(items) + 1)
            self._levels.append((lengths.cumsum() - lengths, lengths))
            items = _joined(items)
        return items


def _is_scalar(item: Any) -> bool:
    return isinstance(item, np.ndarray) and not item.ndim


def _joined(sequences: Sequence[Any]) -> Any:
    """An empty sequence has no say in the type, since `np.array([])` is float."""
    filled = [x for x in sequences if len(x)] or sequences[:1]
    if all(isinstance(x, np.ndarray) for x in filled) and len({x.shape[1:] for x in filled}) == 1:
        return np.concatenate(filled)
    return list(chain.from_iterable(filled))
