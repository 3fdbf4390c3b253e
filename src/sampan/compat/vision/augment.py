"""Transforms that pick among many steps at random strengths.

They are AutoAugment (Cubuk et al. 2018), RandAugment (Cubuk et al. 2019) and TrivialAugment
(Müller and Hutter 2021), with torchvision's ranges.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sampan.compat.vision import functional as F
from sampan.compat.vision.functional import Floats, Interpolation, InterpolationMode, Picture
from sampan.compat.vision.transforms import rng
from sampan.core.tensor import Tensor
from sampan.ir import dtypes
from sampan.nn import Module

__all__ = ["AutoAugment", "AutoAugmentPolicy", "RandAugment", "TrivialAugmentWide"]

_ADJUSTMENTS: dict[str, Callable[[Picture, float], Picture]] = {
    "Brightness": F.adjust_brightness,
    "Color": F.adjust_saturation,
    "Contrast": F.adjust_contrast,
    "Sharpness": F.adjust_sharpness,
}
_FIXED: dict[str, Callable[[Picture], Picture]] = {
    "Identity": lambda img: img,
    "AutoContrast": F.autocontrast,
    "Equalize": F.equalize,
    "Invert": F.invert,
}
_STEPS = [  # that RandAugment and TrivialAugment choose from
    *("Identity", "ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate", *_ADJUSTMENTS),
    *("Posterize", "Solarize", "AutoContrast", "Equalize"),
]


class AutoAugmentPolicy(enum.Enum):
    IMAGENET = "imagenet"
    CIFAR10 = "cifar10"
    SVHN = "svhn"


# The paper's 25 pairs for each. A step has its chance in tenths, and any strength in ninths.
_POLICIES = {
    AutoAugmentPolicy.IMAGENET: """
        Posterize:4:8+Rotate:6:9 Solarize:6:5+AutoContrast:6 Equalize:8+Equalize:6
        Posterize:6:7+Posterize:6:6 Equalize:4+Solarize:2:4 Equalize:4+Rotate:8:8
        Solarize:6:3+Equalize:6 Posterize:8:5+Equalize:10 Rotate:2:3+Solarize:6:8
        Equalize:6+Posterize:4:6 Rotate:8:8+Color:4:0 Rotate:4:9+Equalize:6 Equalize:0+Equalize:8
        Invert:6+Equalize:10 Color:6:4+Contrast:10:8 Rotate:8:8+Color:10:2 Color:8:8+Solarize:8:7
        Sharpness:4:7+Invert:6 ShearX:6:5+Equalize:10 Color:4:0+Equalize:6 Equalize:4+Solarize:2:4
        Solarize:6:5+AutoContrast:6 Invert:6+Equalize:10 Color:6:4+Contrast:10:8
        Equalize:8+Equalize:6
    """,
    AutoAugmentPolicy.CIFAR10: """
        Invert:1+Contrast:2:6 Rotate:7:2+TranslateX:3:9 Sharpness:8:1+Sharpness:9:3
        ShearY:5:8+TranslateY:7:9 AutoContrast:5+Equalize:9 ShearY:2:7+Posterize:3:7
        Color:4:3+Brightness:6:7 Sharpness:3:9+Brightness:7:9 Equalize:6+Equalize:5
        Contrast:6:7+Sharpness:6:5 Color:7:7+TranslateX:5:8 Equalize:3+AutoContrast:4
        TranslateY:4:3+Sharpness:2:6 Brightness:9:6+Color:2:8 Solarize:5:2+Invert:0
        Equalize:2+AutoContrast:6 Equalize:2+Equalize:6 Color:9:9+Equalize:6
        AutoContrast:8+Solarize:2:8 Brightness:1:3+Color:7:0 Solarize:4:5+AutoContrast:9
        TranslateY:9:9+TranslateY:7:9 AutoContrast:9+Solarize:8:3 Equalize:8+Invert:1
        TranslateY:7:9+AutoContrast:9
    """,
    AutoAugmentPolicy.SVHN: """
        ShearX:9:4+Invert:2 ShearY:9:8+Invert:7 Equalize:6+Solarize:6:6 Invert:9+Equalize:6
        Equalize:6+Rotate:9:3 ShearX:9:4+AutoContrast:8 ShearY:9:8+Invert:4 ShearY:9:5+Solarize:2:6
        Invert:9+AutoContrast:8 Equalize:6+Rotate:9:3 ShearX:9:4+Solarize:3:3 ShearY:8:8+Invert:7
        Equalize:9+TranslateY:6:6 Invert:9+Equalize:6 Contrast:3:3+Rotate:8:4
        Invert:8+TranslateY:0:2 ShearY:7:6+Solarize:4:8 Invert:6+Rotate:8:4
        ShearY:3:7+TranslateX:9:3 ShearX:1:6+Invert:6 Solarize:7:2+TranslateY:6:7
        ShearY:8:4+Invert:8 ShearX:7:9+TranslateY:8:3 ShearY:8:5+AutoContrast:7 ShearX:7:2+Invert:1
    """,
}


class _Augment(Module):
    interpolation: Interpolation
    fill: Floats | None

    # At full strength
    _shear, _degrees, _factor, _lost_bits = 0.3, 30, 0.9, 4

    def _reach(self, side: int) -> float:
        return side * 150 / 331

    def _step(self, img: Picture, name: str, strength: float) -> Picture:
        """`strength` is from 0 to 1. The direction is drawn here."""
        if isinstance(img, Tensor) and img.dtype is not dtypes.uint8:
            raise TypeError(f"{type(self).__name__} takes PIL images, or tensors of uint8")
        if name in _FIXED:
            return _FIXED[name](img)
        if name == "Posterize":
            return F.posterize(img, 8 - round(strength * self._lost_bits))
        if name == "Solarize":
            return F.solarize(img, round(255 * (1 - strength), 6))
        signed = strength if rng.random() < 0.5 else -strength
        if name in _ADJUSTMENTS:
            return _ADJUSTMENTS[name](img, 1 + signed * self._factor)
        how: Any = {"interpolation": self.interpolation, "fill": self.fill}
        if name == "Rotate":
            return F.rotate(img, signed * self._degrees, **how)
        axis, amounts = "XY".index(name[-1]), [0.0, 0.0]
        if name.startswith("Shear"):
            amounts[axis] = math.degrees(math.atan(signed * self._shear))
            return F.affine(img, 0, (0, 0), 1, amounts, center=(0, 0), **how)
        amounts[axis] = int(signed * self._reach(F.get_image_size(img)[axis]))
        return F.affine(img, 0, amounts, 1, 0, **how)


@dataclass(eq=False)
class AutoAugment(_Augment):
    policy: AutoAugmentPolicy = AutoAugmentPolicy.IMAGENET
    interpolation: Interpolation = InterpolationMode.NEAREST
    fill: Floats | None = None

    def forward(self, img: Picture) -> Picture:
        for step in rng.choice(_POLICIES[self.policy].split()).split("+"):
            name, chance, *strength = step.split(":")
            if rng.random() < int(chance) / 10:
                img = self._step(img, name, int(*strength) / 9)
        return img


@dataclass(eq=False)
class RandAugment(_Augment):
    num_ops: int = 2
    magnitude: int = 9
    num_magnitude_bins: int = 31
    interpolation: Interpolation = InterpolationMode.NEAREST
    fill: Floats | None = None

    def forward(self, img: Picture) -> Picture:
        if not 0 <= self.magnitude < self.num_magnitude_bins:
            raise ValueError(f"RandAugment: magnitude must be below {self.num_magnitude_bins}")
        for name in rng.choices(_STEPS, k=self.num_ops):
            img = self._step(img, name, self.magnitude / (self.num_magnitude_bins - 1))
        return img


@dataclass(eq=False)
class TrivialAugmentWide(_Augment):
    num_magnitude_bins: int = 31
    interpolation: Interpolation = InterpolationMode.NEAREST
    fill: Floats | None = None

    _shear, _degrees, _factor, _lost_bits = 0.99, 135, 0.99, 6

    def _reach(self, side: int) -> float:
        return 32

    def forward(self, img: Picture) -> Picture:
        bins = self.num_magnitude_bins
        return self._step(img, rng.choice(_STEPS), rng.randrange(bins) / (bins - 1))
