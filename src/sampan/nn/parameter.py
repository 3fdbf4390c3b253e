"""Tensors that a module learns."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from sampan.core.context import TraceError, context
from sampan.core.creation import untouched_zeros
from sampan.core.tensor import Tensor
from sampan.core.tensor.sparse import RowGradient

initializes = ContextVar("initializes", default=True)


class Parameter(Tensor):
    """A leaf tensor, on the memory of `data`, that a `Module` lists among its parameters."""

    def __init__(self, data: Tensor, requires_grad: bool = True) -> None:
        if context.trace:
            raise TraceError("create parameters before calling the compiled function, not in it")
        if not isinstance(data, Tensor):
            raise TypeError(f"Parameter: expected a tensor, not {type(data).__name__}")
        self._hold(data)
        self.requires_grad_(requires_grad)

    def _convert(self, convert: Callable[[Tensor], Tensor]) -> None:
        """Change the device or dtype of the value and of the gradient."""
        data, grad = convert(self), self.grad
        if data is self:
            return
        self._hold(data)
        if isinstance(grad, RowGradient):
            self.grad = RowGradient(convert(grad.indices), convert(grad.rows), grad.shape)
        else:
            self.grad = None if grad is None else convert(grad)

    def _hold(self, data: Tensor) -> None:
        whole = data.detach().clone() if data._steps else data  # compiled steps update it in place
        self._start(whole._storage, whole.shape, whole.dtype)
        self._cached = None


@contextmanager
def uninitialized() -> Iterator[None]:
    """Within this, layers and initializers skip the uniform and normal draws, which are slow.

    It is for building a network whose parameters are about to be overwritten.
    """
    token = initializes.set(False)
    try:
        yield
    finally:
        initializes.reset(token)


def uniform_parameter(*shape: int, bound: float) -> Parameter:
    parameter = Parameter(untouched_zeros(shape))
    if initializes.get():
        parameter.detach().uniform_(-bound, bound)
    return parameter
