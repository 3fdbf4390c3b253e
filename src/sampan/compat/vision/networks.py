"""The classes of `torchvision.models`, which programs subclass and take apart.

So they have torchvision's arguments, children and initialisation, and its ReLUs work in place, as
code that keeps a layer's output can tell. Where the zoo's layers allow that, they are the zoo's.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sampan import nn
from sampan.core.tensor import Tensor
from sampan.nn import functional as F
from sampan.zoo.images import inception, plain, resnet
from sampan.zoo.images.network import ImageShape, Preprocessing

__all__ = [
    *("VGG", "AlexNet", "BasicBlock", "Bottleneck", "DenseNet", "GoogLeNet", "GoogLeNetOutputs"),
    *("InvertedResidual", "MobileNetV2", "ResNet", "conv1x1", "conv3x3"),
]

Norm = Callable[[int], nn.Module] | None
Initializer = Callable[[Tensor], object]

_IMAGENET = ImageShape(3, 224, 224)
_he_by_outputs = partial(nn.init.kaiming_normal_, mode="fan_out", nonlinearity="relu")
_small = partial(nn.init.normal_, std=0.01)


def _initialize(network: nn.Module, convolution: Initializer, dense: Initializer | None) -> None:
    """The layers that are given an initializer also get biases of zero."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            initializer = dense if isinstance(layer, nn.Linear) else convolution
            if initializer:
                initializer(layer.weight)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)


def in_place(layers: nn.Module) -> nn.Module:
    for layer in layers.modules():
        if isinstance(layer, nn.ReLU):
            layer.inplace = True
    return layers


def _through(x: Any, layers: Iterable[nn.Module]) -> Any:
    for layer in layers:
        x = layer(x)
    return x


def conv3x3(
    in_planes: int, out_planes: int, stride: int = 1, groups: int = 1, dilation: int = 1
) -> nn.Conv2d:
    return nn.Conv2d(in_planes, out_planes, 3, stride, dilation, dilation, groups, bias=False)


def conv1x1(in_planes: int, out_planes: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(in_planes, out_planes, 1, stride, bias=False)


class _Residual(nn.Module):
    expansion: int
    relu: nn.Module

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: int = 1,
        downsample: nn.Module | None = None,
        groups: int = 1,
        base_width: int = 64,
        dilation: int = 1,
        norm_layer: Norm = None,
    ) -> None:
        inner = planes * base_width // 64 * groups
        middle = partial(conv3x3, stride=stride, groups=groups, dilation=dilation)
        self._build(inplanes, inner, planes * self.expansion, middle, norm_layer or nn.BatchNorm2d)
        self.downsample, self.stride = downsample, stride

    def _build(self, inputs: int, inner: int, outputs: int, middle: Any, norm: Any) -> None:
        raise NotImplementedError

    def _branch(self) -> Sequence[nn.Module]:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Any:
        total = _through(x, self._branch())
        total += x if self.downsample is None else self.downsample(x)
        return self.relu(total)


class BasicBlock(_Residual):
    expansion = 1

    def _build(self, inputs: int, inner: int, outputs: int, middle: Any, norm: Any) -> None:
        self.conv1, self.bn1 = middle(inputs, inner), norm(inner)
        if inner != outputs or self.conv1.groups > 1 or max(self.conv1.dilation) > 1:
            raise ValueError("BasicBlock takes no groups, base_width or dilation; Bottleneck does")
        self.relu = nn.ReLU(inplace=True)
        self.conv2, self.bn2 = conv3x3(inner, outputs), norm(outputs)

    def _branch(self) -> Sequence[nn.Module]:
        return self.conv1, self.bn1, self.relu, self.conv2, self.bn2


class Bottleneck(_Residual):
    expansion = 4

    def _build(self, inputs: int, inner: int, outputs: int, middle: Any, norm: Any) -> None:
        self.conv1, self.bn1 = conv1x1(inputs, inner), norm(inner)
        self.conv2, self.bn2 = middle(inner, inner), norm(inner)
        self.conv3, self.bn3 = conv1x1(inner, outputs), norm(outputs)
        self.relu = nn.ReLU(inplace=True)

    def _branch(self) -> Sequence[nn.Module]:
        first, second = (self.conv1, self.bn1, self.relu), (self.conv2, self.bn2, self.relu)
        return *first, *second, self.conv3, self.bn3


