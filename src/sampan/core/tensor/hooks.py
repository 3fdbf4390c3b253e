"""Hooks: users' functions that are attached to a module, a leaf, or a node of the autograd graph.

An owner holds its hooks in a tuple, which a trace guards like any other attribute. A backward pass
stops at each node that has some, and calls them, every time.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any, Self

from sampan.core.deferred.backward import origin_of
from sampan.core.deferred.entries import is_released
from sampan.core.tensor.base import TensorBase, node_of, wrap
from sampan.ir.node import Node
from sampan.ir.primitives.elementwise import COPY, moved
from sampan.ir.sizes import describe

hooked_nodes: weakref.WeakSet[Node] = weakref.WeakSet()
# By id, the tensors other than leaves that keep a gradient: that of their latest value
retaining: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

_next_id = itertools.count().__next__


class Hook:
    def __init__(self, kind: str, function: Callable[..., Any], **options: bool) -> None:
        if not callable(function):
            raise TypeError(f"a hook must be callable, not a {type(function).__name__}")
        self.kind = kind
        self.function = function
        self.options = options
        self.id = _next_id()


class RemovableHandle:
    """What registering a hook returns. As a context manager, it removes the hook at the end."""

    def __init__(self, owner: Any, hook: Hook) -> None:
        self.id = hook.id
        self._owner = owner
        self._hook = hook

    def remove(self) -> None:
        detach_hooks(self._owner, lambda hook: hook is self._hook)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


def attach_hook(
    owner: Any, kind: str, function: Callable[..., Any], prepend: bool = False, **options: bool
) -> RemovableHandle:
    hook, others = Hook(kind, function, **options), getattr(owner, "_attached_hooks", ())
    owner._attached_hooks = (hook, *others) if prepend else (*others, hook)
    return RemovableHandle(owner, hook)


def detach_hooks(owner: Any, is_unwanted: Callable[[Hook], bool]) -> None:
    owner._attached_hooks = tuple(x for x in owner._attached_hooks if not is_unwanted(x))


def hooks_of(owner: Any, kind: str) -> list[Hook]:
    return [hook for hook in getattr(owner, "_attached_hooks", ()) if hook.kind == kind]


def node_hooks() -> dict[Node, Callable[[Node], Node]]:
    """For each node at which a backward pass must stop, what makes the gradient that flows on."""
    keepers: dict[Node, list[Any]] = {x: [] for x in hooked_nodes if hooks_of(x, "gradient")}
    for key, tensor in list(retaining.items()):
        node = origin_of(node_of(tensor))
        if tensor.is_leaf or is_released(node):
            del retaining[key]
        else:
            keepers.setdefault(node, []).append(tensor)
    return {x: functools.partial(hooked_gradient, x, keepers=each) for x, each in keepers.items()}


def hooked_gradient(owner: Node | TensorBase, grad: Node, keepers: Any = ()) -> Node:
    """`grad` after the owner's hooks. Each gets a copy, which it may change or replace."""
    for hook in hooks_of(owner, "gradient"):
        given = wrap(COPY(grad))
        returned = hook.function(given)
        changed = node_of(given if returned is None else returned)
        if changed.shape != grad.shape or changed.dtype is not grad.dtype:
            raise RuntimeError(
                f"a hook was given a {grad.dtype.name} gradient of shape {describe(grad.shape)}, "
                f"and returned {changed.dtype.name} of shape {describe(changed.shape)}"
            )
        grad = moved(COPY(changed), grad.place)
    for tensor in keepers:
        tensor._accumulate(COPY(grad))
    return grad
