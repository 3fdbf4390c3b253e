"""Named, typed and checked settings, which may come from Python, a command line or a file."""

from __future__ import annotations

import dataclasses
import datetime
import difflib
import functools
import inspect
import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    ClassVar,
    Literal,
    Self,
    TypeAlias,
    TypeVar,
    cast,
    get_args,
    get_type_hints,
)

from pydantic import AfterValidator, BeforeValidator, Field

from sampan.core.jit.compile import PRECISIONS
from sampan.data.config import parse_toml
from sampan.distributed.rendezvous import SHORTEST_TIMEOUT
from sampan.distributed.strategies import STRATEGIES
from sampan.distributed.strategies.allreduce import COMPRESSIONS, SCALINGS
from sampan.distributed.strategies.base import Strategy
from sampan.validation import validate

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

_JOB_FIELDS = ("task", "data", "files", "valid", "out", "resume")  # in a config, or for `train`

# What TOML makes of a column's number or a time that is written without quotes
_BARE = (int, float, datetime.date, datetime.time, datetime.datetime)


def setting(
    default: T,
    about: About = "training",
    *,
    at_least: float | None = None,
    below: float | None = None,
    choices: Collection[str] = (),
) -> T:
    """A field of a task's settings, with limits on its value.

    It is `about` the "training"; or the "network", and then cannot change in a continued run; or
    the model's "use" or the "files" to read, and then `evaluate` and `predict` take it too.
    """
    metadata = {"about": about, "bounds": {"ge": at_least, "lt": below}, "choices": tuple(choices)}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class CheckedSettings:
    """A subclass's fields are its settings."""

    def __post_init__(self) -> None:
        """Check every value. Text is first converted to its setting's type."""
        for name, (kinds, choices) in _types_of(cast(type, type(self))).items():
            if (value := getattr(self, name)) is not None or NoneType not in kinds:
                is_table = Table in kinds and isinstance(value, Mapping)
                value = validate(
                    kinds[Table] if is_table else next(iter(kinds.values())), value, name
                )
                if choices and value not in choices:
                    raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
                object.__setattr__(self, name, value)

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """The defaults, overridden by `values`."""
        cls.require_known(values)
        return cls(**values)

    @classmethod
    def among(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Those of `values` that are settings of this class."""
        return {name: values[name] for name in cls.names() if name in values}

    @classmethod
    def require_known(cls, given: Collection[str], also: Collection[str] = ()) -> None:
        names = [*cls.names(), *also]
        for name in given:
            if name not in names:
                raise ValueError(f"there is no setting {name!r}; {_suggest(name, names)}")

    @classmethod
    def choices(cls, name: str) -> tuple[str, ...]:
        return _types_of(cast(type, cls))[name][1] if name in cls.names() else ()


@dataclasses.dataclass(frozen=True)
class TaskSettings(CheckedSettings):
    """The settings that every task has. A task's own frozen dataclass adds the rest."""

    # Settings that would have code run, and so are never taken from a file of a model or a run
    naming_code: ClassVar[tuple[str, ...]] = ()

    model: str | None = setting(None, "network")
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

    def __init_subclass__(cls) -> None:
        """A job would take a value that was meant for the task, and say nothing."""
        for name in inspect.get_annotations(cls).keys() & {*OF_THE_JOB, *_JOB_FIELDS}:
            raise TypeError(f"{cls.__name__}: every job has its own {name!r}; choose another name")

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
        defaults = {name: getattr(type(self), name) for name in self.about("files")}
        usable = self.about("use") | defaults
        for name in overrides.keys() - usable.keys():
            raise ValueError(
                f"a trained model has no setting {name!r} to change; {_suggest(name, list(usable))}"
            )
        return dataclasses.replace(self, **{**defaults, **overrides})

    def continued(self, overrides: Mapping[str, Any]) -> Self:
        """The settings of a run that starts from the model that has these."""
        fixed = self.about("network")
        settings = self.parse(fixed | self.about("use") | dict(overrides))
        for name, value in fixed.items():
            if getattr(settings, name) != value:
                raise ValueError(f"{name} cannot change from the earlier model's, {value}")
        return settings

    def about(self, about: About) -> dict[str, Any]:
        fields = [x for x in dataclasses.fields(self) if x.metadata.get("about") == about]
        return {field.name: getattr(self, field.name) for field in fields}


@dataclasses.dataclass(frozen=True)
class Distribution(CheckedSettings):
    """How training is shared among ranks; docs/distributed.md says what each one means.

    These belong to a job and not to its model, so no file keeps them, and a resumed run may change
    them. A strategy's constructor gets those that were given, and has the defaults.
    """

    strategy: str = setting("allreduce", choices=[x for x in STRATEGIES if x != "single"])
    shares: Numbers | None = None

    # allreduce
    exchange_every: int | None = setting(None, at_least=1)
    compression: str | None = setting(None, choices=COMPRESSIONS)
    density: float | None = None
    scaling: str | None = setting(None, choices=SCALINGS)
    batch_ratio: float | None = None
    warm_up: int | None = setting(None, at_least=0)

    # parameter-server; hogwild takes exchange_every
    servers: int | None = setting(None, at_least=1)
    worker_groups: int | None = setting(None, at_least=1)
    staleness: int | None = setting(None, at_least=0)

    # partition
    group_size: int | None = setting(None, at_least=1)
    split_layers: Names | None = None

    def new_strategy(self) -> Strategy:
        takes = {name: inspect.signature(x).parameters for name, x in STRATEGIES.items()}
        options = {k: x for k, x in vars(self).items() if x is not None and k != "strategy"}
        for name in options.keys() - takes[self.strategy]:
            takers = " or ".join(x for x in STRATEGIES if name in takes[x])
            raise ValueError(f"{name} is a setting of strategy={takers}, not of {self.strategy}")
        return STRATEGIES[self.strategy](**options)


@dataclasses.dataclass(frozen=True)
class Launching(CheckedSettings):
    """How the `sampan` command starts and watches a job's processes. No task sees these."""

    workers: int | None = setting(None, at_least=1)
    max_restarts: int = setting(0, at_least=0)
    hang_timeout: float | None = setting(None, at_least=SHORTEST_TIMEOUT)


OF_THE_JOB = (*Distribution.names(), *Launching.names())  # settings that no task is given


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


@functools.cache
def _types_of(settings: type) -> dict[str, tuple[dict[Any, Any], tuple[str, ...]]]:
    """For each setting: what pydantic checks for each type that it may have, and its choices."""
    found, hints = {}, get_type_hints(settings)
    for field in dataclasses.fields(settings):
        hint, bounds = hints[field.name], field.metadata.get("bounds", {})
        kinds = get_args(hint) if isinstance(hint, UnionType) else [hint]
        checked = {kind: _checked(kind, **bounds) for kind in kinds}
        found[field.name] = checked, field.metadata.get("choices", ())
    return found


@functools.cache
def _checked(kind: Any, **bounds: Any) -> Any:
    """The type, in the spellings that a command line or a config file gives it."""
    if kind in (int, float):
        finite: dict[str, Any] = {"allow_inf_nan": False} if kind is float else {}
        return Annotated[kind, Field(**bounds, **finite), BeforeValidator(_no_truth)]
    if kind in (Names, Numbers):
        return Annotated[tuple[_checked(get_args(kind)[0]), ...], BeforeValidator(_listed)]  # type: ignore[misc]
    if kind == Table:
        return Annotated[Any, AfterValidator(_as_table)]
    return Annotated[str, BeforeValidator(_as_text)] if kind is str else kind


def _no_truth(value: Any) -> Any:
    """To pydantic, True is the number 1."""
    return str(value) if isinstance(value, bool) else value


def _as_text(value: Any) -> Any:
    if isinstance(value, list) and len(value) == 1:  # from a flag that may repeat
        value = value[0]
    return str(value) if isinstance(value, Path) or type(value) in _BARE else value


def _listed(value: Any) -> Any:
    if isinstance(value, str | Path) or type(value) in _BARE:
        return [name for name in map(str.strip, str(value).split(",")) if name]
    return value


def _as_table(value: Any) -> Any:
    try:
        table = parse_toml(f"table = {value}")["table"] if isinstance(value, str) else value
        return json.loads(json.dumps({**table}, default=os.fspath, allow_nan=False))
    except (TypeError, ValueError):
        raise ValueError(
            'must be a table of text, numbers and lists, as in {size = 3, name = "x"}'
        ) from None
