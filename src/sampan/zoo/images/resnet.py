"""Residual networks (He et al. 2015), and their pre-activation form (He et al. 2016)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from sampan import nn
from sampan.core.tensor import Tensor
from sampan.zoo.images.network import ImageShape, Layers, convolution, global_average

# By depth, the number of blocks in each stage. From 50 on they are bottlenecks.
STAGES = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}


class _Step(NamedTuple):
    """One convolution of a block."""

    inputs: int
    outputs: int
    kernel: int
    stride: int = 1


def resnet(shape: ImageShape, classes: int, depth: int, widening: int = 1) -> Layers:
    """With torchvision's names. `widening` multiplies the inner width of the bottlenecks."""
    stages, width = _stages(_Block, 64, STAGES[depth], depth >= 50, widening)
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
    stages, width = _stages(_PreActivationBlock, 64, STAGES[depth], depth >= 50)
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
