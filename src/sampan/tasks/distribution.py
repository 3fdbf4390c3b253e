"""The settings that say how a task's training is shared among ranks.

They belong to a job rather than to its model. So no file keeps them, and a resumed run may change
them. docs/distributed.md says what each one means.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import io
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

from sampan.distributed.rendezvous import world
from sampan.distributed.strategies import STRATEGIES
from sampan.distributed.strategies.allreduce import COMPRESSIONS, SCALINGS
from sampan.distributed.strategies.base import Strategy
from sampan.tasks.settings import CheckedSettings, Names, Numbers, setting

P = ParamSpec("P")
R = TypeVar("R")


@dataclasses.dataclass(frozen=True)
class Distribution(CheckedSettings):
    """A strategy's constructor gets the settings that were given, and has the defaults."""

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
        options = {k: x for k, x in vars(self).items() if x is not None and k != "strategy"}
        for name in options.keys() - _arguments(self.strategy):
            takers = " or ".join(x for x in STRATEGIES if name in _arguments(x))
            raise ValueError(f"{name} is a setting of strategy={takers}, not of {self.strategy}")
        return STRATEGIES[self.strategy](**options)


NAMES = frozenset(field.name for field in dataclasses.fields(Distribution))

_current: ContextVar[Strategy | None] = ContextVar("strategy", default=None)


def distributed(train: Callable[P, R]) -> Callable[P, R]:
    """Lets a task's `train` take these settings among its own. Only rank 0 prints in it."""

    @functools.wraps(train)
    def on_all_ranks(*arguments: P.args, **keywords: P.kwargs) -> R:
        given = {name: keywords.pop(name) for name in NAMES & keywords.keys()}
        # A mistake should not wait for the data. Without settings, the Trainer goes by the model.
        token = _current.set(Distribution.parse(given).new_strategy() if given else None)
        try:
            with _quiet_unless_first():
                return train(*arguments, **keywords)
        finally:
            _current.reset(token)

    return on_all_ranks


def current_strategy() -> Strategy | None:
    """That of the `train` under way."""
    return _current.get()


def in_turns(count: int, work: Callable[[range], list[Any]]) -> list[Any]:
    """`work(range(count))`, of which each rank does a part. It gives a JSON value for each."""
    group = world()
    own = work(range(group.rank, count, group.size))
    parts = group.gather_values(own) if group.size > 1 else [own]
    return [parts[number % group.size][number // group.size] for number in range(count)]


def _arguments(strategy: str) -> set[str]:
    return set(inspect.signature(STRATEGIES[strategy]).parameters)


@contextlib.contextmanager
def _quiet_unless_first() -> Iterator[None]:
    """All ranks read the same files, and would make the same remarks on them."""
    with contextlib.redirect_stderr(io.StringIO()) if world().rank else contextlib.nullcontext():
        yield
