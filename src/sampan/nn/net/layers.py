"""Making a layer from its type and settings, and finding the shapes that it gives.

Neither needs a rule for each type. Arguments follow from the layer's signature. For shapes it is
traced twice, with different sizes on the open axes, and what differs in the results is open.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from sampan.core.jit.trace import dry_run, symbolic_tensor
from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import tensor
from sampan.ir import dtypes
from sampan.ir.dtypes import DType
from sampan.nn.module import Module
from sampan.nn.net.description import Input
from sampan.nn.net.interface import Axis, Shape, named_axes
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

# Trial sizes are multiples of this, so that they can be halved again and again, and start at seven
# times it, which is long enough for any window and unlike the usual fixed sizes.
_UNIT, _FIRST_MULTIPLE = 64, 7


_layer_types: dict[str, Factory] = {}


def register_layers(public: Mapping[str, object]) -> None:
    """Let data name those of these that are layers. `nn` does so for its own."""
    for name, kind in public.items():
        if isinstance(kind, type) and issubclass(kind, Module) and hasattr(kind, "forward"):
            _layer_types[name] = kind


def layer_types() -> Mapping[str, Factory]:
    """All that data can name: the public layers of `nn`, without the containers."""
    return _layer_types


def factory_of(kind: Any) -> Factory:
    if callable(kind):
        return kind  # type: ignore[no-any-return]
    if not isinstance(kind, str) or kind not in layer_types():
        raise ValueError(f"there is no layer type {kind!r}{hint(kind, layer_types())}")
    return layer_types()[kind]


def forward_parameters(factory: Factory) -> Mapping[str, inspect.Parameter]:
    """Those that have a name, in order. For a function that makes a layer, none are known."""
    return _parameters(factory.forward) if hasattr(factory, "forward") else {}


def build_layer(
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


class Form(NamedTuple):
    """All that is known of a value before there is data."""

    shapes: tuple[tuple[int, ...], ...]  # one for each trial
    dtype: DType


class Trials:
    def __init__(self, inputs: Iterable[Input]) -> None:
        names = dict.fromkeys(axis for x in inputs for axis in x.shape if isinstance(axis, str))
        self._sizes = {
            name: (_UNIT * multiple, 2 * _UNIT * multiple)
            for multiple, name in enumerate(names, _FIRST_MULTIPLE)
        }

    def form_of(self, declared: Input) -> Form:
        shapes = (
            tuple(self._sizes[n][trial] if isinstance(n, str) else n for n in declared.shape)
            for trial in (0, 1)
        )
        return Form(tuple(shapes), declared.dtype)

    def shape_of(self, form: Form) -> Shape:
        return named_axes(form.shapes[0], form.shapes[1], self._sizes) or ()

    def explain(self) -> str:
        """The end of a message in which trial sizes may appear."""
        tried = ", ".join(f"{name} = {a} or {b}" for name, (a, b) in self._sizes.items())
        return f" (tried with {tried})" if tried else ""


def trace_forms(
    module: Module, call: Callable[[list[Tensor]], list[Tensor]], forms: Sequence[Form]
) -> list[Form]:
    """The forms of what `call`, which runs `module`, gives. Nothing is computed or changed."""

    def trial(number: int) -> list[Tensor]:
        with dry_run():
            module.eval()  # undone with the trace; training may refuse a batch of one
            return call([symbolic_tensor(x.shapes[number], x.dtype) for x in forms])

    first, second = trial(0), trial(1)
    if [x.ndim for x in first] != [x.ndim for x in second]:
        raise ValueError("its number of results, or of their axes, depends on an open axis")
    return [Form((x.shape, y.shape), x.dtype) for x, y in zip(first, second, strict=True)]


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
        module, for_calls = build_layer(factory_of(value.get("type")), settings, shapes)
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
