"""`torchvision.models` by name, with the weights that torchvision publishes."""

from __future__ import annotations

import enum
import fnmatch
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from sampan import nn
from sampan.compat import hub
from sampan.compat.vision import functional as F
from sampan.compat.vision.networks import (
    VGG,
    AlexNet,
    BasicBlock,
    Bottleneck,
    DenseNet,
    GoogLeNet,
    MobileNetV2,
    ResNet,
    in_place,
)
from sampan.core.tensor import Tensor
from sampan.formats.weights.readers import read_weights
from sampan.nn.parameter import uninitialized
from sampan.zoo.images import plain
from sampan.zoo.images.network import Preprocessing
from sampan.zoo.images.published import class_names, in_our_names
from sampan.zoo.images.resnet import DENSENET_PLANS, RESNET_STAGES

__all__ = [  # and, from the table below, each model and its weights
    *("VGG", "AlexNet", "DenseNet", "GoogLeNet", "MobileNetV2", "ResNet", "WeightsEnum"),
    *("get_model", "get_model_builder", "get_model_weights", "get_weight", "list_models"),
]

WEIGHTS_URL = "https://download.pytorch.org/models/"


@dataclass(eq=False)
class ImageClassification(nn.Module):
    """How the images were prepared on which some weights were evaluated."""

    crop_size: int = 224
    resize_size: int = 256
    mean: tuple[float, ...] = Preprocessing.mean
    std: tuple[float, ...] = Preprocessing.std
    interpolation: F.Interpolation = F.InterpolationMode.BILINEAR
    antialias: bool | None = True

    def forward(self, img: F.Picture) -> Tensor:
        img = F.resize(img, self.resize_size, self.interpolation, None, self.antialias)
        img = F.center_crop(img, self.crop_size)
        pixels = img if isinstance(img, Tensor) else F.pil_to_tensor(img)
        return F.normalize(F.convert_image_dtype(pixels), self.mean, self.std)


class WeightsEnum(enum.Enum):
    """A value is the name of a file, which ends with the start of its SHA-256."""

    @property
    def url(self) -> str:
        return f"{WEIGHTS_URL}{self.value}"

    @property
    def transforms(self) -> Callable[..., nn.Module]:
        is_recent = self.name.endswith("V2") or self.value.startswith("resnext101_64x4d")
        return partial(ImageClassification, resize_size=232 if is_recent else 256)

    @property
    def meta(self) -> dict[str, Any]:
        return {"categories": class_names({}, 1000)}

    def get_state_dict(self, progress: bool = True, check_hash: bool = True) -> dict[str, Tensor]:
        """From PyTorch's own cache. A file that is downloaded into it is always checked."""
        return read_weights(hub.cached(self.url, progress=progress))


def _resnet(depth: int, **options: Any) -> nn.Module:
    block = Bottleneck if depth >= 50 else BasicBlock
    return ResNet(block, RESNET_STAGES[depth], **options)


def _vgg(depth: int, batch_norm: bool, **options: Any) -> nn.Module:
    return VGG(in_place(plain.vgg_features(3, depth, batch_norm)), **options)


def _densenet(depth: int, **options: Any) -> nn.Module:
    growth, lengths = DENSENET_PLANS[depth]
    return DenseNet(growth, lengths, 2 * growth, **options)


def _resnext(depth: int, groups: int, width: int) -> Callable[..., nn.Module]:
    return partial(_resnet, depth, groups=groups, width_per_group=width)


