"""Weight norm and spectral norm as parametrizations, which is PyTorch's newer form of them."""

from __future__ import annotations

from typing import Any

from sampan.core.tensor import Tensor
from sampan.nn import functional as F
from sampan.nn.module import Module
from sampan.nn.utils.normalized_weights import (
    as_matrix,
    norm_except,
    output_dim,
    refine,
    singular_value,
    unit_vectors,
    with_lengths,
)
from sampan.nn.utils.parametrize import Layer, register_parametrization

__all__ = ["spectral_norm", "weight_norm"]

_FIRST_ITERATIONS = 15  # PyTorch's


def weight_norm(module: Layer, name: str = "weight", dim: int | None = 0) -> Layer:
    """Learn a weight as a length and a direction. It loads the older form's state dicts too."""
    register_parametrization(module, name, _WeightNorm(dim), unsafe=True)
    module.register_load_state_dict_pre_hook(_Renaming(name))
    return module


def spectral_norm(
    module: Layer,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> Layer:
    """Divide a weight by its largest singular value, of which each read refines the estimate."""
    weight = getattr(module, name, None)
    if not isinstance(weight, Tensor):
        raise ValueError(f"spectral_norm: {type(module).__name__} has no parameter {name!r}")
    if n_power_iterations < 1:
        raise ValueError(f"spectral_norm: n_power_iterations {n_power_iterations} is not positive")
    dim = output_dim(module) if dim is None else dim
    return register_parametrization(
        module, name, _SpectralNorm(weight, n_power_iterations, dim, eps)
    )


class _WeightNorm(Module):
    def __init__(self, dim: int | None) -> None:
        self.dim = dim

    def forward(self, lengths: Tensor, direction: Tensor) -> Tensor:
        return with_lengths(direction, lengths, self.dim)

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return norm_except(weight, self.dim), weight


class _Renaming:
    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, module: Module, state: dict[str, Any], prefix: str, *others: Any) -> None:
        for number, letter in enumerate("gv"):
            if (old := f"{prefix}{self._name}_{letter}") in state:
                state[f"{prefix}parametrizations.{self._name}.original{number}"] = state.pop(old)


class _SpectralNorm(Module):
    _u: Tensor
    _v: Tensor

    def __init__(self, weight: Tensor, n_power_iterations: int, dim: int, eps: float) -> None:
        self.n_power_iterations = n_power_iterations
        self.dim = dim
        self.eps = eps
        if weight.ndim > 1:
            matrix = as_matrix(weight.detach(), dim)
            for name, vector in zip(("_u", "_v"), unit_vectors(matrix, eps), strict=True):
                self.register_buffer(name, vector)
            refine(matrix, self._u, self._v, _FIRST_ITERATIONS, eps)

    def forward(self, weight: Tensor) -> Tensor:
        if weight.ndim == 1:
            return F.normalize(weight, dim=0, eps=self.eps)
        matrix = as_matrix(weight, self.dim)
        refine(matrix, self._u, self._v, self.n_power_iterations if self.training else 0, self.eps)
        return weight / singular_value(matrix, self._u, self._v)

    def right_inverse(self, weight: Tensor) -> Tensor:
        return weight
