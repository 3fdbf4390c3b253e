"""Gradient clipping."""

from __future__ import annotations

from collections.abc import Iterable

from sampan.core.autograd import no_grad
from sampan.core.creation import zeros
from sampan.core.functions import stack
from sampan.core.tensor import Tensor
from sampan.core.tensor.sparse import stored_values

__all__ = ["clip_grad_norm_", "clip_grad_value_"]


@no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0
) -> Tensor:
    """Scale the gradients so that their joint norm is at most `max_norm`; return it unscaled."""
    grads = _gradients(parameters)
    if not grads:
        return zeros(())
    norm = stack([grad.norm(norm_type) for grad in grads]).norm(norm_type)
    scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    for grad in grads:
        grad.mul_(scale)
    return norm


@no_grad()
def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Clamp each element of the gradients to [-clip_value, clip_value]."""
    for grad in _gradients(parameters):
        grad.clamp_(-clip_value, clip_value)


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    tensors = [parameters] if isinstance(parameters, Tensor) else parameters
    return [stored_values(tensor.grad) for tensor in tensors if tensor.grad is not None]
