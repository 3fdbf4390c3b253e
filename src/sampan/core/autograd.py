"""Switching autograd on and off, and gradients as return values."""

from __future__ import annotations

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, ParamSpec, TypeVar, cast, overload

from sampan.core.context import context
from sampan.core.deferred.backward import origin_of
from sampan.core.deferred.tape import current
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import node_of, wrap
from sampan.core.tensor.gradients import gradients_of, seed
from sampan.core.tensor.sparse import RowGradient
from sampan.ir.autodiff import dense
from sampan.ir.node import Node, mode
from sampan.ir.primitives.views import DETACH

P = ParamSpec("P")
R = TypeVar("R")


class _GradMode:
    """Written out, because one from `contextlib.contextmanager` takes four times as long."""

    def __init__(self, is_enabled: bool) -> None:
        self._is_enabled = is_enabled
        self._previous: list[bool] = []

    def __enter__(self) -> None:
        self._previous.append(mode.grad_enabled)
        mode.grad_enabled = self._is_enabled

    def __exit__(self, *error: object) -> None:
        mode.grad_enabled = self._previous.pop()

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        if inspect.isgeneratorfunction(function):
            return cast("Callable[P, R]", self._for_generator(function))

        @functools.wraps(function)
        def in_mode(*args: P.args, **kwargs: P.kwargs) -> R:
            with _GradMode(self._is_enabled):  # its own, since threads may call it at once
                return function(*args, **kwargs)

        return in_mode

    def _for_generator(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The mode holds while the generator runs, and not while it is suspended."""

        @functools.wraps(function)
        def in_mode(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            generator = function(*args, **kwargs)
            resume, message = generator.send, None
            while True:
                try:
                    with _GradMode(self._is_enabled):
                        item = resume(message)
                except StopIteration as end:
                    return end.value
                try:
                    resume, message = generator.send, (yield item)
                except BaseException as error:  # GeneratorExit too
                    resume, message = generator.throw, error

        return in_mode


class set_grad_enabled(_GradMode):
    """Switch autograd on or off: from now on, or as a context manager or decorator."""

    def __init__(self, mode: bool) -> None:
        super().__init__(bool(mode))
        super().__enter__()

    def __enter__(self) -> None:
        pass

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        self.__exit__()
        return super().__call__(function)


@overload
def no_grad() -> _GradMode: ...
@overload
def no_grad(function: Callable[P, R], /) -> Callable[P, R]: ...
def no_grad(function: Any = None, /) -> Any:
    """A context manager or decorator within which results do not require gradients."""
    return _GradMode(False) if function is None else _GradMode(False)(function)


@overload
def enable_grad() -> _GradMode: ...
@overload
def enable_grad(function: Callable[P, R], /) -> Callable[P, R]: ...
def enable_grad(function: Any = None, /) -> Any:
    """A context manager or decorator that undoes `no_grad`."""
    return _GradMode(True) if function is None else _GradMode(True)(function)


@overload
def inference_mode(mode: bool = True) -> _GradMode: ...
@overload
def inference_mode(mode: Callable[P, R]) -> Callable[P, R]: ...
def inference_mode(mode: Any = True) -> Any:
    """`no_grad`, under PyTorch's other name for it, or with False `enable_grad`."""
    return no_grad(mode) if callable(mode) else _GradMode(not mode)


def at_once(grad_enabled: bool = False) -> AbstractContextManager[None]:
    """For setting weights: work that does not recur, and so need not wait on the tape."""
    return mode.using(grad_enabled=grad_enabled, eager=mode.eager or not current.tape.depth)


def is_grad_enabled() -> bool:
    """Whether results now record how to compute their gradients."""
    return mode.grad_enabled


def clear_gradients(leaves: Iterable[Tensor], set_to_none: bool) -> None:
    if set_to_none and context.scope is None:
        for leaf in leaves:
            if leaf._grad is not None or leaf._storage.is_pinned:
                leaf.grad = None
        return
    for leaf in leaves:
        if set_to_none or isinstance(leaf.grad, RowGradient):
            leaf.grad = None
        elif leaf.grad is not None:
            leaf.grad.detach().zero_()


def grad(
    outputs: Tensor | Sequence[Tensor],
    inputs: Tensor | Sequence[Tensor],
    grad_outputs: Tensor | Sequence[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool = False,
) -> tuple[Tensor | None, ...]:
    """The gradients of `outputs` with respect to `inputs`, leaving every `grad` as it is.

    With `create_graph`, the results can be differentiated again.
    """
    if not only_inputs:
        raise ValueError("grad: only_inputs must be True; backward() reaches every leaf")
    outputs = [outputs] if isinstance(outputs, Tensor) else outputs
    inputs = [inputs] if isinstance(inputs, Tensor) else inputs
    if grad_outputs is None or isinstance(grad_outputs, Tensor):
        grad_outputs = [grad_outputs] * len(outputs)
    seeds = [seed(*pair) for pair in zip(outputs, grad_outputs, strict=True)]

    # A leaf has one node for each of its versions, and they all name it as their owner.
    leaves = {id(x) for x in inputs if x._is_variable}
    others = {id(x): origin_of(node_of(x)) for x in inputs if not x._is_variable}

    def owner_of(node: Node) -> int | None:
        owner = node.attrs.get("owner") if node.op is DETACH else None
        return owner and id(owner())

    with current.tape, mode.using(grad_enabled=create_graph):
        computed = set(others.values())
        grads = gradients_of(
            seeds,
            lambda node: node in computed or owner_of(node) in leaves,
            release=not (retain_graph or create_graph),
        )
        targets = defaultdict(list, {key: [node] for key, node in others.items()})
        for node in grads:
            if (owner := owner_of(node)) in leaves:
                targets[owner].append(node)
        results: list[Tensor | None] = []
        for position, x in enumerate(inputs):
            shares = [dense(grads[node], node) for node in targets[id(x)] if node in grads]
            if not shares and not allow_unused:
                raise RuntimeError(
                    f"grad: the outputs have no gradient with respect to input {position}; "
                    "pass allow_unused=True to get None for it"
                )
            results.append(wrap(sum(shares[1:], shares[0])).to(x.device) if shares else None)
    return tuple(results)
