"""Reading a provider's samples, in any of their forms, as a value for each column."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from typing import Any

from sampan.data.input_types import InputType
from sampan.data.padding import Lengths


class SampleForm:
    """The input that is `ignored` may be in a sample or not, and has no columns."""

    def __init__(self, input_types: Mapping[str, InputType], ignored: str | None) -> None:
        self._names = list(input_types)
        self._types = {name: kind for name, kind in input_types.items() if name != ignored}

    def fields(self) -> dict[str, str | Lengths]:
        return {k: x for name, kind in self._types.items() for k, x in kind.fields(name).items()}

    def specimens(self) -> dict[str, Any]:
        """A value for each column, in the order of a sample's."""
        return {
            column: value
            for name, kind in self._types.items()
            for column, value in zip(kind.columns(name), kind.specimen(), strict=True)
        }

    def convert(self, raw: Any, check: bool) -> list[Any]:
        named, values = self._by_name(raw), []
        for name, kind in self._types.items():
            if name not in named:
                raise ValueError(f"it lacks {name!r}, and has {', '.join(map(repr, named))}")
            try:
                values += kind.convert(named[name], check)
            except ValueError as error:
                raise ValueError(f"input {name!r} is {kind}, and {error}") from None
        return values

    def _by_name(self, raw: Any) -> Mapping[str, Any]:
        if isinstance(raw, Mapping) and isinstance(next(iter(raw), None), str):
            return raw
        if len(self._names) == 1:
            return dict.fromkeys(self._names, raw)
        if isinstance(raw, tuple | list):
            for names in (self._names, self._types):
                if len(raw) == len(names):
                    return dict(zip(names, raw, strict=True))
        raise ValueError(
            f"expected a value for each of {', '.join(self._names)}, in a tuple or a dict, "
            f"not {reprlib.repr(raw)}"
        )
