"""Sparse tensors as coordinates and values, for products with dense ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from sampan.core.device import Device
from sampan.core.tensor.base import TensorBase, node_of, wrap
from sampan.core.tensor.creation import as_tensor
from sampan.core.tensor.matrices import joined
from sampan.core.tensor.methods import method
from sampan.core.tensor.recording import recorded
from sampan.core.tensor.selection import unique
from sampan.ir import dtypes
from sampan.ir.dtypes import DType
from sampan.ir.primitives.indexed import check_index
from sampan.ir.sizes import describe

if TYPE_CHECKING:
    from sampan.core.tensor import Tensor


class SparseTensor:
    """A tensor that is zero but for `values` at `indices`, of which repeated ones add up."""

    is_sparse = True

    def __init__(
        self, indices: Tensor, values: Tensor, shape: tuple[int, ...], is_coalesced: bool = False
    ) -> None:
        self._coordinates, self._entries = indices, values  # (dimensions, count) and (count, ...)
        self._is_coalesced = is_coalesced
        self.shape, self.ndim = shape, len(shape)
        self.dtype, self.device = values.dtype, values.device

    @property
    def requires_grad(self) -> bool:
        return self._entries.requires_grad

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def is_coalesced(self) -> bool:
        return self._is_coalesced

    def coalesce(self) -> SparseTensor:
        """With each position once, and in order."""
        if self._is_coalesced:
            return self
        indices, groups = unique(self._coordinates, return_inverse=True, dim=1)
        sums = self._entries.new_zeros(indices.shape[1], *self._entries.shape[1:])
        return SparseTensor(indices, sums.index_add(0, groups, self._entries), self.shape, True)

    def indices(self) -> Tensor:
        self._require_coalesced("indices")
        return self._coordinates

    def values(self) -> Tensor:
        self._require_coalesced("values")
        return self._entries

    def _indices(self) -> Tensor:
        return self._coordinates

    def _values(self) -> Tensor:
        return self._entries.detach()

    def _nnz(self) -> int:
        return len(self._entries)

    def to_dense(self) -> Tensor:
        zeros: Any = self._entries.new_zeros(self.shape)
        return zeros.index_put(self._coordinates.unbind(), self._entries, accumulate=True)  # type: ignore[no-any-return]

    def to_sparse(self) -> SparseTensor:
        return self

    def to(self, *args: Any, **kwargs: Any) -> SparseTensor:
        return self._with(self._entries.to(*args, **kwargs))

    def cpu(self) -> SparseTensor:
        return self.to("cpu")

    def cuda(self, device: int | None = None) -> SparseTensor:
        return self._with(self._entries.cuda(device))

    def float(self) -> SparseTensor:
        return self.to(dtypes.float32)

    def double(self) -> SparseTensor:
        return self.to(dtypes.float64)

    def detach(self) -> SparseTensor:
        return self._with(self._entries.detach())

    def t(self) -> SparseTensor:
        self._require_matrix("t")
        return SparseTensor(self._coordinates.flip(0), self._entries, self.shape[::-1])

    def mm(self, other: Tensor) -> Tensor:
        """The product of this matrix with a dense matrix or vector."""
        self._require_matrix("mm")
        if node_of(other).ndim not in (1, 2) or len(other) != self.shape[1]:
            raise ValueError(
                f"mm: shapes {describe(self.shape)} and {describe(other.shape)} do not match"
            )
        return _product(self._coordinates, self._entries, other, self.shape[0])

    matmul = __matmul__ = mm

    def __rmatmul__(self, other: Tensor) -> Tensor:
        return self.t().mm(other.t()).t().contiguous()

    def __mul__(self, factor: Any) -> SparseTensor:
        if getattr(factor, "ndim", 0):
            raise TypeError("a sparse tensor can be scaled only by a number; use to_dense()")
        return self._with(self._entries * factor)

    __rmul__ = __mul__

    def __add__(self, other: SparseTensor | Tensor) -> SparseTensor | Tensor:
        """The sum with a dense tensor is dense."""
        if getattr(other, "shape", None) != self.shape:
            raise TypeError("a sparse tensor adds only to a tensor of its shape; use to_dense()")
        if not isinstance(other, SparseTensor):
            return other + self.to_dense()
        indices = joined([self._coordinates, other._coordinates], 1)
        return SparseTensor(indices, joined([self._entries, other._entries], 0), self.shape)

    __radd__ = __add__

    def __repr__(self) -> str:
        return f"tensor(indices={self._coordinates}, values={self._entries}, size={self.shape})"

    def _with(self, values: Tensor) -> SparseTensor:
        indices = self._coordinates.to(values.device)
        return SparseTensor(indices, values, self.shape, self._is_coalesced)

    def _require_coalesced(self, operation: str) -> None:
        if not self._is_coalesced:
            raise RuntimeError(f"{operation}: positions may repeat; call coalesce() first")

    def _require_matrix(self, operation: str) -> None:
        if self.ndim != 2 or self._entries.ndim != 1:
            raise ValueError(f"{operation}: needs a matrix that is sparse in both dimensions")


def sparse_coo_tensor(
    indices: Any,
    values: Any,
    size: Sequence[int] | None = None,
    *,
    dtype: DType | None = None,
    device: str | Device | None = None,
    is_coalesced: bool = False,
) -> SparseTensor:
    """A sparse tensor from a row of `indices` for each dimension, and a value for each column."""
    entries = as_tensor(values, dtype, device)
    places = as_tensor(indices, dtypes.int64, entries.device)
    if size is None:
        size = (*(places.amax(1) + 1).tolist(), *entries.shape[1:])
    shape = tuple(map(int, size))
    if places.ndim != 2 or entries.shape != (places.shape[1], *shape[len(places) :]):
        raise ValueError(
            f"sparse_coo_tensor: indices of shape {describe(places.shape)} and values of shape "
            f"{describe(entries.shape)} do not fit the size {shape}"
        )
    return SparseTensor(_within(places, shape), entries, shape, is_coalesced)


@method(also="to_sparse_coo")
def to_sparse(input: Tensor) -> SparseTensor:
    if not isinstance(input, TensorBase):
        return input
    indices = input.nonzero().T
    return SparseTensor(indices, input[indices.unbind()], input.shape, is_coalesced=True)


@method
def to_dense(input: Tensor) -> Tensor:
    return input


@recorded
def _within(indices: Tensor, shape: tuple[int, ...]) -> Tensor:
    pairs = zip(indices.split(1), shape, strict=False)
    return joined([wrap(check_index(node_of(x), n, "a sparse index")) for x, n in pairs], 0)


@recorded
def _product(indices: Tensor, values: Tensor, dense: Tensor, rows: int) -> Tensor:
    terms = dense[indices[1]] * (values if dense.ndim == 1 else values[:, None])
    return terms.new_zeros(rows, *dense.shape[1:]).index_add(0, indices[0], terms)
