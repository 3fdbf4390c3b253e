"""Networks with shortcuts, which residual networks add and DenseNet concatenates.

ResNet is from He et al. (2015), its pre-activation form from He et al. (2016), and DenseNet from
Huang et al. (2016).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from sampan import nn
from sampan.core.functions import cat
from sampan.core.tensor import Tensor
from sampan.zoo.images.network import ImageShape, Layers, convolution, global_average

# By depth, the number of blocks in each stage. From 50 on they are bottlenecks.
RESNET_STAGES = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}

# By depth, the channels that a layer adds and the number of layers in each block
DENSENET_PLANS = {
    121: (32, (6, 12, 24, 16)),
    161: (48, (6, 12, 36, 24)),
    169: (32, (6, 12, 32, 32)),
    201: (32, (6, 12, 48, 32)),
}


def resnet(shape: ImageShape, classes: int, depth: int, widening: int = 1) -> Layers:
    """With torchvision's names. `widening` multiplies the inner width of the bottlenecks."""
    stages, width = _stages(_Block, 64, RESNET_STAGES[depth], depth >= 50, widening)
    return {
        "conv1": convolution(shape.channels, 64, 7, stride=2),
        "bn1": nn.BatchNorm2d(64),
        "relu": nn.ReLU(),
        "maxpool": nn.MaxPool2d(3, 2, padding=1),
        **{f"layer{number}": stage for number, stage in enumerate(stages, 1)},
        **global_average(),
        "fc": nn.Linear(width, classes),
    }


def cifar_resnet(shape: ImageShape, classes: int, depth: int) -> Layers:
    """Three stages of widths 16, 32 and 64, with projections where the width changes."""
    stages, width = _stages(_Block, 16, [(depth - 2) // 6] * 3, has_bottlenecks=False)
    return {
        "conv1": convolution(shape.channels, 16, 3),
        "bn1": nn.BatchNorm2d(16),
        "relu": nn.ReLU(),
        **{f"layer{number}": stage for number, stage in enumerate(stages, 1)},
        **global_average(),
        "fc": nn.Linear(width, classes),
    }


def resnetv2(shape: ImageShape, classes: int, depth: int) -> Layers:
    """With timm's names, and its head, which is a 1 x 1 convolution."""
    stages, width = _stages(_PreActivationBlock, 64, RESNET_STAGES[depth], depth >= 50)
    stem = {"conv": convolution(shape.channels, 64, 7, 2), "pool": nn.MaxPool2d(3, 2, padding=1)}
    head = {
        "global_pool": nn.AdaptiveAvgPool2d(1),
        "fc": nn.Conv2d(width, classes, 1),
        "flatten": nn.Flatten(),
    }
    return {
        "stem": nn.Sequential(stem),
        "stages": nn.Sequential(*(nn.Sequential({"blocks": stage}) for stage in stages)),
        "norm": nn.BatchNorm2d(width),
        "relu": nn.ReLU(),
        "head": nn.Sequential(head),
    }


def densenet(shape: ImageShape, classes: int, depth: int) -> Layers:
    """With the names that torchvision and timm share."""
    growth, lengths = DENSENET_PLANS[depth]
    features, width = dense_features(shape.channels, 2 * growth, growth, lengths)
    return {
        "features": features,
        "relu": nn.ReLU(),
        **global_average(),
        "classifier": nn.Linear(width, classes),
    }


def dense_features(
    inputs: int, width: int, growth: int, lengths: Sequence[int]
) -> tuple[nn.Sequential, int]:
    """DenseNet's layers from a first convolution of this `width`, and their last channels."""
    features: Layers = {
        "conv0": convolution(inputs, width, 7, stride=2),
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
    return nn.Sequential(features), width


class _Step(NamedTuple):
    """One convolution of a block."""

    inputs: int
    outputs: int
    kernel: int
    stride: int = 1


class _Block(nn.Module):
    """Convolution, norm and ReLU at each step, with the shortcut added before the last ReLU."""

    def __init__(self, steps: Sequence[_Step], shortcut: _Step | None) -> None:
        self.depth = len(steps)
        for number, step in enumerate(steps, 1):
            setattr(self, f"conv{number}", convolution(*step))
            setattr(self, f"bn{number}", nn.BatchNorm2d(step.outputs))
        # A block that starts as the identity lets a deep network train at a high rate at once.
        nn.init.zeros_(getattr(self, f"bn{self.depth}").weight)
        self.downsample = shortcut and nn.Sequential(
            convolution(*shortcut), nn.BatchNorm2d(shortcut.outputs)
        )

    def forward(self, input: Tensor) -> Tensor:
        x = input
        for number in range(1, self.depth + 1):
            x = getattr(self, f"conv{number}")(x if number == 1 else x.relu())
            x = getattr(self, f"bn{number}")(x)
        shortcut: Tensor = self.downsample(input) if self.downsample else input
        return (x + shortcut).relu()


class _PreActivationBlock(nn.Module):
    """Norm, ReLU and convolution at each step. A projection shares the first norm and ReLU."""

    def __init__(self, steps: Sequence[_Step], shortcut: _Step | None) -> None:
        self.depth = len(steps)
        self.downsample = shortcut and nn.Sequential({"conv": convolution(*shortcut)})
        for number, step in enumerate(steps, 1):
            setattr(self, f"norm{number}", nn.BatchNorm2d(step.inputs))
            setattr(self, f"conv{number}", convolution(*step))

    def forward(self, input: Tensor) -> Tensor:
        x = shortcut = input
        for number in range(1, self.depth + 1):
            x = getattr(self, f"norm{number}")(x).relu()
            if number == 1 and self.downsample:
                shortcut = self.downsample(x)
            x = getattr(self, f"conv{number}")(x)
        return x + shortcut


def _stages(
    block: Callable[[Sequence[_Step], _Step | None], nn.Module],
    first_width: int,
    lengths: Sequence[int],
    has_bottlenecks: bool,
    widening: int = 1,
) -> tuple[list[nn.Sequential], int]:
    """The stages, and the last one's channels. Each after the first halves the map's sides."""
    stages = []
    inputs = first_width
    for index, length in enumerate(lengths):
        width = first_width * 2**index
        inner, outputs = width * widening, width * (4 if has_bottlenecks else 1)
        stage = nn.Sequential()
        for position in range(length):
            stride = 2 if index > 0 and position == 0 else 1
            if has_bottlenecks:
                steps = [_Step(inputs, inner, 1), _Step(inner, inner, 3, stride)]
                steps.append(_Step(inner, outputs, 1))
            else:
                steps = [_Step(inputs, inner, 3, stride), _Step(inner, outputs, 3)]
            shortcut = None if inputs == outputs else _Step(inputs, outputs, 1, stride)
            stage.append(block(steps, shortcut))
            inputs = outputs
        stages.append(stage)
    return stages, inputs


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
