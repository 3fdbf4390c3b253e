"""Reading and writing along one dimension, with an index for each element."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sampan.core.deferred.calls import recorded_methods
from sampan.core.promotion import axis_of, conform
from sampan.core.tensor.arithmetic import Other
from sampan.core.tensor.base import TensorBase, node_of, operand, wrap
from sampan.ir.node import Node
from sampan.ir.primitives import views
from sampan.ir.primitives.indexed import GATHER, check_index, scatter
from sampan.ir.primitives.sources import arange
from sampan.ir.sizes import Shape, describe, numel

if TYPE_CHECKING:
    from sampan.core.tensor import Tensor


@recorded_methods
class Gathering(TensorBase):
    def gather(self, dim: int, index: TensorBase) -> Tensor:
        """Along `dim`, the element that `index` names, for each position of `index`."""
        x = self._read()
        found = take_along(_with_an_axis(x), *_checked("gather", x, dim, index))
        return wrap(views.reshape(found, index.shape))

    def scatter(
        self, dim: int, index: TensorBase, src: Other | None = None, *, value: float | None = None
    ) -> Tensor:
        """A copy with the elements of `src`, or one `value`, in the places that `gather` reads."""
        return wrap(scattered(self._read(), dim, index, src_or_value(src, value), add=False))

    def scatter_add(self, dim: int, index: TensorBase, src: TensorBase) -> Tensor:
        """A copy with the elements of `src` added in the places that `gather` reads."""
        return wrap(scattered(self._read(), dim, index, src, add=True))


def take_along(x: Node, axis: int, indices: Node) -> Node:
    """`Tensor.gather`, for int64 indices that are known to be in range."""
    return GATHER(_flat(x), _flat_positions(x.shape, axis, indices))


def scattered(x: Node, dim: int, index: TensorBase, src: Other, add: bool) -> Node:
    axis, indices = _checked("scatter", x, dim, index)
    source = operand(src)
    if isinstance(source, Node) and source.ndim:
        pairs = zip(indices.shape, source.shape, strict=False)
        if source.ndim != indices.ndim or any(needed > size for needed, size in pairs):
            raise ValueError(
                f"scatter: src of shape {describe(source.shape)} does not cover "
                f"an index of shape {describe(indices.shape)}"
            )
        for each, size in enumerate(indices.shape):
            source = views.narrow(source, each, 0, size)
    values = conform(source, indices.shape, x.dtype)
    positions = _flat_positions(x.shape or (1,), axis, indices)
    return views.reshape(scatter(_flat(x), positions, values, add), x.shape)


def src_or_value(src: Other | None, value: float | None) -> Other:
    given = [x for x in (src, value) if x is not None]
    if len(given) != 1:
        raise TypeError("scatter: give either src or value")
    return given[0]


def _checked(operation: str, x: Node, dim: int, index: TensorBase) -> tuple[int, Node]:
    x, indices = _with_an_axis(x), _with_an_axis(node_of(index))
    axis = axis_of(operation, dim, x.ndim)
    pairs = enumerate(zip(indices.shape, x.shape, strict=False))
    if indices.ndim != x.ndim or any(n != axis and own > size for n, (own, size) in pairs):
        raise ValueError(
            f"{operation}: an index of shape {describe(indices.shape)} does not fit "
            f"shape {describe(x.shape)} outside dimension {dim}"
        )
    return axis, check_index(indices, x.shape[axis], f"{operation}: index")


def _with_an_axis(x: Node) -> Node:
    return views.reshape(x, x.shape or (1,))


def _flat(x: Node) -> Node:
    return views.reshape(x, (numel(x.shape),))


def _flat_positions(shape: Shape, axis: int, indices: Node) -> Node:
    flat = None
    for each, size in enumerate(shape):
        own = indices
        if each != axis:
            own = views.along(arange(indices.shape[each], place=indices.place), each, indices.shape)
        flat = own if flat is None else flat * size + own
    return indices.like(0) if flat is None else flat
