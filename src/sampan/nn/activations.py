"""Activation layers."""

from __future__ import annotations

from typing import Unpack

from sampan.core.tensor import Tensor
from sampan.ir.sizes import describe
from sampan.nn import functional as F
from sampan.nn.init import constant_
from sampan.nn.module import FunctionLayer, Module, Placement
from sampan.nn.parameter import blank_parameter


class _Overwriting(Module):
    _is_one_operation = True

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace


class ReLU(_Overwriting):
    """`F.relu` as a layer."""

    def forward(self, input: Tensor) -> Tensor:
        return F.relu(input, self.inplace)


class LeakyReLU(Module):
    """`F.leaky_relu` as a layer."""

    _is_one_operation = True

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope = negative_slope
        self.inplace = inplace

    def forward(self, input: Tensor) -> Tensor:
        return F.leaky_relu(input, self.negative_slope, self.inplace)

    def extra_repr(self) -> str:
        return f"negative_slope={self.negative_slope}"


class PReLU(Module):
    """A leaky ReLU that learns one slope, or one for each channel."""

    def __init__(
        self, num_parameters: int = 1, init: float = 0.25, **placement: Unpack[Placement]
    ) -> None:
        self.num_parameters = num_parameters
        self.init = init
        self.weight = blank_parameter(num_parameters)
        self._place(placement, self.reset_parameters)

    def reset_parameters(self) -> None:
        """Set every slope to `init`."""
        constant_(self.weight, self.init)

    def forward(self, input: Tensor) -> Tensor:
        return F.prelu(input, self.weight)

    def extra_repr(self) -> str:
        return f"num_parameters={self.num_parameters}"


class ELU(Module):
    """`F.elu` as a layer."""

    _is_one_operation = True

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha = alpha
        self.inplace = inplace

    def forward(self, input: Tensor) -> Tensor:
        return F.elu(input, self.alpha, self.inplace)

    def extra_repr(self) -> str:
        return f"alpha={self.alpha}"


class SELU(_Overwriting):
    """`F.selu` as a layer."""

    def forward(self, input: Tensor) -> Tensor:
        return F.selu(input, self.inplace)


class GELU(Module):
    """`F.gelu` as a layer."""

    _is_one_operation = True

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, input: Tensor) -> Tensor:
        return F.gelu(input, self.approximate)

    def extra_repr(self) -> str:
        return f"approximate={self.approximate!r}"


class SiLU(_Overwriting):
    """`F.silu` as a layer."""

    def forward(self, input: Tensor) -> Tensor:
        return F.silu(input, self.inplace)


class Softplus(Module):
    """`F.softplus` as a layer."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta = beta
        self.threshold = threshold

    def forward(self, input: Tensor) -> Tensor:
        return F.softplus(input, self.beta, self.threshold)

    def extra_repr(self) -> str:
        return f"beta={self.beta}, threshold={self.threshold}"


class Softsign(Module):
    """`F.softsign` as a layer."""

    def forward(self, input: Tensor) -> Tensor:
        return F.softsign(input)


class Hardtanh(Module):
    """`F.hardtanh` as a layer."""

    _is_one_operation = True

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        self.min_val = min_val
        self.max_val = max_val
        self.inplace = inplace

    def forward(self, input: Tensor) -> Tensor:
        return F.hardtanh(input, self.min_val, self.max_val, self.inplace)

    def extra_repr(self) -> str:
        return f"min_val={self.min_val}, max_val={self.max_val}"


class ReLU6(Hardtanh):
    """`F.relu6` as a layer."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__(0.0, 6.0, inplace)

    def extra_repr(self) -> str:
        return ""


class Tanh(Module):
    """`F.tanh` as a layer."""

    _is_one_operation = True

    def forward(self, input: Tensor) -> Tensor:
        return input.tanh()


class Sigmoid(Module):
    """`F.sigmoid` as a layer."""

    _is_one_operation = True

    def forward(self, input: Tensor) -> Tensor:
        return input.sigmoid()


class Softmax(Module):
    """`F.softmax` as a layer."""

    def __init__(self, dim: int | None = None) -> None:
        self.dim = dim

    def forward(self, input: Tensor) -> Tensor:
        return F.softmax(input, self.dim)

    def extra_repr(self) -> str:
        return f"dim={self.dim}"


class LogSoftmax(Module):
    """`F.log_softmax` as a layer."""

    def __init__(self, dim: int | None = None) -> None:
        self.dim = dim

    def forward(self, input: Tensor) -> Tensor:
        return F.log_softmax(input, self.dim)

    def extra_repr(self) -> str:
        return f"dim={self.dim}"


class Softmin(FunctionLayer):
    """`F.softmin` as a layer."""

    _function = F.softmin
    _settings = ("dim",)

    def __init__(self, dim: int | None = None) -> None:
        self.dim = dim


class Softmax2d(Module):
    """The softmax over the channels of each pixel."""

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim not in (3, 4):
            raise ValueError(
                f"Softmax2d: input {describe(input.shape)} must be (N, C, H, W) or (C, H, W)"
            )
        return input.softmax(-3)


class CELU(FunctionLayer):
    """`F.celu` as a layer."""

    _function = F.celu
    _settings = ("alpha", "inplace")

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha = alpha
        self.inplace = inplace


class Mish(FunctionLayer):
    """`F.mish` as a layer."""

    _function = F.mish
    _settings = ("inplace",)

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace


class Hardswish(FunctionLayer):
    """`F.hardswish` as a layer."""

    _function = F.hardswish
    _settings = ("inplace",)

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace


class Hardsigmoid(FunctionLayer):
    """`F.hardsigmoid` as a layer."""

    _function = F.hardsigmoid
    _settings = ("inplace",)

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace


class Threshold(FunctionLayer):
    """`F.threshold` as a layer."""

    _function = F.threshold
    _settings = ("threshold", "value", "inplace")

    def __init__(self, threshold: float, value: float, inplace: bool = False) -> None:
        self.threshold = threshold
        self.value = value
        self.inplace = inplace


class GLU(FunctionLayer):
    """`F.glu` as a layer."""

    _function = F.glu
    _settings = ("dim",)

    def __init__(self, dim: int = -1) -> None:
        self.dim = dim


class LogSigmoid(FunctionLayer):
    """`F.logsigmoid` as a layer."""

    _function = F.logsigmoid


class Hardshrink(FunctionLayer):
    """`F.hardshrink` as a layer."""

    _function = F.hardshrink
    _settings = ("lambd",)

    def __init__(self, lambd: float = 0.5) -> None:
        self.lambd = lambd


class Softshrink(FunctionLayer):
    """`F.softshrink` as a layer."""

    _function = F.softshrink
    _settings = ("lambd",)

    def __init__(self, lambd: float = 0.5) -> None:
        self.lambd = lambd


class Tanhshrink(FunctionLayer):
    """`F.tanhshrink` as a layer."""

    _function = F.tanhshrink


class RReLU(FunctionLayer):
    """`F.rrelu` as a layer."""

    _function = F.rrelu
    _settings = ("lower", "upper", "training", "inplace")

    def __init__(self, lower: float = 1 / 8, upper: float = 1 / 3, inplace: bool = False) -> None:
        self.lower = lower
        self.upper = upper
        self.inplace = inplace
