"""Making one batch of tensors from a list of examples."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

import numpy as np

from sampan.core.functions import stack
from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import as_tensor, tensor
from sampan.ir import dtypes

__all__ = ["collate", "default_collate", "default_collate_fn_map", "default_convert"]


def default_collate(batch: Sequence[Any]) -> Any:
    """Stack examples: tensors, arrays or numbers, or tuples, lists and dicts of them.

    Python floats become float64, and strings stay as they are.
    """
    return collate(batch, collate_fn_map=default_collate_fn_map)


def default_convert(data: Any) -> Any:
    """One example, with tensors in place of its NumPy arrays and numbers."""
    if isinstance(data, np.ndarray | np.generic) and data.dtype.kind not in "OSU":
        return as_tensor(data)
    if isinstance(data, Mapping):
        return _mapping_like(data, {key: default_convert(x) for key, x in data.items()})
    if isinstance(data, Sequence) and not isinstance(data, str | bytes):
        return _sequence_like(data, [default_convert(x) for x in data])
    return data


def collate(
    batch: Sequence[Any], *, collate_fn_map: Mapping[Any, Callable[..., Any]] | None = None
) -> Any:
    """Go into containers, and join what they hold by the function for its type."""
    first, functions = batch[0], collate_fn_map or {}
    fitting = (x for kind, x in functions.items() if isinstance(first, kind))
    if function := functions.get(type(first)) or next(fitting, None):
        return function(batch, collate_fn_map=functions)
    if isinstance(first, Mapping):
        fields = {key: collate([x[key] for x in batch], collate_fn_map=functions) for key in first}
        return _mapping_like(first, fields)
    if not isinstance(first, Sequence):
        raise TypeError(f"DataLoader: cannot stack a {type(first).__name__}; give a collate_fn")
    if len(set(map(len, batch))) > 1:
        raise ValueError("DataLoader: the examples differ in length; pad them in a collate_fn")
    parts = [collate(part, collate_fn_map=functions) for part in zip(*batch, strict=True)]
    return _sequence_like(first, parts)


def _stack_arrays(batch: Sequence[Any], **_: Any) -> Tensor:
    if len(shapes := {getattr(x, "shape", ()) for x in batch}) > 1:
        raise ValueError(
            f"DataLoader: the arrays differ in shape, as {shapes.pop()} and {shapes.pop()} do; "
            "pad them in a collate_fn"
        )
    return as_tensor(np.array(batch, order="C"))


default_collate_fn_map: dict[Any, Callable[..., Any]] = {
    Tensor: lambda batch, **_: stack(batch),
    str: lambda batch, **_: batch,
    bytes: lambda batch, **_: batch,
    np.ndarray: _stack_arrays,
    np.generic: _stack_arrays,
    float: lambda batch, **_: tensor(batch, dtype=dtypes.float64),
    int: lambda batch, **_: tensor(batch),
}


def _mapping_like(model: Any, fields: dict[Any, Any]) -> Any:
    try:
        if not isinstance(model, MutableMapping):
            return type(model)(fields)
        result = copy.copy(model)  # which keeps a subclass's own attributes
        result.update(fields)
    except TypeError:
        return fields
    return result


def _sequence_like(model: Any, parts: list[Any]) -> Any:
    if isinstance(model, tuple):
        return type(model)(*parts) if hasattr(model, "_fields") else parts
    try:
        if not isinstance(model, MutableSequence):
            return type(model)(parts)
        result = copy.copy(model)
        for position, part in enumerate(parts):
            result[position] = part
    except TypeError:
        return parts
    return result
