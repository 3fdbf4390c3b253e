"""A network as a list of layers: from its graph if it is data, or else from a traced call.

Of a trace, what happens between layers is left out, except for the plain activations, and where it
joins the results of several, as a residual sum does. Such an operation is a layer without a name.
"""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from sampan import nn
from sampan.core.jit.trace import dry_run, symbolic_tensor
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import node_of
from sampan.core.trees import flatten, map_tensors
from sampan.formats.onnx.graph import OperatorGraph
from sampan.ir.graph import ancestors
from sampan.ir.node import Node
from sampan.ir.scan import RESULT, SCAN
from sampan.nn.module import own_tensors
from sampan.nn.net.description import copied, is_plain
from sampan.nn.net.interface import GraphNet, Shape, graph_of, named_axes, shapes_of
from sampan.nn.net.layers import layer_types
from sampan.tasks.task import Example, WithForward

INPUT, OUTPUT = "input", "output"  # the types of the entries at a network's two ends
_PER_AXIS = ("kernel_size", "stride", "padding", "dilation", "output_padding", "normalized_shape")
_ACTIVATIONS = ("relu", "sigmoid", "tanh")


@dataclass
class Layer:
    name: str
    type: str
    settings: dict[str, Any] = field(default_factory=dict)
    sources: list[int] = field(default_factory=list)  # the positions of the layers that feed it
    shapes: list[Shape | None] = field(default_factory=list)  # of its results; None if unknown
    parameters: int = 0
    bytes: int = 0  # of its parameters and buffers
    in_loop: bool = False  # it runs at each step of a scan, and its shapes are one step's


