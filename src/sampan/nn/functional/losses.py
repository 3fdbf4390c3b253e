"""Losses. A mean over nothing is zero."""

from __future__ import annotations

import math

from sampan.core.functions import where
from sampan.core.operations import fit
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import node_of, wrap
from sampan.core.tensor.creation import arange
from sampan.core.tensor.decorators import in_float32
from sampan.core.tensor.recording import recorded
from sampan.ir import dtypes
from sampan.ir.primitives.indexed import check_index
from sampan.ir.sizes import describe, example
from sampan.nn.functional.activations import check_probability, log_one_plus_exp, require_floats

IGNORE_INDEX = -100  # the target of a position that does not count, such as padding
# PyTorch's limits on the logarithm of a probability, and on its slope
_LOWEST_LOG = -100.0
_STEEPEST_LOG = 1e12


@recorded
@in_float32
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = IGNORE_INDEX,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The loss of logits (N, C, ...) or (C,) against class numbers (N, ...) or ().

    The mean is over the targets that are not ignored, each counting as its class's `weight`.
    A floating-point target of the input's shape holds probabilities, and its mean is a plain one.
    """
    check_reduction("cross_entropy", reduction)
    check_probability("cross_entropy", label_smoothing, "label_smoothing")
    axis = _class_axis("cross_entropy", input, weight)
    if node_of(target).ndim == input.ndim and target.is_floating_point():
        if ignore_index != IGNORE_INDEX:
            raise ValueError("cross_entropy: ignore_index needs class numbers, not probabilities")
        return _reduced(_soft_losses(input, target, axis, weight, label_smoothing), reduction)

    labels = _Labels("cross_entropy", input, target, axis, weight, ignore_index)
    shifted = input - input.detach().amax(axis, keepdim=True)
    log_total = shifted.exp().sum(axis).log()
    losses = labels.weighted(log_total - labels.select(shifted))
    if label_smoothing:
        surprises = _by_class(log_total.unsqueeze(axis) - shifted, weight, axis)
        losses = (1 - label_smoothing) * losses + label_smoothing * surprises.mean(axis)
    return labels.reduced(losses, reduction)


@recorded
@in_float32
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = IGNORE_INDEX,
    reduction: str = "mean",
) -> Tensor:
    """`cross_entropy` for log-probabilities in place of logits, against class numbers."""
    check_reduction("nll_loss", reduction)
    axis = _class_axis("nll_loss", input, weight)
    labels = _Labels("nll_loss", input, target, axis, weight, ignore_index)
    return labels.reduced(labels.weighted(-labels.select(input)), reduction)


@recorded
@in_float32
def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """The loss of probabilities, at most 100 each. One outside [0, 1] gives NaN."""
    name = "binary_cross_entropy"
    target = _paired(name, input, target, reduction).to(input.dtype)
    losses = (target - 1) * _bounded_log(input, of_rest=True) - target * _bounded_log(input)
    if weight is not None:
        losses = losses * _spread(f"{name}: weight", weight, input)
    return _reduced(losses, reduction)


@recorded
@in_float32
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """The same from logits, which cannot saturate. `pos_weight` scales the positives' term."""
    name = "binary_cross_entropy_with_logits"
    target = _paired(name, input, target, reduction).to(input.dtype)
    surprise = log_one_plus_exp(-input)  # -log(sigmoid(input))
    if pos_weight is not None:
        surprise = surprise * (1 + (_spread(f"{name}: pos_weight", pos_weight, input) - 1) * target)
    losses = (1 - target) * input + surprise
    if weight is not None:
        losses = losses * _spread(f"{name}: weight", weight, input)
    return _reduced(losses, reduction)


@recorded
@in_float32
def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The squared error."""
    return _reduced((input - _paired("mse_loss", input, target, reduction)).square(), reduction)


@recorded
@in_float32
def l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The absolute error."""
    return _reduced((input - _paired("l1_loss", input, target, reduction)).abs(), reduction)


@recorded
@in_float32
def smooth_l1_loss(
    input: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0
) -> Tensor:
    """The absolute error less `beta / 2`, joined to a parabola where it is under `beta`."""
    if beta < 0:
        raise ValueError(f"smooth_l1_loss: beta {beta} is negative")
    error = (input - _paired("smooth_l1_loss", input, target, reduction)).abs()
    if beta:
        error = where(error < beta, error.clamp(max=beta).square() / (2 * beta), error - beta / 2)
    return _reduced(error, reduction)


@recorded
@in_float32
def kl_div(
    input: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False
) -> Tensor:
    """The terms `target * (log(target) - input)`, where `input` holds log-probabilities.

    The reduction "batchmean" divides their sum by the batch, which gives the mean divergence.
    """
    check_reduction("kl_div", reduction, "batchmean")
    target = _paired("kl_div", input, target, "none")
    if log_target:
        terms = target.exp() * (target - input)
    else:
        terms = target * (target.masked_fill(target == 0, 1).log() - input)
    if reduction == "batchmean":
        return terms.sum() / (max(terms.shape[0], 1) if terms.ndim else 1)
    return _reduced(terms, reduction)


