"""ONNX's numbers for the types of elements."""

from __future__ import annotations

from sampan.formats.onnx.refusals import UnsupportedError
from sampan.ir import dtypes
from sampan.ir.dtypes import DType

_NAMES = (
    *("undefined", "float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "string"),
    *("bool", "float16", "float64", "uint32", "uint64", "complex64", "complex128", "bfloat16"),
    *("float8e4m3fn", "float8e4m3fnuz", "float8e5m2", "float8e5m2fnuz", "uint4", "int4"),
    *("float4e2m1", "float8e8m0", "uint2", "int2", "float6e2m3", "float6e3m2"),
)


def number_of(dtype: DType) -> int:
    return _NAMES.index(dtype.name)


def dtype_numbered(number: int) -> DType:
    name = _NAMES[number] if 0 <= number < len(_NAMES) else f"number {number}"
    if name not in dtypes.BY_NAME:
        raise UnsupportedError(f"the element type {name} is not supported")
    return dtypes.BY_NAME[name]
