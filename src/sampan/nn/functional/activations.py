"""Activation functions and dropout, which can both overwrite their input."""

from __future__ import annotations

import math
from collections.abc import Callable

from sampan.core.functions import where
from sampan.core.random import rand
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import laid_out_like
from sampan.core.tensor.creation import zeros_like
from sampan.core.tensor.decorators import in_float32, numpy_names
from sampan.core.tensor.recording import recorded
from sampan.ir.dtypes import DType
from sampan.ir.sizes import describe

sigmoid = Tensor.sigmoid
tanh = Tensor.tanh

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
def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`input`, or `alpha * (exp(input / alpha) - 1)` where it is negative."""
    if alpha == 0:
        raise ValueError("celu: alpha cannot be zero")
    return _applied(
        lambda x: where(x > 0, x, alpha * (x.clamp(max=0) / alpha).expm1()), input, inplace
    )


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
def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """`input * tanh(softplus(input))`."""
    return _applied(lambda x: x * log_one_plus_exp(x).tanh(), input, inplace)


@recorded
def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """`relu6(input + 3) / 6`."""
    return _applied(lambda x: relu6(x + 3) / 6, input, inplace)


@recorded
def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """`input * hardsigmoid(input)`."""
    return _applied(lambda x: x * hardsigmoid(x), input, inplace)


@recorded
def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """`value` in place of the elements that are at most `threshold`."""
    return _applied(lambda x: x.masked_fill(x <= threshold, value), input, inplace)


@recorded
def rrelu(
    input: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    inplace: bool = False,
) -> Tensor:
    """A leaky ReLU whose slopes are drawn between two bounds in training, and else halfway."""
    if lower > upper:
        raise ValueError(f"rrelu: lower {lower} is greater than upper {upper}")
    if not training:
        return leaky_relu(input, (lower + upper) / 2, inplace)
    slopes = rand(input.shape, device=input.device) * (upper - lower) + lower
    return _applied(lambda x: where(x > 0, x, x * slopes.to(x.dtype)), input, inplace)


def _overwriting(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def in_place(input: Tensor, *args: float, **kwargs: float) -> Tensor:
        return function(input, *args, **kwargs, inplace=True)

    in_place.__name__ = in_place.__qualname__ = f"{function.__name__}_"
    in_place.__doc__ = f"`{function.__name__}`, written over its input."
    return in_place


relu_ = _overwriting(relu)
hardtanh_ = _overwriting(hardtanh)
leaky_relu_ = _overwriting(leaky_relu)
elu_ = _overwriting(elu)
celu_ = _overwriting(celu)
selu_ = _overwriting(selu)
threshold_ = _overwriting(threshold)
rrelu_ = _overwriting(rrelu)


@recorded
def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """Zeros in place of the elements that are within `lambd` of zero."""
    return input.masked_fill(input.abs() <= lambd, 0)


@recorded
@in_float32
def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """Each element moved towards zero by `lambd`, but not past it."""
    if lambd < 0:
        raise ValueError(f"softshrink: lambd {lambd} is negative")
    return where(input.abs() <= lambd, 0.0, input - input.sign() * lambd)


@recorded
@in_float32
def tanhshrink(input: Tensor) -> Tensor:
    """`input - tanh(input)`."""
    return input - input.tanh()


@recorded
@in_float32
def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half along `dim`, times the sigmoid of the second."""
    if input.size(dim) % 2:
        raise ValueError(f"glu: dimension {dim} of input {describe(input.shape)} must be even")
    half = input.size(dim) // 2
    return input.narrow(dim, 0, half) * input.narrow(dim, half, half).sigmoid()


@recorded
@numpy_names
def softmax(input: Tensor, dim: int | None = None, *, dtype: DType | None = None) -> Tensor:
    """Without `dim`, PyTorch's old rule holds: 0 for one or three dimensions, and else 1."""
    return input.softmax(_softmax_dim(input, dim), dtype=dtype)


@recorded
@numpy_names
def log_softmax(input: Tensor, dim: int | None = None, *, dtype: DType | None = None) -> Tensor:
    """The logarithm of `softmax`, without underflow."""
    return input.log_softmax(_softmax_dim(input, dim), dtype=dtype)


@recorded
def softmin(input: Tensor, dim: int | None = None, *, dtype: DType | None = None) -> Tensor:
    """`softmax(-input)`."""
    return softmax(-input, dim, dtype=dtype)


@recorded
@in_float32
def gumbel_softmax(logits: Tensor, tau: float = 1, hard: bool = False, *, dim: int = -1) -> Tensor:
    """A relaxed draw of a class. With `hard` it is one-hot, and keeps the relaxed gradient."""
    uniform = rand(logits.shape, dtype=logits.dtype, device=logits.device).clamp(min=1e-30)
    soft = ((logits - (-uniform.log()).log()) / tau).softmax(dim)
    if not hard:
        return soft
    return zeros_like(soft).scatter(dim, soft.argmax(dim, keepdim=True), 1.0) + (
        soft - soft.detach()
    )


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


@recorded
def dropout1d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Dropout of whole channels of (N, C, L) or (C, L)."""
    return _without_channels("dropout1d", 1, input, p, training, inplace)


@recorded
def dropout3d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Dropout of whole channels of (N, C, D, H, W) or (C, D, H, W)."""
    return _without_channels("dropout3d", 3, input, p, training, inplace)


@recorded
def alpha_dropout(
    input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False
) -> Tensor:
    """The dropout for SELU, which keeps a mean of zero and a variance of one."""
    check_probability("alpha_dropout", p)
    return _saturated(input, p, input.shape, inplace) if training and p else input


@recorded
def feature_alpha_dropout(
    input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False
) -> Tensor:
    """`alpha_dropout` of whole channels of (N, C, ...)."""
    check_probability("feature_alpha_dropout", p)
    mask_shape = (*input.shape[:2], *[1] * (input.ndim - 2))
    return _saturated(input, p, mask_shape, inplace) if training and p else input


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


def _without_channels(
    name: str, axes: int, input: Tensor, p: float, training: bool, inplace: bool
) -> Tensor:
    check_probability(name, p)
    if input.ndim - axes not in (1, 2):
        raise ValueError(
            f"{name}: input {describe(input.shape)} must have {axes + 1} or {axes + 2} dimensions"
        )
    mask_shape = (*input.shape[:-axes], *[1] * axes)
    return _dropped(input, p, mask_shape, inplace) if training and p else input


def _saturated(input: Tensor, p: float, mask_shape: tuple[int, ...], inplace: bool) -> Tensor:
    """Dropped elements take SELU's lowest value, and all are then standardised again."""
    is_kept = rand(mask_shape, device=input.device) >= p
    lowest = -_SELU_SCALE * _SELU_ALPHA
    scale = ((1 - p) * (1 + p * lowest**2)) ** -0.5 if p < 1 else 0.0
    return _applied(lambda x: (where(is_kept, x, lowest) - p * lowest) * scale, input, inplace)


def _softmax_dim(input: Tensor, dim: int | None) -> int:
    return int(input.ndim not in (0, 1, 3)) if dim is None else dim


@in_float32
def _call(function: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    return function(input)
