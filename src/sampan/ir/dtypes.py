"""Element types."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import numpy as np


class DType:
    """The type of a tensor's elements, such as `sampan.float32`. There is one instance of each.

    It has a `name`, an `itemsize` in bytes, and `is_floating_point`.
    """

    def __init__(self, name: str, itemsize: int, digits: int = 0) -> None:
        self.name = name
        self.itemsize = itemsize
        self.digits = digits  # of a floating-point significand, in binary
        self.is_floating_point = digits > 0
        self.is_half = self.is_floating_point and itemsize == 2  # its arithmetic is float32's

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        """NumPy's type for the same elements."""
        if self.name == "bfloat16":  # this teaches NumPy the name, and can take a second
            importlib.import_module("ml_dtypes")
        return np.dtype(self.name)

    def __repr__(self) -> str:
        return f"sampan.{self.name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return from_numpy, (self.numpy,)


bool_ = DType("bool", 1)
uint8 = DType("uint8", 1)
int32 = DType("int32", 4)
int64 = DType("int64", 8)
float16 = DType("float16", 2, digits=11)
bfloat16 = DType("bfloat16", 2, digits=8)
float32 = DType("float32", 4, digits=24)
float64 = DType("float64", 8, digits=53)

# In promotion order: the later of two types holds the result of combining them, except
# that the two of 16 bits give float32.
DTYPES = (bool_, uint8, int32, int64, float16, bfloat16, float32, float64)
BY_NAME = {dtype.name: dtype for dtype in DTYPES}


def bounds(dtype: DType) -> tuple[float, float]:
    """The lowest and the highest value, infinities included."""
    if dtype.is_floating_point:
        return -np.inf, np.inf
    if dtype is bool_:
        return False, True
    limits = np.iinfo(dtype.numpy)
    return limits.min, limits.max


@functools.cache
def from_numpy(dtype: np.dtype[Any]) -> DType:
    if dtype.name not in BY_NAME:
        raise TypeError(
            f"tensors cannot hold {dtype} values; convert to one of {', '.join(BY_NAME)}"
        )
    return BY_NAME[dtype.name]
