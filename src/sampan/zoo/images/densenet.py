"""DenseNet (Huang et al. 2016), with the names that torchvision and timm share."""

from __future__ import annotations

from sampan import nn
from sampan.core.functions import cat
from sampan.core.tensor import Tensor
from sampan.zoo.images.network import ImageShape, Layers, convolution, global_average

# By depth, the channels that a layer adds and the number of layers in each block
PLANS = {
    121: (32, (6, 12, 24, 16)),
    161: (48, (6, 12, 36, 24)),
    169: (32, (6, 12, 32, 32)),
    201: (32, (6, 12, 48, 32)),
}


def densenet(shape: ImageShape, classes: int, depth: int) -> Layers:
    growth, lengths = PLANS[depth]
    width = 2 * growth
    features: Layers = {
        "conv0": convolution(shape.channels, width, 7, stride=2),
        "norm0": nn.BatchNorm2d(width),
        "relu0": nn.ReLU(),
        "pool0": nn.MaxPool2d(3, 2, padding=1),
    }
    for number, length in enumerate(lengths, 1):
        features[f"denseblock{number}"] = _DenseBlock(width, growth, length)
        width += growth * length
        if number < len(lengths):
            transition = _preactivated(width, width // 2, 1) | {"pool": nn.AvgPool2d(2)}
            features[f"transition{number}"] = nn.Sequential(transition)
            width //= 2
    features["norm5"] = nn.BatchNorm2d(width)
    return {
        "features": nn.Sequential(features),
        "relu": nn.ReLU(),
        **global_average(),
        "classifier": nn.Linear(width, classes),
    }


class _DenseBlock(nn.ModuleDict):
    """Each layer reads the block's input and the outputs of all the layers before it."""

    def __init__(self, inputs: int, growth: int, length: int) -> None:
        for index in range(length):
            narrow = _preactivated(inputs + index * growth, 4 * growth, 1, suffix="1")
            grow = _preactivated(4 * growth, growth, 3, suffix="2")
            self[f"denselayer{index + 1}"] = nn.Sequential(narrow | grow)

    def forward(self, input: Tensor) -> Tensor:
        for layer in self.values():
            input = cat([input, layer(input)], dim=1)
        return input


def _preactivated(inputs: int, outputs: int, kernel: int, suffix: str = "") -> Layers:
    return {
        f"norm{suffix}": nn.BatchNorm2d(inputs),
        f"relu{suffix}": nn.ReLU(),
        f"conv{suffix}": convolution(inputs, outputs, kernel),
    }