# Each model's builder, and what follows its name in that of each version of its weights
_MODELS: dict[str, tuple[Callable[..., nn.Module], str]] = {
    "AlexNet": (AlexNet, "owt-7be5be79"),
    "GoogLeNet": (GoogLeNet, "1378be20"),
    "MobileNet_V2": (MobileNetV2, "b0353104 7ebf99e0"),
    "DenseNet121": (partial(_densenet, 121), "a639ec97"),
    "DenseNet161": (partial(_densenet, 161), "8d451a50"),
    "DenseNet169": (partial(_densenet, 169), "b2777c0a"),
    "DenseNet201": (partial(_densenet, 201), "c1103571"),
    "ResNet18": (partial(_resnet, 18), "f37072fd"),
    "ResNet34": (partial(_resnet, 34), "b627a593"),
    "ResNet50": (partial(_resnet, 50), "0676ba61 11ad3fa6"),
    "ResNet101": (partial(_resnet, 101), "63fe2227 cd907fc2"),
    "ResNet152": (partial(_resnet, 152), "394f9c45 f82ba261"),
    "ResNeXt50_32X4D": (_resnext(50, 32, 4), "7cdf4587 1a0047aa"),
    "ResNeXt101_32X8D": (_resnext(101, 32, 8), "8ba56ff5 110c445d"),
    "ResNeXt101_64X4D": (_resnext(101, 64, 4), "173b62eb"),
    "Wide_ResNet50_2": (_resnext(50, 1, 128), "95faca4d 9ba9bcbe"),
    "Wide_ResNet101_2": (_resnext(101, 1, 128), "32ee1156 d733dc28"),
    "VGG11": (partial(_vgg, 11, False), "8a719046"),
    "VGG11_BN": (partial(_vgg, 11, True), "6002323d"),
    "VGG13": (partial(_vgg, 13, False), "19584684"),
    "VGG13_BN": (partial(_vgg, 13, True), "abd245e5"),
    "VGG16": (partial(_vgg, 16, False), "397923af"),
    "VGG16_BN": (partial(_vgg, 16, True), "6c64b313"),
    "VGG19": (partial(_vgg, 19, False), "dcbb9e9d"),
    "VGG19_BN": (partial(_vgg, 19, True), "c79401a0"),
}


def _constructor(title: str) -> Callable[..., nn.Module]:
    name, (build, endings) = title.lower(), _MODELS[title]
    versions = {f"IMAGENET1K_V{n}": f"{name}-{x}.pth" for n, x in enumerate(endings.split(), 1)}
    versions["DEFAULT"] = [*versions.values()][-1]
    published: Any = WeightsEnum(f"{title}_Weights", versions, module=__name__)  # type: ignore[call-arg]

    def construct(
        pretrained: Any = False, progress: bool = True, *, weights: Any = None, **options: Any
    ) -> nn.Module:
        weights = weights or pretrained
        if not weights:
            return build(**options)
        if weights is True or isinstance(weights, str):
            weights = published["IMAGENET1K_V1" if weights is True else weights.split(".")[-1]]
        if not isinstance(weights, published):
            raise TypeError(f"{name}: {weights} is not one of {published.__name__}")
        return _with_weights(build, options, weights.get_state_dict(progress))

    construct.__name__ = construct.__qualname__ = name
    globals().update({name: construct, published.__name__: published})
    __all__.extend([name, published.__name__])
    return construct


def _with_weights(
    build: Callable[..., nn.Module], options: dict[str, Any], state: dict[str, Tensor]
) -> nn.Module:
    if options.get("num_classes", 1000) != 1000:
        raise ValueError("published weights have num_classes=1000; replace the last layer later")
    if build is GoogLeNet:
        options = {"transform_input": True, "aux_logits": False} | options
    with uninitialized():
        network = build(**options)
    state = state if options.get("aux_logits") else in_our_names(state)
    # Older files lack the norms' counters.
    counters = {k: v for k, v in network.state_dict().items() if k.endswith("num_batches_tracked")}
    network.load_state_dict(counters | state)
    return network


_CONSTRUCTORS = {title.lower(): _constructor(title) for title in _MODELS}


def list_models(
    module: Any = None,
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
) -> list[str]:
    """All are for classification, so `module` has nothing to choose among."""

    def matching(patterns: str | Iterable[str]) -> set[str]:
        patterns = [patterns] if isinstance(patterns, str) else patterns
        return {name for pattern in patterns for name in fnmatch.filter(_CONSTRUCTORS, pattern)}

    return sorted(matching(include or "*") - matching(exclude or ()))


def get_model_builder(name: str) -> Callable[..., nn.Module]:
    if name.lower() not in _CONSTRUCTORS:
        raise ValueError(f"Sampan has no model {name!r}; choose {', '.join(list_models())}")
    return _CONSTRUCTORS[name.lower()]


def get_model(name: str, **config: Any) -> nn.Module:
    return get_model_builder(name)(**config)


def get_model_weights(name: str | Callable[..., nn.Module]) -> Any:
    wanted = get_model_builder(name if isinstance(name, str) else name.__name__).__name__
    return next(globals()[f"{title}_Weights"] for title in _MODELS if title.lower() == wanted)


def get_weight(name: str) -> Any:
    """By a name such as "ResNet50_Weights.IMAGENET1K_V2"."""
    title, _, version = name.partition("_Weights.")
    return get_model_weights(title)[version]
