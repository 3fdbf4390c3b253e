"""Weights that several layers use."""

from __future__ import annotations

from typing import Any

from sampan.nn.module import Module
from sampan.untrusted import hint


def share(net: Module, shared: Any) -> None:
    """Put the tensor that each value of `shared` names in the place of that which its key names."""
    if not isinstance(shared, dict):
        raise ValueError(
            f"shared must be a dict such as {{'b.weight': 'a.weight'}}, not {shared!r}"
        )
    places = {
        prefix + name: (module, name, tensor)
        for prefix, module in net._walk("")
        for name, tensor in module._own_tensors()
    }
    for user, owner in shared.items():
        for name in (user, owner):
            if not isinstance(name, str) or name not in places:
                raise ValueError(f"shared names {name!r}, which is no tensor{hint(name, places)}")
        if owner in shared:
            raise ValueError(f"{user!r} cannot share {owner!r}, which shares {shared[owner]!r}")
        (module, name, own), tensor = places[user], places[owner][2]
        if (type(own), own.shape, own.dtype) != (type(tensor), tensor.shape, tensor.dtype):
            raise ValueError(
                f"{user!r}, a {type(own).__name__} of shape {own.shape}, cannot share "
                f"{owner!r}, a {type(tensor).__name__} of shape {tensor.shape}"
            )
        setattr(module, name, tensor)
