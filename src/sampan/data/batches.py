"""The arithmetic of batches: which examples share one, which shard gets it, and its padding.

`Windows` makes batches of another kind, from one long stream of tokens.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import tensor
from sampan.ir.node import Array
from sampan.nn.functional.losses import IGNORE_INDEX

T = TypeVar("T")

# Lengths are blurred by this share before sorting, so that long examples, which seldom tie, still
# meet other neighbours in each pass.
_BLUR = 0.05


def arranged(count: int, lengths: Sequence[Array], rng: np.random.Generator | None) -> Array:
    """Positions in order of `lengths`, the first foremost. Ties are shuffled if there is `rng`."""
    order = np.arange(count) if rng is None else rng.permutation(count)
    if not lengths:
        return order
    keys = [each[order] for each in lengths]
    if rng is not None:
        keys[0] = np.rint(keys[0] * rng.uniform(1 - _BLUR, 1 + _BLUR, count))
    return order[np.lexsort(keys[::-1])]


def pooled(items: Iterable[T], least: float, most: float, rng: np.random.Generator) -> Iterator[T]:
    """Shuffled within a pool that gives its first item when it holds `least`.

    From then on it takes two items for each that it gives, until it holds `most`.
    """
    draw = random.Random(rng.bytes(16)).random  # a tenth of the cost of NumPy's, one at a time
    pool: list[T] = []

    def taken() -> T:
        position = int(draw() * len(pool))
        pool[position], pool[-1] = pool[-1], pool[position]
        return pool.pop()

    for item in items:
        pool.append(item)
        if len(pool) >= least:
            yield taken()
            least = min(least + 1, most)
    while pool:
        yield taken()


def weighed(
    items: Iterable[T], weigh: Callable[[T], float], size: int, may_exceed: bool
) -> Iterator[list[T]]:
    """Runs of items that weigh `size`. One that would cross it ends its run, or begins the next."""
    group: list[T] = []
    total = 0.0
    for item in items:
        weight = weigh(item)
        if not may_exceed and total + weight > size:
            if weight > size:
                raise ValueError(
                    f"one sample weighs {weight:g}, more than the batch size of {size}; raise "
                    "that, or allow can_over_batch_size"
                )
            yield group
            group, total = [], 0.0
        group.append(item)
        total += weight
        if total >= size:
            yield group
            group, total = [], 0.0
    if group:
        yield group


def sharded(groups: Iterable[list[T]], index: int, count: int) -> Iterator[list[T]]:
    """Deal the groups in turn, and give shard `index` its own.

    The last ones are halved until every shard has as many, or joined if they are too small for it.
    """
    if count == 1:
        yield from groups
        return
    held: list[list[T]] = []
    for group in groups:
        held.append(group)
        if len(held) == 2 * count:  # a round stays in hand, in case the last one needs its items
            yield held[index]
            del held[:count]
    items = sum(map(len, held))
    wanted = count * min(math.ceil(len(held) / count), items // count)
    if held and not wanted:
        raise ValueError(f"Loader: {items} examples are too few for {count} shards")
    while len(held) < wanted:
        position, group = max(enumerate(held), key=lambda entry: len(entry[1]))
        held[position : position + 1] = group[: len(group) // 2], group[len(group) // 2 :]
    for position, group in enumerate(held[wanted:]):
        held[position] = held[position] + group
    yield from held[index:wanted:count]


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


class Windows:
    """A stream of token numbers, cut into `rows` consecutive parts that are read side by side.

    Each batch is `(inputs, targets)`, both (time, rows), and goes on where the last one ended.
    Every token is a target exactly once; `start` is the input that comes before the first.
    All batches have one shape, padded with targets that cross-entropy ignores.
    """

    def __init__(self, stream: ArrayLike, rows: int, window: int, start: int) -> None:
        targets = np.asarray(stream, np.int32)
        if targets.ndim != 1 or min(targets.size, rows, window) < 1:
            raise ValueError("Windows: expected a flat stream of tokens, and positive sizes")
        inputs = np.roll(targets, 1)
        inputs[0] = start
        self._inputs = _cut(inputs, rows, window, padding=start)
        self._targets = _cut(targets, rows, window, padding=IGNORE_INDEX)

    def __len__(self) -> int:
        return len(self._inputs)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return zip(map(tensor, self._inputs), map(tensor, self._targets), strict=True)


def _is_scalar(item: Any) -> bool:
    return isinstance(item, np.ndarray) and not item.ndim


def _joined(sequences: Sequence[Any]) -> Any:
    """An empty sequence has no say in the type, since `np.array([])` is float."""
    filled = [x for x in sequences if len(x)] or sequences[:1]
    if all(isinstance(x, np.ndarray) for x in filled) and len({x.shape[1:] for x in filled}) == 1:
        return np.concatenate(filled)
    return list(chain.from_iterable(filled))


def _cut(stream: NDArray[np.int32], rows: int, window: int, padding: int) -> NDArray[np.int32]:
    """The stream as (batches, time, rows)."""
    longest = math.ceil(len(stream) / rows)
    time = min(window, longest)
    table = np.full((math.ceil(longest / time) * time, rows), padding, np.int32)
    for row, part in enumerate(np.array_split(stream, rows)):
        table[: len(part), row] = part
    return table.reshape(-1, time, rows)
