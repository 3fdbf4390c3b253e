"""Checking values against their types with pydantic, and saying what is wrong in one line.

Importing this loads pydantic, so the layers that `import sampan` loads do that on first use.
"""

from __future__ import annotations

import functools
import reprlib
from collections.abc import Iterable
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

# What a value must be, by the kind of pydantic's error or its first word
_REQUIREMENTS = {
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "string": "text",
    "list": "a list",
    "tuple": "a list",
    "dict": "a table",
    "model": "a table",
    "dataclass": "a table",
    "finite_number": "finite",
    "greater_than": "above {gt:g}",
    "greater_than_equal": "at least {ge:g}",
    "less_than": "below {lt:.12g}",
    "less_than_equal": "at most {le:.12g}",
    "literal_error": "one of {expected}",
    "string_too_short": "text that is not empty",
}
_LONGEST_PLACE = 80
_QUOTED = reprlib.Repr()
_QUOTED.maxstring = _QUOTED.maxother = 60


def validate(kind: Any, value: Any, name: str = "") -> Any:
    """`value` as a `kind`, which is any type that pydantic takes. `name` begins a fault's place."""
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as error:
        raise ValueError(_described(error.errors()[0], name)) from None


def place_of(location: Iterable[int | str]) -> str:
    """As "layers[2].name", without the blank tags that mark which of several forms a value has."""
    steps = (f"[{x}]" if isinstance(x, int) else f".{x}" for x in location if str(x).strip())
    place = "".join(steps).removeprefix(".")[:_LONGEST_PLACE]
    return place if place.isprintable() else ascii(place)


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _described(fault: ErrorDetails, name: str) -> str:
    """A validator of ours raises a ValueError that follows the place, as "must be even"."""
    kind, place = fault["type"], place_of([name, *fault["loc"]]) or "it"
    if kind == "missing":
        return f"{place} is missing"
    if kind in ("extra_forbidden", "unexpected_keyword_argument"):
        return f"{place} is unknown"
    given = _QUOTED.repr(fault["input"])
    if kind == "value_error":
        return f"{place} {fault['ctx']['error']}, not {given}"
    if wanted := _REQUIREMENTS.get(kind) or _REQUIREMENTS.get(kind.partition("_")[0]):
        return f"{place} must be {wanted.format_map(fault.get('ctx', {}))}, not {given}"
    return f"{place}: {fault['msg'][:1].lower()}{fault['msg'][1:]} (got {given})"
