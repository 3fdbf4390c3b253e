"""Functions of several tensors, and checks on values.

The checks also work in a compiled step, which then stops before it writes state.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, cast, overload

import numpy as np

from sampan.core import operations
from sampan.core.context import context
from sampan.core.deferred.tape import current
from sampan.core.operations import axis_of
from sampan.core.storage import Row, viewed_contents
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import adopt_array, array_of, node_of, operand, wrap
from sampan.core.tensor.creation import zeros
from sampan.core.tensor.decorators import Decorated, numpy_names
from sampan.core.tensor.methods import method
from sampan.core.tensor.recording import recorded
from sampan.core.tensor.shaping import channels_last
from sampan.core.trees import flatten
from sampan.ir.dtypes import DType, float32
from sampan.ir.layout import Layout
from sampan.ir.node import Array, mode
from sampan.ir.primitives.elementwise import CHECK_INDEX, Failure
from sampan.ir.primitives.views import concat
from sampan.ir.sizes import describe, same, same_shape

_CHANNELS_LAST = channels_last.order  # the axes of images in memory, outermost first
_MANY = 8  # tensors


@recorded
@numpy_names
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors along an existing dimension."""
    parts = [node_of(tensor) for tensor in tensors]
    if not parts or not parts[0].ndim:
        raise ValueError("cat: needs at least one tensor, with at least one dimension")
    parts = operations.promoted(parts)
    # As in PyTorch, `tensor([])` can start a concatenation of any shape.
    parts = [part for part in parts if not same_shape(part.shape, (0,))] or parts
    joined = wrap(concat(parts, axis_of("cat", dim, parts[0].ndim)))
    return _channels_last_like(joined, tensors)


@numpy_names
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors of one shape along a new dimension."""
    is_plain_code = not (mode.symbolic or mode.eager or current.tape.depth or context.scope)
    if is_plain_code and dim == 0 and (batch := _stacked_examples(tensors)) is not None:
        return adopt_array(batch, tensors[0].dtype)
    return _stack(tensors, dim)


def _stacked_examples(tensors: Sequence[Tensor]) -> Array | None:
    """Their stack, if they are like a batch's: many, alike, on the host, and without gradients.

    For those, forming a recorded call's key would take several times as long as the copy.
    """
    if not isinstance(tensors, list | tuple) or len(tensors) < _MANY:
        return None
    first, arrays = tensors[0], []
    if not isinstance(first, Tensor) or first._may_be_permuted():
        return None
    if (rows := _positions_of_rows(tensors)) is not None:
        tensors = [first]  # which stands for all
    kind, shape, dtype = type(first), first.shape, first.dtype
    for x in tensors:
        if type(x) is not kind or x.dtype is not dtype or x.shape != shape:
            return None
        array, root = x._storage.committed, x if x._base is None else x._root()
        if x._storage.tape or type(array) is not np.ndarray or root._is_tracked():
            return None
        arrays.append(viewed_contents(array, x._steps) if x._steps else array)
    return np.array(arrays, order="C") if rows is None else array.take(rows, 0)


def _positions_of_rows(tensors: Sequence[Tensor]) -> list[int] | None:
    """If all were taken from one tensor, by one index each."""
    first = tensors[0]
    if type(first._steps) is not Row:
        return None
    kind, storage, base, former = type(first), first._storage, first._base, first._former
    rows = [
        x._steps[0].attrs["start"]
        for x in tensors
        if type(x) is kind and type(x._steps) is Row and x._storage is storage
        if x._base is base and x._former is former and not x._is_variable and x._history is None
    ]
    return rows if len(rows) == len(tensors) else None


@recorded
def _stack(tensors: Sequence[Tensor], dim: int) -> Tensor:
    for tensor in tensors:
        if node_of(tensor).shape != tensors[0].shape:
            raise ValueError(
                f"stack: shapes {describe(tensors[0].shape)} and {describe(tensor.shape)} differ"
            )
    return cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


@recorded
def hstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join vectors end to end, or others along their second dimension."""
    parts = [atleast_1d(x) for x in tensors]
    return cat(parts, int(parts[0].ndim > 1))


@recorded
def vstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join along the first dimension, with vectors as rows."""
    return cat([atleast_2d(x) for x in tensors])


@recorded
def dstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join along the third dimension."""
    return cat([x if x.ndim > 2 else atleast_2d(x).unsqueeze(2) for x in tensors], 2)


@recorded
def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    """Join along the second dimension, with vectors as columns."""
    return cat([x if x.ndim > 1 else x.view(-1, 1) for x in tensors], 1)


@recorded
def block_diag(*tensors: Tensor) -> Tensor:
    """A matrix with these along its diagonal."""
    blocks = [atleast_2d(x) for x in tensors]
    rows = [[x if x is y else x.new_zeros(len(x), y.shape[1]) for y in blocks] for x in blocks]
    return cat([cat(row, 1) for row in rows])


def atleast_1d(input: Tensor) -> Tensor:
    """A view with a dimension, if it has none."""
    return input.view(input.shape or (1,))


def atleast_2d(input: Tensor) -> Tensor:
    """A view with new leading dimensions, if it has fewer than two."""
    return input.view((1,) * (2 - input.ndim) + input.shape)


