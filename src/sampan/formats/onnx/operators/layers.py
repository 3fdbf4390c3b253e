"""Activations, the softmax family, dropout, normalisation and losses."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, TypeAlias

from sampan.core.functions import where
from sampan.core.operations import axis_of
from sampan.core.random import rand
from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import arange, full
from sampan.core.tensor.decorators import in_float32, widened
from sampan.formats.onnx.limits import UnsupportedError
from sampan.formats.onnx.operators.arithmetic import declare_unary, log_sum_exp_below_zero
from sampan.formats.onnx.operators.shapes import along
from sampan.formats.onnx.registry import operator
from sampan.ir import dtypes
from sampan.ir.sizes import describe
from sampan.nn import functional as F
from sampan.nn.functional.activations import log_one_plus_exp
from sampan.nn.functional.normalization import moments

# Statistics are kept in float32, or in float64 if the input is. ONNX's number for float32 is 1.
StashType = Literal[1]
Reduction: TypeAlias = Literal["mean", "sum", "none"]

_LARGEST_HALF = 65504
_NO_CLASS = -(2**31)  # ONNX ignores no target unless it is told to

declare_unary("Relu", F.relu)
declare_unary("Sigmoid", F.sigmoid)
declare_unary("Tanh", F.tanh)
declare_unary("Softsign", F.softsign)
declare_unary("Softplus", in_float32(log_one_plus_exp))
declare_unary("Mish", in_float32(F.mish))
declare_unary("HardSwish", in_float32(F.hardswish))


@operator("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return F.leaky_relu(x, alpha)


@operator("PRelu")
def prelu(x: Tensor, slope: Tensor, *, opset: int) -> Tensor:
    if opset < 7 and slope.ndim == 1:  # one for each channel
        return F.prelu(x, slope)
    return where(x > 0, x, x * slope.expand(x.shape))


@operator("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.elu(x, alpha)


@operator("Celu", since=12)
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return in_float32(F.celu)(x, alpha)


@operator("Selu", since=6)
def selu(x: Tensor, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Tensor:
    return gamma * F.elu(x, alpha)


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return F.hardtanh(x * alpha + beta, 0.0, 1.0)


@operator("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return where(x > alpha, x, 0)


@operator("Shrink", since=9)
def shrink(x: Tensor, *, lambd: float = 0.5, bias: float = 0.0) -> Tensor:
    return where(x < -lambd, x + bias, where(x > lambd, x - bias, 0)).to(x.dtype)


@operator("Gelu")
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return in_float32(F.gelu)(x, approximate)


@operator("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * (x * alpha).sigmoid()


@operator("GeGLU")
def geglu(a: Tensor, b: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return _gated(a, b, lambda gate: F.gelu(gate, approximate))


@operator("SwiGLU")
def swiglu(a: Tensor, b: Tensor, *, alpha: float = 1.0) -> Tensor:
    return _gated(a, b, lambda gate: swish(gate, alpha=alpha))


@in_float32
def log_softmax(x: Tensor, axis: int) -> Tensor:
    """The logarithm of a near certainty is not rounded to zero."""
    shifted = x - x.detach().amax(axis, keepdim=True)
    return shifted - log_sum_exp_below_zero(shifted, [axis])


def _softmax(x: Tensor, axis: int) -> Tensor:
    """In float16 it rounds where the standard's definition does, unless the sum could overflow."""
    if x.dtype is not dtypes.float16 or x.shape[axis] > _LARGEST_HALF:
        return F.softmax(x, axis)
    powers = (x - x.detach().amax(axis, keepdim=True)).exp()
    return powers / powers.sum(axis, keepdim=True)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    positions = along(arange(x.shape[axis]), axis, x.ndim)
    return (positions == x.argmax(axis, keepdim=True)).to(x.dtype)


def _declare_softmax(name: str, function: Callable[[Tensor, int], Tensor]) -> None:
    @operator(name, since=13)
    def over_axis(x: Tensor, *, axis: int = -1) -> Tensor:
        axis = axis_of(name, axis, x.ndim)
        return function(x, axis) if x.size(axis) > 0 else x

    @operator(name)
    def from_axis_on(x: Tensor, *, axis: int = 1) -> Tensor:
        return over_axis(x.flatten(axis)).reshape(x.shape)


_declare_softmax("Softmax", _softmax)
_declare_softmax("LogSoftmax", log_softmax)
_declare_softmax("Hardmax", _hardmax)


