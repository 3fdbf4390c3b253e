"""Guards: Python values that a trace relied on, checked again before each call."""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from sampan.core.trees import fields_of

MISSING: Any = object()  # the value of an attribute or variable that does not exist
_BY_VALUE = (bool, int, float, str, bytes, set, frozenset)
_MAX_DEPTH = 8  # of containers looked into, which also ends cycles


class _Contents(NamedTuple):
    kind: type
    fields: dict[Any, Any]


def _remember(value: Any, depth: int = 0) -> Any:
    """What to compare with later: the contents of a container, and otherwise the object."""
    fields = fields_of(value) if depth < _MAX_DEPTH else None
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
        return list(fields) == list(remembered.fields) and all(
            map(_matches, fields.values(), remembered.fields.values())
        )
    return type(value) is type(remembered) and isinstance(value, _BY_VALUE) and value == remembered


class Guard:
    def __init__(self, description: str, fetch: Callable[[], Any]) -> None:
        self.description = description
        self.fetch = fetch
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
    labels = {"_is_variable": "requires_grad", "_storage": "dtype", "__dict__": "attributes"}
    description = f"{type(owner).__name__}.{labels.get(name, name)}"
    return Guard(description, functools.partial(attribute, owner, name))


def variable_guards(function: Callable[..., Any]) -> list[Guard]:
    """Guards on the enclosing and global variables that `function` itself names."""
    function = inspect.unwrap(getattr(function, "__func__", function))
    if not isinstance(function, FunctionType):
        return []
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    guards = [
        Guard(f"the variable {name}", functools.partial(_contents, cell)) for name, cell in cells
    ]
    for name in sorted(_global_names(function.__code__) & function.__globals__.keys()):
        fetch = functools.partial(function.__globals__.get, name, MISSING)
        guards.append(Guard(f"the variable {name}", fetch))
    return guards


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has not been assigned yet
        return MISSING


def _global_names(code: CodeType) -> set[str]:
    names = {step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")}
    return names.union(*(_global_names(x) for x in code.co_consts if isinstance(x, CodeType)))
