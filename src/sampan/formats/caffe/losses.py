"""Caffe's losses, which divide by other counts than those of `nn`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sampan.core.functions import where
from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import arange
from sampan.formats.caffe.schema import Fields
from sampan.nn import functional as F
from sampan.nn.functional.losses import IGNORE_INDEX

_LEAST_PROBABILITY = 1e-20  # Caffe's floor under a logarithm
_LEAST_SQUARE = 1e-12  # under a distance's root, whose slope at zero is infinite


@dataclass(frozen=True)
class Loss:
    """A term of the objective. Calling it with its `inputs` gives its value, before `weight`."""

    name: str
    type: str  # Caffe's, or "Sum" for any other layer that has a loss_weight
    inputs: tuple[str, ...]  # values of the network, and targets from the data
    weight: float = 1.0
    options: Mapping[str, Any] = field(default_factory=dict)

    def __call__(self, *inputs: Tensor) -> Tensor:
        if self.type == "Sum":
            return inputs[0].sum()
        return KINDS[self.type].function(*inputs, **self.options)


def read_loss(layer: Fields, inputs: list[str]) -> Loss:
    kind = KINDS[layer.type]
    layer.require_only(kind.groups)
    if len(inputs) != kind.bottoms or len(layer.top) > 1 or len(layer.loss_weight) > 1:
        raise ValueError(f"it must have {kind.bottoms} bottoms, and at most one top and weight")
    weight = layer.loss_weight[0] if layer.loss_weight else 1.0
    return Loss(layer.name, layer.type, tuple(inputs), weight, _options(layer))


def _options(layer: Fields) -> dict[str, Any]:
    if layer.type == "HingeLoss":
        return {"norm": layer.hinge_loss_param.norm}
    if layer.type == "ContrastiveLoss":
        given = layer.contrastive_loss_param
        return {"margin": given.margin, "legacy_version": given.legacy_version}
    if "loss_param" not in KINDS[layer.type].groups:
        return {}
    given, is_softmax = layer.loss_param, layer.type == "SoftmaxWithLoss"
    older = "VALID" if given.get("normalize", is_softmax) else "BATCH_SIZE"
    return {
        "normalization": given.get("normalization", older),
        "ignore_label": given.get("ignore_label"),
        **({"axis": layer.softmax_param.axis} if is_softmax else {}),
    }


def _softmax(
    scores: Tensor, labels: Tensor, normalization: str, ignore_label: int | None, axis: int
) -> Tensor:
    classes = scores.size(axis)
    outer = scores.flatten(0, axis).shape[0] // classes
    scores, labels = scores.reshape(outer, classes, -1), labels.long().reshape(outer, -1)
    ignored = IGNORE_INDEX if ignore_label is None else ignore_label
    losses = F.cross_entropy(scores, labels, ignore_index=ignored, reduction="none")
    return _normalized(losses, labels != ignored, normalization)


def _sigmoid(
    scores: Tensor, targets: Tensor, normalization: str, ignore_label: int | None
) -> Tensor:
    scores, targets = _rows(scores), _rows(targets).to(scores.dtype)
    losses = F.binary_cross_entropy_with_logits(scores, targets, reduction="none")
    counted = targets != (float("inf") if ignore_label is None else ignore_label)
    return _normalized(where(counted, losses, 0.0), counted, normalization)


def _normalized(losses: Tensor, counted: Tensor, normalization: str) -> Tensor:
    if normalization == "VALID":
        return losses.sum() / counted.sum().clamp(min=1)
    counts = {"FULL": losses.numel(), "BATCH_SIZE": losses.shape[0], "NONE": 1}
    return losses.sum() / counts[normalization]


def _euclidean(first: Tensor, second: Tensor) -> Tensor:
    return _squared_distances(first, second).mean() / 2


def _hinge(scores: Tensor, labels: Tensor, norm: str) -> Tensor:
    scores = _rows(scores)
    is_label = arange(scores.shape[1], device=scores.device) == labels.long().reshape(-1, 1)
    margins = (1 + where(is_label, -scores, scores)).relu()
    return (margins if norm == "L1" else margins.square()).sum(1).mean()


def _multinomial(probabilities: Tensor, labels: Tensor) -> Tensor:
    logs = _rows(probabilities).clamp(min=_LEAST_PROBABILITY).log()
    return F.nll_loss(logs, labels.long().flatten())


def _contrastive(
    first: Tensor, second: Tensor, similar: Tensor, margin: float, legacy_version: bool
) -> Tensor:
    squares = _squared_distances(first, second)
    if legacy_version:
        apart = (margin - squares).relu()
    else:
        apart = (margin - squares.clamp(min=_LEAST_SQUARE).sqrt()).relu().square()
    return where(similar.reshape(squares.shape) != 0, squares, apart).mean() / 2


def _squared_distances(first: Tensor, second: Tensor) -> Tensor:
    return F.mse_loss(_rows(first), _rows(second).to(first.dtype), reduction="none").sum(1)


def _rows(blob: Tensor) -> Tensor:
    return blob.reshape(blob.shape[0], -1)


class _Kind(NamedTuple):
    function: Callable[..., Tensor]
    groups: tuple[str, ...] = ()
    bottoms: int = 2


KINDS = {
    "ContrastiveLoss": _Kind(_contrastive, ("contrastive_loss_param",), 3),
    "EuclideanLoss": _Kind(_euclidean),
    "HingeLoss": _Kind(_hinge, ("hinge_loss_param",)),
    "MultinomialLogisticLoss": _Kind(_multinomial),
    "SigmoidCrossEntropyLoss": _Kind(_sigmoid, ("loss_param",)),
    "SoftmaxWithLoss": _Kind(_softmax, ("loss_param", "softmax_param")),
}