@operator("Dropout")
def dropout(
    x: Tensor,
    ratio: float = 0.5,
    training_mode: bool = False,
    *,
    seed: int | None = None,
    is_test: bool = False,  # of opsets before 7; the network's mode takes its place
    opset: int,
    training: bool,
) -> tuple[Tensor, Tensor]:
    """It drops while the network trains, and always if the graph itself says so."""
    if not 0 <= ratio < 1:
        raise ValueError(f"the ratio {ratio} must be at least 0 and less than 1")
    if training_mode and ratio and seed is not None:
        raise UnsupportedError("a seed with training_mode is not supported; use sampan.manual_seed")
    mask_type = dtypes.bool_ if opset >= 10 else x.dtype
    if not (ratio and (training or training_mode)):
        return x, full((), 1, dtype=mask_type).expand(x.shape)
    is_kept = rand(x.shape, device=x.device) >= ratio
    return where(is_kept, x * (1 / (1 - ratio)), 0.0), is_kept.to(mask_type)


@operator("BatchNormalization", buffers=("mean", "variance"))
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: bool = False,
    spatial: Literal[1] = 1,
    is_test: bool = False,  # of opsets before 7; the network's mode takes its place
    training: bool,
) -> list[Tensor]:
    """The batch's statistics are used while the network trains, and always if the graph says so.

    Only a network that trains changes the stored ones.
    """
    updated = []
    if training_mode:
        pairs = zip((mean, variance), moments(widened(x), [0, *range(2, x.ndim)]), strict=True)
        updated = [
            (old * momentum + new.reshape(old.shape) * (1 - momentum)).to(old.dtype)
            for old, new in pairs
        ]
    if training_mode and not training:
        y = F.batch_norm(x, None, None, scale, bias, training=True, eps=epsilon)
    else:
        y = F.batch_norm(x, mean, variance, scale, bias, training, 1 - momentum, epsilon)
    return [y.to(x.dtype), *updated]


@operator("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return F.group_norm(x, x.size(1), scale, bias, epsilon)


@operator("GroupNormalization", since=18)
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    epsilon: float = 1e-5,
    num_groups: int,
    stash_type: StashType = 1,
    opset: int,
) -> Tensor:
    if opset < 21 and scale.shape == (num_groups,):  # one for each group, rather than each channel
        shape = num_groups, x.size(1) // num_groups
        scale, bias = (vector[:, None].expand(shape).flatten() for vector in (scale, bias))
    return F.group_norm(x, num_groups, scale, bias, epsilon)


@operator("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: StashType = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    wide = widened(x)
    mean, variance = moments(wide, _axes_from(x, axis))
    factor = (variance + epsilon).rsqrt()
    y = ((wide - mean) * factor).to(x.dtype) * scale.expand(x.shape)
    return y if bias is None else y + bias.expand(x.shape), mean.float(), factor.float()


@operator("RMSNormalization", since=23)
def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: StashType = 1
) -> Tensor:
    normalized = F.rms_norm(x, x.shape[_axes_from(x, axis).start :], eps=epsilon)
    return normalized.to(scale.dtype) * scale.expand(x.shape)


@operator("LpNormalization")
def norm(x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    length = x.norm(p, axis, keepdim=True)
    return x / length.masked_fill(length == 0, 1)


@operator("MeanVarianceNormalization", since=9)
def standardize(x: Tensor, *, axes: list[int] | None = None, epsilon: float = 1e-9) -> Tensor:
    wide, chosen = widened(x), [0, 2, 3] if axes is None else axes or None
    deviation = wide.std(chosen, correction=0, keepdim=True)
    return ((wide - wide.mean(chosen, keepdim=True)) / (deviation + epsilon)).to(x.dtype)


@operator("LRN")
def local_response_norm(
    x: Tensor, *, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0, size: int
) -> Tensor:
    if x.ndim < 3 or size < 1:
        raise ValueError(f"the input {describe(x.shape)} needs three axes, and a positive size")
    useful = min(size, 2 * int(x.shape[1]) + 1)  # a wider window has no more channels in it
    alpha *= useful / size
    if useful % 2:
        return F.local_response_norm(x, useful, alpha, beta, bias)
    # An even window reaches further forward, where PyTorch's reaches further back.
    return F.local_response_norm(x.flip(1), useful, alpha, beta, bias).flip(1)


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


@in_float32
def _gated(gate: Tensor, value: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
    if gate.shape != value.shape:
        raise ValueError(f"the shapes {describe(gate.shape)} and {describe(value.shape)} differ")
    return activation(gate) * value


def _axes_from(x: Tensor, axis: int) -> range:
    return range(axis_of("normalization", axis, x.ndim), x.ndim)