class Outline:
    """Layers, each after those that feed it. A shared tensor counts for the first that has it."""

    def __init__(self) -> None:
        self.layers: list[Layer] = []
        self._counted: set[Tensor] = set()

    def add(self, layer: Layer, tensors: Iterable[Tensor] = ()) -> int:
        """Returns the layer's position."""
        layer.sources = list(dict.fromkeys(layer.sources))
        for tensor in self.uncounted(tensors):
            self._counted.add(tensor)
            layer.parameters += tensor.numel() * isinstance(tensor, nn.Parameter)
            layer.bytes += bytes_in(tensor)
        self.layers.append(layer)
        return len(self.layers) - 1

    def uncounted(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        return [x for x in dict.fromkeys(tensors) if x not in self._counted]


def of_net(net: GraphNet) -> Outline:
    graph, shapes = graph_of(net), shapes_of(net)
    outline, makers = Outline(), {}
    for port in graph.inputs:
        settings = {} if port.dtype is None else {"dtype": port.dtype.name}
        makers[port.name] = outline.add(Layer(port.name, INPUT, settings, [], [shapes[port.name]]))
    for step in graph.steps:
        if step.module is None:
            settings = {key: _plain(value) for key, value in step.settings.items()}
        else:
            settings = _settings_of(step.module, step.settings)
        sources = [makers[name] for name in step.inputs if name in makers]
        entry = Layer(step.name, step.type, settings, sources, list(map(shapes.get, step.outputs)))
        makers |= dict.fromkeys(step.outputs, outline.add(entry, step.tensors))
    if unread := outline.uncounted([*net.parameters(), *net.buffers()]):
        outline.add(Layer("other tensors", graph.kind), unread)
    for port in graph.outputs:
        sources = [makers[port.name]] if port.name in makers else []
        outline.add(Layer(port.name, OUTPUT, {}, sources, [shapes[port.name]]))
    return outline


def of_example(example: Example) -> Outline:
    """A second trace, with longer open axes, tells which axes of each result follow them."""
    sizes = {
        axis: (example.inputs[name].shape[n], 8 * example.inputs[name].shape[n] + 8)
        for name, axes in example.dynamic_axes.items()
        for n, axis in axes.items()
    }
    first, second = (_trace(example, {x: sizes[x][n] for x in sizes}) for n in (0, 1))
    twins = dict(_numbered(second.layers))
    for key, layer in _numbered(first.layers):
        pairs = zip(layer.shapes, twins.get(key, layer).shapes, strict=False)
        layer.shapes = [named_axes(a or (), b or (), sizes) for a, b in pairs]
    return first


def bytes_in(tensor: Tensor) -> int:
    return tensor.numel() * tensor.dtype.itemsize


def _settings_of(module: nn.Module, described: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The constructor's arguments, as `described` or as the module keeps them, less defaults."""
    parameters = inspect.signature(type(module)).parameters
    kept = {key: getattr(module, key) for key in parameters if hasattr(module, key)}
    settings = {}
    for key, value in copied({**kept, **(described or {})}).items():
        default = parameters[key].default if key in parameters else None
        if isinstance(default, bool):  # `bias` is kept as a parameter or None
            value = value is not None and value is not False
        if key in _PER_AXIS and isinstance(value, list) and len(set(map(str, value))) == 1:
            value = value[0]
        if is_plain(value) and value != default:
            settings[key] = value
    return settings


def _plain(attribute: Any) -> Any:
    match attribute:
        case OperatorGraph():
            return f"{len(attribute.operations)} operations"
        case np.ndarray():
            return attribute.item() if attribute.size == 1 else f"tensor {attribute.shape}"
    return attribute


# Tracing a call


class _Call(NamedTuple):
    name: str
    module: nn.Module
    arguments: list[Node]
    results: list[Node]


def _numbered(layers: Sequence[Layer]) -> Iterator[tuple[object, Layer]]:
    """Keys that match across traces, even if a Python loop makes one longer."""
    seen = Counter[tuple[str, str]]()
    for layer in layers:
        seen[layer.name, layer.type] += 1
        yield (layer.name, layer.type, seen[layer.name, layer.type]), layer


def _trace(example: Example, sizes: dict[str, int]) -> Outline:
    calls: list[_Call] = []
    modules = dict(example.module.named_modules())
    with dry_run():
        for name, module in _leaves(modules):
            module.forward = _recording(name, module, calls)
        inputs = {}
        for name, tensor in example.inputs.items():
            axes = example.dynamic_axes.get(name, {})
            shape = [sizes[axes[n]] if n in axes else size for n, size in enumerate(tensor.shape)]
            inputs[name] = symbolic_tensor(shape, tensor.dtype)
        starts = {name: node_of(x) for name, x in inputs.items()}
        owners = {_key(node_of(x)): name for name in modules for x in _own(modules[name])}
        outputs = _nodes(example.module.eval()(*inputs.values()))

    flow = _Flow([*outputs, *(x for call in calls for x in call.arguments)], modules)
    called = {inner for call in calls for inner in call.module.modules()}
    flow.owners = {key: name for key, name in owners.items() if modules[name] not in called}
    for name, node in starts.items():
        flow.add(Layer(name, INPUT, {"dtype": node.dtype.name}), [], [node])
    for name, module, arguments, results in calls:
        tensors = [*module.parameters(), *module.buffers()]
        flow.add(_layer(name, module), arguments, results, tensors)
    sources = [flow.origin(node) for node in outputs]
    for name, module in modules.items():
        if unused := flow.outline.uncounted(_own(module)):
            flow.outline.add(_layer(name, module), unused)
    names = example.output_names or [OUTPUT] * len(outputs)
    for name, node, source in zip(names, outputs, sources, strict=False):
        feeding = [] if source is None else [source]
        flow.outline.add(Layer(name, OUTPUT, {}, feeding, [_shape(node)]))
    return flow.outline


class _Flow:
    """Follows a trace's nodes back to the layers that they come from."""

    def __init__(self, ends: list[Node], modules: dict[str, nn.Module]) -> None:
        self.outline = Outline()
        self.owners: dict[int, str] = {}  # of tensors that are used without calling their module
        self._modules = modules
        self._origins: dict[int | str, int | None] = {}  # by a node's key, or an owner's name
        self._operands: dict[int, Node] = {}  # what the placeholders of scans stand for
        self._in_loops: set[int] = set()
        scans = [node for node in ancestors(ends) if node.op is SCAN]
        for scan in scans:
            body = scan.attrs["body"]
            self._operands.update(zip(map(_key, body.inputs), scan.inputs, strict=True))
            inside = ancestors(body.outputs)
            self._in_loops.update(map(_key, inside))
            scans += [node for node in inside if node.op is SCAN]

    def add(
        self, layer: Layer, arguments: list[Node], results: list[Node], own: Sequence[Tensor] = ()
    ) -> None:
        layer.sources = [x for x in map(self.origin, arguments) if x is not None]
        layer.shapes = [_shape(node) for node in results]
        layer.in_loop = not self._in_loops.isdisjoint(map(_key, results))
        self._origins.update(dict.fromkeys(map(_key, results), self.outline.add(layer, own)))

    def origin(self, start: Node) -> int | None:
        """The position of the layer that `start` follows from, unless it is a constant."""
        pending = [start]
        while pending:
            node = pending.pop()
            if (key := _key(node)) in self._origins:
                continue
            if key in self.owners:
                self._origins[key] = self._owner(self.owners[key])
                continue
            parents = self._parents(node)
            if unknown := [x for x in parents if _key(x) not in self._origins]:
                pending += [node, *reversed(unknown)]
                continue
            origins = {self._origins[_key(x)] for x in parents} - {None}
            if len(origins) > 1 or (origins and node.op.name in _ACTIVATIONS):
                self.add(Layer("", node.op.name), parents, [node])
            else:
                self._origins[key] = next(iter(origins), None)
        return self._origins[_key(start)]

    def _parents(self, node: Node) -> list[Node]:
        if node.op is RESULT and node.inputs[0].op is SCAN:
            return [node.inputs[0].attrs["body"].outputs[node.attrs["position"]]]
        return [self._operands[_key(node)]] if _key(node) in self._operands else list(node.inputs)

    def _owner(self, name: str) -> int | None:
        module = self._modules[name]
        if name not in self._origins:
            self._origins[name] = self.outline.add(_layer(name, module), _own(module))
        return self._origins[name]


def _key(node: Node) -> int:
    """Closing a scan copies its nodes, and a copy shares its original's attributes."""
    return id(node.attrs)


def _leaves(modules: dict[str, nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """The layers of `nn`, whatever they hold, and other modules that hold none."""
    inner: set[nn.Module] = set()
    for name, module in modules.items():
        is_bare = not any(module.children()) and not isinstance(module, nn.Sequential)
        is_leaf = is_bare or type(module) in layer_types().values()
        if is_leaf and hasattr(module, "forward") and module not in inner:
            inner.update(module.modules())
            yield name, module


def _recording(name: str, module: nn.Module, calls: list[_Call]) -> Callable[..., Any]:
    forward = module.forward

    def record(*args: Any, **kwargs: Any) -> Any:
        arguments = _nodes((args, kwargs))
        # Dropout and the like may return their input, which has an origin already.
        result = map_tensors(Tensor.clone, forward(*args, **kwargs))
        calls.append(_Call(name, module, arguments, _nodes(result)))
        return result

    return record


def _layer(name: str, module: nn.Module) -> Layer:
    kind = nn.Module if isinstance(module, WithForward) else type(module)
    return Layer(name or "network", kind.__name__, _settings_of(module))


def _own(module: nn.Module) -> list[Tensor]:
    return list(own_tensors(module).values())


def _nodes(tree: Any) -> list[Node]:
    return [node_of(tensor) for tensor in flatten(tree)[0]]


def _shape(node: Node) -> tuple[int, ...]:
    return tuple(map(int, node.shape))
