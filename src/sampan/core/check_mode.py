"""Check mode: the same call run eagerly and compiled, and the first difference between them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from sampan.core.specialization import Call, Specialization
from sampan.core.trees import flatten
from sampan.ir.dtypes import from_numpy
from sampan.ir.node import Array

# Sums run in another order when compiled. The absolute part scales with the largest value.
_TOLERANCE = 1e-3


def run_checked(specialization: Specialization, call: Call, eager: Callable[[], Any]) -> Any:
    storages = specialization.written(call)
    arrays = [storage.array for storage in storages if storage.array is not None]

    def observe(result: Any) -> list[tuple[str, Array]]:
        found = [(f"result {n}", x.numpy()) for n, x in enumerate(flatten(result)[0])]
        for slot in specialization.assigned:
            label = f"the attribute {slot.name.lstrip('_')}"
            found += [(label, x.numpy()) for x in flatten(slot.get(call.tensors))[0]]
        return found + [("an updated tensor", np.array(array)) for array in arrays]

    saved = [array.copy() for array in arrays]
    attributes = [(slot, slot.get(call.tensors)) for slot in specialization.assigned]
    try:
        expected = observe(eager())
    finally:
        for storage, array, value in zip(storages, arrays, saved, strict=True):
            array[...] = value
            storage.mark_overwritten()
        for slot, value in attributes:
            slot.set(call.tensors, value)
    result = specialization.run(call)
    for (label, wanted), (_, actual) in zip(expected, observe(result), strict=True):
        _compare(label, wanted, actual)
    return result


def _compare(label: str, eager: Array, compiled: Array) -> None:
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
