"""Whether float32 products may round their operands, on hardware that is faster if they do."""

from __future__ import annotations

_precision = "highest"


def set_float32_matmul_precision(precision: str) -> None:
    """With "high", float32 matrix products and convolutions on CUDA may use TF32.

    That rounds their operands to 10 bits of fraction. The default is "highest", which does not.
    The choice holds for the whole process, functions that are already compiled included.
    """
    global _precision
    if precision not in ("highest", "high"):
        raise ValueError(f"the precision must be 'highest' or 'high', not {precision!r}")
    _precision = precision


def allows_tf32() -> bool:
    return _precision == "high"
