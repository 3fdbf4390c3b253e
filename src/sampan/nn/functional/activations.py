"""Activation functions."""

from __future__ import annotations

import math

from sampan.core.tensor import Tensor

relu = Tensor.relu
sigmoid = Tensor.sigmoid
tanh = Tensor.tanh
softmax = Tensor.softmax
log_softmax = Tensor.log_softmax


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "none":
        gate = (input * math.sqrt(0.5)).erf()
    elif approximate == "tanh":
        gate = (math.sqrt(2 / math.pi) * (input + 0.044715 * input**3)).tanh()
    else:
        raise ValueError(f"gelu: approximate must be 'none' or 'tanh', not {approximate!r}")
    return 0.5 * input * (1 + gate)
