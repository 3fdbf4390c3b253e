"""Which rows of a batch a replica takes, and what they weigh in the batch's mean."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeAlias

from sampan.core.functions import cat
from sampan.core.tensor import Tensor
from sampan.core.trees import flatten, map_tensors
from sampan.distributed.strategy import Role
from sampan.training.batches import Batch, Count

# One axis for all parts of a batch, or one for each. None marks a part that has no rows.
BatchDim: TypeAlias = int | Sequence[int | None]


class Portion(NamedTuple):
    """A replica's part of one batch. Where it has no rows, another's stand in and weigh nothing.

    So every rank runs the same step, with the same collectives, and no model meets an empty batch.
    """

    batch: Batch
    items: float  # its own, as `count` finds them
    team_items: float  # those of the update that it goes into
    size_ratio: int = 1  # the team's rows, stand-ins included, are at most this many times its own


class Division:
    """No replica gets fewer than `fewest` rows, unless it gets none or the batch has fewer.

    `check` is shown the first batch that is cut.
    """

    def __init__(
        self,
        role: Role,
        batch_dim: BatchDim,
        count: Count,
        fewest: int = 1,
        check: Callable[[Batch, Division], None] | None = None,
    ) -> None:
        self.is_whole = len(role.shares) == 1
        self._role = role
        self._team = role.team or range(len(role.shares))
        self._batch_dim = batch_dim
        self._count = count
        self._fewest = fewest
        self._pieces: dict[int, list[range]] = {}  # by the size of the batch
        self._check = check
        self._is_checked = False

    def portion(self, batch: Batch) -> Portion:
        if self.is_whole:
            count = float(self._count(batch[-1]))
            return Portion(batch, count, count)
        size = self.size(batch)
        pieces = self._checked(batch, self.pieces(size))
        rows, count = self.rows(size), self._counted(batch, pieces[self._role.replica])
        team = [pieces[replica] for replica in self._team]
        team_count = self._counted(batch, range(team[0].start, team[-1].stop))
        most = max(map(len, pieces))
        ratio = len(team) * math.ceil(most / len(rows))
        return Portion(self.cut(batch, rows), count, team_count, ratio)

    def own(self, batch: Batch) -> Batch | None:
        """This replica's rows, with none standing in."""
        if self.is_whole:
            return batch
        rows = self._checked(batch, self.pieces(self.size(batch)))[self._role.replica]
        return self.cut(batch, rows) if rows else None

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

    def size(self, batch: Batch) -> int:
        """How many rows `batch` has."""
        shapes, sizes = [], set()
        for part, dim in zip(batch, self._dims(batch), strict=True):
            for tensor in flatten(part)[0]:
                if (axis := _axis(tensor, dim)) is not None:
                    shapes.append(str(tensor.shape))
                    sizes.add(tensor.shape[axis])
        if len(sizes) != 1 or 0 in sizes:
            raise ValueError(
                f"Trainer: cannot divide a batch of shapes {', '.join(shapes) or '()'} among the "
                f"ranks with batch_dim={self._batch_dim}; give the axis that runs over examples, "
                "or one for each part of the batch, with None for a part that all examples share"
            )
        return sizes.pop()

    def cut(self, batch: Batch, rows: range) -> Batch:
        return tuple(_cut(*pair, rows) for pair in zip(batch, self._dims(batch), strict=True))

    def doubled(self, batch: Batch) -> Batch:
        """`batch` with all its rows twice."""
        parts = zip(batch, self._dims(batch), strict=True)
        return tuple(_along_rows(lambda x, axis: cat([x, x], axis), *pair) for pair in parts)

    def _dims(self, batch: Batch) -> Sequence[int | None]:
        dims = self._batch_dim
        if isinstance(dims, int):
            return [dims] * len(batch)
        if len(dims) != len(batch):
            raise ValueError(
                f"Trainer: batch_dim has {len(dims)} axes, but a batch has {len(batch)} parts"
            )
        return dims

    def _counted(self, batch: Batch, rows: range) -> float:
        return float(self._count(_cut(batch[-1], self._dims(batch)[-1], rows))) if rows else 0.0

    def _checked(self, batch: Batch, pieces: list[range]) -> list[range]:
        if not self._is_checked:
            self._require_additive_count(batch, pieces)
            if self._check:
                self._check(batch, self)
            self._is_checked = True
        return pieces

    def _require_additive_count(self, batch: Batch, pieces: list[range]) -> None:
        whole = float(self._count(batch[-1]))
        parts = sum(self._counted(batch, rows) for rows in pieces)
        if not math.isclose(whole, parts, rel_tol=1e-4):
            raise ValueError(
                f"Trainer: count gives {whole:g} for a batch, but {parts:g} for the ranks' rows "
                "together; it must count the items of a target that is cut along batch_dim"
            )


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


def _cut(part: Any, dim: int | None, rows: range) -> Any:
    return _along_rows(lambda x, axis: x.narrow(axis, rows.start, len(rows)), part, dim)


def _along_rows(change: Callable[[Tensor, int], Tensor], part: Any, dim: int | None) -> Any:
    return map_tensors(lambda x: x if (axis := _axis(x, dim)) is None else change(x, axis), part)
