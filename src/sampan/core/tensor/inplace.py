"""Methods that overwrite a tensor."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Self

from sampan.core import draws
from sampan.core.operations import Value, arithmetic, fit, kind_of, power, real, widened
from sampan.core.tensor.arithmetic import Other, clamped, interpolated, masked, scaled_sum
from sampan.core.tensor.base import TensorBase, node_of, operand
from sampan.core.tensor.indexing import scattered, src_or_value
from sampan.core.tensor.recording import recorded_methods
from sampan.ir.node import Node, mode
from sampan.ir.primitives import elementwise as ew


def _augmented(name: str, function: Callable[[Value, Value], Node]) -> Callable[[Any, Other], Any]:
    """An operator such as `%=`, which would otherwise rebind the name and leave aliases behind."""
    return lambda self, other: self._update(name, function, operand(other))


@recorded_methods
class InPlace(TensorBase):
    def copy_(self, source: TensorBase) -> Self:
        return self._assign("copy_", node_of(source))

    def fill_(self, value: Other) -> Self:
        return self._assign("fill_", operand(value))

    def zero_(self) -> Self:
        return self._assign("zero_", 0)

    def add_(self, other: Other, *, alpha: Other = 1) -> Self:
        return self._update("add_", partial(scaled_sum, ew.ADD), operand(other), operand(alpha))

    def sub_(self, other: Other, *, alpha: Other = 1) -> Self:
        subtract = partial(scaled_sum, ew.SUBTRACT)
        return self._update("sub_", subtract, operand(other), operand(alpha))

    def mul_(self, other: Other) -> Self:
        return self._update("mul_", partial(arithmetic, ew.MULTIPLY), operand(other))

    def div_(self, other: Other) -> Self:
        return self._update("div_", partial(real, ew.DIVIDE), operand(other))

    def pow_(self, exponent: Other) -> Self:
        return self._update("pow_", power, operand(exponent))

    def exp_(self) -> Self:
        return self._update("exp_", partial(real, ew.EXP))

    def sqrt_(self) -> Self:
        return self._update("sqrt_", partial(real, ew.SQRT))

    def lerp_(self, end: TensorBase, weight: Other) -> Self:
        return self._update("lerp_", interpolated, node_of(end), operand(weight))

    def clamp_(self, min: Other | None = None, max: Other | None = None) -> Self:
        return self._update("clamp_", lambda x: clamped(x, min, max))

    def masked_fill_(self, mask: TensorBase, value: Other) -> Self:
        return self._update("masked_fill_", lambda x: masked(x, mask, value))

    def scatter_(
        self, dim: int, index: TensorBase, src: Other | None = None, *, value: float | None = None
    ) -> Self:
        source = src_or_value(src, value)
        return self._update("scatter_", lambda x: scattered(x, dim, index, source, add=False))

    def scatter_add_(self, dim: int, index: TensorBase, src: TensorBase) -> Self:
        return self._update("scatter_add_", lambda x: scattered(x, dim, index, src, add=True))

    __iadd__ = add_
    __isub__ = sub_
    __imul__ = mul_
    __itruediv__ = div_
    __ipow__ = pow_
    __ifloordiv__ = _augmented("//=", partial(arithmetic, ew.FLOOR_DIVIDE))
    __imod__ = _augmented("%=", partial(arithmetic, ew.REMAINDER))
    __iand__ = _augmented("&=", partial(arithmetic, ew.AND))
    __ior__ = _augmented("|=", partial(arithmetic, ew.OR))
    __ixor__ = _augmented("^=", partial(arithmetic, ew.XOR))

    def uniform_(self, a: float = 0.0, b: float = 1.0) -> Self:
        values = draws.uniform(self.shape, self.dtype, self._storage.place)
        return self._assign("uniform_", widened(values) * (b - a) + a)

    def normal_(self, mean: float = 0.0, std: float = 1.0) -> Self:
        values = draws.normal(self.shape, self.dtype, self._storage.place)
        return self._assign("normal_", widened(values) * std + mean)

    def bernoulli_(self, p: Other = 0.5) -> Self:
        return self._assign(
            "bernoulli_", draws.bernoulli(operand(p), self.shape, self._storage.place)
        )

    def _assign(self, operation: str, value: Value) -> Self:
        self._write(fit(operation, value, self.shape, self.dtype))
        return self

    def _update(self, operation: str, function: Callable[..., Node], *others: Value) -> Self:
        old = self._read()
        values = [old, *others]
        if mode.grad_enabled and any(isinstance(x, Node) and x.requires_grad for x in values):
            # The gradient may need what is about to be overwritten.
            values = [
                ew.COPY(x) if isinstance(x, Node) and x.memory is old.memory else x for x in values
            ]
        new = function(*values)
        if kind_of(new.dtype) > kind_of(old.dtype):
            raise TypeError(f"{operation}: cannot store {new.dtype.name} in {old.dtype.name}")
        return self._assign(operation, new)
