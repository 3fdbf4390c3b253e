"""Arithmetic as layers, for networks that are described by data and so have no `forward`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

from sampan.core.operations import axis_of
from sampan.core.tensor import Tensor
from sampan.core.tensor.decorators import in_float32
from sampan.core.tensor.reductions import root
from sampan.ir.sizes import describe
from sampan.nn import init
from sampan.nn.module import Module
from sampan.nn.parameter import blank_parameter

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "abs": Tensor.abs,
    "exp": Tensor.exp,
    "log": Tensor.log,
    "step": lambda x: (x > 0).to(x.dtype),
}
_PAIRINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": Tensor.add,
    "product": Tensor.mul,
    "max": Tensor.maximum,
}
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "sum": Tensor.sum,
    "mean": Tensor.mean,
    "max": Tensor.amax,
}


class Elementwise(Module):
    """`function(scale * input + shift) ** power`. The function "step" is 1 above zero, else 0."""

    def __init__(
        self, function: str = "identity", scale: float = 1.0, shift: float = 0.0, power: float = 1.0
    ) -> None:
        self.function = _choice("Elementwise", function, _FUNCTIONS)
        self.scale = float(scale)
        self.shift = float(shift)
        self.power = float(power)

    @in_float32
    def forward(self, input: Tensor) -> Tensor:
        output = _FUNCTIONS[self.function](input * self.scale + self.shift)
        return output if self.power == 1 else output**self.power

    def extra_repr(self) -> str:
        return f"{self.function!r}, scale={self.scale}, shift={self.shift}, power={self.power}"


class Combine(Module):
    """The "sum", "product" or "max" of inputs of one shape.

    With `dim`, those after the first may have just some of its dimensions, from `dim` on.
    """

    def __init__(self, operation: str, dim: int | None = None) -> None:
        self.operation = _choice("Combine", operation, _PAIRINGS)
        self.dim = dim

    @in_float32
    def forward(self, input: Tensor, *others: Tensor) -> Tensor:
        aligned = [_aligned("Combine", other, input, self.dim) for other in others]
        return functools.reduce(_PAIRINGS[self.operation], aligned, input)

    def extra_repr(self) -> str:
        return f"{self.operation!r}, dim={self.dim}"


class Affine(Module):
    """`input * weight + bias`, both learnt, whose `shape` is the input's from `dim` on."""

    def __init__(
        self, shape: Sequence[int], dim: int = 1, weight: bool = True, bias: bool = True
    ) -> None:
        self.shape = tuple(shape)
        self.dim = dim
        self.weight = blank_parameter(*self.shape) if weight else None
        self.bias = blank_parameter(*self.shape) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Set the weight to one and the bias to zero."""
        for parameter, value in ((self.weight, 1), (self.bias, 0)):
            if parameter is not None:
                init.constant_(parameter, value)

    @in_float32
    def forward(self, input: Tensor) -> Tensor:
        if self.weight is not None:
            input = input * _aligned("Affine", self.weight, input, self.dim)
        if self.bias is not None:
            input = input + _aligned("Affine", self.bias, input, self.dim)
        return input

    def extra_repr(self) -> str:
        return f"{self.shape}, dim={self.dim}"


class Reduce(Module):
    """The "sum", "mean" or "max" over the dimensions `dim`."""

    def __init__(self, operation: str, dim: int | Sequence[int], keepdim: bool = False) -> None:
        self.operation = _choice("Reduce", operation, _REDUCTIONS)
        self.dim = dim
        self.keepdim = keepdim

    def forward(self, input: Tensor) -> Tensor:
        return _REDUCTIONS[self.operation](input, self.dim, keepdim=self.keepdim)

    def extra_repr(self) -> str:
        return f"{self.operation!r}, dim={self.dim}"


class Standardize(Module):
    """`(input - mean) / (deviation + eps)` over the dimensions `dim`, or without the division."""

    def __init__(self, dim: int | Sequence[int], divide: bool = True, eps: float = 1e-9) -> None:
        self.dim = dim
        self.divide = divide
        self.eps = eps

    @in_float32
    def forward(self, input: Tensor) -> Tensor:
        centred = input - input.mean(self.dim, keepdim=True)
        if not self.divide:
            return centred
        return centred / (root(centred.square().mean(self.dim, keepdim=True), 2) + self.eps)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, divide={self.divide}, eps={self.eps}"


class TopK(Module):
    """The `k` largest values along `dim`, and their indices."""

    def __init__(self, k: int, dim: int = -1) -> None:
        self.k = k
        self.dim = dim

    def forward(self, input: Tensor) -> tuple[Tensor, Tensor]:
        values, indices = input.topk(self.k, self.dim)
        return values, indices

    def extra_repr(self) -> str:
        return f"{self.k}, dim={self.dim}"


def _choice(layer: str, name: str, choices: Mapping[str, object]) -> str:
    if name not in choices:
        raise ValueError(f"{layer}: choose from {', '.join(choices)}, not {name!r}")
    return name


def _aligned(layer: str, part: Tensor, whole: Tensor, dim: int | None) -> Tensor:
    """`part`, shaped to broadcast against the dimensions of `whole` that start at `dim`."""
    start = 0 if dim is None or not part.ndim else axis_of(layer, dim, whole.ndim)
    stop = whole.ndim if dim is None else start + part.ndim
    if part.shape != whole.shape[start:stop]:
        place = "" if dim is None else f" from dimension {dim} on"
        raise ValueError(
            f"{layer}: the shape {describe(part.shape)} is not that of "
            f"{describe(whole.shape)}{place}"
        )
    return part.reshape((*part.shape, *[1] * (whole.ndim - stop)))
