"""Dropout layers."""

from __future__ import annotations

from sampan.core.tensor import Tensor
from sampan.nn import functional as F
from sampan.nn.functional.activations import check_probability
from sampan.nn.module import Module


class DropoutBase(Module):
    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        check_probability(type(self).__name__, p)
        self.p = p
        self.inplace = inplace

    def extra_repr(self) -> str:
        return f"p={self.p}"


class Dropout(DropoutBase):
    """`F.dropout` as a layer, which does nothing in evaluation mode."""

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout(input, self.p, self.training, self.inplace)


class Dropout2d(DropoutBase):
    """Drops whole channels of each image."""

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout2d(input, self.p, self.training, self.inplace)


class Dropout1d(DropoutBase):
    """`F.dropout1d` as a layer."""

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout1d(input, self.p, self.training, self.inplace)


class Dropout3d(DropoutBase):
    """`F.dropout3d` as a layer."""

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout3d(input, self.p, self.training, self.inplace)


class AlphaDropout(DropoutBase):
    """`F.alpha_dropout` as a layer."""

    def forward(self, input: Tensor) -> Tensor:
        return F.alpha_dropout(input, self.p, self.training)  # in PyTorch too, never in place


class FeatureAlphaDropout(DropoutBase):
    """`F.feature_alpha_dropout` as a layer."""

    def forward(self, input: Tensor) -> Tensor:
        return F.feature_alpha_dropout(input, self.p, self.training)
