"""Spectral normalisation of a layer's weight."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from sampan.core.autograd import no_grad
from sampan.core.creation import randn
from sampan.core.tensor import Tensor
from sampan.nn import functional as F
from sampan.nn.convolution import ConvTranspose1d, ConvTranspose2d
from sampan.nn.module import Module
from sampan.nn.parameter import Parameter

Layer = TypeVar("Layer", bound=Module)


def spectral_norm(
    module: Layer,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> Layer:
    """Make `module` divide a weight by its largest singular value, and return `module`.

    The parameter becomes `weight_orig`. Each call in training refines the singular vectors
    `weight_u` and `weight_v`. `dim` is that of the layer's outputs in the weight.
    """
    weight = getattr(module, name, None)
    if not isinstance(weight, Parameter):
        raise ValueError(f"spectral_norm: {type(module).__name__} has no parameter {name!r}")
    if n_power_iterations < 1:
        raise ValueError(f"spectral_norm: n_power_iterations {n_power_iterations} is not positive")
    if dim is None:
        dim = int(isinstance(module, ConvTranspose1d | ConvTranspose2d))
    sizes = _matrix(weight, dim).shape
    delattr(module, name)
    module.register_parameter(f"{name}_orig", weight)
    setattr(module, name, weight.detach())  # through which initializers still reach it
    for letter, size in zip("uv", sizes, strict=True):
        start = randn(size, dtype=weight.dtype, device=weight.device)
        module.register_buffer(f"{name}_{letter}", F.normalize(start, dim=0, eps=eps))
    module.forward = _NormalizedForward(module, module.forward, name, n_power_iterations, eps, dim)
    return module


@dataclass(eq=False)
class _NormalizedForward:
    """An object, since a closure would go on calling the original from a copy of the module."""

    module: Module
    forward: Callable[..., Any]
    name: str
    iterations: int
    eps: float
    dim: int

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        weight, u, v = (getattr(self.module, f"{self.name}_{x}") for x in ("orig", "u", "v"))
        matrix = _matrix(weight, self.dim)
        with no_grad():
            for _ in range(self.iterations if self.module.training else 0):
                v.copy_(F.normalize(u @ matrix, dim=0, eps=self.eps))
                u.copy_(F.normalize(matrix @ v, dim=0, eps=self.eps))
        # Copies, since another call may refine them before this one's backward pass
        setattr(self.module, self.name, weight / u.clone().dot(matrix @ v.clone()))
        return self.forward(*args, **kwargs)


def _matrix(weight: Tensor, dim: int) -> Tensor:
    """(outputs, all else), with the other dimensions in their order."""
    others = [axis for axis in range(weight.ndim) if axis != dim % weight.ndim]
    return weight.permute(dim, *others).reshape(weight.shape[dim], -1)
