"""Methods that overwrite a tensor."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Self, cast

from sampan.core import draws
from sampan.core.draws import Generator
from sampan.core.operations import Value, arithmetic, fit, kind_of, power, real, widened
from sampan.core.tensor.arithmetic import Other, clamped, interpolated, masked, scaled_sum
from sampan.core.tensor.base import TensorBase, node_of, operand
from sampan.core.tensor.indexing import scattered, src_or_value
from sampan.core.tensor.recording import recorded_methods
from sampan.ir import dtypes
from sampan.ir.node import Node, mode
from sampan.ir.primitives import elementwise as ew

if TYPE_CHECKING:
    from sampan.core.tensor import Tensor


def _augmented(name: str, function: Callable[[Value, Value], Node]) -> Callable[[Any, Other], Any]:
    """An operator such as `%=`, which would otherwise rebind the name and leave aliases behind."""
    return lambda self, other: self._update(name, function, operand(other))


@recorded_methods
class InPlace(TensorBase):
    def copy_(self, source: TensorBase, non_blocking: bool = False) -> Self:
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

    def div_(self, other: Other, *, rounding_mode: str | None = None) -> Self:
        if rounding_mode is not None:
            return self.copy_(cast("Tensor", self).clone().div(other, rounding_mode=rounding_mode))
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

    def uniform_(
        self, a: float = 0.0, b: float = 1.0, *, generator: Generator | None = None
    ) -> Self:
        values = draws.uniform(self.shape, self.dtype, self._storage.place, generator)
        return self._assign("uniform_", widened(values) * (b - a) + a)

    def normal_(
        self, mean: float = 0.0, std: float = 1.0, *, generator: Generator | None = None
    ) -> Self:
        values = draws.normal(self.shape, self.dtype, self._storage.place, generator)
        return self._assign("normal_", widened(values) * std + mean)

    def bernoulli_(self, p: Other = 0.5, *, generator: Generator | None = None) -> Self:
        return self._assign(
            "bernoulli_", draws.bernoulli(operand(p), self.shape, self._storage.place, generator)
        )

    def exponential_(self, lambd: float = 1.0, *, generator: Generator | None = None) -> Self:
        if not lambd > 0:
            raise ValueError(f"exponential_: the rate must be positive, not {lambd}")
        dtype = self.dtype if not self.dtype.is_half else dtypes.float32
        values = draws.uniform(self.shape, dtype, self._storage.place, generator)
        values = ew.where(values > 0, values, 0.5 ** (dtype.digits + 1))  # zero has no logarithm
        return self._assign("exponential_", -ew.LOG(values) / lambd)

    def log_normal_(
        self, mean: float = 1.0, std: float = 2.0, *, generator: Generator | None = None
    ) -> Self:
        return self.normal_(mean, std, generator=generator).exp_()

    def random_(
        self, start: int | None = None, to: int | None = None, *, generator: Generator | None = None
    ) -> Self:
        """Integers from `start` up to `to`, or up to `start`, or up to what the dtype holds."""
        low, high = (0, start) if to is None else (start or 0, to)
        exact = 2**self.dtype.digits if self.is_floating_point() else dtypes.bounds(self.dtype)[1]
        high = min(int(exact) + 1, 2**62) if high is None else high
        if not low < high <= exact + 1:
            raise ValueError(f"random_: {low} up to {high} is no range of {self.dtype.name}")
        offsets = draws.integers(self.shape, self._storage.place, generator)
        return self._assign("random_", ew.REMAINDER(offsets, offsets.like(high - low)) + low)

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
