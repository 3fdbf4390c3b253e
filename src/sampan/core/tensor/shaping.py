"""Methods that rearrange a tensor. Where they can, they return views."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import numpy as np

from sampan.core.context import context
from sampan.core.operations import as_shape, as_size, axis_of, broadcast_shape
from sampan.core.tensor.base import TensorBase, array_of, wrap
from sampan.core.tensor.decorators import numpy_names
from sampan.core.tensor.recording import Fixed, recorded_methods
from sampan.ir.layout import Layout
from sampan.ir.primitives import views
from sampan.ir.sizes import Dim, Shape, Size, describe, example, numel, same, same_shape

if TYPE_CHECKING:
    from sampan.core.tensor import Tensor


class Format(Fixed):
    """How a tensor is to lie in memory. Only `order`, that of its axes, can be told afterwards."""

    def __init__(self, name: str, order: tuple[int, ...] = ()) -> None:
        self.name, self.order = name, order

    def __repr__(self) -> str:
        return f"sampan.{self.name}"


strided, preserve_format = Format("strided"), Format("preserve_format")
contiguous_format = Format("contiguous_format")
channels_last = Format("channels_last", (0, 2, 3, 1))


@recorded_methods
class Shaping(TensorBase):
    def reshape(self, *sizes: int | Sequence[int], shape: Sequence[int] | None = None) -> Tensor:
        """The same elements in another shape, where one size may be -1.

        It is a view wherever PyTorch's is, and otherwise a copy.
        """
        target = _complete(self.shape, as_shape(sizes, shape))
        layout = self._layout()
        if not layout.is_contiguous and layout.reshaped(target) is None:
            return wrap(views.RESHAPE(self._read(), shape=target))
        if context.trace and _merges_axes(self.shape, target):
            context.trace.taken_as_contiguous.add(self._storage)
        return self._view(views.RESHAPE, shape=target)

    def view(self, *shape: int | Sequence[int]) -> Tensor:
        """`reshape` that always shares this tensor's memory, whatever its strides."""
        return self._view(views.RESHAPE, shape=_complete(self.shape, as_shape(shape)))

    def view_as(self, other: TensorBase) -> Tensor:
        return self.view(other.shape)

    def reshape_as(self, other: TensorBase) -> Tensor:
        return self.reshape(other.shape)

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Tensor:
        """With the dimensions from `start_dim` to `end_dim` merged into one."""
        start = axis_of("flatten", start_dim, self.ndim)
        end = axis_of("flatten", end_dim, self.ndim) + 1
        if start >= end:
            raise ValueError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim}")
        if self.ndim and start + 1 == end:
            return cast("Tensor", self)
        merged = cast(int, numel(self.shape[start:end]))
        return self.reshape(*self.shape[:start], merged, *self.shape[end:])

    def unflatten(self, dim: int, sizes: Sequence[int]) -> Tensor:
        """With `dim` split into several, of which one may have the size -1."""
        axis = axis_of("unflatten", dim, self.ndim)
        parts = _complete(self.shape[axis : axis + 1], as_shape([sizes]))
        return self.view(*self.shape[:axis], *parts, *self.shape[axis + 1 :])  # type: ignore[arg-type]

    @numpy_names
    def unsqueeze(self, dim: int) -> Tensor:
        """With a new dimension of size one."""
        axis = axis_of("unsqueeze", dim, self.ndim + 1)
        return self.view(*self.shape[:axis], 1, *self.shape[axis:])

    @numpy_names
    def squeeze(self, dim: int | Sequence[int] | None = None) -> Tensor:
        """Without the dimensions of size one, or without those among `dim`."""
        dims = range(self.ndim) if dim is None else as_shape([dim])
        chosen = [axis_of("squeeze", int(each), self.ndim) for each in dims]
        return self.view([n for axis, n in enumerate(self.shape) if axis not in chosen or n != 1])

    def permute(self, *axes: int | Sequence[int], dims: Sequence[int] | None = None) -> Tensor:
        """The dimensions in the order `dims`."""
        order = tuple(axis_of("permute", int(dim), self.ndim) for dim in as_shape(axes, dims))
        if sorted(order) != list(range(self.ndim)):
            raise ValueError(f"permute: {order} is not an order for shape {describe(self.shape)}")
        return self._view(views.PERMUTE, order=order)

    def transpose(self, dim0: int, dim1: int) -> Tensor:
        """Two dimensions exchanged."""
        first, second = (axis_of("transpose", dim, self.ndim) for dim in (dim0, dim1))
        swap = {first: second, second: first}
        return self.permute([swap.get(axis, axis) for axis in range(self.ndim)])

    @property
    def T(self) -> Tensor:
        """The dimensions in reverse order."""
        return self.permute(range(self.ndim)[::-1])

    @property
    def mT(self) -> Tensor:
        """The last two dimensions exchanged."""
        return self.transpose(-2, -1)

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
        source = self.view(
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

    def repeat_interleave(
        self,
        repeats: int | Tensor | None = None,
        dim: int | None = None,
        *,
        output_size: int | None = None,
    ) -> Tensor:
        """Each element along `dim`, or of the flattened tensor, `repeats` times in a row.

        Outside compiled code, `repeats` may be a vector with a count for each. Without
        `repeats`, this tensor has the counts, of its own positions. `output_size` is only a hint.
        """
        if repeats is None:
            ones = cast("Tensor", self).new_ones(len(self))
            return (ones.cumsum(0) - 1).to(self.dtype).repeat_interleave(cast("Tensor", self))
        if dim is None:
            return self.flatten().repeat_interleave(repeats, 0)
        x, axis = self._read(), axis_of("repeat_interleave", dim, self.ndim)
        if isinstance(repeats, TensorBase):
            counts = array_of(repeats, "repeat_interleave with a tensor of counts")
            positions = np.arange(self.shape[axis]).repeat(counts)
            return cast("Tensor", self)[(*[slice(None)] * axis, positions)].contiguous()
        if as_size(repeats) < 0:
            raise ValueError(f"repeat_interleave: the count {repeats} is negative")
        # Unlike a gather, this fuses with its neighbours, and its gradient is a plain sum.
        leading, trailing = x.shape[: axis + 1], x.shape[axis + 1 :]
        spaced = views.reshape(x, (*leading, 1, *trailing))
        spread = views.broadcast(spaced, (*leading, as_size(repeats), *trailing))
        return wrap(
            views.reshape(spread, views.with_size(x.shape, axis, x.shape[axis] * as_size(repeats)))
        )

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
        """Up to `chunks` views of equal size, but for the last."""
        if chunks <= 0:
            raise ValueError(f"chunk: the number of chunks must be positive, not {chunks}")
        return self.split(-(-self.size(dim) // chunks) or [0] * chunks, dim)

    def unbind(self, dim: int = 0) -> tuple[Tensor, ...]:
        """A view for each position along `dim`, without that dimension."""
        return tuple(self.narrow(dim, n, 1).squeeze(dim) for n in range(self.size(dim)))

    def flip(self, *axes: int | Sequence[int], dims: Sequence[int] | None = None) -> Tensor:
        """A copy with the order along `dims` reversed."""
        node = self._read()
        for dim in as_shape(axes, dims):
            axis = axis_of("flip", int(dim), self.ndim)
            if self.ndim:
                node = views.narrow(node, axis, node.shape[axis] - 1, node.shape[axis], step=-1)
        return wrap(node, self)

    def roll(self, shifts: int | Sequence[int], dims: int | Sequence[int] | None = None) -> Tensor:
        """A copy moved on by `shifts` along `dims`, or as if flat. What falls off comes round."""
        if dims is None:
            return self.flatten().roll(shifts, 0).reshape(self.shape)
        node, amounts, axes = self._read(), as_shape([shifts]), as_shape([dims])
        if len(amounts) != len(axes):
            raise ValueError(f"roll: the shifts {shifts} do not pair with the dimensions {dims}")
        for amount, dim in zip(amounts, axes, strict=True):
            axis = axis_of("roll", int(dim), self.ndim)
            if size := node.shape[axis]:
                cut = -amount % size
                parts = views.narrow(node, axis, cut, size - cut), views.narrow(node, axis, 0, cut)
                node = views.concat(parts, axis)
        return wrap(node)

    def is_contiguous(self, memory_format: Format = contiguous_format) -> bool:
        if order := memory_format.order:
            return self.ndim == len(order) and self.permute(order).is_contiguous()
        if context.trace:
            context.trace.taken_as_contiguous.add(self._storage)
        return self._layout().is_contiguous or any(same(size, 0) for size in self.shape)

    def contiguous(self, memory_format: Format = contiguous_format) -> Tensor:
        if memory_format is preserve_format or self.is_contiguous(memory_format):
            return cast("Tensor", self)
        result = wrap(self._read())
        if order := memory_format.order:
            if self.ndim != len(order):
                raise ValueError(f"{memory_format} needs 4 dimensions, not {describe(self.shape)}")
            result._storage.layout = Layout.dense(self.shape, order)
        return result


def _merges_axes(current: Shape, target: Shape) -> bool:
    """Whether a reshape does more than split axes, and so needs them to be adjacent in memory."""

    def boundaries(shape: Shape) -> set[int]:
        return {example(numel(shape[: axis + 1])) for axis in range(len(shape))} - {1}

    return not boundaries(current) <= boundaries(target)


def _complete(current: Shape, wanted: Shape) -> Shape:
    """`wanted` with its -1 worked out."""
    unknown = [axis for axis, size in enumerate(wanted) if same(size, -1)]
    known = [size for size in wanted if not same(size, -1)]
    is_valid = len(unknown) <= 1 and all(example(size) >= 0 for size in known)
    shape = wanted
    if is_valid and unknown and example(numel(known)):
        size = numel(current) // numel(known)
        if isinstance(numel(known), Size) and not same(size * numel(known), numel(current)):
            size = example(size)  # unrelated symbols: assume that this is the axis that stays
        shape = views.with_size(wanted, unknown[0], size)
    if not is_valid or (unknown and shape is wanted) or numel(shape) != numel(current):
        raise ValueError(f"reshape: shape {describe(current)} does not fit {describe(wanted)}")
    return shape
