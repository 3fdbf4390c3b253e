"""Floating-point arithmetic on symbolic sizes, such as `floor(height * 0.5)`, where it is exact."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from sampan.ir.sizes import Dim, Size

_EXACT = 2**24  # float32 holds every whole number up to this


class Ratio(NamedTuple):
    """A float as a size over a power of two."""

    top: Dim
    bottom: int

    @staticmethod
    def of(number: Ratio | Dim | float) -> Ratio | None:
        """None unless float32 holds the number exactly."""
        if isinstance(number, float):
            return Ratio.of(Ratio(*number.as_integer_ratio())) if math.isfinite(number) else None
        top, bottom = ratio = number if isinstance(number, Ratio) else Ratio(number, 1)
        is_exact = bottom.bit_count() == 1 and bottom <= _EXACT and -_EXACT <= top <= _EXACT
        return ratio if is_exact else None

    @property
    def element(self) -> Any:
        """A plain float, if no size is left in it."""
        return self if isinstance(self.top, Size) else float(self)

    def __float__(self) -> float:
        """This ties a trace to the size."""
        return int(self.top) / self.bottom


def _divide(a: Ratio, b: Ratio) -> Ratio | None:
    if isinstance(b.top, Size) or b.top <= 0:
        return None
    return Ratio(a.top * b.bottom, a.bottom * b.top)


def truncated(a: Ratio) -> Dim:
    return a.top // a.bottom if a.top >= 0 else -(-a.top // a.bottom)


RULES: dict[str, Callable[..., Ratio | None]] = {
    "Cast": lambda a: a,
    "Add": lambda a, b: Ratio(a.top * b.bottom + b.top * a.bottom, a.bottom * b.bottom),
    "Sub": lambda a, b: Ratio(a.top * b.bottom - b.top * a.bottom, a.bottom * b.bottom),
    "Mul": lambda a, b: Ratio(a.top * b.top, a.bottom * b.bottom),
    "Div": _divide,
    "Floor": lambda a: Ratio(a.top // a.bottom, 1),
    "Ceil": lambda a: Ratio((a.top + a.bottom - 1) // a.bottom, 1),
}
