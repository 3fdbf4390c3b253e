"""Check mode: the same call run eagerly and compiled, and the first difference between them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from sampan.core.deferred.agreement import require_agreement
from sampan.core.specialization import Call, Specialization
from sampan.core.trees import flatten
from sampan.ir.node import Array, mode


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
        with mode.using(eager=True):
            expected = observe(eager())
    finally:
        for storage, array, value in zip(storages, arrays, saved, strict=True):
            array[...] = value
            storage.mark_overwritten()
        for slot, value in attributes:
            slot.set(call.tensors, value)
    result = specialization.run(call)
    for (label, wanted), (_, actual) in zip(expected, observe(result), strict=True):
        require_agreement(label, wanted, actual)
    return result
