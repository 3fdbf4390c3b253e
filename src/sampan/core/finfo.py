"""The range and precision of a floating-point dtype."""

from __future__ import annotations

from sampan.ir import dtypes
from sampan.ir.dtypes import DType


class finfo:
    """A dtype's `bits`, finite `max` and `min`, gap above one `eps`, and least normal `tiny`."""

    def __init__(self, dtype: DType = dtypes.float32) -> None:
        if not dtype.is_floating_point:
            raise TypeError(f"finfo: {dtype.name} is not floating point")
        self.bits = 8 * dtype.itemsize
        highest_exponent = 2 ** (self.bits - dtype.digits - 1) - 1
        self.eps: float = 2.0 ** (1 - dtype.digits)
        self.max: float = (2 - self.eps) * 2.0**highest_exponent
        self.min = -self.max
        self.tiny: float = 2.0 ** (1 - highest_exponent)
