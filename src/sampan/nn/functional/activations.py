"""Activation functions and dropout, which can both overwrite their input."""

from __future__ import annotations

import math
from collections.abc import Callable

from sampan.core.functions import where
from sampan.core.random import rand
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import laid_out_like
from sampan.core.tensor.decorators import in_float32
from sampan.core.tensor.recording import recorded
from sampan.ir.sizes import describe

sigmoid = Tensor.sigmoid
tanh = Tensor.tanh
softmax = Tensor.softmax
log_softmax = Tensor.log_softmax

# With these, SELU keeps a mean of zero and a variance of one from layer to layer.
_SELU_ALPHA = 1.6732632423543772
_SELU_SCALE = 1.0507009873554805


@recorded
def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """Zeros in place of the negative elements."""
    return _applied(Tensor.relu, input, inplace)


@recorded
def hardtanh(
    input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    """`input` held between two bounds. Unlike `clamp`, it has no gradient on a bound."""
    if min_val > max_val:
        raise ValueError(f"hardtanh: min_val {min_val} is greater than max_val {max_val}")
    if not input.is_floating_point():
        min_val, max_val = int(min_val), int(max_val)
    return _applied(
        lambda x: where(x <= min_val, min_val, where(x >= max_val, max_val, x)), input, inplace
    )


@recorded
def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """`input` held between 0 and 6."""
    return hardtanh(input, 0.0, 6.0, inplace)


@recorded
def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """`input`, times `negative_slope` where it is negative."""
    return _applied(lambda x: where(x > 0, x, x * negative_slope), input, inplace)


@recorded
@in_float32
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """A leaky ReLU with one slope, or with one for each channel, which is dimension 1."""
    if weight.ndim <= 1 and weight.numel() == 1:
        slope = weight.reshape(())
    elif input.ndim > 1 and weight.shape == input.shape[1:2]:
        slope = weight.reshape(-1, *[1] * (input.ndim - 2))
    else:
        raise ValueError(
            f"prelu: weight {describe(weight.shape)} must hold one slope, or one for each "
            f"channel (dimension 1) of input {describe(input.shape)}"
        )
    return where(input > 0, input, input * slope)


@recorded
def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`input`, or `alpha * (exp(input) - 1)` where it is negative."""
    # An overflow in the branch that is not taken would reach the gradient as 0 * inf.
    return _applied(lambda x: where(x > 0, x, alpha * x.clamp(max=0).expm1()), input, inplace)


@recorded
@in_float32
def celu(input: Tensor, alpha: float = 1.0) -> Tensor:
    """`input`, or `alpha * (exp(input / alpha) - 1)` where it is negative."""
    if alpha == 0:
        raise ValueError("celu: alpha cannot be zero")
    return where(input > 0, input, alpha * (input.clamp(max=0) / alpha).expm1())


@recorded
def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """The scaled ELU of self-normalising networks."""
    return _applied(lambda x: _SELU_SCALE * elu(x, _SELU_ALPHA), input, inplace)


@recorded
@in_float32
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """`input` times the normal distribution function of it, exactly or by "tanh"."""
    if approximate == "none":
        gate = (input * math.sqrt(0.5)).erf()
    elif approximate == "tanh":
        gate = (math.sqrt(2 / math.pi) * (input + 0.044715 * input**3)).tanh()
    else:
        raise ValueError(f"gelu: approximate must be 'none' or 'tanh', not {approximate!r}")
    return 0.5 * input * (1 + gate)


@recorded
def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """`input * sigmoid(input)`."""
    return _applied(lambda x: x * x.sigmoid(), input, inplace)


@recorded
@in_float32
def mish(input: Tensor) -> Tensor:
    """`input * tanh(softplus(input))`."""
    return input * log_one_plus_exp(input).tanh()


@recorded
@in_float32
def hardsigmoid(input: Tensor) -> Tensor:
    """`relu6(input + 3) / 6`."""
    return relu6(input + 3) / 6


@recorded
@in_float32
def hardswish(input: Tensor) -> Tensor:
    """`input * hardsigmoid(input)`."""
    return input * hardsigmoid(input)


@recorded
@in_float32
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`log(1 + exp(beta * input)) / beta`, or `input` where `beta * input` passes `threshold`."""
    if beta == 0:
        raise ValueError("softplus: beta cannot be zero")
    scaled = input * beta
    return where(scaled > threshold, input, log_one_plus_exp(scaled) / beta)


@recorded
@in_float32
def logsigmoid(input: Tensor) -> Tensor:
    """The logarithm of the sigmoid, without underflow."""
    return -log_one_plus_exp(-input)


@recorded
@in_float32
def softsign(input: Tensor) -> Tensor:
    """`input / (1 + abs(input))`."""
    return input / (1 + input.abs())


def log_one_plus_exp(x: Tensor) -> Tensor:
    """This never overflows. `abs` in place of the second `where` would lose the slope at zero."""
    is_positive = x > 0
    return where(is_positive, x, 0.0) + where(is_positive, -x, x).exp().log1p()


@recorded
def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each element with probability `p`, and scale the rest to keep the expected value."""
    check_probability("dropout", p)
    return _dropped(input, p, input.shape, inplace) if training and p else input


@recorded
def dropout2d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Dropout of whole channels, in a batch of images."""
    check_probability("dropout2d", p)
    if input.ndim != 4:
        raise ValueError(
            f"dropout2d: input {describe(input.shape)} must have the shape "
            "(batch, channels, height, width)"
        )
    return _dropped(input, p, (*input.shape[:2], 1, 1), inplace) if training and p else input


def check_probability(owner: str, p: float, name: str = "the probability") -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"{owner}: {name} {p} is not between 0 and 1")


def require_floats(owner: str, input: Tensor) -> None:
    if not input.is_floating_point():
        raise TypeError(f"{owner}: the input must be floating point, not {input.dtype.name}")


def _applied(function: Callable[[Tensor], Tensor], input: Tensor, inplace: bool) -> Tensor:
    """`function(input)`, perhaps written over `input`. A copy keeps what the gradient reads."""
    return input.copy_(_call(function, input.clone())) if inplace else _call(function, input)


def _dropped(input: Tensor, p: float, mask_shape: tuple[int, ...], inplace: bool) -> Tensor:
    require_floats("dropout", input)
    is_kept = rand(mask_shape, device=input.device) >= p
    scale = 1 / (1 - p) if p < 1 else 0.0
    return _applied(lambda x: laid_out_like(where(is_kept, x * scale, 0.0), [x]), input, inplace)


@in_float32
def _call(function: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    return function(input)
