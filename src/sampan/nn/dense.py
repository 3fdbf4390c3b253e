"""Dense layers."""

from __future__ import annotations

import math
from typing import Unpack

from sampan.core.tensor import Tensor
from sampan.nn import functional as F
from sampan.nn import init
from sampan.nn.module import Module, Placement
from sampan.nn.parameter import Parameter, blank_parameter


class Linear(Module):
    """`input @ weight.T + bias`, with a weight of shape (out_features, in_features)."""

    bias: Parameter | None

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, **placement: Unpack[Placement]
    ) -> None:
        self.in_features = in_features
        self.out_features = out_features
        self.weight = blank_parameter(out_features, in_features)
        self.register_parameter("bias", blank_parameter(out_features) if bias else None)
        self._place(placement, self.reset_parameters)

    def reset_parameters(self) -> None:
        """Draw the parameters afresh, as the constructor does."""
        reset_by_fan_in(self.weight, self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}"


class Bilinear(Module):
    """`F.bilinear` as a layer, with a weight of shape (out, in1, in2)."""

    bias: Parameter | None

    def __init__(
        self,
        in1_features: int,
        in2_features: int,
        out_features: int,
        bias: bool = True,
        **placement: Unpack[Placement],
    ) -> None:
        self.in1_features = in1_features
        self.in2_features = in2_features
        self.out_features = out_features
        self.weight = blank_parameter(out_features, in1_features, in2_features)
        self.register_parameter("bias", blank_parameter(out_features) if bias else None)
        self._place(placement, self.reset_parameters)

    def reset_parameters(self) -> None:
        """Draw the parameters afresh, as the constructor does."""
        bound = 1 / math.sqrt(self.in1_features)
        for parameter in self.parameters(recurse=False):
            init.uniform_(parameter, -bound, bound)

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return F.bilinear(input1, input2, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{self.in1_features}, {self.in2_features}, {self.out_features}"


def reset_by_fan_in(weight: Tensor, bias: Tensor | None) -> None:
    """Uniform draws within 1 / sqrt(fan_in), for a weight of shape (out, in, *window)."""
    fan_in = math.prod(weight.shape[1:])
    bound = 1 / math.sqrt(fan_in) if fan_in else 0.0
    init.uniform_(weight, -bound, bound)
    if bias is not None:
        init.uniform_(bias, -bound, bound)
