"""NumPy's indexing. Integers and slices make views; tensors of indices gather and scatter."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from sampan.core.promotion import as_size, axis_of, broadcast_shape, conform, fit
from sampan.core.tensor.arithmetic import masked
from sampan.core.tensor.base import TensorBase, node_of, operand, to_array, wrap
from sampan.core.tensor.shaping import Shaping
from sampan.ir import dtypes
from sampan.ir.node import Node
from sampan.ir.primitives import views
from sampan.ir.primitives.elementwise import Failure
from sampan.ir.primitives.indexed import GATHER, check_index, scatter
from sampan.ir.primitives.sources import literal
from sampan.ir.sizes import Dim, Shape, Size, describe, example, numel, same

if TYPE_CHECKING:
    from sampan.core.tensor import Tensor


class Indexing(Shaping):
    def __getitem__(self, key: Any) -> Tensor:
        view, lookup = self._locate(key)
        if lookup is None:
            return view
        rows = GATHER(lookup.table(view._read()), lookup.rows)
        return wrap(views.permute(rows, lookup.result_order(rows.ndim)))

    def __setitem__(self, key: Any, value: Any) -> None:
        new = operand(to_array(value, self.dtype) if isinstance(value, Sequence) else value)
        is_single = not isinstance(new, Node) or not new.ndim
        if is_single and isinstance(key, TensorBase) and key.dtype is dtypes.bool_:
            self._check_mask(key, axis=0)  # no shape depends on the data, so this one can be traced
            mask = wrap(views.reshape(key._read(), key.shape + (1,) * (self.ndim - key.ndim)))
            self._write(masked(self._read(), mask, value))
            return
        view, lookup = self._locate(key)
        if lookup is None:
            view._write(_fit_assigned(new, view.shape, view))
            return
        old = view._read()
        table = lookup.table(old)
        shape = lookup.rows.shape + table.shape[1:]
        order = lookup.result_order(len(shape))
        rows = _fit_assigned(new, tuple(shape[axis] for axis in order), view)
        rows = views.permute(rows, views.inverse_order(order))
        if table is old:
            view._write_rows(lookup.rows, rows)
        else:
            view._write(lookup.restore(scatter(table, lookup.rows, rows, add=False), old.shape))

    def __iter__(self) -> Iterator[Tensor]:
        return (self[position] for position in range(len(self)))

    def index_select(self, dim: int, index: TensorBase) -> Tensor:
        """A copy of the slices along `dim` that the vector `index` names."""
        axis = axis_of("index_select", dim, self.ndim)
        if node_of(index).ndim > 1:
            raise ValueError(f"index_select: the index {describe(index.shape)} must be a vector")
        checked = check_index(node_of(index), self.shape[axis], "index_select: index")
        return self[(*[slice(None)] * axis, wrap(checked).flatten())]

    def nonzero(self, *, as_tuple: bool = False) -> Any:
        """Where elements are not zero: as (found, dimensions), or a vector for each dimension."""
        found = np.argwhere(self._array("nonzero(), whose result has no fixed shape,"))
        positions = wrap(literal(to_array(found, dtypes.int64))).to(self.device)
        return positions.unbind(1) if as_tuple else positions

    def _locate(self, key: Any) -> tuple[Tensor, _Lookup | None]:
        """Apply the integers and slices of `key`, and describe what its index tensors select."""
        items = self._spell_out(key if isinstance(key, tuple) else (key,))
        view = cast("Tensor", self)
        shape: list[Dim] = []
        indices: dict[int, Node] = {}  # by axis of the view
        selectors = []  # where in the key the integers and tensors stand
        axis = 0
        for position, item in enumerate(items):
            if item is None:
                shape.append(1)
            if not _takes_an_axis(item):
                continue
            size = self.shape[axis]
            if isinstance(item, Node):
                indices[len(shape)] = check_index(item, size, "index", wrap=True)
                shape.append(size)
            elif isinstance(item, slice):
                start, length, step = _resolve_slice(item, size)
                if step != 1 or not same(length, size):
                    view = view._view(views.SLICE, axis=axis, start=start, length=length, step=step)
                shape.append(length)
            elif -size <= item < size:
                view = view.narrow(axis, item, 1)
            else:
                raise Failure.out_of_range("index").error(example(item), example(size))
            if not isinstance(item, slice):
                selectors.append(position)
            axis += 1
        view = view.reshape(shape)  # type: ignore[arg-type]
        if not indices:
            return view, None
        adjacent = selectors[-1] - selectors[0] + 1 == len(selectors)
        return view, _Lookup.of(view.shape, indices, place=min(indices) if adjacent else 0)

    def _spell_out(self, key: tuple[Any, ...]) -> list[Any]:
        """One integer, slice or index node for each axis, with any `None` in between.

        The ellipsis stays too: even if it stands for no axis, it separates the indices around it.
        """
        items = [_as_item(item) for item in key]
        used = sum(
            item.ndim if isinstance(item, TensorBase) else _takes_an_axis(item) for item in items
        )
        ellipses = sum(item is Ellipsis for item in items)
        if used > self.ndim or ellipses > 1:
            problem = "more than one ellipsis" if ellipses > 1 else f"{used} indices"
            raise IndexError(f"cannot index shape {describe(self.shape)} with {problem}")
        spelled: list[Any] = []
        for item in items if ellipses else [*items, Ellipsis]:
            if item is Ellipsis:
                spelled += [item, *[slice(None)] * (self.ndim - used)]
            elif isinstance(item, TensorBase):
                self._check_mask(item, axis=sum(map(_takes_an_axis, spelled)))
                found = item._array(
                    "indexing by a mask, whose result has no fixed shape,"
                ).nonzero()
                spelled += [literal(np.ascontiguousarray(positions)) for positions in found]
            else:
                spelled.append(item)
        return spelled

    def _check_mask(self, mask: TensorBase, axis: int) -> None:
        if not mask.ndim or mask.shape != self.shape[axis : axis + mask.ndim]:
            raise IndexError(
                f"index: a mask of shape {describe(mask.shape)} does not match "
                f"shape {describe(self.shape)} from dimension {axis}"
            )


class _Lookup(NamedTuple):
    """Several index tensors as one: the indexed axes move to the front and merge into rows."""

    order: tuple[int, ...]  # the indexed axes, then the others
    indexed: int
    rows: Node
    place: int  # where the indices' own axes go in the result

    @staticmethod
    def of(shape: Shape, indices: dict[int, Node], place: int) -> _Lookup:
        common = broadcast_shape("index", [index.shape for index in indices.values()])
        rows = None
        for axis, index in indices.items():
            spread = conform(index, common, dtypes.int64)
            rows = spread if rows is None else rows * shape[axis] + spread
        assert rows is not None
        others = [axis for axis in range(len(shape)) if axis not in indices]
        return _Lookup((*indices, *others), len(indices), rows, place)

    def table(self, x: Node) -> Node:
        x = views.permute(x, self.order)
        return views.reshape(x, (numel(x.shape[: self.indexed]), *x.shape[self.indexed :]))

    def restore(self, table: Node, shape: Shape) -> Node:
        moved = views.reshape(table, tuple(shape[axis] for axis in self.order))
        return views.permute(moved, views.inverse_order(self.order))

    def result_order(self, ndim: int) -> tuple[int, ...]:
        own, others = range(self.rows.ndim), range(self.rows.ndim, ndim)
        return (*others[: self.place], *own, *others[self.place :])


def _takes_an_axis(item: Any) -> bool:
    return item is not None and item is not Ellipsis


def _as_item(item: Any) -> Any:
    """Masks stay tensors, and other arrays of indices become nodes."""
    if item is None or item is Ellipsis or isinstance(item, slice | Size):
        return item
    if isinstance(item, list | tuple | range | np.ndarray):
        array = np.asarray(item)
        is_integer = array.dtype.kind in "iu" or (not array.size and array.dtype.kind != "b")
        item = wrap(literal(to_array(array, dtypes.int64 if is_integer else None)))
    if isinstance(item, TensorBase):
        return item if item.dtype is dtypes.bool_ else item._read()
    if isinstance(item, bool) or not hasattr(item, "__index__"):
        raise TypeError(f"cannot index a tensor with a {type(item).__name__}")
    return operator.index(item)


def _resolve_slice(item: slice, size: Dim) -> tuple[Dim, Dim, int]:
    """The start, length and step that `item` selects, like `slice.indices` for any size."""
    step = 1 if item.step is None else operator.index(item.step)
    if step == 0:
        raise ValueError("a slice's step cannot be zero")
    lowest, highest = (0, size) if step > 0 else (-1, size - 1)

    def bounded(bound: Any, default: Dim) -> Dim:
        if bound is None:
            return default
        bound = as_size(bound)
        if bound < 0:
            return bound + size if bound + size >= lowest else lowest
        return bound if bound <= highest else highest

    start = bounded(item.start, lowest if step > 0 else highest)
    stop = bounded(item.stop, highest if step > 0 else lowest)
    span = stop - start if step > 0 else start - stop
    return start, (span + abs(step) - 1) // abs(step) if span >= 0 else 0, step


def _fit_assigned(value: Any, shape: Shape, target: TensorBase) -> Node:
    """As NumPy does, drop leading axes of size one that the target lacks."""
    while isinstance(value, Node) and value.ndim > len(shape) and same(value.shape[0], 1):
        value = views.reshape(value, value.shape[1:])
    return fit("assignment", value, shape, target.dtype)
