"""Whether compiled code gives what NumPy does."""

from __future__ import annotations

import numpy as np

from sampan.ir.dtypes import from_numpy
from sampan.ir.node import Array

# Sums run in another order when compiled. The absolute part scales with the largest value.
_TOLERANCE = 1e-3


def require_agreement(label: str, eager: Array, compiled: Array) -> None:
    if eager.shape != compiled.shape:
        raise AssertionError(
            f"{label} has shape {compiled.shape} compiled, but {eager.shape} eagerly"
        )
    if digits := from_numpy(eager.dtype).digits:
        tolerance = max(_TOLERANCE, 4 * 2.0**-digits)
        eager, compiled = eager.astype(np.float64), compiled.astype(np.float64)
        scale = np.abs(eager[np.isfinite(eager)]).max(initial=0)
        agrees = np.isclose(compiled, eager, tolerance, tolerance * scale, equal_nan=True)
    else:
        agrees = compiled == eager
    if not agrees.all():
        where = tuple(np.argwhere(~agrees)[0].tolist())
        raise AssertionError(
            f"{label}, of shape {eager.shape}, differs at {where}: "
            f"{compiled[where]} compiled, but {eager[where]} eagerly"
        )
