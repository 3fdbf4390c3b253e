"""Functions of several tensors, and checks on values.

The checks also work in a compiled step, which then stops before it writes state.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np

from sampan.core import operations
from sampan.core.context import context
from sampan.core.deferred.tape import current
from sampan.core.operations import axis_of
from sampan.core.storage import viewed_contents
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import adopt_array, array_of, node_of, operand, wrap
from sampan.core.tensor.creation import zeros
from sampan.core.tensor.decorators import Decorated, numpy_names
from sampan.core.tensor.recording import recorded
from sampan.core.trees import flatten
from sampan.ir.layout import Layout
from sampan.ir.node import Array, mode
from sampan.ir.primitives.elementwise import CHECK_INDEX, Failure
from sampan.ir.primitives.views import concat
from sampan.ir.sizes import describe, same, same_shape

_CHANNELS_LAST = (0, 2, 3, 1)  # the axes of images in memory, outermost first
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
    if is_plain_code and dim == 0 and (examples := _known_examples(tensors)):
        return adopt_array(np.array(examples, order="C"), tensors[0].dtype)
    return _stack(tensors, dim)


def _known_examples(tensors: Sequence[Tensor]) -> list[Array] | None:
    """Their arrays, if they are like a batch's: many, alike, on the host, and without gradients.

    For those, forming a recorded call's key would take several times as long as the copy.
    """
    if not isinstance(tensors, list | tuple) or len(tensors) < _MANY:
        return None
    first, arrays = tensors[0], []
    if not isinstance(first, Tensor) or first._may_be_permuted():
        return None
    for x in tensors:
        if not isinstance(x, Tensor) or x.dtype is not first.dtype or x.shape != first.shape:
            return None
        storage, root = x._storage, x if x._base is None else x._root()
        array = storage.committed
        if storage.tape or type(array) is not np.ndarray or root._is_tracked():
            return None
        arrays.append(viewed_contents(array, x._steps) if x._steps else array)
    return arrays


@recorded
def _stack(tensors: Sequence[Tensor], dim: int) -> Tensor:
    for tensor in tensors:
        if node_of(tensor).shape != tensors[0].shape:
            raise ValueError(
                f"stack: shapes {describe(tensors[0].shape)} and {describe(tensor.shape)} differ"
            )
    return cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


@recorded
def where(condition: Tensor, input: Tensor | float, other: Tensor | float) -> Tensor:
    """`input` where `condition` holds, and `other` elsewhere."""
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


def equal(input: Tensor, other: Tensor) -> bool:
    """Whether two tensors have the same shape and elements."""
    return np.array_equal(array_of(input, "equal()"), array_of(other, "equal()"))


def allclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8) -> bool:
    """Whether each difference is at most `atol + rtol * abs(other)`."""
    return np.allclose(array_of(input, "allclose()"), array_of(other, "allclose()"), rtol, atol)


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
