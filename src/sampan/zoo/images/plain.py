"""AlexNet (Krizhevsky 2014) and VGG (Simonyan and Zisserman 2014), with torchvision's names."""

from __future__ import annotations

from sampan import nn
from sampan.zoo.images.network import ImageShape, Layers

# By depth, the number of convolutions in each stage
VGG_STAGES = {11: (1, 1, 2, 2, 2), 13: (2, 2, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}


def alexnet(shape: ImageShape, classes: int) -> Layers:
    features = nn.Sequential(
        *(nn.Conv2d(shape.channels, 64, 11, stride=4, padding=2), nn.ReLU(), nn.MaxPool2d(3, 2)),
        *(nn.Conv2d(64, 192, 5, padding=2), nn.ReLU(), nn.MaxPool2d(3, 2)),
        *(nn.Conv2d(192, 384, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(384, 256, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(256, 256, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 2)),
    )
    classifier = nn.Sequential(
        *(nn.Dropout(), nn.Linear(256 * 6 * 6, 4096), nn.ReLU()),
        *(nn.Dropout(), nn.Linear(4096, 4096), nn.ReLU()),
        nn.Linear(4096, classes),
    )
    return _joined(features, 6, classifier)


def vgg(shape: ImageShape, classes: int, depth: int, batch_norm: bool) -> Layers:
    features = nn.Sequential()
    inputs = shape.channels
    for width, length in zip((64, 128, 256, 512, 512), VGG_STAGES[depth], strict=True):
        for _ in range(length):
            features.append(nn.Conv2d(inputs, width, 3, padding=1))
            features.extend([nn.BatchNorm2d(width), nn.ReLU()] if batch_norm else [nn.ReLU()])
            inputs = width
        features.append(nn.MaxPool2d(2))
    classifier = nn.Sequential(
        *(nn.Linear(512 * 7 * 7, 4096), nn.ReLU(), nn.Dropout()),
        *(nn.Linear(4096, 4096), nn.ReLU(), nn.Dropout()),
        nn.Linear(4096, classes),
    )
    return _joined(features, 7, classifier)


def _joined(features: nn.Module, side: int, classifier: nn.Module) -> Layers:
    """The pooling brings the map of an image of any size to the `side` that `classifier` reads."""
    return {
        "features": features,
        "avgpool": nn.AdaptiveAvgPool2d(side),
        "flatten": nn.Flatten(),
        "classifier": classifier,
    }