def broadcast_shapes(*shapes: int | Sequence[int]) -> tuple[int, ...]:
    """The shape that they all broadcast to."""
    given = [operations.as_shape([shape]) for shape in shapes]
    return cast("tuple[int, ...]", operations.broadcast_shape("broadcast", [(), *given]))


@recorded
def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Views of them all in one shape."""
    shape = broadcast_shapes(*(x.shape for x in tensors))
    return tuple(x.expand(shape) for x in tensors)


@recorded
def cartesian_prod(*tensors: Tensor) -> Tensor:
    """A row for each way to take one element from each vector."""
    return stack([grid.flatten() for grid in meshgrid(*tensors)], 1).squeeze(1)


@overload
def where(condition: Tensor) -> tuple[Tensor, ...]: ...
@overload
def where(condition: Tensor, input: Tensor | float, other: Tensor | float) -> Tensor: ...
@recorded
def where(condition: Tensor, input: Any = None, other: Any = None) -> Any:
    """`input` where `condition` holds, and `other` elsewhere; or without them, those places."""
    if input is None and other is None:
        return atleast_1d(condition).nonzero(as_tuple=True)
    chosen = operations.select(node_of(condition), operand(input), operand(other))
    return wrap(chosen, condition, input, other)


@recorded
def meshgrid(*tensors: Tensor | Sequence[Tensor], indexing: str = "ij") -> tuple[Tensor, ...]:
    """Each vector expanded to the grid of them all. "xy" exchanges the first two dimensions."""
    vectors = flatten(tensors)[0]
    if indexing not in ("ij", "xy"):
        raise ValueError(f"meshgrid: indexing must be 'ij' or 'xy', not {indexing!r}")
    if any(vector.ndim != 1 for vector in vectors):
        raise ValueError("meshgrid: takes vectors")
    shape = tuple(vector.shape[0] for vector in vectors)
    grids = [
        x.view(shape[n], *[1] * (len(shape) - 1 - n)).expand(shape) for n, x in enumerate(vectors)
    ]
    return tuple(x.transpose(0, 1) if indexing == "xy" and x.ndim > 1 else x for x in grids)


def is_tensor(obj: object) -> bool:
    """Whether `obj` is a `Tensor`."""
    return isinstance(obj, Tensor)


@method
def equal(input: Tensor, other: Tensor) -> bool:
    """Whether two tensors have the same shape and elements."""
    return np.array_equal(array_of(input, "equal()"), array_of(other, "equal()"))


@method
def allclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Whether each difference is at most `atol + rtol * abs(other)`."""
    a, b = (array_of(x, "allclose()") for x in (input, other))
    return np.allclose(a, b, rtol, atol, equal_nan)


def result_type(tensor1: Tensor | float, tensor2: Tensor | float) -> DType:
    """The dtype of their sum."""
    return operations.result_dtype([operand(tensor1), operand(tensor2)])


def promote_types(type1: DType, type2: DType) -> DType:
    """The dtype that holds the values of both."""
    return operations.promoted_dtype(type1, type2)


def get_default_dtype() -> DType:
    """The dtype of Python's floats and of new tensors, which is always float32."""
    return float32


def set_default_dtype(d: DType) -> None:
    """It accepts only float32."""
    if d is not float32:
        raise NotImplementedError(
            f"set_default_dtype: the default is always float32; pass dtype={d} where tensors "
            "are made, and convert modules with to()"
        )


def require(condition: Tensor, failure: Failure, result: Tensor) -> Tensor:
    """`result`, if `condition` holds everywhere. A compiled step checks only if it uses that."""
    faults = node_of((~condition).sum())
    return result + wrap(CHECK_INDEX(faults, bound=1, wrap=False, failure=failure))


def require_finite(x: Tensor, result: Tensor, what: str) -> Tensor:
    """`result`, or a FloatingPointError whose message is `what`."""
    return require(x.detach().isfinite(), Failure(FloatingPointError, what), result)


def faults_in(tensors: Iterable[Tensor]) -> Tensor:
    """NaN if any element is not finite, and otherwise 0. A maximum is faster than a sum."""
    largest = (x.detach().abs().max().float() for x in tensors if x.numel())
    return sum((x - x for x in largest), zeros(()))


def keeps_channels_last(function: Decorated) -> Decorated:
    """For a function of images: as in PyTorch, its result is channels-last if its input is."""

    @functools.wraps(function)
    def wrapper(input: Any, *args: Any, **kwargs: Any) -> Any:
        result = function(input, *args, **kwargs)
        return _channels_last_like(result, [input]) if isinstance(result, Tensor) else result

    return cast("Decorated", wrapper)


def _channels_last_like(result: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    if not all(map(_is_channels_last, inputs)):
        return result
    result = wrap(node_of(result))
    result._storage.layout = Layout.dense(result.shape, _CHANNELS_LAST)
    return result


def _is_channels_last(x: Tensor) -> bool:
    if x.ndim != 4 or not x._may_be_permuted():
        return False
    layout = x._layout()
    moving = [axis for axis in layout.order if not same(layout.strides[axis], 0)]
    is_ordered = moving == [axis for axis in _CHANNELS_LAST if axis in moving]
    return is_ordered and 0 in moving and moving != sorted(moving)
