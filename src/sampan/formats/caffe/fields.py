"""A message's fields as plain, checked values."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from sampan.formats.messages import Message, unknown_numbers
from sampan.untrusted import escaped, quoted


class Fields:
    """`fields.name` is a value or its default, and `"name" in fields` says whether it was given.

    An enum's value is its name, and a float is the short decimal that was written.
    """

    def __init__(self, message: Message) -> None:
        self.message = message
        for number in unknown_numbers(message):
            raise ValueError(f"field number {number} of {message.DESCRIPTOR.name} is not supported")

    def __contains__(self, name: str) -> bool:
        return name in self.given()

    def __getattr__(self, name: str) -> Any:
        value, field = getattr(self.message, name), self.message.DESCRIPTOR.fields_by_name[name]
        is_repeated = hasattr(value, "extend")
        return [_plain(field, x) for x in value] if is_repeated else _plain(field, value)

    def given(self) -> list[str]:
        return [field.name for field, _ in self.message.ListFields()]

    def get(self, name: str, otherwise: Any = None) -> Any:
        """A field if it was given. Its own default plays no part."""
        return getattr(self, name) if name in self else otherwise

    def either(self, name: str, older: str) -> Any:
        """A field that has two names."""
        if name in self and older in self:
            raise ValueError(f"give {name} or {older}, not both")
        return getattr(self, older if older in self else name)

    def require_only(self, groups: Iterable[str]) -> None:
        """Refuse a layer's settings that belong to another type of layer."""
        for name in self.given():
            if name.endswith("_param") and name not in groups:
                raise ValueError(f"{name} does not apply to this type")


def label(layer: Fields) -> str:
    return f"layer {quoted(layer.name)} ({escaped(layer.type[:80])})"


def _plain(field: Any, value: Any) -> Any:
    if field.message_type:
        return Fields(value)
    if field.enum_type:
        return field.enum_type.values_by_number[value].name
    if isinstance(value, bytes):
        raise ValueError(f"the {field.name} {quoted(value)} is not UTF-8")
    if isinstance(value, float):
        if not math.isfinite(value):
            raise ValueError(f"{field.name} must be finite, not {value}")
        return float(str(np.float32(value)))
    return value
