"""The user's network: from a description, from a Python file, or as weights without their code."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

from sampan.core.tensor import Tensor
from sampan.data.input_types import InputType
from sampan.formats.onnx.network import OnnxNet
from sampan.ir import dtypes
from sampan.nn import FeedForwardNet, Module
from sampan.nn.module import LoadReport
from sampan.tasks.custom import user_code
from sampan.tasks.example import Form
from sampan.tasks.settings import Table
from sampan.untrusted import hint


class Weights(Module):
    """Stands in for a network whose code has not been named, and keeps its tensors for it.

    With `traced`, as `with_graph` described it, its `graph` runs in the code's place.
    """

    def __init__(self, traced: Table | None = None) -> None:
        self.graph = OnnxNet.from_config(traced["graph"]) if traced else None
        self._constants = list(traced["constants"]) if traced else []
        self._kept: dict[str, Tensor] = {}

    def state_dict(self) -> dict[str, Tensor]:  # type: ignore[override]
        """As the code's network names them."""
        return dict(self._kept)

    def load_state_dict(  # type: ignore[override]
        self, state_dict: Mapping[str, Tensor], strict: bool = True
    ) -> LoadReport:
        tensors = dict(state_dict)
        if self.graph is not None:
            own = self.graph.state_dict()
            self.graph.load_state_dict({name: tensors[name] for name in own})
            tensors |= own
        self._kept = {name: x for name, x in tensors.items() if name not in self._constants}
        return LoadReport([], [])

    def to(self, device: Any = None, dtype: Any = None, non_blocking: bool = False) -> Self:
        self.device = device
        if self.graph is not None:
            self.graph.to(device)
        return self


def with_graph(network: Module, graph: OnnxNet) -> tuple[dict[str, Tensor], Table]:
    """The tensors of both, each once, and what else `Weights` needs to restore the graph."""
    weights = network.state_dict()
    constants = {name: x for name, x in graph.state_dict().items() if name not in weights}
    return weights | constants, {"graph": graph.to_config(), "constants": list(constants)}


def tensor_names(network: object, inputs: Mapping[str, InputType]) -> list[str]:
    """What a network is called with: the inputs that it declares, or else all, in order."""
    if isinstance(network, FeedForwardNet):
        return [entry["name"] for entry in network.to_config()["inputs"]]
    provided = [key for name, kind in inputs.items() for key in kind.fields(name)]
    if isinstance(network, OnnxNet):  # an imported one has names of its own
        declared = [port.name for port in network.graph.inputs]
        return declared if set(declared) <= set(provided) else provided
    return provided


def input_forms(network: object, inputs: Mapping[str, InputType]) -> dict[str, Form]:
    entries = [entry for name, kind in inputs.items() for entry in _declared(name, kind)]
    forms = {x["name"]: (dtypes.BY_NAME[x["dtype"]], x["shape"]) for x in entries}
    return {name: forms[name] for name in tensor_names(network, inputs)}


def from_code(named: str, arguments: Table, inputs: Mapping[str, InputType]) -> Module:
    make = user_code.load(named, "network")
    if isinstance(make, Module) or not callable(make):
        raise ValueError(f"{named} must be a Module's class, or a function that makes a module")
    network = user_code.call(make, "network_args", arguments)
    if not isinstance(network, Module):
        raise ValueError(f"{named} must make an nn.Module, not a {type(network).__name__}")
    if not hasattr(network, "forward"):
        raise ValueError(f"{named} makes a module that has no `forward` method")
    if isinstance(network, FeedForwardNet):
        _require_provided(network, inputs)
    user_code.require_arguments(network.forward, tensor_names(network, inputs), f"{named}.forward")
    return network


def from_description(description: Table, inputs: Mapping[str, InputType]) -> FeedForwardNet:
    """The inputs, and the number of rows of a table that reads one, may be left out."""
    for key in description.keys() - {"inputs", "layers", "outputs", "partition_dim"}:
        raise ValueError(
            f"network has the key {key!r}, but takes inputs, layers, outputs and partition_dim; "
            "in TOML, settings go above the first [table]"
        )
    declared = description.get("inputs") or [
        entry for name, kind in inputs.items() for entry in _declared(name, kind)
    ]
    layers: Any = description.get("layers")
    if isinstance(layers, list):
        layers = [_sized(layer, inputs) for layer in layers]
    outputs, partition_dim = description.get("outputs"), description.get("partition_dim", 0)
    network = FeedForwardNet(declared, layers, outputs, partition_dim)
    _require_provided(network, inputs)
    return network


def _declared(name: str, kind: InputType) -> list[Table]:
    axes = ["batch", f"{name}_time", f"{name}_inner_time"][: kind.depth + 1]
    last = {"dense_vector": [kind.dim], "integer_value": []}.get(kind.kind, [f"{name}_entries"])
    forms = [([*axes, *last], "float32" if kind.kind == "dense_vector" else "int64")]
    forms += [([*axes, *last], "float32")] * kind.is_sparse
    forms += [(axes[:depth], "int64") for depth in range(1, kind.depth + 1)]
    return [
        {"name": key, "shape": shape, "dtype": dtype}
        for key, (shape, dtype) in zip(kind.fields(name), forms, strict=True)
    ]


def _sized(layer: Any, inputs: Mapping[str, InputType]) -> Any:
    if not isinstance(layer, dict) or layer.get("type") not in ("Embedding", "EmbeddingBag"):
        return layer
    source = layer.get("inputs")
    source = source.get("input") if isinstance(source, dict) else source
    source = source[0] if isinstance(source, list) and source else source
    if isinstance(source, str) and source in inputs:
        return {"num_embeddings": inputs[source].dim, **layer}
    return layer


def _require_provided(network: FeedForwardNet, inputs: Mapping[str, InputType]) -> None:
    provided = tensor_names(None, inputs)
    for name in tensor_names(network, inputs):
        if name not in provided:
            raise ValueError(f"the provider has no input {name!r}{hint(name, provided)}")
