"""What `sampan.compile` makes of a module."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

from sampan.core.compile import Compiled, compile

if TYPE_CHECKING:
    from sampan.nn.module import Module

_OF_COMPILED = ("program", "kernels", "profile")


def compiled_twin(module: Module, options: dict[str, Any]) -> Module:
    """A module of a subclass, with the very same attributes, whose calls are compiled."""
    kind: Any = vars(type(module)).get("_uncompiled", type(module))

    def call(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        return kind.__call__(self, *args, **kwargs)

    call.__name__ = kind.__name__
    function = Compiled(call, **options)

    def plain(self: Module) -> Module:
        return _sharing(kind, self)

    members: dict[str, Any] = {
        "__module__": kind.__module__,
        "__call__": function,
        "__reduce_ex__": lambda self, protocol: (_restored, (plain(self), options)),
        "__copy__": lambda self: _restored(copy.copy(plain(self)), options),
        "_uncompiled": kind,
    }
    offered = {name: _bound(getattr(function, name)) for name in _OF_COMPILED}
    offered["traces"] = property(lambda self: function.traces)
    members |= {name: x for name, x in offered.items() if not hasattr(plain(module), name)}
    return _sharing(type(kind)(kind.__name__, (kind,), members), module)


def _sharing(kind: type, module: Module) -> Module:
    twin: Module = object.__new__(kind)
    object.__setattr__(twin, "__dict__", vars(module))
    return twin


def _bound(method: Any) -> Any:
    return lambda self, /, *args, **kwargs: method(self, *args, **kwargs)


def _restored(module: Module, options: dict[str, Any]) -> Any:
    return compile(module, **options)
