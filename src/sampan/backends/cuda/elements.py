"""What cuBLAS and cuDNN call each dtype that they serve."""

from __future__ import annotations

from typing import NamedTuple


class Element(NamedTuple):
    cublas: str  # a `cudaDataType`
    cudnn: str | None  # a `cudnn.data_type`; None leaves convolutions to the patches


ELEMENTS = {  # by the dtype's name
    "float16": Element("CUDA_R_16F", "HALF"),
    "bfloat16": Element("CUDA_R_16BF", "BFLOAT16"),
    "float32": Element("CUDA_R_32F", "FLOAT"),
    "float64": Element("CUDA_R_64F", None),
}
