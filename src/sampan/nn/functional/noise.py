"""Dropout."""

from __future__ import annotations

from sampan.core.creation import rand
from sampan.core.functions import where
from sampan.core.tensor import Tensor


def dropout(input: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    if not 0 <= p <= 1:
        raise ValueError(f"dropout: the probability {p} is not between 0 and 1")
    if not training or p == 0:
        return input
    return where(rand(input.shape) >= p, input * (1 / (1 - p) if p < 1 else 0.0), 0.0)
