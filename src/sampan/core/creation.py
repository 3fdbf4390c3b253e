"""Making tensors: from data, from a shape, and at random."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypedDict, Unpack, cast

import numpy as np

from sampan.core import draws
from sampan.core.context import TraceError, context
from sampan.core.device import Device, place_for
from sampan.core.promotion import as_shape, as_size, conform, dtype_of
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import adopt_array, node_of, operand, to_array, wrap
from sampan.ir import dtypes
from sampan.ir.dtypes import DType
from sampan.ir.node import Array, Node
from sampan.ir.placement import DLPACK_CUDA, Contents, Place
from sampan.ir.primitives import elementwise as ew
from sampan.ir.primitives import sources, views
from sampan.ir.sizes import Shape, Size, describe, example, numel

if TYPE_CHECKING:
    from sampan.backends.cuda.backend import CudaBackend


class Options(TypedDict, total=False):
    """The keyword arguments of every function that makes a tensor."""

    dtype: DType | None
    device: str | Device | None
    requires_grad: bool


def _finish(
    node: Node,
    dtype: DType | None = None,
    device: str | Device | None = None,
    requires_grad: bool = False,
) -> Tensor:
    node = ew.cast(node, dtype or node.dtype)
    result = wrap(node if device is None else ew.moved(node, place_for(device)))
    return result.requires_grad_() if requires_grad else result


def _shape(sizes: Sequence[Any]) -> Shape:
    shape = as_shape(sizes)
    if any(size < 0 for size in shape):
        raise ValueError(f"the shape {describe(shape)} has a negative size")
    if context.before_creating and not context.trace:  # which allocates nothing
        context.before_creating(shape)
    return shape


@contextmanager
def element_limit(tensors: Iterable[Tensor], message: str) -> Iterator[None]:
    """Within this, creating many times more than `tensors` hold raises a ValueError, beforehand."""
    overhead = 256  # so that very many small tensors count too
    left = 8 * sum(x.numel() + overhead for x in tensors) + 2**20

    def spend(shape: Shape) -> None:
        nonlocal left
        left -= example(numel(shape)) + overhead
        if left < 0:
            raise ValueError(message)

    previous, context.before_creating = context.before_creating, spend
    try:
        yield
    finally:
        context.before_creating = previous


def _like(model: Tensor, options: Options) -> Options:
    dtype, device = options.get("dtype") or model.dtype, options.get("device") or model.device
    return {**options, "dtype": dtype, "device": device}


def _place(options: Options) -> Place:
    return place_for(options.get("device") or "cpu")


def _borrowing(array: Contents) -> Tensor:
    if context.trace:
        raise TraceError("a compiled function cannot share memory; pass the tensor as an argument")
    shared = adopt_array(array, dtypes.from_numpy(array.dtype))
    shared._storage.is_borrowed = True
    return shared


def tensor(data: Any, **options: Unpack[Options]) -> Tensor:
    """A copy of a number, nested lists, an array or a tensor. Python floats become float32."""
    if isinstance(data, Tensor):
        return _finish(views.detach(node_of(data)), **options)
    if isinstance(data, Size):
        return full((), data, **options)  # type: ignore[arg-type]
    array = to_array(data, options.get("dtype"))
    if context.trace or options.keys() - {"dtype"}:
        return _finish(sources.literal(array), **options)
    return adopt_array(array, dtypes.from_numpy(array.dtype))


def from_numpy(array: Array) -> Tensor:
    """A tensor that shares the memory of `array`, which must be writable and in C order."""
    flags = array.flags
    if not (flags.c_contiguous and flags.writeable and flags.aligned and array.dtype.isnative):
        raise ValueError(
            "only a writable, aligned array in C order and native byte order can be shared; "
            "sampan.tensor() copies any other"
        )
    return _borrowing(array.view(np.ndarray))


def from_dlpack(source: Any) -> Tensor:
    """A tensor from another library's. It shares the memory if that is writable and in C order."""
    kind, index = source.__dlpack_device__()
    if kind == DLPACK_CUDA:
        return _borrowing(cast("CudaBackend", place_for(f"cuda:{index}")).from_dlpack(source))
    return from_numpy(np.require(np.from_dlpack(source), requirements=["C", "W", "A"]))


def full(size: Sequence[int], fill_value: float, **options: Unpack[Options]) -> Tensor:
    value = operand(fill_value)
    dtype = options.get("dtype") or dtype_of(value)
    return _finish(conform(value, _shape([size]), dtype), **options)


