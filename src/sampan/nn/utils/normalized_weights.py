"""Weight norm and spectral norm in PyTorch's older form: a hook sets the weight for each call."""

from __future__ import annotations

from typing import Any, TypeVar

from sampan.core.autograd import no_grad
from sampan.core.random import randn
from sampan.core.tensor import Tensor
from sampan.core.tensor.decorators import in_float32
from sampan.core.tensor.hooks import detach_hooks, hooks_of
from sampan.core.tensor.recording import recorded
from sampan.nn import functional as F
from sampan.nn.module import Module
from sampan.nn.parameter import Parameter

Layer = TypeVar("Layer", bound=Module)


def weight_norm(module: Layer, name: str = "weight", dim: int | None = 0) -> Layer:
    """Learn a weight as a length `weight_g` and a direction `weight_v`, and return `module`.

    There is a length for each entry of `dim`, or with None or -1 a single one.
    """
    weight = _take_parameter("weight_norm", module, name).detach()
    module.register_parameter(f"{name}_g", Parameter(norm_except(weight, dim)))
    module.register_parameter(f"{name}_v", Parameter(weight))
    hook = WeightNorm(name, dim)
    hook(module, ())
    module.register_forward_pre_hook(hook)
    return module


def remove_weight_norm(module: Layer, name: str = "weight") -> Layer:
    """Make the weight a plain parameter again, with its present value."""
    return _remove(WeightNorm, module, name)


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
    if n_power_iterations < 1:
        raise ValueError(f"spectral_norm: n_power_iterations {n_power_iterations} is not positive")
    weight = _take_parameter("spectral_norm", module, name)
    dim = output_dim(module) if dim is None else dim
    module.register_parameter(f"{name}_orig", weight)
    setattr(module, name, weight.detach())  # through which initializers still reach it
    for letter, vector in zip("uv", unit_vectors(as_matrix(weight, dim), eps), strict=True):
        module.register_buffer(f"{name}_{letter}", vector)
    module.register_forward_pre_hook(SpectralNorm(name, n_power_iterations, eps, dim))
    return module


def remove_spectral_norm(module: Layer, name: str = "weight") -> Layer:
    """Make the weight a plain parameter again, with its present value."""
    return _remove(SpectralNorm, module, name)


class _ComputedWeight:
    name: str
    suffixes: tuple[str, ...]  # of the tensors that it is computed from

    def __call__(self, module: Module, args: Any) -> None:
        setattr(module, self.name, self.compute(module, module.training))

    def compute(self, module: Module, is_training: bool) -> Tensor:
        raise NotImplementedError

    def _sources(self, module: Module) -> list[Tensor]:
        return [getattr(module, f"{self.name}_{suffix}") for suffix in self.suffixes]


class WeightNorm(_ComputedWeight):
    suffixes = ("g", "v")

    def __init__(self, name: str, dim: int | None) -> None:
        self.name = name
        self.dim = dim

    def compute(self, module: Module, is_training: bool) -> Tensor:
        lengths, direction = self._sources(module)
        return with_lengths(direction, lengths, self.dim)


class SpectralNorm(_ComputedWeight):
    suffixes = ("orig", "u", "v")

    def __init__(self, name: str, n_power_iterations: int, eps: float, dim: int) -> None:
        self.name = name
        self.n_power_iterations = n_power_iterations
        self.eps = eps
        self.dim = dim

    def compute(self, module: Module, is_training: bool) -> Tensor:
        weight, u, v = self._sources(module)
        matrix = as_matrix(weight, self.dim)
        refine(matrix.T, v, u, self.n_power_iterations if is_training else 0, self.eps)
        return weight / singular_value(matrix, u, v)


def norm_except(weight: Tensor, dim: int | None) -> Tensor:
    if dim is None or dim == -1:
        return weight.norm()
    others = [axis for axis in range(weight.ndim) if axis != dim % weight.ndim]
    return weight.norm(2, others, keepdim=True) if others else weight.abs()


@recorded
@in_float32
def with_lengths(direction: Tensor, lengths: Tensor, dim: int | None) -> Tensor:
    return direction * (lengths / norm_except(direction, dim))


def output_dim(module: Module) -> int:
    return int(getattr(module, "transposed", False))


def as_matrix(weight: Tensor, dim: int) -> Tensor:
    """(outputs, all else), with the other dimensions in their order."""
    others = [axis for axis in range(weight.ndim) if axis != dim % weight.ndim]
    return weight.permute(dim, *others).reshape(weight.shape[dim], -1)


def unit_vectors(matrix: Tensor, eps: float) -> list[Tensor]:
    """Random first guesses at its left and right singular vectors."""
    guesses = (randn(size, dtype=matrix.dtype, device=matrix.device) for size in matrix.shape)
    return [F.normalize(guess, dim=0, eps=eps) for guess in guesses]


@no_grad()
def refine(matrix: Tensor, left: Tensor, right: Tensor, steps: int, eps: float) -> None:
    """The power method, in place. The left vector goes first."""
    for _ in range(steps):
        left.copy_(F.normalize(matrix @ right, dim=0, eps=eps))
        right.copy_(F.normalize(left @ matrix, dim=0, eps=eps))


def singular_value(matrix: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """From copies, since another call may refine the vectors before this one's backward pass."""
    return left.clone().dot(matrix @ right.clone())


def _take_parameter(operation: str, module: Module, name: str) -> Parameter:
    weight = getattr(module, name, None)
    if not isinstance(weight, Parameter):
        raise ValueError(f"{operation}: {type(module).__name__} has no parameter {name!r}")
    delattr(module, name)
    return weight


def _remove(kind: type[_ComputedWeight], module: Layer, name: str) -> Layer:
    functions = (hook.function for hook in hooks_of(module, "forward_pre"))
    found = next((x for x in functions if isinstance(x, kind) and x.name == name), None)
    if found is None:
        raise ValueError(f"{type(module).__name__}.{name} has no {kind.__name__}")
    weight = found.compute(module, is_training=False).detach()
    detach_hooks(module, lambda hook: hook.function is found)
    for suffix in found.suffixes:
        delattr(module, f"{name}_{suffix}")
    setattr(module, name, Parameter(weight))
    return module
