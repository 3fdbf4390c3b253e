"""Whole derivatives of functions. Each row of one takes a backward pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sampan.core.autograd import enable_grad, grad
from sampan.core.functions import stack
from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import zeros_like

__all__ = ["hessian", "hvp", "jacobian", "jvp", "vjp"]

Tensors = Tensor | tuple[Tensor, ...]


@enable_grad()
def jacobian(
    func: Callable[..., Any],
    inputs: Tensors,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
) -> Any:
    """The derivatives, of shape (*output.shape, *input.shape), by output and then by input.

    With `strict`, an output must depend on every input. `vectorize` changes nothing.
    """
    leaves = _leaves(inputs, create_graph)
    outputs = func(*leaves)
    blocks = []
    for y in _several(outputs):
        rows = [_pulled([element], leaves, [None], create_graph, strict) for element in y.flatten()]
        by_input = zip(leaves, *rows, strict=True)
        blocks.append(
            _like(inputs, [stack(own).reshape(y.shape + x.shape) for x, *own in by_input])
        )
    return _like(outputs, blocks)


def hessian(
    func: Callable[..., Tensor],
    inputs: Tensors,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
) -> Any:
    """The second derivatives of a function that gives one number."""

    def gradient(*leaves: Tensor) -> Any:
        return _like(inputs, _pulled([func(*leaves)], leaves, [None], True, strict))

    return jacobian(gradient, inputs, create_graph, strict)


@enable_grad()
def vjp(
    func: Callable[..., Any],
    inputs: Tensors,
    v: Tensors | None = None,
    create_graph: bool = False,
    strict: bool = False,
) -> tuple[Any, Any]:
    """The function's outputs, and `v` times its Jacobian."""
    leaves = _leaves(inputs, create_graph)
    outputs = func(*leaves)
    products = _pulled(_several(outputs), leaves, _several(v), create_graph, strict)
    return _finished(outputs, create_graph), _like(inputs, products)


@enable_grad()
def jvp(
    func: Callable[..., Any],
    inputs: Tensors,
    v: Tensors | None = None,
    create_graph: bool = False,
    strict: bool = False,
) -> tuple[Any, Any]:
    """The function's outputs, and its Jacobian times `v`: the derivative of a `vjp` by its `v`."""
    leaves = _leaves(inputs, create_graph)
    outputs = func(*leaves)
    probes = [zeros_like(y).requires_grad_() for y in _several(outputs)]
    pulled = _pulled(_several(outputs), leaves, probes, True, strict)
    products = _pulled(pulled, probes, _several(v), create_graph, strict)
    return _finished(outputs, create_graph), _like(outputs, products)


def hvp(
    func: Callable[..., Tensor],
    inputs: Tensors,
    v: Tensors | None = None,
    create_graph: bool = False,
    strict: bool = False,
) -> tuple[Any, Any]:
    """The value of a function that gives one number, and its Hessian times `v`."""
    values = []

    def gradient(*leaves: Tensor) -> Any:
        values.append(func(*leaves))
        return _like(inputs, _pulled(values, leaves, [None], True, strict))

    products = jvp(gradient, inputs, v, create_graph, strict)[1]
    return _finished(values[0], create_graph), products


def _several(tensors: Any) -> tuple[Any, ...]:
    return tuple(tensors) if isinstance(tensors, tuple | list) else (tensors,)


def _like(model: Any, items: Any) -> Any:
    return items[0] if isinstance(model, Tensor) else tuple(items)


def _leaves(inputs: Tensors, create_graph: bool) -> list[Tensor]:
    return [
        x.clone() if create_graph and x.requires_grad else x.detach().requires_grad_()
        for x in _several(inputs)
    ]


def _finished(outputs: Any, create_graph: bool) -> Any:
    return outputs if create_graph else _like(outputs, [y.detach() for y in _several(outputs)])


def _pulled(
    outputs: Any, leaves: Any, seeds: Any, create_graph: bool, strict: bool
) -> list[Tensor]:
    """`grad`, with zeros for what the outputs do not depend on."""
    pairs = [(y, x) for y, x in zip(outputs, seeds, strict=True) if strict or y.requires_grad]
    grads = grad(
        [y for y, _ in pairs],
        leaves,
        [x for _, x in pairs],
        True,
        create_graph,
        allow_unused=not strict,
    )
    return [zeros_like(x) if each is None else each for x, each in zip(leaves, grads, strict=True)]
