"""Losses as modules."""

from __future__ import annotations

from sampan.core.tensor import Tensor
from sampan.nn import functional as F
from sampan.nn.module import Module


class CrossEntropyLoss(Module):
    def __init__(self, *, ignore_index: int = -100, reduction: str = "mean") -> None:
        self.ignore_index = ignore_index
        self.reduction = reduction

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(
            input, target, ignore_index=self.ignore_index, reduction=self.reduction
        )
