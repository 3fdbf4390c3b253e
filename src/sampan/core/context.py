"""Where the current thread is: in plain code, in a trace, or in a scan's cell."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from sampan.ir.node import Node, mode
from sampan.ir.sizes import Dim, Shape


class TraceError(RuntimeError):
    """A compiled function did something that cannot be recorded."""


class Scope:
    """A trace, or one call of a cell. Traced values must not outlive theirs."""

    def __init__(self, is_cell: bool, first_draw: Node | None = None) -> None:
        self.is_cell = is_cell
        self.is_open = True
        self.watched: set[int] = set()  # the ids of the `Watched` objects made in it
        # In a traced cell: the number of this step's first random draw, and how many it has made.
        self.first_draw = first_draw
        self.draws: Dim = 0
        self.seed: Node | None = None  # in a recorded call, which draws as a traced cell does
        # In a cell on the tape: the seed and first number of each call's draws, and who is told
        # of each call, with its tensors, its floats and its results
        self.drawn: list[Node] = []
        self.observe: Callable[[Any, list[Any], list[float], list[Any]], None] | None = None


class TraceHooks:
    """What tensors and modules tell the current trace. A static function's records it all.

    As it stands, this serves library code that is given all the tensors that it uses.
    """

    def __init__(self) -> None:
        self.taken_as_contiguous: set[Any] = set()  # storages, by a `reshape` or the like

    def shadow_of(self, storage: Any) -> Any:
        """The traced storage that stands in for a real one."""
        raise TraceError("a recorded call reads a tensor that it was not given")

    def adopt(self, created: object) -> None:
        pass

    def before_read(self, owner: object, name: str, carried: bool = False) -> None:
        pass

    def before_write(self, owner: object, name: str, value: Any) -> None:
        pass

    def before_new_history(self, tensor: Any) -> None:
        pass

    def before_rebinding(self, tensor: Any) -> None:
        raise TraceError("a recorded call assigns to a tensor's data")


class Context(threading.local):
    trace: TraceHooks | None = None
    before_setting: Callable[[object, str, object], None] | None = None  # a `Watched` attribute
    scope: Scope | None = None
    before_creating: Callable[[Shape], None] | None = None  # a tensor of a given shape

    @contextmanager
    def inside(self, scope: Scope | None, trace: TraceHooks | None) -> Iterator[None]:
        previous = self.scope, self.trace
        self.scope, self.trace = scope, trace
        try:
            with mode.using(symbolic=trace is not None):
                yield
        finally:
            self.scope, self.trace = previous
            if scope:
                scope.is_open = False


context = Context()

# Held for what threads may do at once: recording and running tapes, drawing, and adding to a `grad`
shared_state = threading.RLock()
if hasattr(os, "register_at_fork"):  # or a child could find it held by a thread that it lacks
    os.register_at_fork(
        before=shared_state.acquire,
        after_in_parent=shared_state.release,
        after_in_child=shared_state.release,
    )


@contextmanager
def untraced() -> Iterator[None]:
    """Within this, code runs eagerly even in a compiled function, to create lasting state."""
    with context.inside(None, None), mode.using(eager=True, compiles_anyway=False):
        yield


@contextmanager
def eager(enabled: bool = True) -> Iterator[None]:
    """Within this, the thread runs each call at once on NumPy, those of compiled functions too.

    That is slow, and the way to debug. SAMPAN_EAGER=1 makes it the default for all threads.
    """
    with mode.using(eager=enabled, compiles_anyway=False):
        yield


class Watched:
    """An object whose attributes a trace guards when it reads them and replays when it sets."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        if context.scope:
            context.scope.watched.add(id(self))
        if context.trace:
            context.trace.adopt(self)
        return self

    @staticmethod
    def report_reads() -> None:
        """From the first trace on. Until then, an attribute is read at Python's own speed."""
        if Watched.__getattribute__ is object.__getattribute__:
            Watched.__getattribute__ = _reported  # type: ignore[method-assign,assignment]

    def __setattr__(self, name: str, value: Any) -> None:
        _before_change(self, name, value)
        object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        _before_change(self, name, None)
        object.__delattr__(self, name)


def _reported(owner: Watched, name: str) -> Any:
    if context.trace:
        context.trace.before_read(owner, name)
    return object.__getattribute__(owner, name)


def _before_change(owner: Watched, name: str, value: Any) -> None:
    scope = context.scope
    if scope and scope.is_cell and id(owner) not in scope.watched:
        raise RuntimeError(
            f"a scan's cell cannot set {type(owner).__name__}.{name}; "
            "carry the value in the state instead"
        )
    if context.trace:
        context.trace.before_write(owner, name, value)
    elif context.before_setting:
        context.before_setting(owner, name, value)
