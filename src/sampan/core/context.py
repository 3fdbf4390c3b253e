"""Where the current thread is: in eager code, in a trace, or in a scan's cell."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self

from sampan.ir.node import Node, mode
from sampan.ir.sizes import Dim, Shape

if TYPE_CHECKING:
    from sampan.core.trace import Trace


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


class Context(threading.local):
    trace: Trace | None = None
    scope: Scope | None = None
    before_creating: Callable[[Shape], None] | None = None  # a tensor of a given shape

    @contextmanager
    def inside(self, scope: Scope | None, trace: Trace | None) -> Iterator[None]:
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

# Held for the updates that threads may make at once: a generator's count of draws, and a `grad`
shared_state = threading.RLock()
if hasattr(os, "register_at_fork"):  # or a child could find it held by a thread that it lacks
    os.register_at_fork(
        before=shared_state.acquire,
        after_in_parent=shared_state.release,
        after_in_child=shared_state.release,
    )


def untraced() -> Any:
    """A context manager in which code runs eagerly even during a trace, to create lasting state."""
    return context.inside(None, None)


class Watched:
    """An object whose attributes a trace guards when it reads them and replays when it sets."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        if context.scope:
            context.scope.watched.add(id(self))
        if context.trace:
            context.trace.adopt(self)
        return self

    def __getattribute__(self, name: str) -> Any:
        if context.trace:
            context.trace.before_read(self, name)
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        _before_change(self, name, value)
        object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        _before_change(self, name, None)
        object.__delattr__(self, name)


def _before_change(owner: Watched, name: str, value: Any) -> None:
    scope = context.scope
    if scope and scope.is_cell and id(owner) not in scope.watched:
        raise RuntimeError(
            f"a scan's cell cannot set {type(owner).__name__}.{name}; "
            "carry the value in the state instead"
        )
    if context.trace:
        context.trace.before_write(owner, name, value)
