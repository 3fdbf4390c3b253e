"""Running sums and products, and the triangles of matrices."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING

from sampan.core.aliases import numpy_names
from sampan.core.context import context
from sampan.core.deferred.calls import recorded_methods
from sampan.core.promotion import axis_of
from sampan.core.tensor.base import TensorBase, wrap
from sampan.ir import dtypes
from sampan.ir.node import Node
from sampan.ir.primitives import elementwise as ew
from sampan.ir.primitives.sources import arange, constant
from sampan.ir.primitives.views import along, concat
from sampan.ir.sizes import describe, example

if TYPE_CHECKING:
    from sampan.core.tensor import Tensor


@recorded_methods
class Cumulative(TensorBase):
    @numpy_names
    def cumsum(self, dim: int) -> Tensor:
        """The running sums along `dim`."""
        return self._running("cumsum", operator.add, 0, dim)

    @numpy_names
    def cumprod(self, dim: int) -> Tensor:
        """The running products along `dim`."""
        return self._running("cumprod", operator.mul, 1, dim)

    def tril(self, diagonal: int = 0) -> Tensor:
        """The last two dimensions with zeros above a diagonal, counted up from the main one."""
        return self._triangle("tril", operator.le, diagonal)

    def triu(self, diagonal: int = 0) -> Tensor:
        """The last two dimensions with zeros below a diagonal."""
        return self._triangle("triu", operator.ge, diagonal)

    def _running(
        self, operation: str, combine: Callable[[Tensor, Tensor], Tensor], first: int, dim: int
    ) -> Tensor:
        from sampan.core.scan import scan  # which is built on this class

        axis = axis_of(operation, dim, self.ndim)
        dtype = self.dtype if self.is_floating_point() else dtypes.int64
        wide = dtypes.float64 if self.is_floating_point() else dtype  # as a sum accumulates
        x = wrap(ew.cast(self._read(), wide))
        # Compared only if it is so now, since the gradient of a scan assumes the opposite.
        if not self.ndim or (example(self.shape[axis]) == 0 and self.shape[axis] == 0):
            return x.to(dtype)
        x = x.transpose(0, axis)
        if context.trace:  # one loop serves every length
            start = wrap(constant(first, x.shape[1:], wide))
            x = scan(lambda total, row: (combine(total, row),) * 2, start, x)[1]
        else:  # a Python loop must be short, so each pass doubles what an element covers
            for reach in (1 << power for power in range(max(len(x) - 1, 0).bit_length())):
                x = wrap(concat([x[:reach]._read(), combine(x[:-reach], x[reach:])._read()], 0))
        return x.transpose(0, axis).to(dtype).contiguous()

    def _triangle(self, operation: str, is_kept: Callable[..., Node], diagonal: int) -> Tensor:
        x = self._read()
        if x.ndim < 2:
            raise ValueError(f"{operation}: shape {describe(x.shape)} is not that of a matrix")
        row, column = (
            along(arange(x.shape[n], place=x.place), n, x.shape) for n in (x.ndim - 2, x.ndim - 1)
        )
        return wrap(ew.where(is_kept(column - row, diagonal), x, 0))
