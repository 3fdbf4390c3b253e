"""`FeedForwardNet`: a graph of named layers."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sampan.core.tensor import Tensor
from sampan.core.trees import flatten
from sampan.nn.module import Module
from sampan.nn.net import description
from sampan.nn.net.description import Layer, Wiring
from sampan.nn.net.interface import (
    GraphNet,
    NetGraph,
    Port,
    Shape,
    Step,
    bind_inputs,
    check_input,
    shown,
)
from sampan.nn.net.layers import (
    Form,
    Trials,
    build_layer,
    factory_of,
    forward_parameters,
    layer_types,
    trace_forms,
)
from sampan.untrusted import hint


class _Built(NamedTuple):
    module: Module  # as described; another may since have been assigned in its place
    options: dict[str, Any]  # constant arguments of its `forward`


class FeedForwardNet(GraphNet):
    """Named layers, connected by name and described by plain data.

        net = FeedForwardNet(
            inputs=[{"name": "x", "shape": ["batch", 784]}],
            layers=[
                {"name": "hidden", "type": "Linear", "out_features": 128},
                {"name": "relu", "type": "ReLU"},
                {"name": "scores", "type": "Linear", "out_features": 10},
            ],
        )

    A layer reads the one listed before it unless it has "inputs". Its other keys are the arguments
    of its type, of which input sizes may be left out. `outputs` is what a call returns: by default,
    the results of the layers that no other reads. A faulty description raises a ValueError.

    `partition_dim` says what the ranks of a distributed run divide among themselves: 0 is the batch
    and 1 a layer's features. A layer's key of that name overrides it. One process ignores both.

    `shared` ties weights: with {"b.weight": "a.weight"}, layer "b" uses the weight of layer "a".
    """

    def __init__(
        self,
        inputs: Sequence[Mapping[str, Any]],
        layers: Sequence[Mapping[str, Any]],
        outputs: str | Sequence[str] | None = None,
        partition_dim: int = 0,
        shared: Mapping[str, str] | None = None,
    ) -> None:
        config = {"inputs": inputs, "layers": layers, "outputs": outputs, "shared": shared}
        self._config = description.copied({key: x for key, x in config.items() if x is not None})
        if partition_dim:
            self._config["partition_dim"] = partition_dim
        self._built: dict[str, _Built] = {}
        try:
            declared = description.read_inputs(self._config.get("inputs"))
            described = description.read_layers(self._config.get("layers"), declared, partition_dim)
            self._wiring = Wiring(declared, described)
            ends = self._wiring.ends()
            self._outputs = self._config.get("outputs", ends if len(ends) > 1 else ends[0])
            self._resolve(self._outputs)
            self._values = self._build()
            # In a plain dict, layers can have any name, "train" and "a.b" included.
            layers_by_name = {name: built.module for name, built in self._built.items()}
            vars(self).update(_modules={**layers_by_name, **self._modules})
            names = (path + name for path, x in self._walk("") for name, _ in x._own_tensors())
            for name, count in Counter(names).items():
                if count > 1:
                    raise ValueError(f"two layers have a tensor named {name!r}; rename one layer")
            _share(self, self._config.get("shared", {}))
        except ValueError as error:
            raise ValueError(f"FeedForwardNet: {error}") from error.__cause__

    def forward(
        self, *inputs: Tensor, outputs: str | Sequence[str] | None = None, **named: Tensor
    ) -> Any:
        """One tensor for a name in `outputs`, and a tuple for a list of names.

        Inputs go in order or by name. Only the layers that `outputs` depends on are run, and only
        their inputs are needed.
        """
        return forward_with(self, functools.partial(run_layer, self), inputs, outputs, named)

    def __getitem__(self, name: str) -> Module:
        if name not in self._built:
            raise KeyError(f"there is no layer {name!r}{hint(name, self._built)}")
        return self._modules[name]  # type: ignore[no-any-return]

    def shapes(self) -> dict[str, Shape]:
        """The shape of each input and of each layer's output, in the order of running.

        An open axis appears as its name, and a size that follows from open axes as None.
        """
        return {name: port.shape or () for name, port in self._values.items()}

    def to_config(self) -> dict[str, Any]:
        """The description as it was given, in JSON's types, for `FeedForwardNet(**config)`."""
        for name, built in self._built.items():
            if self._modules.get(name) is not built.module:
                raise ValueError(
                    f"FeedForwardNet: layer {name!r} was replaced, so the description no longer "
                    "holds; change the description instead, and load the weights into its network"
                )
        config: dict[str, Any] = description.copied(self._config)
        for entry in config["layers"]:
            name = getattr(entry["type"], "__name__", "")
            if layer_types().get(name) is entry["type"]:
                entry["type"] = name
            for key, value in entry.items():
                if not description.is_plain(value):
                    raise ValueError(
                        f"FeedForwardNet: layer {entry['name']!r} cannot be written as data, "
                        f"because its {key} is {value!r}"
                    )
        return config

    def _net_graph(self) -> NetGraph:
        steps = []
        for layer in self._wiring.layers:
            module = self[layer.name]
            kind, tensors = type(module).__name__, [*module.parameters(), *module.buffers()]
            steps.append(
                Step(
                    layer.name, kind, layer.sources, layer.outputs, layer.settings, tensors, module
                )
            )
        inputs = [self._values[name] for name in self._wiring.inputs]
        outputs = [self._values[name] for name in self._resolve(self._outputs)]
        return NetGraph("FeedForwardNet", inputs, outputs, steps, dict(self._values))

    def _value_shapes(self) -> Mapping[str, Shape | None]:
        return self.shapes()

    def _resolve(self, outputs: Any) -> tuple[str, ...]:
        names = description.read_names(outputs, "outputs")
        self._wiring.require(names, "outputs asks for")
        return names

    def _build(self) -> dict[str, Port]:
        """Make each layer, and return the forms of all values."""
        trials = Trials(self._wiring.inputs.values())
        forms = {name: trials.form_of(declared) for name, declared in self._wiring.inputs.items()}
        for layer in self._wiring.layers:
            shapes = {name: trials.shape_of(forms[name]) for name in layer.sources}
            ending = ""
            try:
                built = self._built[layer.name] = _make(layer, shapes)
                ending = trials.explain()
                forms |= _output_forms(layer, built, [forms[name] for name in layer.sources])
            except Exception as error:  # a faulty description can make a layer raise anything
                given = " and ".join(f"{name!r} {shown(shape)}" for name, shape in shapes.items())
                raise ValueError(f"{layer}, given {given}: {error}{ending}") from error
        return {
            name: Port(name, np.dtype(x.dtype.numpy), trials.shape_of(x))
            for name, x in forms.items()
        }


