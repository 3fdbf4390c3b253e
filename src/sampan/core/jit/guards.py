"""Guards: Python values that a trace relied on, checked again before each call."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from types import MethodType, SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from sampan.core.tensor import Tensor
from sampan.core.trees import exact_type, fields_of

MISSING: Any = object()  # the value of an attribute or variable that does not exist
_BY_VALUE = (bool, int, float, str, bytes, set, frozenset, MethodType)
MAX_DEPTH = 8  # of containers looked into, which also ends cycles

Probe: TypeAlias = tuple[Any, ...]  # a function that is quick to call, and then its arguments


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
    is_alike = isinstance(value, _BY_VALUE) and exact_type(value) is exact_type(remembered)
    return is_alike and bool(value == remembered)


def _keys(fields: dict[Any, Any]) -> list[Any]:
    """Tensors, by which an optimizer keeps its state, would be compared element by element."""
    return [(Tensor, id(key)) if isinstance(key, Tensor) else key for key in fields]


class GuardSet:
    """Checks all of a trace's guards at once.

    From call to call, nearly every guarded object is the very one that was there before. A few
    tight loops can tell that, and only otherwise are the guards asked one by one.
    """

    def __init__(self, guards: Sequence[Guard]) -> None:
        self._guards = guards
        self._snapshots = {guard: _Snapshot.of(guard) for guard in guards}
        self._gather()

    def first_change(self) -> Guard | None:
        is_same = self._steady.is_same()
        for guard in self._volatile if is_same else self._guards:
            if not guard.holds():
                return guard
        if not is_same:  # some object was replaced by its equal, and probably will be again
            self._gather()
        return None

    def _gather(self) -> None:
        steady = {guard: x for guard, x in self._snapshots.items() if x and x.is_same()}
        self._volatile = [guard for guard in self._guards if guard not in steady]
        self._steady = _Snapshot(
            [probe for snapshot in steady.values() for probe in snapshot.probes],
            [view for snapshot in steady.values() for view in snapshot.views],
        )


class _Snapshot:
    """The objects that some probes find and that some containers hold, by identity."""

    def __init__(self, probes: Iterable[Probe], views: list[Collection[Any]]) -> None:
        # Guards on one object, or on objects of one class, have probes in common.
        self.probes = list({tuple(map(id, probe)): probe for probe in probes}.values())
        self.views = views
        self._found = [(x[0], x[1:], operator.call(*x)) for x in self.probes]
        self._lengths = list(map(len, views))
        self._contents = list(itertools.chain(*views))

    @staticmethod
    def of(guard: Guard) -> _Snapshot | None:
        """None if the guard does not hold now, or if its value can change in some other way."""
        views: list[Collection[Any]] = []
        is_plain = guard.holds() and _add_views(guard.fetch(), views, MAX_DEPTH)
        return _Snapshot(guard.probes, views) if is_plain else None

    def is_same(self) -> bool:
        for function, arguments, found in self._found:
            if function(*arguments) is not found:
                return False
        return not self.views or (
            list(map(len, self.views)) == self._lengths
            and all(map(operator.is_, itertools.chain(*self.views), self._contents))
        )


def _add_views(value: Any, views: list[Collection[Any]], depth: int) -> bool:
    fields = fields_of(value) if depth else None
    if fields is None:
        return not isinstance(value, np.ndarray | set)
    if isinstance(value, dict | SimpleNamespace):
        views += [fields.keys(), fields.values()]
    elif isinstance(value, list):
        views.append(value)
    elif not isinstance(value, tuple):
        return False
    return all(_add_views(field, views, depth - 1) for field in fields.values())
