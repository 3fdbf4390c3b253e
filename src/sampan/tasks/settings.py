"""Named, typed and checked settings, which may come from Python, a command line or a file."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import difflib
import json
import math
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import (
    Any,
    ClassVar,
    Literal,
    NamedTuple,
    Self,
    TypeAlias,
    TypeVar,
    get_args,
    get_type_hints,
)

from sampan.core.jit.compile import PRECISIONS
from sampan.data.config import parse_toml

T = TypeVar("T")
S = TypeVar("S", bound="TaskSettings")

MAX_LAYERS = 100  # that a setting may ask for

Names: TypeAlias = tuple[str, ...]  # as text, they are separated by commas
Numbers: TypeAlias = tuple[float, ...]  # and so are these
Table: TypeAlias = dict[str, Any]  # of JSON values; as text, it is TOML: {size = 3}

# What a setting is about. A continued run inherits those of the "network", which cannot change,
# and those of "use", which can also be given to `evaluate` and `predict`. So can those of
# "files", but they describe one set of files, and return to their defaults for the next.
About: TypeAlias = Literal["network", "training", "use", "files"]

_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    Names: "names",
    Numbers: "numbers",
    Table: 'a table of text, numbers and lists, as in {size = 3, name = "x"}',
}
_TRUTHS = {"true": True, "false": False}
# What TOML makes of a column's number or a time that is written without quotes
_BARE = (int, float, datetime.date, datetime.time, datetime.datetime)


class Allowed(NamedTuple):
    at_least: float = -math.inf
    below: float = math.inf
    choices: Collection[str] = ()


def setting(default: T, about: About = "training", **allowed: Any) -> T:
    """A field of `CheckedSettings` with limits on its value, named as in `Allowed`."""
    return dataclasses.field(
        default=default, metadata={"about": about, "allowed": Allowed(**allowed)}
    )


@dataclasses.dataclass(frozen=True)
class CheckedSettings:
    """A subclass's fields are its settings."""

    def __post_init__(self) -> None:
        """Check every value. Text is first converted to its setting's type."""
        hints = get_type_hints(type(self))
        for field in dataclasses.fields(self):
            name, value = field.name, getattr(self, field.name)
            hint = hints[name]
            kinds = get_args(hint) if isinstance(hint, UnionType) else [hint]
            if value is not None or NoneType not in kinds:
                kind = Table if Table in kinds and isinstance(value, Mapping) else kinds[0]
                value = _convert(name, value, kind)
                _check(name, value, field.metadata.get("allowed", Allowed()))
                object.__setattr__(self, name, value)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """The defaults, overridden by `values`."""
        cls.require_known(values)
        return cls(**values)

    @classmethod
    def require_known(cls, given: Collection[str], also: Collection[str] = ()) -> None:
        names = [*(field.name for field in dataclasses.fields(cls)), *also]
        for name in given:
            if name not in names:
                raise ValueError(f"there is no setting {name!r}; {_suggest(name, names)}")

    @classmethod
    def choices(cls, name: str) -> tuple[str, ...]:
        fields = [field for field in dataclasses.fields(cls) if field.name == name]
        return tuple(fields[0].metadata.get("allowed", Allowed()).choices) if fields else ()


