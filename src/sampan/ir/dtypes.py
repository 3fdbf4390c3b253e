"""Element types."""

from __future__ import annotations

from typing import Any

import numpy as np


class DType:
    """The type of a tensor's elements. There is one instance of each."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.numpy: np.dtype[Any] = np.dtype(name)
        self.itemsize = self.numpy.itemsize
        self.is_floating_point = self.numpy.kind == "f"

    def __repr__(self) -> str:
        return f"sampan.{self.name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return from_numpy, (self.numpy,)

    @property
    def bounds(self) -> tuple[float, float]:
        """The lowest and the highest value, infinities included."""
        if self.is_floating_point:
            return -np.inf, np.inf
        if self is bool_:
            return False, True
        limits = np.iinfo(self.numpy)
        return limits.min, limits.max


bool_ = DType("bool")
uint8 = DType("uint8")
int32 = DType("int32")
int64 = DType("int64")
float32 = DType("float32")
float64 = DType("float64")

# In promotion order: the later of two types holds the result of combining them.
DTYPES = (bool_, uint8, int32, int64, float32, float64)
_BY_NUMPY = {dtype.numpy: dtype for dtype in DTYPES}


def from_numpy(dtype: np.dtype[Any]) -> DType:
    try:
        return _BY_NUMPY[dtype.newbyteorder("=")]
    except KeyError:
        names = ", ".join(known.name for known in DTYPES)
        raise TypeError(f"tensors cannot hold {dtype} values; convert to one of {names}") from None
