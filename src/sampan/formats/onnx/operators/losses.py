"""Losses."""

from __future__ import annotations

from typing import Literal, TypeAlias

from sampan.core.tensor import Tensor
from sampan.formats.onnx.operators.activations import log_softmax
from sampan.formats.onnx.registry import operator
from sampan.nn import functional as F

Reduction: TypeAlias = Literal["mean", "sum", "none"]

_NO_CLASS = -(2**31)  # ONNX ignores no target unless it is told to


@operator("NegativeLogLikelihoodLoss", since=12)
def nll_loss(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = _NO_CLASS,
    reduction: Reduction = "mean",
) -> Tensor:
    return F.nll_loss(x, target, weight, ignore_index=ignore_index, reduction=reduction)


@operator("SoftmaxCrossEntropyLoss", since=12)
def cross_entropy(
    scores: Tensor,
    labels: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = _NO_CLASS,
    reduction: Reduction = "mean",
) -> tuple[Tensor, Tensor]:
    logarithms = log_softmax(scores, 1)
    loss = nll_loss(logarithms, labels, weight, ignore_index=ignore_index, reduction=reduction)
    return loss, logarithms