@dataclasses.dataclass(frozen=True)
class TaskSettings(CheckedSettings):
    """The settings that every task has. A task's own subclass adds the rest."""

    # Settings that would have code run, and so are never taken from a file of a model or a run
    _naming_code: ClassVar[tuple[str, ...]] = ()

    epochs: int | None = setting(None, at_least=1)
    steps: int | None = setting(None, at_least=1)
    held_out: float = setting(0.1, at_least=1e-9, below=1)
    seed: int = setting(0, at_least=0)
    device: str = "auto"
    precision: str = setting("fp32", choices=(*PRECISIONS, "tf32"))
    encoding: str = setting("utf-8", "files")
    patience: int | None = setting(None, at_least=1)
    save_every: int = setting(500, at_least=1)
    keep: int = setting(2, at_least=1)
    plot: bool = False
    overwrite: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.epochs is not None and self.steps is not None:
            raise ValueError("give either epochs or steps, not both")

    def as_stored(self) -> dict[str, Any]:
        """Leave to overwrite is given to one command, and is no part of its run."""
        return {name: x for name, x in dataclasses.asdict(self).items() if name != "overwrite"}

    def filled(self, **defaults: Any) -> Self:
        """With `defaults` for those that are None."""
        missing = {name: x for name, x in defaults.items() if getattr(self, name) is None}
        return dataclasses.replace(self, **missing)

    def refuse(self, name: str, reason: str) -> None:
        """Raise if the setting `name`, which would have no effect, was given."""
        if getattr(self, name) != getattr(type(self), name):
            raise ValueError(f"the setting {name} {reason}")

    def for_use(self, overrides: Mapping[str, Any]) -> Self:
        """A trained model's settings, for reading other files."""
        defaults = {name: getattr(type(self), name) for name in self._about("files")}
        usable = self._about("use") | defaults
        for name in overrides.keys() - usable.keys():
            raise ValueError(
                f"a trained model has no setting {name!r} to change; {_suggest(name, list(usable))}"
            )
        return dataclasses.replace(self, **{**defaults, **overrides})

    def continued(self, overrides: Mapping[str, Any]) -> Self:
        """The settings of a run that starts from the model that has these."""
        fixed = self._about("network")
        settings = self.parse(fixed | self._about("use") | dict(overrides))
        for name, value in fixed.items():
            if getattr(settings, name) != value:
                raise ValueError(f"{name} cannot change from the earlier model's, {value}")
        return settings

    def _about(self, about: About) -> dict[str, Any]:
        fields = [x for x in dataclasses.fields(self) if x.metadata.get("about") == about]
        return {field.name: getattr(self, field.name) for field in fields}


def overridden(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Either of `epochs` and `steps` replaces both."""
    replaced = ("epochs", "steps") if overrides.keys() & {"epochs", "steps"} else ()
    return {**{name: x for name, x in settings.items() if name not in replaced}, **overrides}


def with_columns_of(trained: S, settings: S) -> S:
    """For a task that has `text` and `label`: whichever is not given is the one that was learnt."""
    columns = {x: getattr(settings, x) or getattr(trained, x) for x in ("text", "label")}
    return dataclasses.replace(settings, **columns)


def _suggest(name: str, names: list[str]) -> str:
    close = difflib.get_close_matches(name, names, n=1)
    return f"did you mean {close[0]!r}?" if close else f"there are: {', '.join(sorted(names))}"


def _convert(name: str, value: Any, kind: Any) -> Any:
    value = str(value) if isinstance(value, Path) else value
    if kind is str and isinstance(value, list) and len(value) == 1:  # from a flag that may repeat
        value = value[0]
    if kind in (str, Names, Numbers) and type(value) in _BARE:
        value = str(value)
    if type(value) is kind:
        return value
    if kind == Table:
        with contextlib.suppress(TypeError, ValueError):
            table = parse_toml(f"table = {value}")["table"] if isinstance(value, str) else value
            if isinstance(table, Mapping):
                return json.loads(json.dumps(dict(table), default=os.fspath, allow_nan=False))
        raise ValueError(f"{name} must be {_KINDS[kind]}, not {value!r}")
    if kind in (Names, Numbers):
        names = filter(None, map(str.strip, value.split(","))) if isinstance(value, str) else value
        with contextlib.suppress(TypeError):
            return tuple(_convert(name, each, get_args(kind)[0]) for each in names)
    with contextlib.suppress(KeyError, ValueError, OverflowError):
        if isinstance(value, str):
            return _TRUTHS[value.lower()] if kind is bool else kind(value)
        if kind is float and not isinstance(value, bool) and isinstance(value, int | float):
            return float(value)
    raise ValueError(f"{name} must be {_KINDS[kind]}, not {value!r}")


def _check(name: str, value: Any, allowed: Allowed) -> None:
    if allowed.choices and value not in allowed.choices:
        raise ValueError(f"{name} must be one of {', '.join(allowed.choices)}, not {value!r}")
    if not isinstance(value, str | tuple | dict) and not allowed.at_least <= value < allowed.below:
        upper = "finite" if allowed.below == math.inf else f"below {allowed.below}"
        bound = upper if value >= allowed.below else f"at least {allowed.at_least}"
        raise ValueError(f"{name} must be {bound}, not {value}")