class ResNet(nn.Module):
    def __init__(
        self,
        block: Any,
        layers: Sequence[int],
        num_classes: int = 1000,
        zero_init_residual: bool = False,
        groups: int = 1,
        width_per_group: int = 64,
        replace_stride_with_dilation: Sequence[bool] | None = None,
        norm_layer: Norm = None,
    ) -> None:
        # Subclasses set these, and call `_make_layer` for stages of their own.
        self._norm_layer = norm_layer or nn.BatchNorm2d
        self.inplanes, self.dilation, self.groups, self.base_width = 64, 1, groups, width_per_group

        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), self._norm_layer(64)
        self.relu, self.maxpool = nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
        self.layer1 = self._make_layer(block, 64, layers[0])
        dilated = replace_stride_with_dilation or [False] * 3
        self.layer2, self.layer3, self.layer4 = (
            self._make_layer(block, planes, blocks, stride=2, dilate=dilate)
            for planes, blocks, dilate in zip((128, 256, 512), layers[1:4], dilated, strict=True)
        )
        self.avgpool = nn.AdaptiveAvgPool2d((1, 1))
        self.fc = nn.Linear(512 * block.expansion, num_classes)
        _initialize(self, _he_by_outputs, None)
        for layer in self.modules() if zero_init_residual else ():
            last: Any = layer._branch()[-1] if isinstance(layer, _Residual) else None
            if last is not None and last.weight is not None:
                nn.init.zeros_(last.weight)

    def _make_layer(
        self, block: Any, planes: int, blocks: int, stride: int = 1, dilate: bool = False
    ) -> nn.Sequential:
        norm, outputs, shortcut = self._norm_layer, planes * block.expansion, None
        stride, spread = (1, stride) if dilate else (stride, 1)
        if stride != 1 or self.inplanes != outputs:
            shortcut = nn.Sequential(conv1x1(self.inplanes, outputs, stride), norm(outputs))
        width = self.groups, self.base_width
        first = block(self.inplanes, planes, stride, shortcut, *width, self.dilation, norm)
        self.inplanes, self.dilation = outputs, self.dilation * spread
        later = outputs, planes, 1, None, *width, self.dilation, norm
        return nn.Sequential(first, *(block(*later) for _ in range(blocks - 1)))

    def _forward_impl(self, x: Tensor) -> Any:
        x = _through(x, [self.conv1, self.bn1, self.relu, self.maxpool])
        x = _through(x, [self.layer1, self.layer2, self.layer3, self.layer4, self.avgpool])
        return self.fc(x.flatten(1))

    def forward(self, x: Tensor) -> Any:
        return self._forward_impl(x)


class _Chain(nn.Module):
    features: nn.Module
    avgpool: nn.Module
    classifier: nn.Module

    def forward(self, x: Tensor) -> Any:
        return self.classifier(self.avgpool(self.features(x)).flatten(1))


class AlexNet(_Chain):
    def __init__(self, num_classes: int = 1000, dropout: float = 0.5) -> None:
        layers = plain.alexnet(_IMAGENET, num_classes, dropout)
        for name in ("features", "avgpool", "classifier"):
            self.add_module(name, in_place(layers[name]))


class VGG(_Chain):
    def __init__(
        self,
        features: nn.Module,
        num_classes: int = 1000,
        init_weights: bool = True,
        dropout: float = 0.5,
    ) -> None:
        self.features, self.avgpool = features, nn.AdaptiveAvgPool2d((7, 7))
        self.classifier = in_place(plain.vgg_classifier(num_classes, dropout))
        if init_weights:
            _initialize(self, _he_by_outputs, _small)


class DenseNet(nn.Module):
    def __init__(
        self,
        growth_rate: int = 32,
        block_config: Sequence[int] = (6, 12, 24, 16),
        num_init_features: int = 64,
        bn_size: int = 4,
        drop_rate: float = 0,
        num_classes: int = 1000,
        memory_efficient: bool = False,  # it changes no result
    ) -> None:
        if bn_size != 4 or drop_rate:
            raise NotImplementedError("Sampan's DenseNet has only bn_size=4 and drop_rate=0")
        features, width = resnet.dense_features(3, num_init_features, growth_rate, block_config)
        self.features, self.classifier = in_place(features), nn.Linear(width, num_classes)
        _initialize(self, nn.init.kaiming_normal_, lambda weight: None)

    def forward(self, x: Tensor) -> Any:
        maps = F.relu(self.features(x), inplace=True)
        return self.classifier(F.adaptive_avg_pool2d(maps, 1).flatten(1))


class GoogLeNetOutputs(NamedTuple):
    logits: Tensor
    aux_logits2: Tensor | None
    aux_logits1: Tensor | None


