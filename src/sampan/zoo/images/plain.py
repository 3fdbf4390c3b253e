"""Networks that are one chain of layers.

Those for small images are sized to fit them. AlexNet and VGG pool any image to one size.
"""

from __future__ import annotations

import math

from sampan import nn
from sampan.zoo.images.network import ImageShape, Layers, convolution, global_average

# By depth, the number of convolutions in each stage
VGG_STAGES = {11: (1, 1, 2, 2, 2), 13: (2, 2, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}


def mlp(shape: ImageShape, classes: int) -> Layers:
    return {
        "flatten": nn.Flatten(),
        "fc1": nn.Linear(math.prod(shape), 512),
        "relu1": nn.ReLU(),
        "fc2": nn.Linear(512, 256),
        "relu2": nn.ReLU(),
        "fc3": nn.Linear(256, classes),
    }


def lenet(shape: ImageShape, classes: int) -> Layers:
    """LeNet with the widths that Caffe and SINGA give it, and ReLUs."""
    padding = 0 if min(shape[1:]) >= 16 else 2  # a smaller image would be used up
    height, width = shape[1:]
    for _ in range(2):
        height, width = (math.ceil((side + 2 * padding - 4) / 2) for side in (height, width))
    return {
        "conv1": nn.Conv2d(shape.channels, 20, 5, padding=padding),
        "pool1": _halve(),
        "relu1": nn.ReLU(),
        "conv2": nn.Conv2d(20, 50, 5, padding=padding),
        "pool2": _halve(),
        "relu2": nn.ReLU(),
        "flatten": nn.Flatten(),
        "fc1": nn.Linear(50 * height * width, 500),
        "relu3": nn.ReLU(),
        "fc2": nn.Linear(500, classes),
    }


def convnet(shape: ImageShape, classes: int) -> Layers:
    """Six batch-normalised convolutions: 7.5 million multiply-adds on a 28 x 28 image."""
    layers: Layers = {}
    inputs = shape.channels
    for number, width in enumerate((16, 32, 64), 1):
        layers[f"stage{number}"] = nn.Sequential(
            *_normalised(inputs, width), *_normalised(width, width), _halve()
        )
        inputs = width
    return layers | {
        "flatten": nn.Flatten(),
        "dropout": nn.Dropout(0.25),
        "fc1": nn.Linear(inputs * _area_at_an_eighth(shape), 128),
        "relu": nn.ReLU(),
        "fc2": nn.Linear(128, classes),
    }


def cifar_alexnet(shape: ImageShape, classes: int) -> Layers:
    """Krizhevsky's network for CIFAR-10, as SINGA has it."""
    return {
        "conv1": nn.Conv2d(shape.channels, 32, 5, padding=2),
        "pool1": nn.MaxPool2d(3, 2, padding=1),
        "relu1": nn.ReLU(),
        "lrn1": nn.LocalResponseNorm(3, alpha=5e-5),
        "conv2": nn.Conv2d(32, 32, 5, padding=2),
        "relu2": nn.ReLU(),
        "pool2": nn.AvgPool2d(3, 2, padding=1),
        "lrn2": nn.LocalResponseNorm(3, alpha=5e-5),
        "conv3": nn.Conv2d(32, 64, 5, padding=2),
        "relu3": nn.ReLU(),
        "pool3": nn.AvgPool2d(3, 2, padding=1),
        "flatten": nn.Flatten(),
        "fc": nn.Linear(64 * _area_at_an_eighth(shape), classes),
    }


def cifar_vgg(shape: ImageShape, classes: int) -> Layers:
    """VGG-16's convolutions with batch norm and dropout, as SINGA has them for CIFAR-10."""
    layers: Layers = {}
    inputs = shape.channels
    for number, (width, depth) in enumerate([(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)], 1):
        stage = _normalised(inputs, width)
        for _ in range(depth - 1):
            stage += [nn.Dropout(0.3 if number == 1 else 0.4), *_normalised(width, width)]
        layers[f"stage{number}"] = nn.Sequential(*stage, _halve())
        inputs = width
    classifier = nn.Sequential(
        nn.Dropout(0.5),
        nn.Linear(512, 512, bias=False),
        nn.BatchNorm1d(512),
        nn.ReLU(),
        nn.Dropout(0.5),
        nn.Linear(512, classes),
    )
    return layers | global_average() | {"classifier": classifier}


def alexnet(shape: ImageShape, classes: int, dropout: float = 0.5) -> Layers:
    """Krizhevsky (2014), with torchvision's names."""
    features = nn.Sequential(
        *(nn.Conv2d(shape.channels, 64, 11, stride=4, padding=2), nn.ReLU(), nn.MaxPool2d(3, 2)),
        *(nn.Conv2d(64, 192, 5, padding=2), nn.ReLU(), nn.MaxPool2d(3, 2)),
        *(nn.Conv2d(192, 384, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(384, 256, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(256, 256, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 2)),
    )
    classifier = nn.Sequential(
        *(nn.Dropout(dropout), nn.Linear(256 * 6 * 6, 4096), nn.ReLU()),
        *(nn.Dropout(dropout), nn.Linear(4096, 4096), nn.ReLU()),
        nn.Linear(4096, classes),
    )
    return _with_classifier(features, 6, classifier)


def vgg(shape: ImageShape, classes: int, depth: int, batch_norm: bool) -> Layers:
    """Simonyan and Zisserman (2014), with torchvision's names."""
    features = vgg_features(shape.channels, depth, batch_norm)
    return _with_classifier(features, 7, vgg_classifier(classes))


def vgg_features(inputs: int, depth: int, batch_norm: bool) -> nn.Sequential:
    features = nn.Sequential()
    for width, length in zip((64, 128, 256, 512, 512), VGG_STAGES[depth], strict=True):
        for _ in range(length):
            features.append(nn.Conv2d(inputs, width, 3, padding=1))
            features.extend([nn.BatchNorm2d(width), nn.ReLU()] if batch_norm else [nn.ReLU()])
            inputs = width
        features.append(nn.MaxPool2d(2))
    return features


def vgg_classifier(classes: int, dropout: float = 0.5) -> nn.Sequential:
    return nn.Sequential(
        *(nn.Linear(512 * 7 * 7, 4096), nn.ReLU(), nn.Dropout(dropout)),
        *(nn.Linear(4096, 4096), nn.ReLU(), nn.Dropout(dropout)),
        nn.Linear(4096, classes),
    )


def _normalised(inputs: int, outputs: int) -> list[nn.Module]:
    return [convolution(inputs, outputs, 3), nn.BatchNorm2d(outputs), nn.ReLU()]


def _halve() -> nn.Module:
    """Rounding up keeps the last row of an odd size, and never leaves nothing."""
    return nn.MaxPool2d(2, ceil_mode=True)


def _area_at_an_eighth(shape: ImageShape) -> int:
    return math.ceil(shape.height / 8) * math.ceil(shape.width / 8)


def _with_classifier(features: nn.Module, side: int, classifier: nn.Module) -> Layers:
    """The pooling brings the map of an image of any size to the `side` that `classifier` reads."""
    return {
        "features": features,
        "avgpool": nn.AdaptiveAvgPool2d(side),
        "flatten": nn.Flatten(),
        "classifier": classifier,
    }