def zeros(*size: int | Sequence[int], **options: Unpack[Options]) -> Tensor:
    return full(_shape(size), 0.0, **options)  # type: ignore[arg-type]


def untouched_zeros(shape: Sequence[int]) -> Tensor:
    """Float32 zeros on the host, which take no time or memory until they are used."""
    return adopt_array(np.zeros(list(map(int, _shape([shape]))), np.float32), dtypes.float32)


def ones(*size: int | Sequence[int], **options: Unpack[Options]) -> Tensor:
    return full(_shape(size), 1.0, **options)  # type: ignore[arg-type]


def full_like(input: Tensor, fill_value: float, **options: Unpack[Options]) -> Tensor:
    return full(input.shape, fill_value, **_like(input, options))


def zeros_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    return full_like(input, 0, **options)


def ones_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    return full_like(input, 1, **options)


def arange(start: Any, end: Any = None, step: Any = 1, **options: Unpack[Options]) -> Tensor:
    """Values from `start` up to `end`, or from 0 up to `start`."""
    start, end, step = map(operand, (0, start, step) if end is None else (start, end, step))
    if step == 0:
        raise ValueError("arange: the step cannot be zero")
    if any(isinstance(value, float) for value in (start, end, step)):
        steps = sources.arange(max(math.ceil((end - start) / step), 0), dtypes.float64)
        options["dtype"] = options.get("dtype") or dtypes.float32
        return _finish(steps * step + start, **options)
    span = end - start if step > 0 else start - end
    stride = abs(operator.index(step))
    length = (span + stride - 1) // stride if span >= 0 else 0
    dtype = dtypes.int32 if options.get("dtype") is dtypes.int32 else dtypes.int64
    return _finish(sources.arange(length, dtype, _place(options)) * step + start, **options)


def eye(n: int, m: int | None = None, **options: Unpack[Options]) -> Tensor:
    diagonal = arange(n)[:, None] == arange(n if m is None else m)
    return _finish(ew.cast(node_of(diagonal), dtypes.float32), **options)


def rand(*size: int | Sequence[int], **options: Unpack[Options]) -> Tensor:
    """Uniform draws from [0, 1)."""
    dtype = options.get("dtype") or dtypes.float32
    return _finish(draws.uniform(_shape(size), dtype, _place(options)), **options)


def randn(*size: int | Sequence[int], **options: Unpack[Options]) -> Tensor:
    """Standard normal draws."""
    dtype = options.get("dtype") or dtypes.float32
    return _finish(draws.normal(_shape(size), dtype, _place(options)), **options)


def rand_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    return rand(input.shape, **_like(input, options))


def randn_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    return randn(input.shape, **_like(input, options))


def randint(low: int, high: Any = None, size: Any = None, **options: Unpack[Options]) -> Tensor:
    """Uniform integers from [low, high). `randint(high, size)` starts from 0."""
    if size is None:
        low, high, size = 0, low, high
    elif high is None:
        low, high = 0, low
    span = as_size(high) - as_size(low)
    if not 0 < example(span) <= 2**62:
        raise ValueError(f"randint: the range from {low} to {high} must hold 1 to 2**62 integers")
    offsets = draws.integers(_shape([size]), _place(options))
    return _finish(ew.REMAINDER(offsets, offsets.like(span)) + as_size(low), **options)


def bernoulli(input: Tensor) -> Tensor:
    """Ones and zeros, with the probability of a one given for each element."""
    probability = node_of(input)
    return _finish(draws.bernoulli(probability, input.shape, probability.place), input.dtype)


def manual_seed(seed: int) -> None:
    """Restart the random draws, in eager and compiled code alike."""
    set_rng_state(tensor([(operator.index(seed) + 2**63) % 2**64 - 2**63, 0]))


def get_rng_state() -> Tensor:
    """The seed and the number of draws made, as two int64 values."""
    return wrap(
        views.concat([views.reshape(x.read(), (1,)) for x in (draws.seed, draws.counter)], 0)
    )


def set_rng_state(state: Tensor) -> None:
    if state.shape != (2,) or state.dtype is not dtypes.int64:
        raise ValueError("set_rng_state: expected the two int64 values from get_rng_state()")
    draws.seed.write((), node_of(state[0]))
    draws.counter.write((), node_of(state[1]))
