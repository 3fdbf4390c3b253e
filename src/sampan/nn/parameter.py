"""Tensors that a module learns."""

from __future__ import annotations

from collections.abc import Callable

from sampan.core.context import TraceError, context
from sampan.core.creation import zeros
from sampan.core.tensor import Tensor
from sampan.core.tensor.sparse import RowGradient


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


def uniform_parameter(*shape: int, bound: float) -> Parameter:
    return Parameter(zeros(shape).uniform_(-bound, bound))
