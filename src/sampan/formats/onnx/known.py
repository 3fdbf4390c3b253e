"""Values whose elements are known while tracing: shapes, constants, and what follows from them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from sampan.core.functions import stack
from sampan.core.tensor import Tensor, creation
from sampan.formats.onnx.ratios import Ratio
from sampan.formats.onnx.refusals import MAX_KNOWN
from sampan.ir import dtypes
from sampan.ir.dtypes import DType
from sampan.ir.node import Array
from sampan.ir.sizes import Dim, Size, describe, same

Value: TypeAlias = "Tensor | Known"


class Known(NamedTuple):
    """Python numbers in C order. Integers may be symbolic sizes, and floats their `Ratio`s."""

    elements: tuple[Any, ...]
    shape: tuple[int, ...]
    dtype: DType

    @staticmethod
    def of_array(array: Array) -> Known:
        return Known(tuple(array.ravel().tolist()), array.shape, dtypes.from_numpy(array.dtype))

    @staticmethod
    def of_sizes(sizes: Sequence[Dim]) -> Known:
        return Known(tuple(sizes), (len(sizes),), dtypes.int64)

    @property
    def is_symbolic(self) -> bool:
        return any(isinstance(x, Size | Ratio) for x in self.elements)

    def fixed(self) -> Known:
        """With each size read as an integer, which ties a trace to it."""
        numbers = tuple(
            int(x) if isinstance(x, Size) else float(x) if isinstance(x, Ratio) else x
            for x in self.elements
        )
        return self._replace(elements=numbers)


def as_known(value: Value) -> Known:
    """A tensor can be read only when running eagerly."""
    if isinstance(value, Known):  # operators take symbolic integers, but only plain floats
        return value.fixed() if value.dtype.is_floating_point else value
    array = value._array("a shape or a choice that depends on an ONNX network's data")
    if array.size > MAX_KNOWN:
        raise ValueError(
            f"a value of shape {describe(value.shape)} is used as a shape or a setting, "
            f"which may have {MAX_KNOWN} elements at most"
        )
    return Known.of_array(array)


def as_tensor(value: Value) -> Tensor:
    if isinstance(value, Tensor):
        return value
    elements, shape, dtype = value
    if len(elements) == 1:  # a kernel holds it as a constant
        return _filled(shape, elements[0], dtype)
    if not value.is_symbolic:
        return creation.tensor(np.array(elements, dtype.numpy).reshape(shape))
    if not dtype.is_floating_point and all(same(x, elements[0]) for x in elements):
        return creation.full(shape, elements[0], dtype=dtype)
    return stack([_filled((), x, dtype) for x in elements]).reshape(shape)


def _filled(shape: tuple[int, ...], element: Any, dtype: DType) -> Tensor:
    top, bottom = element if isinstance(element, Ratio) else (element, 1)
    filled = creation.full(shape, top, dtype=dtype)  # type: ignore[arg-type]
    return filled if bottom == 1 else filled / bottom
