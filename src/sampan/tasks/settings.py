"""Named, typed and checked settings, which may come from Python, a command line or a file."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Self, TypeVar, get_args, get_type_hints

from sampan.core.compile import PRECISIONS

T = TypeVar("T")

_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_TRUTHS = {"true": True, "false": False}


class Allowed(NamedTuple):
    at_least: float = -math.inf
    below: float = math.inf
    choices: Collection[str] = ()


def setting(default: T, **allowed: Any) -> T:
    """A field of `TaskSettings` with limits on its value, named as in `Allowed`."""
    return dataclasses.field(default=default, metadata={"allowed": Allowed(**allowed)})


@dataclasses.dataclass(frozen=True)
class TaskSettings:
    """The settings that every task has. A task's own subclass adds the rest."""

    epochs: int | None = setting(None, at_least=1)
    steps: int | None = setting(None, at_least=1)
    seed: int = setting(0, at_least=0)
    device: str = "auto"
    precision: str = setting("fp32", choices=tuple(PRECISIONS))
    encoding: str = "utf-8"
    patience: int | None = setting(None, at_least=1)
    save_every: int = setting(500, at_least=1)
    keep: int = setting(2, at_least=1)
    plot: bool = False

    def __post_init__(self) -> None:
        """Check every value. Text is first converted to its setting's type."""
        hints = get_type_hints(type(self))
        for field in dataclasses.fields(self):
            name, value = field.name, getattr(self, field.name)
            kind, *or_none = get_args(hints[name]) or [hints[name]]
            if value is not None or not or_none:
                value = _convert(name, value, kind)
                _check(name, value, field.metadata.get("allowed", Allowed()))
                object.__setattr__(self, name, value)
        if self.epochs is not None and self.steps is not None:
            raise ValueError("give either epochs or steps, not both")

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """The defaults, overridden by `values`."""
        names = [field.name for field in dataclasses.fields(cls)]
        for name in values:
            if name not in names:
                raise ValueError(f"there is no setting {name!r}; {_suggest(name, names)}")
        return cls(**values)


def _suggest(name: str, names: list[str]) -> str:
    close = difflib.get_close_matches(name, names, n=1)
    return f"did you mean {close[0]!r}?" if close else f"there are: {', '.join(sorted(names))}"


def _convert(name: str, value: Any, kind: type) -> Any:
    if type(value) is kind:
        return value
    with contextlib.suppress(KeyError, ValueError, OverflowError):
        if isinstance(value, str):
            return _TRUTHS[value.lower()] if kind is bool else kind(value)
        if kind is float and not isinstance(value, bool) and isinstance(value, int | float):
            return float(value)
    raise ValueError(f"{name} must be {_KINDS[kind]}, not {value!r}")


def _check(name: str, value: Any, allowed: Allowed) -> None:
    if allowed.choices and value not in allowed.choices:
        raise ValueError(f"{name} must be one of {', '.join(allowed.choices)}, not {value!r}")
    if not isinstance(value, str) and not allowed.at_least <= value < allowed.below:
        upper = "finite" if allowed.below == math.inf else f"below {allowed.below}"
        bound = upper if value >= allowed.below else f"at least {allowed.at_least}"
        raise ValueError(f"{name} must be {bound}, not {value}")
