"""Nested state, such as an optimizer's, as the two halves of a snapshot: tensors and JSON.

What JSON lacks becomes an object with one key that starts with "$".
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np

from sampan.core.tensor import Tensor

_RESERVED = ("", "__metadata__")  # names that a stored tensor cannot have


def pack(state: Any) -> tuple[dict[str, Tensor], Any]:
    """The tensors in `state`, each named by its path, and the rest as JSON values."""
    tensors: dict[str, Tensor] = {}

    def visit(value: Any, path: str) -> Any:
        def items(pairs: Any) -> list[Any]:
            folder = path and f"{path}/"
            # Most are the words of random generators, which need no path.
            return [x if type(x) is int else visit(x, f"{folder}{key}") for key, x in pairs]

        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Tensor):
            while path in tensors or path in _RESERVED:  # the keys 1 and "1" give one path
                path += "'"
            tensors[path] = value.detach()
            return {"$tensor": path}
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, np.ndarray):
            name = "str" if value.dtype.kind == "U" else value.dtype.name  # NumPy refuses "str96"
            return {"$array": [name, value.tolist()]}
        if type(value) is list:
            return items(enumerate(value))
        if type(value) is tuple:
            return {"$tuple": items(enumerate(value))}
        if isinstance(value, dict):
            modules = getattr(value, "_metadata", {})  # which a module's `state_dict` has
            if any(notes != {"version": 1} for notes in modules.values()):
                return {"$state_dict": [visit(dict(value), path), visit(dict(modules), path)]}
            if all(isinstance(key, str) and not key.startswith("$") for key in value):
                return dict(zip(value, items(value.items()), strict=True))
            return {"$dict": [items(enumerate(value)), items(value.items())]}
        raise TypeError(
            f"cannot save {path or 'this'}, a {type(value).__name__}; use tensors, arrays, "
            "numbers and text, in plain tuples, lists and dicts, as a state_dict() does"
        )

    return tensors, visit(state, "")


def unpack(tensors: Mapping[str, Tensor], packed: Any) -> Any:
    """The state that `pack` took apart."""

    def visit(value: Any) -> Any:
        match value:
            case {"$tensor": name}:
                return tensors[name]
            case {"$array": [dtype, elements]}:
                return np.array(elements, dtype)
            case {"$tuple": items}:
                return tuple(visit(items))
            case {"$dict": [keys, items]}:
                return dict(zip(visit(keys), visit(items), strict=True))
            case {"$state_dict": [dict() as entries, dict() as modules]}:
                state: Any = OrderedDict(visit(entries))
                state._metadata = visit(modules)
                return state
            case dict():
                return {key: visit(item) for key, item in value.items()}
            case list():
                return [visit(item) for item in value]
        return value

    return visit(packed)
