"""Checking gradients against finite differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sampan.core.autograd import enable_grad, grad
from sampan.core.creation import tensor
from sampan.core.tensor import Tensor
from sampan.core.trees import flatten
from sampan.ir import dtypes
from sampan.ir.node import Array


@enable_grad()
def gradcheck(
    func: Callable[..., Any],
    inputs: Tensor | Sequence[Any],
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
) -> bool:
    """Whether every derivative of `func(*inputs)` agrees with a central difference.

    The inputs that require gradients must be float64. They are nudged in place and restored, so a
    module's parameters may be among them. A mismatch raises a RuntimeError that locates it.
    """
    args = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    checked = {n: x for n, x in enumerate(args) if isinstance(x, Tensor) and x.requires_grad}
    if not checked:
        raise ValueError("gradcheck: no input requires a gradient, so there is nothing to check")
    for position, x in checked.items():
        if x.dtype is not dtypes.float64:
            raise TypeError(
                f"gradcheck: input {position} is {x.dtype.name}, too coarse for finite "
                "differences; use double()"
            )

    def evaluate() -> list[Tensor]:
        return [y for y in flatten(func(*args))[0] if y.is_floating_point()]

    outputs = evaluate()
    if not outputs:
        raise ValueError("gradcheck: the function returns no floating-point tensor")
    jacobians = [_by_backward(y, list(checked.values())) for y in outputs]
    for (position, x), *analytic in zip(checked.items(), *jacobians, strict=True):
        numeric = _by_differences(evaluate, x, outputs, eps)
        for number, (found, expected) in enumerate(zip(analytic, numeric, strict=True)):
            wrong = np.argwhere(~np.isclose(found, expected, rtol, atol))
            if len(wrong) and raise_exception:
                at = tuple(wrong[0].tolist())
                split = len(at) - x.ndim
                raise RuntimeError(
                    f"gradcheck: the derivative of output {number} at {at[:split]} with respect "
                    f"to input {position} at {at[split:]} is {found[at]:.6g}, but finite "
                    f"differences give {expected[at]:.6g}"
                )
            if len(wrong):
                return False
    return True


def _by_backward(y: Tensor, inputs: list[Tensor]) -> list[Array]:
    """The Jacobian (*y.shape, *x.shape) for each input."""
    jacobians = [np.zeros(y.shape + x.shape) for x in inputs]
    for index in np.ndindex(y.shape) if y.requires_grad else ():
        seed = np.zeros(y.shape)
        seed[index] = 1
        grads = grad(y, inputs, tensor(seed), retain_graph=True, allow_unused=True)
        for jacobian, row in zip(jacobians, grads, strict=True):
            jacobian[index] = 0 if row is None else row.numpy()
    return jacobians


def _by_differences(
    evaluate: Callable[[], list[Tensor]], x: Tensor, outputs: list[Tensor], eps: float
) -> list[Array]:
    """The Jacobian (*y.shape, *x.shape) for each output."""
    jacobians = [np.zeros(y.shape + x.shape) for y in outputs]
    values = x.detach()
    for index in np.ndindex(x.shape):
        centre = values[index].item()
        try:
            for step in (eps, -eps):
                values[index] = centre + step
                for jacobian, y in zip(jacobians, evaluate(), strict=True):
                    jacobian[..., *index] += y.detach().numpy() / (2 * step)
        finally:
            values[index] = centre
    return jacobians
