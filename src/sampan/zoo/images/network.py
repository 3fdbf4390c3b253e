"""What the image networks have in common."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from sampan import nn
from sampan.nn.parameter import uninitialized

Layers = dict[str, nn.Module]


class ImageShape(NamedTuple):
    channels: int
    height: int
    width: int


class ImageNetwork(nn.Sequential):
    """Named layers that take normalised images (batch, channels, height, width) to logits.

    `head_name` is the layer that gives the logits, and `feature_name` the one that feeds it.
    """

    def __init__(self, layers: Mapping[str, nn.Module], input_shape: ImageShape) -> None:
        super().__init__(layers)
        self.input_shape = input_shape
        names = [name for name, layer in self.named_modules() if not list(layer.children())]
        self.head_name = list(self._weighted_layers())[-1]
        self.feature_name = names[names.index(self.head_name) - 1]

    @property
    def num_classes(self) -> int:
        """The width of the head."""
        return self._weighted_layers()[self.head_name].weight.shape[0]

    def replace_head(self, num_classes: int) -> None:
        """Put a newly initialised head in the place of the present one."""
        if num_classes < 1:
            raise ValueError(f"replace_head: num_classes must be positive, not {num_classes}")
        old = self._weighted_layers()[self.head_name]
        width = old.weight.shape[1]
        with uninitialized():
            is_dense = isinstance(old, nn.Linear)
            new = nn.Linear(width, num_classes) if is_dense else nn.Conv2d(width, num_classes, 1)
        _initialize(new, is_head=True)
        new.to(old.weight.device, old.weight.dtype).train(old.training)
        parent, _, name = self.head_name.rpartition(".")
        setattr(self.get_submodule(parent), name, new)

    def _initialize(self) -> None:
        for name, layer in self._weighted_layers().items():
            _initialize(layer, is_head=name == self.head_name)

    def _weighted_layers(self) -> dict[str, nn.Linear | nn.Conv2d]:
        layers = self.named_modules()
        return {name: x for name, x in layers if isinstance(x, nn.Linear | nn.Conv2d)}


def _initialize(layer: nn.Linear | nn.Conv2d, is_head: bool) -> None:
    """He's scale keeps the signal's size through a ReLU. The head's is PyTorch's, and smaller."""
    nn.init.kaiming_uniform_(layer.weight, a=5**0.5 if is_head else 0)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)


def convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    """Padded to keep the size, and without the bias that a batch norm would cancel."""
    return nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)


def global_average() -> Layers:
    return {"avgpool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten()}
