"""Tensors that a module learns."""

from __future__ import annotations

from sampan.core.context import TraceError, context
from sampan.core.creation import zeros
from sampan.core.tensor import Tensor


class Parameter(Tensor):
    """A leaf tensor, on the memory of `data`, that a `Module` lists among its parameters."""

    def __init__(self, data: Tensor, requires_grad: bool = True) -> None:
        if context.trace:
            raise TraceError("create parameters before calling the compiled function, not in it")
        if not isinstance(data, Tensor):
            raise TypeError(f"Parameter: expected a tensor, not {type(data).__name__}")
        self._hold(data)
        self.requires_grad_(requires_grad)

    def _hold(self, data: Tensor) -> None:
        whole = data.detach().clone() if data._steps else data  # compiled steps update it in place
        self._start(whole._storage, whole.shape, whole.dtype)
        self._cached = None


def uniform_parameter(*shape: int, bound: float) -> Parameter:
    return Parameter(zeros(shape).uniform_(-bound, bound))