def check_reduction(name: str, reduction: str, *others: str) -> None:
    choices = (*others, "mean", "sum")
    if reduction not in (*choices, "none"):
        raise ValueError(
            f"{name}: reduction must be {', '.join(choices)} or none, not {reduction!r}"
        )


class _Labels:
    """Class numbers, checked against the scores that they select from."""

    def __init__(
        self,
        name: str,
        scores: Tensor,
        target: Tensor,
        axis: int,
        weight: Tensor | None,
        ignore_index: int,
    ) -> None:
        if node_of(target).shape != scores.shape[:axis] + scores.shape[axis + 1 :]:
            raise ValueError(
                f"{name}: target {describe(target.shape)} must have the shape of input "
                f"{describe(scores.shape)} without its classes, which are dimension 1"
            )
        classes = scores.shape[axis]
        self.axis = axis
        self.counted = target != ignore_index
        known = node_of(where(self.counted, target, 0))
        labels = wrap(check_index(known, classes, f"{name}: target"))
        numbers = _along(arange(classes, dtype=dtypes.int32, device=scores.device), axis, scores)
        self.is_label = numbers == labels.int().unsqueeze(axis)
        self.weights = None if weight is None else weight.to(scores.dtype)[labels]

    def select(self, scores: Tensor) -> Tensor:
        """Comparing, unlike a gather, keeps the score and its gradient in the softmax's kernels."""
        return where(self.is_label, scores, 0.0).sum(self.axis)

    def weighted(self, losses: Tensor) -> Tensor:
        return losses if self.weights is None else losses * self.weights

    def reduced(self, losses: Tensor, reduction: str) -> Tensor:
        losses = where(self.counted, losses, 0.0)
        if reduction != "mean":
            return _reduced(losses, reduction)
        if self.weights is None:
            return losses.sum() / self.counted.sum().clamp(min=1)
        total = where(self.counted, self.weights, 0.0).sum()
        return losses.sum() / total.masked_fill(total == 0, 1)


def _soft_losses(
    logits: Tensor, target: Tensor, axis: int, weight: Tensor | None, smoothing: float
) -> Tensor:
    if target.shape != logits.shape:
        raise ValueError(
            f"cross_entropy: a target of probabilities {describe(target.shape)} must have the "
            f"shape of input {describe(logits.shape)}; class numbers must be integers"
        )
    if smoothing:
        target = target * (1 - smoothing) + smoothing / max(logits.shape[axis], 1)
    surprises = -logits.log_softmax(axis)
    is_ruled_out = (surprises == math.inf) & (target == 0)  # which costs nothing, not 0 * inf
    return (_by_class(surprises.masked_fill(is_ruled_out, 0), weight, axis) * target).sum(axis)


def _class_axis(name: str, scores: Tensor, weight: Tensor | None) -> int:
    axis = min(node_of(scores).ndim - 1, 1)
    if axis < 0:
        raise ValueError(f"{name}: the input must have a dimension of classes, but is one number")
    if weight is not None and node_of(weight).shape != (scores.shape[axis],):
        raise ValueError(
            f"{name}: weight {describe(weight.shape)} must have one entry for each of the "
            f"{example(scores.shape[axis])} classes of input {describe(scores.shape)}"
        )
    return axis


def _along(vector: Tensor, axis: int, model: Tensor) -> Tensor:
    return vector.reshape(*vector.shape, *[1] * (model.ndim - axis - 1))


def _by_class(values: Tensor, weight: Tensor | None, axis: int) -> Tensor:
    return values if weight is None else values * _along(weight.to(values.dtype), axis, values)


def _paired(name: str, input: Tensor, target: Tensor, reduction: str) -> Tensor:
    """The checked `target` of an elementwise loss. (N, 1) against (N,) must not make N * N."""
    check_reduction(name, reduction)
    if node_of(target).shape != node_of(input).shape:
        raise ValueError(
            f"{name}: target {describe(target.shape)} must have the shape of input "
            f"{describe(input.shape)}; reshape one of them"
        )
    require_floats(name, input)
    return target


def _spread(name: str, weight: Tensor, input: Tensor) -> Tensor:
    return wrap(fit(name, node_of(weight), input.shape, input.dtype))


def _bounded_log(p: Tensor, of_rest: bool = False) -> Tensor:
    """The logarithm of `p`, or of `1 - p`, with a finite value and a finite slope at zero."""
    x = 1 - p if of_rest else p
    fixed, is_tiny = x.detach(), x < 1 / _STEEPEST_LOG
    near_zero = fixed.log().clamp(min=_LOWEST_LOG) + (x - fixed) * _STEEPEST_LOG
    safe = p.masked_fill(is_tiny, 0.5)
    return where(is_tiny, near_zero, (-safe).log1p() if of_rest else safe.log())


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return losses
    return losses.mean() if reduction == "mean" and losses.numel() else losses.sum()
