"""A call's arguments as a key, which holds all that may decide its course, and back."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from sampan.core import draws
from sampan.core.device import Device
from sampan.core.tensor.base import Form, TensorBase
from sampan.ir.dtypes import DType


class Fixed:
    """An object that never changes, and so may be an argument of a recorded call."""


class Token(enum.Enum):
    """What stands in a call's key for an argument that is not its own key."""

    TRUE, FALSE, FLOAT, GENERATOR, END = range(5)
    TUPLE, LIST, DICT, SLICE, RANGE, DEVICE = range(5, 11)
    __hash__ = object.__hash__


class _Float(NamedTuple):
    """Zero or NaN, for which equality cannot tell whether they have changed."""

    text: str


_TRUE, _FALSE, FLOAT, END = Token.TRUE, Token.FALSE, Token.FLOAT, Token.END
_OWN_KEYS = {int, str, type(None), type(...), DType, type}
_SEQUENCES: dict[type, Token] = {tuple: Token.TUPLE, list: Token.LIST}
_MAKERS: dict[Token, Callable[[list[Any]], Any]] = {
    Token.TUPLE: tuple,
    Token.LIST: list,
    Token.DICT: lambda items: dict(zip(items[::2], items[1::2], strict=True)),
    Token.SLICE: lambda items: slice(*items),
    Token.RANGE: lambda items: range(*items),
    Token.DEVICE: lambda items: Device._at(*items),
}


def describe(
    values: Iterable[Any], key: list[Any], tensors: list[Any], floats: list[float]
) -> bool:
    """Add what decides the course of a call to `key`. False if that is not possible."""
    for value in values:
        if isinstance(value, TensorBase):
            tensors.append(value)
            form = value._form or value._find_form()
            root = value if value._base is None else value._root()
            key.append(form.tracked if root._is_variable or root._history is not None else form)
        elif (kind := type(value)) in _OWN_KEYS:
            key.append(value)
        elif kind is float:
            if value > 0 or value < 0:
                floats.append(value)
                key.append(FLOAT)
            else:
                key.append(_Float(repr(value)))
        elif kind is bool:
            key.append(_TRUE if value else _FALSE)
        elif isinstance(value, np.number | np.bool_) and value.dtype.kind in "biuf":
            describe([value.item()], key, tensors, floats)
        elif isinstance(value, Fixed):
            key.append(value)
        elif kind is Device:
            key += Token.DEVICE, value._place, END
        elif kind is draws.Generator:
            tensors.append(value)
            key.append(Token.GENERATOR)
        else:
            if kind in _SEQUENCES:
                key.append(_SEQUENCES[kind])
            elif kind is dict:
                key.append(Token.DICT)
                value = [x for pair in value.items() for x in pair]
            elif kind is slice or kind is range:
                key.append(Token.SLICE if kind is slice else Token.RANGE)
                value = value.start, value.stop, value.step
            else:
                return False
            if not describe(value, key, tensors, floats):
                return False
            key.append(END)
    return True


def rebuild(tokens: Iterator[Any], convert: Callable[[Any], Any]) -> list[Any]:
    """The values that `describe` was given. `convert` supplies tensors and numbers."""
    values: list[Any] = []
    for token in tokens:
        if token is END:
            break
        if token in _MAKERS:
            values.append(_MAKERS[token](rebuild(tokens, convert)))
        elif token is _TRUE or token is _FALSE:
            values.append(token is _TRUE)
        elif type(token) is _Float:
            values.append(float(token.text))
        else:
            values.append(convert(token) if type(token) in (Form, int, Token) else token)
    return values
