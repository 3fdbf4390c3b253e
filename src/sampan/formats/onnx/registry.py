"""Operators as plain functions, whose annotations say what they take.

    @operator("Squeeze")
    def squeeze(data: Tensor, axes: list[int] | None = None) -> Tensor: ...

Inputs are positional, and one that is left out gets its default. Attributes go by name, so a
parameter before the `*` also serves the opsets in which that input was an attribute.

| Annotation                  | Receives                                                        |
| --------------------------- | --------------------------------------------------------------- |
| `Tensor`                    | An input                                                        |
| `Tensor | float`            | The same, but a number if it is a constant without axes         |
| `Tensor | Known`            | An input as it is held                                          |
| `Known`                     | An input's elements, with its shape and type                    |
| `int`, `float`, `bool`      | An attribute, or the one element of an input                    |
| `list[int]`, `list[float]`  | An attribute, or an input's elements. Sizes may be symbolic     |
| `str`, `list[str]`, `Literal[...]`, `np.ndarray`, `Body` | An attribute                       |
| A dataclass                 | The attributes that its fields name, which operators share      |

An input that is read as numbers is computed while tracing. If it depends on the data, the network
runs only eagerly. Keyword parameters named `opset`, `training` and `output_count` are given the
graph's opset, the network's mode, and the number of the operation's outputs. The result is a tensor
or a sequence of them.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from sampan.core.tensor import Tensor
from sampan.formats.onnx.folding import Known, Value, as_known, as_tensor
from sampan.formats.onnx.graph import Operation, OperatorGraph
from sampan.formats.onnx.limits import UnsupportedError
from sampan.untrusted import quoted

Function = TypeVar("Function", bound=Callable[..., Any])

_SUPPLIED = ("opset", "training", "output_count")
_operators: dict[str, dict[int, Operator]] = {}  # by name, and by the first opset that each serves


class Body(NamedTuple):
    """A nested graph, ready to run among the values around it."""

    graph: OperatorGraph
    run: Callable[[Sequence[Value]], list[Value]]


class Slot(NamedTuple):
    """A parameter of an operator's function."""

    name: str
    kinds: tuple[Any, ...]  # the members of its annotation
    default: Any

    @property
    def is_required(self) -> bool:
        return self.default is inspect.Parameter.empty

    @property
    def needs_elements(self) -> bool:
        return Tensor not in self.kinds

    def take(self, value: Value | None) -> Any:
        """An input, in the form that the annotation asks for."""
        if value is None:
            return self.default
        if Known in self.kinds:
            return as_known(value) if self.needs_elements else value
        if not self.needs_elements:
            is_number = isinstance(value, Known) and not value.shape and not value.is_symbolic
            return (
                as_known(value).elements[0]
                if is_number and float in self.kinds
                else as_tensor(value)
            )
        known, kind = as_known(value), self.kinds[0]
        if kind in (int, list[int]) and known.dtype.is_floating_point:
            raise ValueError(f"{self.name} must hold integers, not {known.dtype.name}")
        is_real = kind in (float, list[float])
        elements = [float(x) for x in known.elements] if is_real else list(known.elements)
        if typing.get_origin(kind) is list:
            return elements
        if len(elements) != 1:
            raise ValueError(f"{self.name} must have one element, not {len(elements)}")
        return bool(elements[0]) if kind is bool else elements[0]


