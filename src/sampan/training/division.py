"""Where a batch has its rows, and which of them a replica takes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate, islice, pairwise, product
from typing import Any, NamedTuple, TypeAlias

from sampan.core.functions import cat
from sampan.core.tensor import Tensor
from sampan.core.trees import flatten, map_tensors, unflatten
from sampan.distributed.strategy import Role
from sampan.training.batches import Batch

# One axis for all parts of a batch, or one for each. None marks a part that has no rows.
BatchDim: TypeAlias = int | Sequence[int | None]

_MOST_CANDIDATES = 12  # each costs a few trial runs


class Axes(NamedTuple):
    """The axis of each part of a batch that runs over its examples."""

    dims: tuple[int | None, ...]

    @staticmethod
    def given(batch_dim: BatchDim, batch: Batch) -> Axes:
        dims = [batch_dim] * len(batch) if isinstance(batch_dim, int) else batch_dim
        if len(dims) != len(batch):
            raise ValueError(
                f"Trainer: batch_dim has {len(dims)} axes, but a batch has {len(batch)} parts"
            )
        return Axes(tuple(dims))

    @staticmethod
    def candidates(batch: Batch, last: int | None = None) -> list[Axes]:
        """Those along which the parts are equally long, the likeliest first.

        `last` is the target's axis, where that is known.
        """
        lengths = [_lengths(part) for part in batch]
        found: dict[tuple[int | None, ...], None] = {}
        for leader in lengths[-1], lengths[0]:
            for dim, size in leader.items():
                choices: list[list[int | None]] = []
                for own in lengths:
                    fitting = sorted((x for x in own if own[x] == size), key=dim.__ne__)
                    choices.append([dim] if own is leader else [*fitting, None])
                found |= dict.fromkeys(islice(product(*choices), _MOST_CANDIDATES))
        allowed = None if last is None else min(last, max(lengths[-1], default=0))
        return [
            Axes(dims)
            for dims in sorted(found, key=lambda dims: dims.count(None))
            if any(x is not None for x in dims[:-1]) and allowed in (None, dims[-1])
        ][:_MOST_CANDIDATES]

    def size(self, batch: Batch) -> int:
        """How many rows `batch` has."""
        shapes, sizes = [], set()
        for part, dim in zip(batch, self.dims, strict=True):
            for tensor in flatten(part)[0]:
                if (axis := _axis(tensor, dim)) is not None:
                    shapes.append(str(tensor.shape))
                    sizes.add(tensor.shape[axis])
        if len(sizes) != 1 or 0 in sizes:
            raise ValueError(
                f"Trainer: cannot divide a batch of shapes {', '.join(shapes) or '()'} along the "
                f"axes {self.dims}; as batch_dim, give the axis that runs over examples, or one "
                "for each part of the batch, with None for a part that all examples share"
            )
        return sizes.pop()

    def cut(self, batch: Batch, rows: range) -> Batch:
        return tuple(_cut(*pair, rows) for pair in zip(batch, self.dims, strict=True))

    def joined(self, first: Batch, second: Batch) -> Batch:
        return tuple(_joined(*each) for each in zip(first, second, self.dims, strict=True))


class Portion(NamedTuple):
    """A replica's part of one batch. Where it has no rows, another's stand in and weigh nothing.

    So every rank runs the same step, with the same collectives, and no model meets an empty batch.
    """

    batch: Batch
    is_own: bool
    team_batch: Batch | None  # the rows that go into the same update, if there are any
    size_ratio: int = 1  # the team's rows, stand-ins included, are at most this many times its own


class Division:
    """No replica gets fewer than `fewest` rows, unless it gets none or the batch has fewer."""

    def __init__(self, role: Role, fewest: int = 1) -> None:
        self.is_whole = len(role.shares) == 1
        self.in_lock_step = role.team is None
        self.team = role.team or range(len(role.shares))
        self._role = role
        self._fewest = fewest
        self._pieces: dict[int, list[range]] = {}  # by the size of the batch

    def portion(self, batch: Batch, axes: Axes | None) -> Portion:
        if self.is_whole:
            return Portion(batch, True, batch)
        assert axes
        size = axes.size(batch)
        pieces, rows = self.pieces(size), self.rows(size)
        team_rows = range(pieces[self.team[0]].start, pieces[self.team[-1]].stop)
        team_batch = axes.cut(batch, team_rows) if team_rows else None
        ratio = len(self.team) * math.ceil(max(map(len, pieces)) / len(rows))
        return Portion(axes.cut(batch, rows), bool(pieces[self._role.replica]), team_batch, ratio)

    def rows(self, size: int) -> range:
        """This replica's rows in a batch of `size`, or those that stand in for them."""
        pieces = self.pieces(size)
        return pieces[self._role.replica] or next(filter(None, pieces))

    def pieces(self, size: int) -> list[range]:
        """Each replica's rows in a batch of `size`."""
        if size not in self._pieces:
            total, ends = sum(self._role.shares), [0]
            for share in accumulate(self._role.shares):
                end = min(math.floor(size * share / total + 0.5), size)
                end = end if size - end >= self._fewest or not end else size
                ends.append(end if end - ends[-1] >= min(self._fewest, size) else ends[-1])
            self._pieces[size] = [range(*bounds) for bounds in pairwise(ends)]
        return self._pieces[size]


def require_batch_dim(batch_dim: Any) -> None:
    *inputs, target = (batch_dim or [None]) if isinstance(batch_dim, tuple | list) else [batch_dim]
    if not all(isinstance(x, int) and x >= 0 for x in [target, *filter(None, inputs)]):
        raise ValueError(
            "Trainer: batch_dim must be an axis from 0, or one for each part of a batch, "
            f"where an input may have None; not {batch_dim!r}"
        )


def _axis(tensor: Tensor, dim: int | None) -> int | None:
    """A tensor that lacks the axis has its rows last, as the lengths of a time-first batch do."""
    return None if dim is None or not tensor.ndim else min(dim, tensor.ndim - 1)


def _lengths(part: Any) -> dict[int, int]:
    """By axis, where the part's tensors agree."""
    shapes = [x.shape for x in flatten(part)[0] if x.ndim]
    dims = range(max(map(len, shapes), default=0))
    sizes = ({shape[min(dim, len(shape) - 1)] for shape in shapes} for dim in dims)
    return {dim: each.pop() for dim, each in enumerate(sizes) if len(each) == 1}


def _cut(part: Any, dim: int | None, rows: range) -> Any:
    def cut(x: Tensor) -> Tensor:
        return x if (axis := _axis(x, dim)) is None else x.narrow(axis, rows.start, len(rows))

    return map_tensors(cut, part)


def _joined(first: Any, second: Any, dim: int | None) -> Any:
    tensors, structure = flatten(first)
    pairs = zip(tensors, flatten(second)[0], strict=True)
    joined = [x if (axis := _axis(x, dim)) is None else cat([x, y], axis) for x, y in pairs]
    return unflatten(structure, joined)
