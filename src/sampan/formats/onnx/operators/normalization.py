"""Normalisation."""

from __future__ import annotations

from typing import Literal

from sampan.core.operations import axis_of
from sampan.core.tensor import Tensor
from sampan.core.tensor.decorators import widened
from sampan.formats.onnx.registry import operator
from sampan.ir.sizes import describe
from sampan.nn import functional as F
from sampan.nn.functional.normalization import moments

# Statistics are kept in float32, or in float64 if the input is. ONNX's number for float32 is 1.
StashType = Literal[1]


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


def _axes_from(x: Tensor, axis: int) -> range:
    return range(axis_of("normalization", axis, x.ndim), x.ndim)
