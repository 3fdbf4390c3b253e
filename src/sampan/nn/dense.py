"""Dense layers."""

from __future__ import annotations

import math
from typing import Unpack

from sampan.core.tensor import Tensor
from sampan.nn import functional as F
from sampan.nn.module import Module, Placement
from sampan.nn.parameter import uniform_parameter


class Linear(Module):
    """`input @ weight.T + bias`, with a weight of shape (out_features, in_features)."""

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, **placement: Unpack[Placement]
    ) -> None:
        self.in_features = in_features
        self.out_features = out_features
        bound = 1 / math.sqrt(in_features) if in_features > 0 else 0.0
        self.weight = uniform_parameter(out_features, in_features, bound=bound)
        self.bias = uniform_parameter(out_features, bound=bound) if bias else None
        self._place(placement)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}"
