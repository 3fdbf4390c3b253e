"""Methods that rearrange a tensor. Where they can, they return views."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from sampan.core.promotion import as_shape, as_size, axis_of, broadcast_shape
from sampan.core.tensor.base import TensorBase, wrap
from sampan.ir.layout import Layout
from sampan.ir.primitives import views
from sampan.ir.sizes import Dim, Shape, describe, example, numel, same, same_shape

if TYPE_CHECKING:
    from sampan.core.tensor import Tensor


class Shaping(TensorBase):
    def _layout(self) -> Layout:
        layout = Layout.contiguous(self._storage.read().shape)
        for op, attrs in self._steps:
            layout = cast(Layout, layout.viewed(op, attrs))
        return layout

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        """The same elements in another shape, where one size may be -1."""
        target = _complete(self.shape, as_shape(shape))
        if self._layout().reshaped(target) is None:
            return wrap(views.RESHAPE(self._read(), shape=target))
        return self._view(views.RESHAPE, shape=target)

    view = reshape

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Tensor:
        start = axis_of("flatten", start_dim, self.ndim)
        end = axis_of("flatten", end_dim, self.ndim) + 1
        if start >= end:
            raise ValueError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim}")
        merged = cast(int, numel(self.shape[start:end]))
        return self.reshape(*self.shape[:start], merged, *self.shape[end:])

    def unsqueeze(self, dim: int) -> Tensor:
        axis = axis_of("unsqueeze", dim, self.ndim + 1)
        return self.reshape(*self.shape[:axis], 1, *self.shape[axis:])

    def squeeze(self, dim: int | None = None) -> Tensor:
        chosen = range(self.ndim) if dim is None else [axis_of("squeeze", dim, self.ndim)]
        return self.reshape(
            [n for axis, n in enumerate(self.shape) if axis not in chosen or n != 1]
        )

    def permute(self, *dims: int | Sequence[int]) -> Tensor:
        order = tuple(axis_of("permute", int(dim), self.ndim) for dim in as_shape(dims))
        if sorted(order) != list(range(self.ndim)):
            raise ValueError(f"permute: {order} is not an order for shape {describe(self.shape)}")
        return self._view(views.PERMUTE, order=order)

    def transpose(self, dim0: int, dim1: int) -> Tensor:
        first, second = (axis_of("transpose", dim, self.ndim) for dim in (dim0, dim1))
        swap = {first: second, second: first}
        return self.permute([swap.get(axis, axis) for axis in range(self.ndim)])

    @property
    def T(self) -> Tensor:
        """The dimensions in reverse order."""
        return self.permute(range(self.ndim)[::-1])

    def t(self) -> Tensor:
        if self.ndim > 2:
            raise ValueError(f"t: shape {describe(self.shape)} has more than two dimensions")
        return self.T

    def expand(self, *sizes: int | Sequence[int]) -> Tensor:
        """Repeat dimensions of size one without copying. A size of -1 stays as it is."""
        wanted = as_shape(sizes)
        own = (1,) * (len(wanted) - self.ndim) + self.shape
        shape = tuple(n if same(size, -1) else size for n, size in zip(own, wanted, strict=False))
        is_valid = len(wanted) >= self.ndim and all(size >= 0 for size in shape)
        if not is_valid or broadcast_shape("expand", [shape, own]) != shape:
            raise ValueError(
                f"expand: shape {describe(self.shape)} cannot become {describe(wanted)}"
            )
        source = self.reshape(
            [n if example(n) == example(m) else 1 for n, m in zip(own, shape, strict=True)]
        )
        return (
            source if same_shape(source.shape, shape) else source._view(views.EXPAND, shape=shape)
        )

    def expand_as(self, other: TensorBase) -> Tensor:
        return self.expand(other.shape)

    def repeat(self, *repeats: int | Sequence[int]) -> Tensor:
        """A copy that is tiled `repeats` times along each dimension."""
        counts = as_shape(repeats)
        if len(counts) < self.ndim or any(count < 0 for count in counts):
            raise ValueError(
                f"repeat: {describe(counts)} must have a count, of zero or more, "
                f"for each dimension of shape {describe(self.shape)}"
            )
        pairs = list(zip(counts, (1,) * (len(counts) - self.ndim) + self.shape, strict=True))
        spaced = views.reshape(self._read(), tuple(n for _, size in pairs for n in (1, size)))
        tiled = views.broadcast(spaced, tuple(n for pair in pairs for n in pair))
        return wrap(views.reshape(tiled, tuple(count * size for count, size in pairs)))

    def narrow(self, dim: int, start: int, length: int) -> Tensor:
        axis = axis_of("narrow", dim, self.ndim)
        first: Dim = as_size(start + self.shape[axis] if start < 0 else start)
        if first < 0 or length < 0 or first + length > self.shape[axis]:
            raise IndexError(
                f"narrow: {length} elements from {start} do not fit in dimension {dim} "
                f"of shape {describe(self.shape)}"
            )
        return self._view(views.SLICE, axis=axis, start=first, length=as_size(length), step=1)

    def split(self, split_size: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
        """Views of `split_size` elements each, or of the listed sizes."""
        total = self.size(dim)
        if isinstance(split_size, Sequence):
            lengths = list(split_size)
        elif split_size <= 0:
            raise ValueError(f"split: the size must be positive, not {split_size}")
        else:
            starts = range(0, total, split_size) or [0]
            lengths = [min(split_size, total - start) for start in starts]
        if sum(lengths) != total:
            raise ValueError(f"split: the sizes {lengths} do not add up to {example(total)}")
        return tuple(self.narrow(dim, sum(lengths[:n]), size) for n, size in enumerate(lengths))

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
        if chunks <= 0:
            raise ValueError(f"chunk: the number of chunks must be positive, not {chunks}")
        return self.split(-(-self.size(dim) // chunks) or [0] * chunks, dim)

    def unbind(self, dim: int = 0) -> tuple[Tensor, ...]:
        return tuple(self.narrow(dim, n, 1).squeeze(dim) for n in range(self.size(dim)))

    def flip(self, *dims: int | Sequence[int]) -> Tensor:
        """A copy with the order along `dims` reversed."""
        node = self._read()
        for dim in as_shape(dims):
            axis = axis_of("flip", int(dim), self.ndim)
            node = views.narrow(node, axis, node.shape[axis] - 1, node.shape[axis], step=-1)
        return wrap(node)

    def is_contiguous(self) -> bool:
        return self._layout().is_contiguous

    def contiguous(self) -> Tensor:
        return cast("Tensor", self) if self.is_contiguous() else wrap(self._read())


def _complete(current: Shape, wanted: Shape) -> Shape:
    """`wanted` with its -1 worked out."""
    unknown = [axis for axis, size in enumerate(wanted) if same(size, -1)]
    known = [size for size in wanted if not same(size, -1)]
    is_valid = len(unknown) <= 1 and all(example(size) >= 0 for size in known)
    shape = wanted
    if is_valid and unknown and example(numel(known)):
        shape = views.with_size(wanted, unknown[0], numel(current) // numel(known))
    if not is_valid or (unknown and shape is wanted) or numel(shape) != numel(current):
        raise ValueError(f"reshape: shape {describe(current)} does not fit {describe(wanted)}")
    return shape
