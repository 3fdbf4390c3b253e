"""The image networks by name."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from sampan.nn.parameter import uninitialized
from sampan.zoo.images import inception, plain, resnet
from sampan.zoo.images.network import ImageNetwork, ImageShape, Layers, Preprocessing

Builder = Callable[[ImageShape, int], Layers]


class Architecture(NamedTuple):
    """A network, and the data that it was designed for."""

    layers: Builder
    size: int
    channels: int
    classes: int
    preprocessing: Preprocessing | None = None  # that its published weights usually expect
    smallest: int = 1  # side that its pooling leaves anything of


def _mnist(layers: Builder) -> Architecture:
    return Architecture(layers, size=28, channels=1, classes=10)


def _cifar(layers: Builder) -> Architecture:
    return Architecture(layers, size=32, channels=3, classes=10)


def _imagenet(
    layers: Builder, preprocessing: Preprocessing | None = None, smallest: int = 1
) -> Architecture:
    preprocessing = preprocessing or Preprocessing()
    return Architecture(layers, preprocessing.size, 3, 1000, preprocessing, smallest)


_centred = partial(Preprocessing, mean=(0.5,) * 3, std=(0.5,) * 3)  # pixels from -1 to 1

IMAGE_NETWORKS: Mapping[str, Architecture] = {
    "mlp": _mnist(plain.mlp),
    "lenet": _mnist(plain.lenet),
    "convnet": _mnist(plain.convnet),
    "cifar_alexnet": _cifar(plain.cifar_alexnet),
    "cifar_vgg": _cifar(plain.cifar_vgg),
    **{f"resnet{n}": _cifar(partial(resnet.cifar_resnet, depth=n)) for n in (20, 32, 44, 56, 110)},
    **{f"resnet{n}": _imagenet(partial(resnet.resnet, depth=n)) for n in resnet.RESNET_STAGES},
    **{
        f"wide_resnet{n}_2": _imagenet(partial(resnet.resnet, depth=n, widening=2))
        for n in (50, 101)
    },
    **{
        f"resnetv2_{n}": _imagenet(
            partial(resnet.resnetv2, depth=n), _centred(crop_share=0.95, interpolation="bicubic")
        )
        for n in resnet.RESNET_STAGES
    },
    "alexnet": _imagenet(plain.alexnet, smallest=63),
    **{
        f"vgg{n}{suffix}": _imagenet(
            partial(plain.vgg, depth=n, batch_norm=bool(suffix)), smallest=32
        )
        for suffix in ("", "_bn")
        for n in plain.VGG_STAGES
    },
    **{
        f"densenet{n}": _imagenet(partial(resnet.densenet, depth=n), smallest=29)
        for n in resnet.DENSENET_PLANS
    },
    # torchvision's GoogLeNet undoes the usual normalisation and applies this one, inside itself.
    "googlenet": _imagenet(inception.googlenet, _centred(), smallest=15),
    "inception_v4": _imagenet(
        inception.inception_v4, _centred(299, interpolation="bicubic"), smallest=75
    ),
}


def image_network(
    name: str,
    num_classes: int | None = None,
    in_channels: int | None = None,
    size: int | tuple[int, int] | None = None,
) -> ImageNetwork:
    """A newly initialised network. What is left out is as in the data that it was designed for.

    `size` is the images' side, or their (height, width).
    """
    if name not in IMAGE_NETWORKS:
        raise ValueError(f"there is no image network {name!r}; choose {', '.join(IMAGE_NETWORKS)}")
    architecture = IMAGE_NETWORKS[name]
    classes = architecture.classes if num_classes is None else num_classes
    channels = architecture.channels if in_channels is None else in_channels
    size = architecture.size if size is None else size
    shape = ImageShape(channels, *((size, size) if isinstance(size, int) else size))
    if min(classes, *shape) < 1:
        raise ValueError(
            f"{name}: num_classes {classes}, in_channels {channels} and size {size} "
            "must all be positive"
        )
    if min(shape.height, shape.width) < architecture.smallest:
        raise ValueError(f"{name} needs a size of {architecture.smallest} or more, not {size}")
    with uninitialized():
        network = ImageNetwork(architecture.layers(shape, classes), shape)
    network._initialize()
    return network
