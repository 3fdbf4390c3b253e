"""The outline of a network, and what its makers share."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from sampan.core.tensor import Tensor
from sampan.nn import Module, Parameter
from sampan.nn.net.description import copied, is_plain
from sampan.nn.net.interface import Shape

INPUT, OUTPUT = "input", "output"  # the types of the entries at a network's two ends
_PER_AXIS = ("kernel_size", "stride", "padding", "dilation", "output_padding", "normalized_shape")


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
            layer.parameters += tensor.numel() * isinstance(tensor, Parameter)
            layer.bytes += bytes_in(tensor)
        self.layers.append(layer)
        return len(self.layers) - 1

    def uncounted(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        return [x for x in dict.fromkeys(tensors) if x not in self._counted]


def bytes_in(tensor: Tensor) -> int:
    return tensor.numel() * tensor.dtype.itemsize


def settings_of(module: Module, described: Mapping[str, Any] | None = None) -> dict[str, Any]:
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
