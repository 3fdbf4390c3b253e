"""GoogLeNet (Szegedy et al. 2014) with torchvision's names, and Inception v4 (2016) with timm's."""

from __future__ import annotations

from typing import NamedTuple

from sampan import nn
from sampan.core.functions import cat
from sampan.core.tensor import Tensor
from sampan.zoo.images.network import ImageShape, Layers, global_average

# The widths of each module's convolutions, in the order of the paper's table
_GOOGLENET = {
    "3a": (64, 96, 128, 16, 32, 32),
    "3b": (128, 128, 192, 32, 96, 64),
    "4a": (192, 96, 208, 16, 48, 64),
    "4b": (160, 112, 224, 24, 64, 64),
    "4c": (128, 128, 256, 24, 64, 64),
    "4d": (112, 144, 288, 32, 64, 64),
    "4e": (256, 160, 320, 32, 128, 128),
    "5a": (256, 160, 320, 32, 128, 128),
    "5b": (384, 192, 384, 48, 128, 128),
}


class _Unit(NamedTuple):
    """A convolution with its batch norm and ReLU. Unless `padded`, it trims the map's edges."""

    outputs: int
    kernel: tuple[int, int] = (1, 1)
    stride: int = 1
    padded: bool = True

    def reading(self, inputs: int) -> nn.Module:
        padding = [side // 2 for side in self.kernel] if self.padded else 0
        conv = nn.Conv2d(inputs, self.outputs, self.kernel, self.stride, padding, bias=False)
        norm = nn.BatchNorm2d(self.outputs, eps=1e-3)
        return nn.Sequential({"conv": conv, "bn": norm, "relu": nn.ReLU()})


class _Branches(nn.ModuleDict):
    """Gives its input to every branch, and joins their channels."""

    def __init__(self, **branches: nn.Module) -> None:
        super().__init__(branches)

    def forward(self, input: Tensor) -> Tensor:
        return cat([branch(input) for branch in self.values()], dim=1)


def googlenet(shape: ImageShape, classes: int) -> Layers:
    """Without the auxiliary heads. Like torchvision's, it has 3 x 3 for the paper's 5 x 5."""
    layers: Layers = {
        "conv1": _Unit(64, (7, 7), stride=2).reading(shape.channels),
        "maxpool1": nn.MaxPool2d(3, 2, ceil_mode=True),
        "conv2": _Unit(64).reading(64),
        "conv3": _square(192).reading(64),
    }
    inputs = 192
    for name, (direct, narrow2, wide2, narrow3, wide3, pooled) in _GOOGLENET.items():
        if name.endswith("a"):
            stage = int(name[0])
            layers[f"maxpool{stage - 1}"] = nn.MaxPool2d(2 if stage == 5 else 3, 2, ceil_mode=True)
        layers[f"inception{name}"] = _Branches(
            branch1=_Unit(direct).reading(inputs),
            branch2=_chain(inputs, _Unit(narrow2), _square(wide2)),
            branch3=_chain(inputs, _Unit(narrow3), _square(wide3)),
            branch4=nn.Sequential(nn.MaxPool2d(3, 1, padding=1), _Unit(pooled).reading(inputs)),
        )
        inputs = direct + wide2 + wide3 + pooled
    head = {"dropout": nn.Dropout(0.2), "fc": nn.Linear(inputs, classes)}
    return layers | global_average() | head


def inception_v4(shape: ImageShape, classes: int) -> Layers:
    features = nn.Sequential(
        *_chain(shape.channels, _halving(32), _trimming(32), _square(64)),
        _Branches(maxpool=nn.MaxPool2d(3, 2), conv=_halving(96).reading(64)),
        _Branches(
            branch0=_chain(160, _Unit(64), _trimming(96)),
            branch1=_chain(160, _Unit(64), _row(64), _column(64), _trimming(96)),
        ),
        _Branches(conv=_halving(192).reading(192), maxpool=nn.MaxPool2d(3, 2)),
        *(_inception_a() for _ in range(4)),  # (384, 35, 35)
        _Branches(
            branch0=_halving(384).reading(384),
            branch1=_chain(384, _Unit(192), _square(224), _halving(256)),
            branch2=nn.MaxPool2d(3, 2),
        ),
        *(_inception_b() for _ in range(7)),  # (1024, 17, 17)
        _Branches(
            branch0=_chain(1024, _Unit(192), _halving(192)),
            branch1=_chain(1024, _Unit(256), _row(256), _column(320), _halving(320)),
            branch2=nn.MaxPool2d(3, 2),
        ),
        *(_InceptionC() for _ in range(3)),  # (1536, 8, 8)
    )
    return {"features": features, **global_average(), "last_linear": nn.Linear(1536, classes)}


def _inception_a() -> nn.Module:
    return _Branches(
        branch0=_Unit(96).reading(384),
        branch1=_chain(384, _Unit(64), _square(96)),
        branch2=_chain(384, _Unit(64), _square(96), _square(96)),
        branch3=_averaged(384, 96),
    )


def _inception_b() -> nn.Module:
    return _Branches(
        branch0=_Unit(384).reading(1024),
        branch1=_chain(1024, _Unit(192), _row(224), _column(256)),
        branch2=_chain(1024, _Unit(192), _column(192), _row(224), _column(224), _row(256)),
        branch3=_averaged(1024, 128),
    )


class _InceptionC(nn.Module):
    """Its two middle branches each end in a fork."""

    def __init__(self) -> None:
        self.branch0 = _Unit(256).reading(1536)
        self.branch1_0 = _Unit(384).reading(1536)
        self.branch1_1a = _row(256, 3).reading(384)
        self.branch1_1b = _column(256, 3).reading(384)
        self.branch2_0 = _Unit(384).reading(1536)
        self.branch2_1 = _column(448, 3).reading(384)
        self.branch2_2 = _row(512, 3).reading(448)
        self.branch2_3a = _row(256, 3).reading(512)
        self.branch2_3b = _column(256, 3).reading(512)
        self.branch3 = _averaged(1536, 256)

    def forward(self, input: Tensor) -> Tensor:
        short = self.branch1_0(input)
        long = self.branch2_2(self.branch2_1(self.branch2_0(input)))
        forks = [self.branch1_1a(short), self.branch1_1b(short)]
        forks += [self.branch2_3a(long), self.branch2_3b(long)]
        return cat([self.branch0(input), *forks, self.branch3(input)], dim=1)


def _chain(inputs: int, *units: _Unit) -> nn.Sequential:
    widths = [inputs, *(unit.outputs for unit in units)]
    return nn.Sequential(*map(_Unit.reading, units, widths))


def _averaged(inputs: int, outputs: int) -> nn.Module:
    pool = nn.AvgPool2d(3, 1, padding=1, count_include_pad=False)
    return nn.Sequential(pool, _Unit(outputs).reading(inputs))


def _square(outputs: int) -> _Unit:
    return _Unit(outputs, (3, 3))


def _trimming(outputs: int) -> _Unit:
    return _Unit(outputs, (3, 3), padded=False)


def _halving(outputs: int) -> _Unit:
    return _Unit(outputs, (3, 3), stride=2, padded=False)


def _row(outputs: int, length: int = 7) -> _Unit:
    return _Unit(outputs, (1, length))


def _column(outputs: int, length: int = 7) -> _Unit:
    return _Unit(outputs, (length, 1))