class Operator:
    def __init__(
        self, function: Callable[..., Any], buffers: Iterable[str], is_eager: bool
    ) -> None:
        self.is_eager = is_eager
        self.function = function
        self.buffers = frozenset(buffers)
        self.inputs: list[Slot] = []
        self.is_variadic = False  # the last of `inputs` repeats
        self.named: dict[str, Slot] = {}
        self._groups: dict[str, Any] = {}  # the dataclass of each parameter that gathers attributes
        for slot, form in _parameters(function):
            if dataclasses.is_dataclass(group := slot.kinds[0]) and isinstance(group, type):
                self._groups[slot.name] = group
                self.named |= {field.name: field for field, _ in _parameters(group)}
            elif form is inspect.Parameter.VAR_POSITIONAL:
                self.is_variadic = True
            else:
                self.named[slot.name] = slot
            if form is not inspect.Parameter.KEYWORD_ONLY:
                self.inputs.append(slot)

    def slots(self, count: int) -> list[Slot]:
        """The parameters of the first `count` inputs."""
        if count > len(self.inputs) and not self.is_variadic:
            raise ValueError(f"it takes {len(self.inputs)} inputs at most, not {count}")
        return [self.inputs[min(position, len(self.inputs) - 1)] for position in range(count)]

    def check(self, operation: Operation) -> None:
        pairs = list(zip(self.slots(len(operation.inputs)), operation.inputs, strict=True))
        given = {slot.name for slot, name in pairs if name}
        for name, value in operation.attributes.items():
            if name not in self.named or name in _SUPPLIED:
                raise UnsupportedError(f"the attribute {quoted(name)} is not supported")
            if name in given:
                raise ValueError(f"{name} is both an input and an attribute")
            _check_attribute(self.named[name], value)
        for slot in [*self.named.values(), *(slot for slot, _ in pairs)]:
            if slot.is_required and slot.name not in (*given, *operation.attributes, *_SUPPLIED):
                raise ValueError(f"it lacks its {slot.name}")
        if any(not name and slot.is_required and slot.name in given for slot, name in pairs):
            raise ValueError("one of its inputs has no name")

    def __call__(
        self, inputs: Sequence[Value | None], attributes: Mapping[str, Any], **supplied: Any
    ) -> list[Value]:
        named = {**attributes, **{key: x for key, x in supplied.items() if key in self.named}}
        positional = [
            named.pop(slot.name) if slot.name in named else slot.take(value)
            for slot, value in zip(self.slots(len(inputs)), inputs, strict=True)
        ]
        for name, group in self._groups.items():
            given = named.keys() & group.__dataclass_fields__
            named[name] = group(**{key: named.pop(key) for key in given})
        results = self.function(*positional, **named)
        return [results] if isinstance(results, Tensor | Known) else list(results)


def operator(
    *names: str, since: int = 1, buffers: Iterable[str] = (), is_eager: bool = False
) -> Callable[[Function], Function]:
    """Declare what operators mean from the opset `since`, until a later declaration takes over.

    `buffers` names the inputs whose stored tensors are not to be learnt. An operator that
    `is_eager` reads its tensors, and so cannot be traced.
    """

    def declare(function: Function) -> Function:
        declared = Operator(function, buffers, is_eager)
        for name in names:
            assert since not in _operators.setdefault(name, {}), f"{name} is declared twice"
            _operators[name][since] = declared
        return function

    return declare


def find(name: str, opset: int) -> Operator:
    if name not in _operators:
        raise UnsupportedError(f"the operator {quoted(name)} is not supported")
    reached = [since for since in _operators[name] if since <= opset]
    if not reached:
        first = min(_operators[name])
        raise UnsupportedError(f"{name} is supported from opset {first}, not in opset {opset}")
    return _operators[name][max(reached)]


def operator_names() -> list[str]:
    return sorted(_operators)


def _parameters(function: Callable[..., Any]) -> Iterator[tuple[Slot, Any]]:
    """Each with its `inspect.Parameter.kind`."""
    hints = typing.get_type_hints(function)
    for name, parameter in inspect.signature(function).parameters.items():
        is_union = typing.get_origin(hints[name]) in (typing.Union, types.UnionType)
        kinds = typing.get_args(hints[name]) if is_union else (hints[name],)
        yield Slot(name, kinds, parameter.default), parameter.kind


def _check_attribute(slot: Slot, value: Any) -> None:
    if any(map(functools.partial(_fits, value), slot.kinds)):
        return
    if typing.get_origin(slot.kinds[0]) is Literal:
        raise UnsupportedError(f"{slot.name} = {quoted(value)} is not supported")
    raise ValueError(f"the attribute {slot.name} has the wrong type: {quoted(value)}")


def _fits(value: Any, kind: Any) -> bool:
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin is Literal:
        return isinstance(value, int | str) and value in arguments
    if origin is list:
        return isinstance(value, list | tuple) and all(_fits(x, arguments[0]) for x in value)
    accepted = {float: int | float, bool: int, Body: OperatorGraph, Known: ()}.get(origin, origin)
    return origin in (int, float, bool, str, np.ndarray, Body) and isinstance(value, accepted)