class GoogLeNet(nn.Module):
    def __init__(
        self,
        num_classes: int = 1000,
        aux_logits: bool = True,
        transform_input: bool = False,
        init_weights: bool | None = None,
        *,
        dropout: float = 0.2,
        dropout_aux: float = 0.7,
    ) -> None:
        self.aux_logits, self.transform_input = aux_logits, transform_input
        layers = inception.googlenet(_IMAGENET, num_classes)
        self._body = list(layers)[: list(layers).index("avgpool")]
        for name in self._body:
            self.add_module(name, in_place(layers[name]))
        self.aux1, self.aux2 = (
            _AuxiliaryHead(width, num_classes, dropout_aux) if aux_logits else None
            for width in (512, 528)
        )
        self.avgpool, self.dropout, self.fc = layers["avgpool"], nn.Dropout(dropout), layers["fc"]
        for layer in self.modules() if init_weights is not False else ():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                _small(layer.weight)

    def forward(self, x: Tensor) -> Any:
        if self.transform_input:  # from the usual normalisation to pixels of -1 to 1
            usual = np.array([Preprocessing.mean, Preprocessing.std], np.float32)[..., None, None]
            x = x * (2 * usual[1]) + (2 * usual[0] - 1)
        heads, early = {"inception4a": self.aux1, "inception4d": self.aux2}, {}
        for name in self._body:
            x = getattr(self, name)(x)
            if self.training and (head := heads.get(name)) is not None:
                early[name] = head(x)
        logits = self.fc(self.dropout(self.avgpool(x).flatten(1)))
        if not (self.training and self.aux_logits):
            return logits
        return GoogLeNetOutputs(logits, early.get("inception4d"), early.get("inception4a"))


class _AuxiliaryHead(nn.Module):
    def __init__(self, inputs: int, classes: int, dropout: float) -> None:
        self.conv = nn.Sequential({"conv": conv1x1(inputs, 128), "bn": nn.BatchNorm2d(128, 1e-3)})
        self.fc1, self.fc2 = nn.Linear(128 * 4 * 4, 1024), nn.Linear(1024, classes)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Any:
        x = self.conv(F.adaptive_avg_pool2d(x, 4)).relu().flatten(1)
        return self.fc2(self.dropout(self.fc1(x).relu()))


# From Sandler et al. (2018): each stage's expansion, channels, blocks and stride
_MOBILENET = [
    *((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2)),
    *((6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)),
]


class InvertedResidual(nn.Module):
    def __init__(
        self, inp: int, oup: int, stride: int, expand_ratio: float, norm_layer: Norm = None
    ) -> None:
        norm, wide = norm_layer or nn.BatchNorm2d, round(inp * expand_ratio)
        self.stride, self.out_channels = stride, oup
        self.use_res_connect = stride == 1 and inp == oup
        self.conv = nn.Sequential(
            *([_clipped(conv1x1(inp, wide), norm)] if expand_ratio != 1 else []),
            _clipped(conv3x3(wide, wide, stride, groups=wide), norm),
            *(conv1x1(wide, oup), norm(oup)),
        )

    def forward(self, x: Tensor) -> Any:
        return x + self.conv(x) if self.use_res_connect else self.conv(x)


class MobileNetV2(nn.Module):
    def __init__(
        self,
        num_classes: int = 1000,
        width_mult: float = 1.0,
        inverted_residual_setting: Sequence[Sequence[int]] | None = None,
        round_nearest: int = 8,
        block: Any = None,
        norm_layer: Norm = None,
        dropout: float = 0.2,
    ) -> None:
        block, norm = block or InvertedResidual, norm_layer or nn.BatchNorm2d

        def rounded(exact: float) -> int:
            """To the nearest multiple, or the next if that would lose over a tenth."""
            near = int(exact / round_nearest + 0.5) * round_nearest
            return near + round_nearest * (near < 0.9 * exact)

        width, self.last_channel = rounded(32 * width_mult), rounded(1280 * max(width_mult, 1))
        self.features = nn.Sequential(_clipped(conv3x3(3, width, 2), norm))
        for expansion, channels, count, first_stride in inverted_residual_setting or _MOBILENET:
            for stride in [first_stride, *[1] * count][:count]:
                inputs, width = width, rounded(channels * width_mult)
                layer = block(inputs, width, stride, expand_ratio=expansion, norm_layer=norm)
                self.features.append(layer)
        self.features.append(_clipped(conv1x1(width, self.last_channel), norm))
        head = nn.Linear(self.last_channel, num_classes)
        self.classifier = nn.Sequential(nn.Dropout(dropout), head)
        _initialize(self, _he_by_outputs, _small)

    def forward(self, x: Tensor) -> Any:
        return self.classifier(F.adaptive_avg_pool2d(self.features(x), 1).flatten(1))


def _clipped(convolution: nn.Conv2d, norm: Callable[[int], nn.Module]) -> nn.Module:
    return nn.Sequential(convolution, norm(convolution.out_channels), nn.ReLU6(inplace=True))
