"""Layers that pool padded sequences."""

from __future__ import annotations

from sampan.core.tensor import Tensor
from sampan.nn import functional as F
from sampan.nn.functional.pooling import Lengths, check_pooling_mode
from sampan.nn.module import Module


class SequencePool(Module):
    """The max, mean, sum, first or last of each row's real steps; see `F.sequence_pool`."""

    def __init__(self, mode: str = "max", batch_first: bool = False) -> None:
        check_pooling_mode("SequencePool", mode)
        self.mode = mode
        self.batch_first = batch_first

    def forward(self, input: Tensor, lengths: Lengths | None = None) -> Tensor:
        return F.sequence_pool(input, lengths, self.mode, self.batch_first)

    def extra_repr(self) -> str:
        return f"{self.mode!r}, batch_first={self.batch_first}"
