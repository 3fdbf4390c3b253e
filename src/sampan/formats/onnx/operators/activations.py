"""Activations, the softmax family and dropout."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from sampan.core.functions import where
from sampan.core.operations import axis_of
from sampan.core.random import rand
from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import arange, full
from sampan.core.tensor.decorators import in_float32
from sampan.formats.onnx.operators.arithmetic import declare_unary
from sampan.formats.onnx.operators.axes import along
from sampan.formats.onnx.operators.reductions import log_sum_exp_below_zero
from sampan.formats.onnx.refusals import UnsupportedError
from sampan.formats.onnx.registry import operator
from sampan.ir import dtypes
from sampan.ir.sizes import describe
from sampan.nn import functional as F
from sampan.nn.functional.activations import log_one_plus_exp

_LARGEST_HALF = 65504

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
def _gated(gate: Tensor, value: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
    if gate.shape != value.shape:
        raise ValueError(f"the shapes {describe(gate.shape)} and {describe(value.shape)} differ")
    return activation(gate) * value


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
