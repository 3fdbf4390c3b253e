"""The gradient of a table of which a step has used only a few rows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from sampan.core.deferred.calls import recorded
from sampan.core.tensor.base import node_of, wrap
from sampan.ir.autodiff import Rows, coalesced, dense
from sampan.ir.primitives.indexed import check_index
from sampan.ir.primitives.sources import constant

if TYPE_CHECKING:
    from sampan.core.tensor import Tensor


@dataclass(frozen=True, eq=False)
class RowGradient:
    """The `grad` of an embedding with `sparse=True`: one of `rows` for each lookup.

    `indices` are sorted. Where one repeats, its last row holds the sum and the others are zero,
    so `rows` has the norm of the whole gradient, and can be scaled or clamped in its place.
    """

    indices: Tensor  # (lookups,)
    rows: Tensor  # (lookups, width)
    shape: tuple[int, ...]  # of the table

    def to_dense(self) -> Tensor:
        return wrap(dense(rows_of(self), constant(0, self.shape, self.rows.dtype)))


def row_gradient(grad: Rows, shape: tuple[int, ...]) -> RowGradient:
    return RowGradient(*_coalesced(*map(wrap, grad)), shape)


@recorded
def _coalesced(indices: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    indices_node, rows_node = coalesced(Rows(node_of(indices), node_of(rows)))
    return wrap(indices_node), wrap(rows_node)


def rows_of(grad: RowGradient) -> Rows:
    indices = check_index(node_of(grad.indices), grad.shape[0], "a sparse gradient's index")
    return Rows(indices, node_of(grad.rows))


def stored_values(grad: Tensor | RowGradient) -> Tensor:
    """The elements of a gradient that may be other than zero, to measure or change in place."""
    return grad.rows if isinstance(grad, RowGradient) else grad
