"""Cutting parameters into pieces, so that every server holds as many elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from sampan.core.tensor import Tensor

_LEAST_TO_SPLIT = 4096  # elements. Each piece costs two messages a step, however small it is


class Piece(NamedTuple):
    number: int  # of its parameter, in the optimizer's order
    rows: range | None = None  # None for the whole

    def of(self, tensor: Tensor) -> Tensor:
        """A view of this part of the parameter, its gradient or its state. A scalar is whole."""
        if self.rows is None or not tensor.ndim:
            return tensor
        return tensor[self.rows.start : self.rows.stop]


def deal(
    shapes: Sequence[tuple[int, ...]], can_split: Sequence[bool], servers: int
) -> list[list[Piece]]:
    """Each server's pieces, in order. The rows of a parameter go up with the server's number.

    Whole parameters go first, the largest to the emptiest server. The rows of the others are then
    poured in, filling one server after another to a common level.
    """
    sizes = [math.prod(shape) for shape in shapes]
    poured = [n for n, size in enumerate(sizes) if can_split[n] and size >= _LEAST_TO_SPLIT]
    shards: list[list[Piece]] = [[] for _ in range(servers)]
    loads = [0] * servers
    for number in sorted(set(range(len(sizes))) - set(poured), key=lambda n: (-sizes[n], n)):
        server = loads.index(min(loads))
        shards[server].append(Piece(number))
        loads[server] += sizes[number]

    left, server = sum(sizes[number] for number in poured), 0
    for number in poured:
        start, length = 0, shapes[number][0]
        width = sizes[number] // length
        while start < length:
            room = _level(loads[server:], left) - loads[server]
            rows = range(start, min(start + round(room / width), length))
            if rows:
                shards[server].append(Piece(number, rows))
                loads[server] += len(rows) * width
                start, left = rows.stop, left - len(rows) * width
            if start < length:
                server += 1  # the last has room for all that is left
    return [sorted(shard, key=lambda piece: piece.number) for shard in shards]


def _level(loads: Sequence[int], amount: int) -> float:
    """How high `amount` comes, if it settles on the lowest of `loads`."""
    lowest = sorted(loads)
    return min((sum(lowest[:count]) + amount) / count for count in range(1, len(lowest) + 1))
