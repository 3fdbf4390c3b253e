"""Guards: Python values that a trace relied on, checked again before each call."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from sampan.core.tensor import Tensor
from sampan.core.trees import fields_of, kind_of

MISSING: Any = object()  # the value of an attribute or variable that does not exist
_BY_VALUE = (bool, int, float, str, bytes, set, frozenset, MethodType)
MAX_DEPTH = 8  # of containers looked into, which also ends cycles

Probe: TypeAlias = tuple[Any, ...]  # a function that is quick to call, and then its arguments


class _Contents(NamedTuple):
    kind: type
    fields: dict[Any, Any]


class _Elements(NamedTuple):
    """An array's, which a trace copies into its graph."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    data: bytes


def _remember(value: Any, depth: int = 0) -> Any:
    """What to compare with later: the contents of a container, and otherwise the object."""
    if isinstance(value, np.ndarray):
        return _Elements(value.shape, value.dtype, value.tobytes())
    fields = fields_of(value) if depth < MAX_DEPTH else None
    if fields is None:
        return value.copy() if isinstance(value, set) else value
    return _Contents(type(value), {key: _remember(x, depth + 1) for key, x in fields.items()})


def _matches(value: Any, remembered: Any) -> bool:
    if value is remembered:
        return True
    if type(remembered) is _Contents:
        if type(value) is not remembered.kind:
            return False
        fields = fields_of(value)
        assert fields is not None
        return _keys(fields) == _keys(remembered.fields) and all(
            map(_matches, fields.values(), remembered.fields.values())
        )
    if type(remembered) is _Elements:
        return isinstance(value, np.ndarray) and _remember(value) == remembered
    is_alike = isinstance(value, _BY_VALUE) and kind_of(value) is kind_of(remembered)
    return is_alike and bool(value == remembered)


def _keys(fields: dict[Any, Any]) -> list[Any]:
    """Tensors, by which an optimizer keeps its state, would be compared element by element."""
    return [(Tensor, id(key)) if isinstance(key, Tensor) else key for key in fields]


class Guard:
    def __init__(self, description: str, fetch: Callable[[], Any], *receiver: object) -> None:
        self.description = description
        self.fetch = fetch
        # While these give the same objects, so does `fetch`.
        self.probes: list[Probe] = [(operator.call, fetch)]
        self.receiver = receiver  # if the value is a method, the object that it is called on
        self.remembered = _remember(fetch())

    def holds(self) -> bool:
        return _matches(self.fetch(), self.remembered)

    def objects(self) -> Iterator[Any]:
        """The objects that were found inside the value."""
        pending = [self.remembered]
        while pending:
            item = pending.pop()
            if type(item) is _Contents:
                pending += item.fields.values()
            else:
                yield item


def attribute(owner: object, name: str) -> Any:
    """An attribute as it is stored, on the instance or else its class, running no code."""
    if name == "__dict__":
        return object.__getattribute__(owner, name)
    value = object.__getattribute__(owner, "__dict__").get(name, MISSING)
    return getattr(type(owner), name, MISSING) if value is MISSING else value


def attribute_guard(owner: object, name: str) -> Guard:
    labels = {
        "_is_variable": "requires_grad",
        "_storage": "dtype or device",
        "__dict__": "attributes",
    }
    description = f"{type(owner).__name__}.{labels.get(name, name)}"
    fetch = functools.partial(attribute, owner, name)
    own = attribute(owner, "__dict__")
    guard = Guard(description, fetch) if name in own else Guard(description, fetch, owner)
    guard.probes = _probes(owner, name)
    return guard


def _probes(owner: object, name: str) -> list[Probe]:
    if isinstance(owner, Tensor):  # its guarded attributes are plain data
        return [(getattr, owner, name, MISSING)]
    own = attribute(owner, "__dict__")
    probes: list[Probe] = [
        (object.__getattribute__, owner, "__dict__"),
        (type(own).get, own, name, MISSING),
    ]
    if name not in own and name != "__dict__":
        probes += [(type, owner), (getattr, type(owner), name, MISSING)]
    return probes
