"""The two switches that choose between a product's speed and the way that it rounds."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from sampan.ir.node import mode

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


@contextmanager
def allowing_tf32() -> Iterator[None]:
    before = _precision
    set_float32_matmul_precision("high")
    try:
        yield
    finally:
        set_float32_matmul_precision(before)


def batch_invariant() -> AbstractContextManager[None]:
    """Within this, compiled products on the CPU round a row the same way in a batch of any size.

    Otherwise products of up to eight rows take a quicker method, which sums in another order.
    It holds for this thread. A compiled function keeps a program for each choice.
    """
    return mode.using(batch_invariant=True)
