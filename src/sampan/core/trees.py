"""Nested containers of tensors, taken apart into a list of tensors and a hashable structure."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from sampan.core.tensor import Tensor


class Structure(NamedTuple):
    """A container, a tensor (`kind` is Tensor), or any other value (`children` is None)."""

    kind: type
    detail: Any = None  # a container's keys, or the value itself
    children: tuple[Structure, ...] | None = None


_TENSOR = Structure(Tensor)
_SEQUENCES = (tuple, list)


def fields_of(value: Any) -> dict[Any, Any] | None:
    """The contents of a container or a plain record, by key; None for anything else."""
    if isinstance(value, dict):
        return value
    if isinstance(value, _SEQUENCES):
        return dict(enumerate(value))
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


class _NegativeZero:
    """The kind of -0.0, which equals 0.0 but divides differently."""


def exact_type(value: Any) -> type:
    """Values that are equal and of one kind give the same results."""
    is_zero = isinstance(value, float | np.floating) and value == 0
    return _NegativeZero if is_zero and np.signbit(value) else type(value)


def flatten(tree: Any) -> tuple[list[Tensor], Structure]:
    if isinstance(tree, Tensor):
        return [tree], _TENSOR
    tensors: list[Tensor] = []
    return tensors, _take_apart(tree, tensors)


def unflatten(
    structure: Structure, tensors: Iterable[Tensor], convert: Callable[[Any], Any] = lambda x: x
) -> Any:
    """Rebuild a tree around `tensors`, passing its other values through `convert`."""
    return _build(structure, iter(tensors), convert)


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    tensors, structure = flatten(tree)
    return unflatten(structure, [function(tensor) for tensor in tensors])


def _take_apart(value: Any, tensors: list[Tensor]) -> Structure:
    """For anything but a tensor."""
    keys: Sequence[Any]
    items: Iterable[Any]
    if isinstance(value, _SEQUENCES):
        keys, items = range(len(value)), value
    elif (fields := fields_of(value)) is not None:
        keys, items = tuple(fields), fields.values()
    else:
        return Structure(exact_type(value), value)
    children = []
    for item in items:
        if isinstance(item, Tensor):
            tensors.append(item)
            children.append(_TENSOR)
        else:
            children.append(_take_apart(item, tensors))
    return Structure(type(value), keys, tuple(children))


def _build(structure: Structure, tensors: Iterator[Tensor], convert: Callable[[Any], Any]) -> Any:
    kind, detail, children = structure
    if children is None:
        return next(tensors) if kind is Tensor else convert(detail)
    values = []
    for child in children:
        values.append(next(tensors) if child is _TENSOR else _build(child, tensors, convert))
    if kind in _SEQUENCES:
        return kind(values)
    if issubclass(kind, _SEQUENCES):
        return kind(*values) if hasattr(kind, "_fields") else kind(values)
    record = kind.__new__(kind)
    for key, value in zip(detail, values, strict=True):
        if isinstance(record, dict):
            record[key] = value
        else:
            object.__setattr__(record, key, value)
    return record
