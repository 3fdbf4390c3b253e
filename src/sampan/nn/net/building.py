"""Making a layer from its type and settings, going by its signature alone."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sampan.core.creation import tensor
from sampan.ir import dtypes
from sampan.nn.module import Module
from sampan.nn.net.interface import Axis
from sampan.untrusted import hint

Factory = Callable[..., Module]

# Arguments of constructors that can be left out, with the input and the axis that give each.
_INFERRED = {
    "in_features": (0, -1),
    "input_size": (0, -1),
    "normalized_shape": (0, -1),
    "embed_dim": (0, -1),
    "d_model": (0, -1),
    "num_tags": (0, -1),
    "query_size": (0, -1),
    "key_size": (1, -1),
    "in_channels": (0, 1),
    "num_features": (0, 1),
    "num_channels": (0, 1),
}
# What an argument with each annotation accepts. A file's "false" would otherwise count as true.
_SCALARS: dict[str, list[type]] = {
    "bool": [bool],
    "int": [int],
    "float": [int, float],
    "str": [str],
    "None": [type(None)],
}


@functools.cache
def layer_types() -> Mapping[str, Factory]:
    """All that data can name: the public layers of `nn`, without the containers."""
    from sampan import nn  # which imports this module

    public = {name: getattr(nn, name) for name in nn.__all__}
    return {
        name: kind
        for name, kind in public.items()
        if isinstance(kind, type)
        and issubclass(kind, Module)
        and hasattr(kind, "forward")
        and kind not in (nn.Sequential, nn.FeedForwardNet)
    }


def factory_of(kind: Any) -> Factory:
    if callable(kind):
        return kind  # type: ignore[no-any-return]
    if not isinstance(kind, str) or kind not in layer_types():
        raise ValueError(f"there is no layer type {kind!r}{hint(kind, layer_types())}")
    return layer_types()[kind]


def forward_parameters(factory: Factory) -> Mapping[str, inspect.Parameter]:
    """Those that have a name, in order. For a function that makes a layer, none are known."""
    return _parameters(factory.forward) if hasattr(factory, "forward") else {}


def build(
    factory: Factory, settings: Mapping[str, Any], shapes: Sequence[Sequence[Axis]]
) -> tuple[Module, dict[str, Any]]:
    """A layer for inputs of `shapes`, and those of the settings that are for each call to it."""
    own = _parameters(factory.__init__ if isinstance(factory, type) else factory)  # type: ignore[misc]
    options = {name: x for name, x in forward_parameters(factory).items() if not _is_required(x)}
    known = {**options, **own}
    for name, value in settings.items():
        if name not in known:
            raise ValueError(f"it has no setting {name!r}{hint(name, known)}")
        _check(known[name], value)

    arguments = {}
    for name, parameter in own.items():
        if name in settings:
            arguments[name] = _argument(parameter, settings[name], shapes)
        elif _is_required(parameter):
            arguments[name] = _infer(name, shapes)
    module = factory(**arguments)
    if not isinstance(module, Module):
        raise TypeError(f"its type made a {type(module).__name__}, not a Module")
    return module, {name: value for name, value in settings.items() if name not in own}


def _parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    return {
        name: parameter
        for name, parameter in inspect.signature(function).parameters.items()
        if name not in ("self", "inplace")  # several layers may read one value
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


def _is_required(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty


def _alternatives(parameter: inspect.Parameter) -> list[str]:
    return str(parameter.annotation).split(" | ")


def _check(parameter: inspect.Parameter, value: Any) -> None:
    kinds = _alternatives(parameter)
    is_scalar = all(kind in _SCALARS for kind in kinds)
    if is_scalar and not any(type(value) in _SCALARS[kind] for kind in kinds):
        raise TypeError(f"{parameter.name} must be {' or '.join(kinds)}, not {value!r}")


def _argument(parameter: inspect.Parameter, value: Any, shapes: Sequence[Sequence[Axis]]) -> Any:
    """A setting as the constructor takes it. Data has no modules, tensors or tuples."""
    kinds = _alternatives(parameter)
    if isinstance(value, dict) and "Module" in kinds:
        settings = {name: item for name, item in value.items() if name != "type"}
        module, for_calls = build(factory_of(value.get("type")), settings, shapes)
        if for_calls:
            raise ValueError(f"{parameter.name} cannot set {', '.join(for_calls)} for its calls")
        return module
    if isinstance(value, list):
        return tensor(value, dtype=dtypes.float32) if kinds[0] == "Tensor" else tuple(value)
    return value


def _infer(name: str, shapes: Sequence[Sequence[Axis]]) -> int:
    if name not in _INFERRED:
        raise ValueError(f"it needs the setting {name!r}")
    position, axis = _INFERRED[name]
    if position >= len(shapes) or not -len(shapes[position]) <= axis < len(shapes[position]):
        raise ValueError(f"{name} is axis {axis} of input {position}, and there is no such axis")
    size = shapes[position][axis]
    if not isinstance(size, int):
        raise ValueError(
            f"{name} would depend on an open axis; give that axis a size, or pool over it first"
        )
    return size
