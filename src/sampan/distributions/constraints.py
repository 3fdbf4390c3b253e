"""The sets in which a distribution's parameters and values lie."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sampan.core.tensor import Tensor
from sampan.distributions.utils import sum_rightmost

__all__ = [
    "Constraint",
    "boolean",
    "greater_than",
    "greater_than_eq",
    "independent",
    "integer_interval",
    "interval",
    "less_than",
    "lower_cholesky",
    "nonnegative",
    "nonnegative_integer",
    "one_hot",
    "positive",
    "real",
    "real_vector",
    "simplex",
    "unit_interval",
]


class Constraint:
    """A set of values, each of which has `event_dim` dimensions."""

    is_discrete = False
    event_dim = 0

    def check(self, value: Tensor) -> Tensor:
        """Whether each event is in the set."""
        raise NotImplementedError(f"{type(self).__name__} must define check")


class _Rule(Constraint):
    def __init__(self, words: str, check: Callable[[Tensor], Tensor], **attributes: Any) -> None:
        self._words, self._check = words, check
        vars(self).update(attributes)

    def check(self, value: Tensor) -> Tensor:
        return self._check(value)

    def __repr__(self) -> str:
        return self._words


def greater_than(lower_bound: Any) -> Constraint:
    """The numbers above a bound."""
    words = f"above {_named(lower_bound)}"
    return _Rule(words, lambda x: x > lower_bound, lower_bound=lower_bound)


def greater_than_eq(lower_bound: Any) -> Constraint:
    """The numbers from a bound up."""
    words = f"at least {_named(lower_bound)}"
    return _Rule(words, lambda x: x >= lower_bound, lower_bound=lower_bound)


def less_than(upper_bound: Any) -> Constraint:
    """The numbers below a bound."""
    words = f"below {_named(upper_bound)}"
    return _Rule(words, lambda x: x < upper_bound, upper_bound=upper_bound)


def interval(lower_bound: Any, upper_bound: Any) -> Constraint:
    """With both its ends."""
    return _Rule(
        f"from {_named(lower_bound)} to {_named(upper_bound)}",
        lambda x: (x >= lower_bound) & (x <= upper_bound),
        lower_bound=lower_bound,
        upper_bound=upper_bound,
    )


def integer_interval(lower_bound: Any, upper_bound: Any) -> Constraint:
    """The whole numbers between two bounds, both included."""
    return _whole(interval(lower_bound, upper_bound))


def independent(base_constraint: Constraint, reinterpreted_batch_ndims: int) -> Constraint:
    """The set whose events take in that many more dimensions."""
    return _Rule(
        repr(base_constraint),
        lambda x: sum_rightmost(~base_constraint.check(x), reinterpreted_batch_ndims) == 0,
        base_constraint=base_constraint,
        is_discrete=base_constraint.is_discrete,
        event_dim=base_constraint.event_dim + reinterpreted_batch_ndims,
    )


def _whole(reals: Constraint) -> Constraint:
    bounds = {name: x for name, x in vars(reals).items() if name.endswith("_bound")}
    return _Rule(
        f"whole and {reals}", lambda x: reals.check(x) & (x % 1 == 0), is_discrete=True, **bounds
    )


def _named(bound: Any) -> str:
    return f"{bound:g}" if isinstance(bound, int | float) else "its bound"


def _is_lower_cholesky(x: Tensor) -> Tensor:
    return (x.tril() == x).all(-1).all(-1) & (x.diagonal(0, -2, -1) > 0).all(-1)


real = _Rule("a number", lambda x: ~x.isnan())
real_vector = independent(real, 1)
positive = greater_than(0.0)
nonnegative = greater_than_eq(0.0)
unit_interval = interval(0.0, 1.0)
nonnegative_integer = _whole(nonnegative)
boolean = integer_interval(0, 1)
simplex = _Rule(
    "shares that add up to 1",
    lambda x: (x >= 0).all(-1) & ((x.double().sum(-1) - 1).abs() < 1e-6),
    event_dim=1,
)
one_hot = _Rule(
    "one-hot", lambda x: boolean.check(x).all(-1) & (x.sum(-1) == 1), is_discrete=True, event_dim=1
)
lower_cholesky = _Rule(
    "lower triangular, with a positive diagonal", _is_lower_cholesky, event_dim=2
)
