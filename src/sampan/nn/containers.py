"""Modules that hold other modules, or parameters, by position or by name."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from typing import Any, Generic, Self, TypeVar, overload

from sampan.core.tensor import Tensor
from sampan.nn.module import Module
from sampan.nn.parameter import Parameter

Item = TypeVar("Item", bound=Module | Tensor)


class _List(Module, Generic[Item]):
    """Members in order, named "0", "1" and so on."""

    def append(self, item: Item) -> Self:
        # A slice of a Sequential keeps its numbers, so the next one may be taken.
        name = next(name for name in map(str, count(len(self))) if name not in self._member_names)
        setattr(self, name, self._accepted(item))
        return self

    def extend(self, items: Iterable[Item]) -> Self:
        for item in list(items):
            self.append(item)
        return self

    def insert(self, index: int, item: Item) -> Self:
        """Put `item` before position `index`, and number the members afresh."""
        items = list(self)
        items.insert(index, self._accepted(item))
        return self._renumber(items)

    def __iter__(self) -> Iterator[Item]:
        return (getattr(self, name) for name in self._names())

    def __len__(self) -> int:
        return len(self._names())

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self._part(self._names()[index])
        return getattr(self, self._name_at(index))

    def __setitem__(self, index: int, item: Item) -> None:
        setattr(self, self._name_at(index), self._accepted(item))

    def __delitem__(self, index: int | slice) -> None:
        items = list(self)
        del items[index]
        self._renumber(items)

    def _accepted(self, item: Item) -> Item:
        """`item` as it is to be held, or a TypeError."""
        raise NotImplementedError

    def _names(self) -> list[str]:
        raise NotImplementedError

    def _part(self, names: list[str]) -> Module:
        """A new container that shares the named members."""
        raise NotImplementedError

    def _name_at(self, index: int) -> str:
        names = self._names()
        if not -len(names) <= index < len(names):
            raise IndexError(
                f"{type(self).__name__}: index {index} is out of range for length {len(names)}"
            )
        return names[index]

    def _renumber(self, items: list[Item]) -> Self:
        for name in self._names():
            delattr(self, name)
        return self.extend(items)


class ModuleList(_List[Module]):
    """A list of modules."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self.extend(modules or ())

    def _accepted(self, item: Module) -> Module:
        return _checked_module(self, item)

    def _names(self) -> list[str]:
        return [name for name, _ in self.named_children()]

    def _part(self, names: list[str]) -> Module:
        return ModuleList(getattr(self, name) for name in names)


class Sequential(ModuleList):
    """Passes its input through each module in turn. One dict, in their place, names them."""

    def __init__(self, *modules: Module | Mapping[str, Module]) -> None:
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                _add_named(self, name, module)
        else:
            self.extend(_checked_module(self, module) for module in modules)

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input

    def _part(self, names: list[str]) -> Module:
        return Sequential({name: getattr(self, name) for name in names})


class ParameterList(_List[Tensor]):
    """A list of parameters. A plain tensor that is put in becomes one."""

    def __init__(self, values: Iterable[Tensor] | None = None) -> None:
        self.extend(() if values is None else values)

    def extra_repr(self) -> str:
        return ", ".join(str(parameter.shape) for parameter in self)

    def _accepted(self, item: Tensor) -> Tensor:
        return item if isinstance(item, Parameter) else Parameter(item)

    def _names(self) -> list[str]:
        return [name for name, value in self._members() if isinstance(value, Parameter)]

    def _part(self, names: list[str]) -> Module:
        return ParameterList(getattr(self, name) for name in names)


class ModuleDict(Module):
    """Modules by name, in the order in which they were added."""

    def __init__(
        self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None
    ) -> None:
        self.update(modules or {})

    def update(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]]) -> None:
        for name, module in dict(modules).items():
            self[name] = module

    def pop(self, key: str) -> Module:
        module = self[key]
        delattr(self, key)
        return module

    def keys(self) -> list[str]:
        return [name for name, _ in self.named_children()]

    def values(self) -> list[Module]:
        return list(self.children())

    def items(self) -> list[tuple[str, Module]]:
        return list(self.named_children())

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self.keys())

    def __getitem__(self, key: str) -> Module:
        modules = dict(self.named_children())
        if key not in modules:
            raise KeyError(f"ModuleDict has no {key!r}; its keys are {list(modules)}")
        return modules[key]

    def __setitem__(self, key: str, module: Module) -> None:
        _add_named(self, key, module)

    def __delitem__(self, key: str) -> None:
        self.pop(key)


def _checked_module(container: Module, module: object) -> Module:
    if not isinstance(module, Module):
        raise TypeError(f"{type(container).__name__} holds modules, not {type(module).__name__}")
    return module


def _add_named(container: Module, name: str, module: Module) -> None:
    owner = type(container).__name__
    if not isinstance(name, str):
        raise TypeError(f"{owner}: a name must be a string, not {type(name).__name__}")
    if not name or "." in name:
        raise KeyError(f"{owner}: the name {name!r} must not be empty or contain a dot")
    if hasattr(container, name) and name not in container._member_names:
        raise KeyError(f"{owner} already has an attribute {name!r}; choose another name")
    setattr(container, name, _checked_module(container, module))
