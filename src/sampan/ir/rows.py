"""Gradients of a table that are zero outside a few rows, and cost nothing for the others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from sampan.ir import dtypes
from sampan.ir.node import Node, per_input
from sampan.ir.primitives.custom import CUSTOM
from sampan.ir.primitives.elementwise import MINIMUM, NOT, cast, equal, where
from sampan.ir.primitives.indexed import ARGSORT, GATHER, scatter
from sampan.ir.primitives.reductions import SUM
from sampan.ir.primitives.sources import arange
from sampan.ir.primitives.views import broadcast, concat, detach, reshape
from sampan.ir.sizes import numel


class Rows(NamedTuple):
    """A gradient given as rows to add to a table of zeros."""

    indices: Node  # (K,), checked
    values: Node  # (K, ...)

    @staticmethod
    def of(indices: Node, values: Node) -> Rows:
        """From indices of any shape, and values of shape (*indices.shape, ...)."""
        count, row = numel(indices.shape), values.shape[indices.ndim :]
        return Rows(reshape(indices, (count,)), reshape(values, (count, *row)))


_rows_rule = per_input(
    None, lambda grad, y, rows, table, indices, rule: Rows.of(indices, grad), None
)


def sparse_gather(table: Node, indices: Node) -> Node:
    """`GATHER`, but the gradient of `table` is `Rows`."""
    return CUSTOM(GATHER(detach(table), indices), table, indices, rule=_rows_rule)


def dense(grad: Node | Rows, table: Node) -> Node:
    """A gradient of `table` in full."""
    return scatter(table.like(0), *grad, add=True) if isinstance(grad, Rows) else grad


def joined(grads: Sequence[Rows]) -> Rows:
    """The sum of several gradients of one table."""
    if len(grads) == 1:
        return grads[0]
    return Rows(*(concat(parts, 0) for parts in zip(*grads, strict=True)))


def coalesced(grad: Rows) -> Rows:
    """The same gradient with sorted indices, and with all of a repeated index's sum in the last of
    its rows. The others stay, as zeros, so that no shape depends on the data.
    """
    order = ARGSORT(grad.indices)
    indices = GATHER(grad.indices, order)
    is_last = last_of_runs(indices)
    positions = arange(indices.shape[0], place=indices.place)
    # A stable sort puts the ends of the runs first and all else after them, so the place that it
    # gives a position tells how many runs have ended before it.
    ends = ARGSORT(cast(NOT(is_last), dtypes.int64))
    places = scatter(positions, ends, positions, add=False)
    runs = broadcast(SUM(cast(is_last, dtypes.int64), axes=(0,)), indices.shape)
    own_end = GATHER(ends, where(is_last, places, positions - (places - runs)))
    targets = scatter(positions, order, own_end, add=False)
    return Rows(indices, scatter(grad.values.like(0), targets, grad.values, add=True))


def last_of_runs(indices: Node) -> Node:
    """Whether each element of a vector is followed by a different one, or by none."""
    positions = arange(indices.shape[0], place=indices.place)
    following = MINIMUM(positions + 1, positions.like(indices.shape[0] - 1))
    return NOT(equal(indices, GATHER(indices, following))) | equal(positions, following)
