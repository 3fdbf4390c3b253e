"""Functions that turn one distribution into another, with their inverses and Jacobians."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from sampan.core.operations import finfo
from sampan.core.tensor import Tensor
from sampan.distributions import constraints
from sampan.distributions.constraints import Constraint
from sampan.distributions.utils import broadcast_all, joint_shape, sum_rightmost
from sampan.nn import functional as F

__all__ = [
    "AffineTransform",
    "ComposeTransform",
    "ExpTransform",
    "IndependentTransform",
    "PowerTransform",
    "SigmoidTransform",
    "SoftmaxTransform",
    "SoftplusTransform",
    "TanhTransform",
    "Transform",
]


class Transform:
    """A subclass defines `_call`, `_inverse`, `log_abs_det_jacobian`, `domain` and `codomain`.

    With a `cache_size` of 1, the inverse of the last result is its very argument.
    """

    domain: Constraint
    codomain: Constraint
    bijective: Any = False
    sign: Any  # of the slope, if it is monotonic

    def __init__(self, cache_size: int = 0) -> None:
        if cache_size not in (0, 1):
            raise ValueError(f"{type(self).__name__}: cache_size must be 0 or 1, not {cache_size}")
        self._cache_size = cache_size
        self._cached_x_y: tuple[Any, Any] = None, None

    @property
    def event_dim(self) -> int:
        return self.domain.event_dim

    @property
    def inv(self) -> Transform:
        return _Inverse(self)

    def __call__(self, x: Tensor) -> Tensor:
        old_x, y = self._cached_x_y
        return self._remembered(x, y if x is old_x else self._call(x))[1]

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} has no log_abs_det_jacobian")

    def forward_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """That of the result, with which the transform's own tensors are broadcast."""
        return tuple(shape)

    def inverse_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(shape)

    def _call(self, x: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define _call")

    def _inverse(self, y: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define _inverse")

    def _inv_call(self, y: Tensor) -> Tensor:
        x, old_y = self._cached_x_y
        return self._remembered(x if y is old_y else self._inverse(y), y)[0]

    def _remembered(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        if self._cache_size:
            self._cached_x_y = x, y
        return x, y


class _Inverse(Transform):
    def __init__(self, original: Transform) -> None:
        super().__init__()
        self._original, self.bijective = original, original.bijective
        self.domain, self.codomain = original.codomain, original.domain

    @property
    def sign(self) -> Any:
        return self._original.sign

    @property
    def inv(self) -> Transform:
        return self._original

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -self._original.log_abs_det_jacobian(y, x)

    def forward_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return self._original.inverse_shape(shape)

    def inverse_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return self._original.forward_shape(shape)

    def _call(self, x: Tensor) -> Tensor:
        return self._original._inv_call(x)


class ComposeTransform(Transform):
    """Each of `parts` in turn."""

    def __init__(self, parts: Sequence[Transform], cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.parts = list(parts)
        self.bijective = all(x.bijective for x in parts)
        # An event must have enough dimensions for every part, and a part may change their number.
        needed = change = 0
        for part in parts:
            needed = max(needed, part.domain.event_dim - change)
            change += part.codomain.event_dim - part.domain.event_dim
        first, last = (parts[0].domain, parts[-1].codomain) if parts else [constraints.real] * 2
        self.domain = constraints.independent(first, needed - first.event_dim)
        self.codomain = constraints.independent(last, needed + change - last.event_dim)

    @property
    def sign(self) -> Any:
        return math.prod(x.sign for x in self.parts)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        batch_rank = x.ndim - self.domain.event_dim
        total = x.new_zeros(x.shape[:batch_rank])
        for number, part in enumerate(self.parts, 1):
            after = y if number == len(self.parts) else part(x)
            extra = x.ndim - part.domain.event_dim - batch_rank
            total = total + sum_rightmost(part.log_abs_det_jacobian(x, after), extra)
            batch_rank, x = total.ndim, after
        return total

    def forward_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        for part in self.parts:
            shape = part.forward_shape(shape)
        return tuple(shape)

    def inverse_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        for part in reversed(self.parts):
            shape = part.inverse_shape(shape)
        return tuple(shape)

    def _call(self, x: Tensor) -> Tensor:
        for part in self.parts:
            x = part(x)
        return x

    def _inverse(self, y: Tensor) -> Tensor:
        for part in reversed(self.parts):
            y = part.inv(y)
        return y


class IndependentTransform(ComposeTransform):
    """`base_transform`, whose events take in more dimensions, over which its Jacobian is summed."""

    def __init__(
        self, base_transform: Transform, reinterpreted_batch_ndims: int, cache_size: int = 0
    ) -> None:
        super().__init__([base_transform], cache_size)
        self.base_transform = base_transform
        self.reinterpreted_batch_ndims = reinterpreted_batch_ndims
        self.domain = constraints.independent(self.domain, reinterpreted_batch_ndims)
        self.codomain = constraints.independent(self.codomain, reinterpreted_batch_ndims)


class _Rising(Transform):
    domain = constraints.real
    bijective = True
    sign: Any = 1


class ExpTransform(_Rising):
    """`exp(x)`."""

    codomain = constraints.positive

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x

    def _call(self, x: Tensor) -> Tensor:
        return x.exp()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.log()


class SigmoidTransform(_Rising):
    """`sigmoid(x)`, held off 0 and 1."""

    codomain = constraints.unit_interval

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return F.logsigmoid(x) + F.logsigmoid(-x)

    def _call(self, x: Tensor) -> Tensor:
        return _inside(x.sigmoid())

    def _inverse(self, y: Tensor) -> Tensor:
        y = _inside(y)
        return y.log() - (-y).log1p()


class TanhTransform(_Rising):
    """Give it a `cache_size` of 1, since a result may round to 1, whose inverse is infinite."""

    codomain = constraints.interval(-1.0, 1.0)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return math.log(4) + F.logsigmoid(2 * x) + F.logsigmoid(-2 * x)

    def _call(self, x: Tensor) -> Tensor:
        return x.tanh()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.atanh()


class SoftplusTransform(_Rising):
    """`log(1 + exp(x))`."""

    codomain = constraints.positive

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return F.logsigmoid(x)

    def _call(self, x: Tensor) -> Tensor:
        return F.softplus(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return y + (-(-y).expm1()).log()


class AffineTransform(Transform):
    """`loc + scale * x`."""

    bijective = True

    def __init__(
        self, loc: Tensor | float, scale: Tensor | float, event_dim: int = 0, cache_size: int = 0
    ) -> None:
        super().__init__(cache_size)
        self.loc, self.scale = loc, scale
        self.domain = self.codomain = constraints.independent(constraints.real, event_dim)

    @property
    def sign(self) -> Any:
        return self.scale.sign() if isinstance(self.scale, Tensor) else math.copysign(1, self.scale)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return sum_rightmost(broadcast_all(x, self.scale)[1].abs().log(), self.event_dim)

    def forward_shape(self, shape: Sequence[int]) -> Any:
        return joint_shape(shape, *(getattr(x, "shape", ()) for x in (self.loc, self.scale)))

    inverse_shape = forward_shape

    def _call(self, x: Tensor) -> Tensor:
        return self.loc + self.scale * x

    def _inverse(self, y: Tensor) -> Tensor:
        return (y - self.loc) / self.scale


class PowerTransform(Transform):
    """`x ** exponent`, for a positive `x`."""

    domain = codomain = constraints.positive
    bijective = True

    def __init__(self, exponent: Tensor | float, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        [self.exponent] = broadcast_all(exponent)

    @property
    def sign(self) -> Any:
        return self.exponent.sign()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return (self.exponent * y / x).abs().log()

    def forward_shape(self, shape: Sequence[int]) -> Any:
        return joint_shape(shape, self.exponent.shape)

    inverse_shape = forward_shape

    def _call(self, x: Tensor) -> Tensor:
        return x**self.exponent

    def _inverse(self, y: Tensor) -> Tensor:
        return y ** (1 / self.exponent)


class SoftmaxTransform(Transform):
    """It is not one to one, so it has no Jacobian."""

    domain = constraints.real_vector
    codomain = constraints.simplex

    def _call(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def _inverse(self, y: Tensor) -> Tensor:
        return y.log()


def is_same_function(a: Any, b: Any) -> bool:
    """Whether two transforms, or lists of them, are known to be. It may read their tensors."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, list):
        return len(a) == len(b) and all(map(is_same_function, a, b))
    if isinstance(a, Tensor):
        return bool((a == b).all())
    if not isinstance(a, Transform) or type(a).__module__ != __name__:
        return bool(a == b)
    names = vars(a).keys() - {"_cache_size", "_cached_x_y", "domain", "codomain"}
    is_alike = all(is_same_function(getattr(a, name), getattr(b, name)) for name in names)
    return is_alike and a.event_dim == b.event_dim


def _inside(p: Tensor) -> Tensor:
    limits = finfo(p.dtype)
    return p.clamp(limits.tiny, 1 - limits.eps)