def layers_of(net: FeedForwardNet) -> list[Layer]:
    """As they are described, in the order of running."""
    return net._wiring.layers


def forward_with(
    net: FeedForwardNet,
    run: Callable[[Layer, list[Any]], Sequence[Any]],
    inputs: Sequence[Tensor],
    outputs: str | Sequence[str] | None,
    named: Mapping[str, Tensor],
) -> Any:
    """`forward`, in which `run` takes the place of `run_layer`, and may pass on any values."""
    outputs = net._outputs if outputs is None else outputs
    wanted = net._resolve(outputs)
    needed, steps = net._wiring.plan(wanted)
    declared = net._wiring.inputs
    values = bind_inputs("FeedForwardNet", list(declared), inputs, named, needed)
    for name in needed:
        check_input("FeedForwardNet", name, declared[name].shape, values[name])
    for layer, finished in steps:
        try:
            results = run(layer, [values[x] for x in layer.sources])
        except Exception as error:
            error.add_note(f"in {layer} of a FeedForwardNet")
            raise
        values.update(zip(layer.outputs, results, strict=True))
        for name in finished:
            del values[name]
    return values[outputs] if isinstance(outputs, str) else tuple(values[x] for x in wanted)


def run_layer(net: FeedForwardNet, layer: Layer, sources: list[Tensor]) -> list[Tensor]:
    return _call(layer, net._modules[layer.name], net._built[layer.name].options, sources)


def _make(layer: Layer, shapes: Mapping[str, Shape]) -> _Built:
    factory = factory_of(layer.type)
    sources: Sequence[str] = layer.sources
    if layer.keywords and (parameters := forward_parameters(factory)):
        by_keyword = dict(zip(layer.keywords, layer.sources, strict=True))
        sources = [by_keyword[name] for name in parameters if name in by_keyword]
    return _Built(*build_layer(factory, layer.settings, [shapes[name] for name in sources]))


def _output_forms(layer: Layer, built: _Built, forms: Sequence[Form]) -> dict[str, Form]:
    results = trace_forms(built.module, functools.partial(_call, layer, *built), forms)
    for name, form in zip(layer.outputs, results, strict=True):
        if (0, 0) in zip(*form.shapes, strict=True):
            raise ValueError(f"its output {name!r} would be empty")
    return dict(zip(layer.outputs, results, strict=True))


def _call(
    layer: Layer, module: Module, options: dict[str, Any], sources: list[Tensor]
) -> list[Tensor]:
    """A tensor for each of the layer's outputs."""
    if layer.keywords:
        result = module(**dict(zip(layer.keywords, sources, strict=True)), **options)
    else:
        result = module(*sources, **options)
    tensors, _ = flatten(result)
    chosen = tensors if layer.names_its_outputs else tensors[:1]
    if len(chosen) != len(layer.outputs):
        raise ValueError(f"it gives {len(tensors)} tensors for the outputs {list(layer.outputs)}")
    return chosen


def _share(net: Module, shared: Any) -> None:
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
