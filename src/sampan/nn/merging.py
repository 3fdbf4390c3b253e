"""Layers that join the branches of a network, and that make branches."""

from __future__ import annotations

from collections.abc import Sequence

from sampan.core.functions import cat
from sampan.core.operations import axis_of
from sampan.core.tensor import Tensor
from sampan.core.tensor.decorators import in_float32
from sampan.ir.sizes import describe
from sampan.nn import functional as F
from sampan.nn.module import Module


class Add(Module):
    """The sum of inputs of one shape. It does not broadcast, which would hide a wrong branch."""

    @in_float32
    def forward(self, input: Tensor, *others: Tensor) -> Tensor:
        for other in others:
            if other.shape != input.shape:
                raise ValueError(
                    f"Add: the shapes {describe(input.shape)} and {describe(other.shape)} differ"
                )
        return sum(others, input)


class Concat(Module):
    """Its inputs, joined along `dim`."""

    def __init__(self, dim: int = 1) -> None:
        self.dim = dim

    def forward(self, input: Tensor, *others: Tensor) -> Tensor:
        return cat([input, *others], self.dim)

    def extra_repr(self) -> str:
        return f"dim={self.dim}"


class Slice(Module):
    """`start:stop:step` of `dim`, by Python's rules."""

    def __init__(
        self, start: int = 0, stop: int | None = None, step: int = 1, dim: int = 1
    ) -> None:
        if step < 1:
            raise ValueError(f"Slice: the step must be positive, not {step}")
        self.start = start
        self.stop = stop
        self.step = step
        self.dim = dim

    def forward(self, input: Tensor) -> Tensor:
        before = [slice(None)] * axis_of("Slice", self.dim, input.ndim)
        return input[(*before, slice(self.start, self.stop, self.step))]

    def extra_repr(self) -> str:
        return f"{self.start}, {self.stop}, step={self.step}, dim={self.dim}"


class Split(Module):
    """Its input cut along `dim`, into pieces of `split_size` or of the listed sizes."""

    def __init__(self, split_size: int | Sequence[int], dim: int = 1) -> None:
        self.split_size = split_size
        self.dim = dim

    def forward(self, input: Tensor) -> tuple[Tensor, ...]:
        return input.split(self.split_size, self.dim)

    def extra_repr(self) -> str:
        return f"{self.split_size}, dim={self.dim}"


class Crop(Module):
    """Its input with the last dimensions cut to the sizes of `like`, each from its offset."""

    def __init__(self, offsets: Sequence[int]) -> None:
        self.offsets = tuple(offsets)

    def forward(self, input: Tensor, like: Tensor) -> Tensor:
        for dim, offset in enumerate(self.offsets, -len(self.offsets)):
            if offset < 0 or offset + like.size(dim) > input.size(dim):
                raise ValueError(
                    f"Crop: {describe(like.shape)} at the offsets {self.offsets} "
                    f"does not lie inside {describe(input.shape)}"
                )
            input = input.narrow(dim, offset, like.size(dim))
        return input

    def extra_repr(self) -> str:
        return f"{self.offsets}"


class CosineSimilarity(Module):
    """`F.cosine_similarity` as a layer."""

    def __init__(self, dim: int = 1, eps: float = 1e-8) -> None:
        self.dim = dim
        self.eps = eps

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return F.cosine_similarity(x1, x2, self.dim, self.eps)


class PairwiseDistance(Module):
    """`F.pairwise_distance` as a layer."""

    def __init__(self, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> None:
        self.norm = p
        self.eps = eps
        self.keepdim = keepdim

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return F.pairwise_distance(x1, x2, self.norm, self.eps, self.keepdim)
