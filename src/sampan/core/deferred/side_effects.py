"""Seeing whether a call has changed the Python objects that its function can reach."""

from __future__ import annotations

import gc
import io
import json
import operator
import random
import sys
import weakref
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from sampan.core.tensor.base import TensorBase

MAX_WATCHED = 256  # objects, the nearest first; and items of each
_UNWATCHED: tuple[Any, ...] = (TensorBase, io.IOBase, *weakref.ProxyTypes)
_PLAIN = {int, float, bool, str, bytes, type(None)}


class Watch:
    """What a function's variables and their objects refer to, and the state of generators."""

    def __init__(self, function: object) -> None:
        self._objects = [function, random, sys.modules.get("numpy.random")]
        self._parts: list[list[Any]] = []
        seen = set(map(id, self._objects))
        for each in self._objects:
            self._parts.append(parts := _parts_of(each))
            for part in parts[:MAX_WATCHED]:
                is_new = id(part) not in seen and type(part) not in _PLAIN
                if is_new and len(seen) < MAX_WATCHED and not issubclass(type(part), _UNWATCHED):
                    seen.add(id(part))
                    self._objects.append(part)
        self._states = list(map(_state_of, self._objects))

    def sees_change(self) -> bool:
        for before, after in zip(self._parts, map(_parts_of, self._objects), strict=True):
            if len(before) != len(after) or not all(map(operator.is_, before, after)):
                return True
        return self._states != list(map(_state_of, self._objects))


def _parts_of(value: Any) -> list[Any]:
    if _is_library_code(value):
        return []
    if isinstance(value, ModuleType):
        return [x for name, x in vars(value).items() if not name.startswith("__")]
    if type(value) is FunctionType:
        named = map(value.__globals__.get, _names_in(value.__code__))
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value), *named]
    if isinstance(value, type):
        return [*vars(value).values(), *value.__bases__]
    if isinstance(value, list | dict | set | tuple) and len(value) > MAX_WATCHED:
        return []
    return gc.get_referents(value)


def _is_library_code(value: Any) -> bool:
    if not isinstance(value, FunctionType | type | ModuleType):
        return False
    name = value.__name__ if isinstance(value, ModuleType) else value.__module__
    package = str(name).partition(".")[0]
    return package in ("sampan", "numpy") or package in sys.stdlib_module_names


def _names_in(code: CodeType) -> list[str]:
    inner = (x for x in code.co_consts if type(x) is CodeType)
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


def _state_of(value: Any) -> object:
    """What it holds other than references."""
    numpy = sys.modules.get("numpy.random")
    if value is random or type(value) is random.Random:
        return value.getstate()
    if numpy and isinstance(value, numpy.Generator):
        return _as_text(value.bit_generator.state)
    if numpy and (value is numpy or isinstance(value, numpy.RandomState)):
        return _as_text(value.get_state(legacy=False))
    if type(value) is np.ndarray:
        return value.size <= MAX_WATCHED and value.tobytes()
    if isinstance(value, list | dict | set):
        return len(value)
    return object() if isinstance(value, Iterator) else None  # an iterator does not show its place


def _as_text(state: object) -> str:
    return json.dumps(state, default=lambda array: array.tobytes().hex())
