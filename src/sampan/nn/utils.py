"""Gradient clipping, spectral normalisation, and the outputs of inner layers."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from sampan.core.autograd import no_grad
from sampan.core.functions import stack
from sampan.core.random import randn
from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import zeros
from sampan.core.tensor.decorators import widened
from sampan.core.tensor.gradients import stored_values
from sampan.core.tensor.recording import recorded
from sampan.core.trees import map_tensors
from sampan.nn import functional as F
from sampan.nn.convolution import ConvTranspose1d, ConvTranspose2d
from sampan.nn.module import Module, observer
from sampan.nn.parameter import Parameter

__all__ = ["clip_grad_norm_", "clip_grad_value_", "layer_outputs", "spectral_norm"]

Layer = TypeVar("Layer", bound=Module)


@no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0
) -> Tensor:
    """Scale the gradients so that their joint norm is at most `max_norm`; return it unscaled.

    The norm of 16-bit gradients is in float32, since it may be too large for their own dtype.
    """
    grads = _gradients(parameters)
    if not grads:
        return zeros(())
    return _clip_norm(grads, max_norm, float(norm_type))


def scale_to_norm_(grads: Iterable[Tensor], norm: Tensor, max_norm: float) -> None:
    """Scale down gradients whose joint norm is `norm`, if that is more than `max_norm`."""
    scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    for grad in grads:
        grad.copy_(widened(grad) * scale)


@no_grad()
def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Clamp each element of the gradients to [-clip_value, clip_value]."""
    for grad in _gradients(parameters):
        grad.clamp_(-clip_value, clip_value)


def layer_outputs(
    module: Module, names: str | Iterable[str], /, *args: Any, **kwargs: Any
) -> dict[str, Any]:
    """Call `module` on the arguments, and return the outputs of the named layers inside it.

    The empty name is `module` itself, and a layer that is called twice gives its last output.
    A compiled function leaves out what neither these outputs nor any state depend on.
    """
    names = [names] if isinstance(names, str) else names
    layers = {name: module.get_submodule(name) for name in names}
    outputs = {}
    outer = observer.get()

    def keep(called: Module, output: Any) -> None:
        for name, layer in layers.items():
            if layer is called:
                outputs[name] = map_tensors(Tensor.clone, output)  # later layers may overwrite it
        if outer:
            outer(called, output)

    token = observer.set(keep)
    try:
        module(*args, **kwargs)
    finally:
        observer.reset(token)
    for name in layers:
        if name not in outputs:
            raise ValueError(
                f"layer_outputs: {type(module).__name__} never called {name!r}, a "
                f"{type(layers[name]).__name__}; name a layer that runs, such as one inside it"
            )
    return {name: outputs[name] for name in layers}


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


@recorded
def _clip_norm(grads: list[Tensor], max_norm: float, norm_type: float) -> Tensor:
    norm = stack([widened(grad).norm(norm_type) for grad in grads]).norm(norm_type)
    scale_to_norm_(grads, norm, max_norm)
    return norm


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    tensors = [parameters] if isinstance(parameters, Tensor) else parameters
    return [stored_values(tensor.grad) for tensor in tensors if tensor.grad is not None]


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
