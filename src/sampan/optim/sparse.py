"""Running any update rule on only the rows that a sparse gradient names."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from sampan.core.tensor import Tensor
from sampan.core.tensor.base import node_of, wrap
from sampan.core.tensor.sparse import RowGradient, rows_of
from sampan.ir.autodiff import last_of_runs
from sampan.ir.primitives.elementwise import where
from sampan.ir.primitives.indexed import GATHER
from sampan.ir.primitives.views import along


@contextmanager
def only_rows(
    grad: RowGradient, param: Tensor, state: dict[str, Tensor]
) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
    """Copies of those rows of `param` and of its state, which are written back afterwards.

    State of another shape, such as a count of steps, is passed whole. Like the gradient, the copies
    are zero where an index repeats but for its last row, so a norm counts each row once; and that
    last row is the one that stays when they are written in order.
    """
    indices = rows_of(grad).indices
    is_last = along(last_of_runs(indices), 0, grad.rows.shape)
    tables = [param, *(x for x in state.values() if x.shape == param.shape)]
    copies = {x: wrap(where(is_last, GATHER(node_of(x), indices), 0)) for x in tables}
    yield copies[param], {name: copies.get(x, x) for name, x in state.items()}
    for table, rows in copies.items():
        table._write_rows(indices, node_of(rows))
