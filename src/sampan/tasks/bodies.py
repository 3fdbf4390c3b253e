"""The networks that users bring, which the tasks `custom` and `network` both take.

Each of those joins a reader of examples, such a body, and a head that says what its output means.
A body is described by data, as a `FeedForwardNet` or an `OnnxNet`, or else made by the user's code.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeVar

from sampan.core.tensor import Tensor
from sampan.formats.onnx.network import OnnxNet
from sampan.ir.dtypes import float32, from_numpy
from sampan.nn import FeedForwardNet, Module
from sampan.nn.module import LoadReport
from sampan.nn.net.interface import Port, shown
from sampan.nn.parameter import uninitialized, weight_limit
from sampan.tasks import user_code
from sampan.tasks.settings import Table
from sampan.tasks.task import Example

T = TypeVar("T")

_KEYS = tuple(inspect.signature(FeedForwardNet).parameters)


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

    def to(
        self, device: Any = None, dtype: Any = None, non_blocking: bool = False, **layout: object
    ) -> Self:
        self.device = device
        if self.graph is not None:
            self.graph.to(device)
        return self


def with_graph(network: Module, graph: OnnxNet) -> tuple[dict[str, Tensor], Table]:
    """The tensors of both, each once, and what else `Weights` needs to restore the graph."""
    weights = network.state_dict()
    constants = {name: x for name, x in graph.state_dict().items() if name not in weights}
    return weights | constants, {"graph": graph.to_config(), "constants": list(constants)}


def from_description(description: Table) -> FeedForwardNet:
    for key in sorted(description.keys() - set(_KEYS)):
        raise ValueError(
            f"the network has the key {key!r}, but takes {', '.join(_KEYS)}; "
            "in TOML, settings go above the first [table]"
        )
    return FeedForwardNet(**description)


def from_code(named: str, arguments: Table) -> Module:
    """Runs the file in "FILE.py:NAME"."""
    make = user_code.load(named, "network")
    if isinstance(make, Module) or not callable(make):
        raise ValueError(f"{named} must be a Module's class, or a function that makes a module")
    network = user_code.call(make, "network_args", arguments)
    if not isinstance(network, Module):
        raise ValueError(f"{named} must make an nn.Module, not a {type(network).__name__}")
    if not hasattr(network, "forward"):
        raise ValueError(f"{named} makes a module that has no `forward` method")
    return network


def within_weight_limit(make: Callable[[], T]) -> T:
    """`make()`, after a trial without weights, since drawing them up to the limit takes minutes."""
    with uninitialized(), weight_limit():
        make()
    return make()


def example_of(body: Module, inputs: Sequence[Port], outputs: Sequence[str] = ()) -> Example:
    forms = {}
    for port in inputs:
        if port.shape is None:
            raise ValueError(f"the input {described(port)} does not declare its axes")
        axes = [f"{port.name}_{n}" if x is None else x for n, x in enumerate(port.shape)]
        forms[port.name] = float32 if port.dtype is None else from_numpy(port.dtype), axes
    return Example.of(body, forms, outputs)


def as_it_is(body: OnnxNet) -> Example:
    """For exporting, which need not trace a body that is ONNX already."""
    return Example(body, {}, {}, [])


def device_of(body: Module) -> Any:
    if isinstance(body, Weights):
        return body.device
    return next((x.device for x in body.state_dict().values()), "cpu")


def described(port: Port) -> str:
    dtype = "" if port.dtype is None else f" {port.dtype.name}"
    return f"{port.name!r}{dtype} {shown(port.shape)}"
