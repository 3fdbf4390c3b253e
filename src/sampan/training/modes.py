"""Putting a model in a mode for a while, and taking back what its calls have changed."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from inspect import ismethod

from sampan.core import draws
from sampan.core.autograd import no_grad
from sampan.core.context import context
from sampan.core.creation import get_rng_state, set_rng_state
from sampan.core.tensor import Tensor
from sampan.ir.primitives.elementwise import COPY
from sampan.ir.primitives.external import chained
from sampan.nn import Embedding, EmbeddingBag, Module

_CONTAINERS = (dict, list, set, deque)


@contextmanager
def mode(model: Module, training: bool) -> Iterator[None]:
    """Put `model` in training or evaluation mode, and afterwards each module back in its own.

    The parts of a training model that were put in evaluation mode are frozen on purpose, and stay.
    """
    before = [(module, module.training) for module in model.modules()]
    frozen = [module for module, was_training in before if model.training and not was_training]
    model.train(training)
    for module in frozen:
        module.training = False
    try:
        yield
    finally:
        for module, was_training in before:
            module.training = was_training


@contextmanager
def trial(model: Module) -> Iterator[None]:
    """For calls that only look at what `model` does, and must leave no mark on the run."""
    generator = get_rng_state()
    with no_grad(), mode(model, training=False):
        yield
    set_rng_state(generator)


def saved(roots: Sequence[object]) -> Callable[[], None]:
    """A function that gives a model or a loss back the state that it has now.

    That is the attributes of it and its modules, and the contents of those that are tensors,
    generators or containers. Left out are those that ranks share, and sparse tables, whose
    copies would cost more than a step.
    """
    owners: list[object] = []
    for root in (x.__self__ if ismethod(x) else x for x in roots):
        owners += root.modules() if isinstance(root, Module) else [root]
    attributes = [vars(x) for x in owners if isinstance(getattr(x, "__dict__", None), dict)]
    values = [x for each in attributes for x in each.values()]
    containers = [(x, copy.copy(x)) for x in (*attributes, *values) if isinstance(x, _CONTAINERS)]
    tables = {x.weight for x in owners if isinstance(x, Embedding | EmbeddingBag) and x.sparse}
    held = (x for x in values if isinstance(x, Tensor) and x not in tables)
    tensors = [(x, x.detach()) for x in held if not (x._storage.is_traced or x._storage.is_pinned)]
    storages = [x._storage for x, _ in tensors]
    for x in values:
        if isinstance(x, draws.Generator) and x is not draws.default:
            storages += x._seed, x._counter
    versions = [(x, x.read(), COPY(x.read())) for x in storages]

    def restore() -> None:
        for container, contents in containers:
            container.clear()
            fill = container.extend if isinstance(container, list | deque) else container.update
            fill(contents)
        for tensor, data in tensors:
            if tensor._storage is not data._storage:
                tensor.data = data
        for storage, version, before in versions:
            if storage.read() is not version:
                storage.write((), before)

    return restore


@contextmanager
def undone(roots: Sequence[object]) -> Iterator[None]:
    """Take back all that happens within to a model or a loss, but not the global random draws.

    In a trace, this must hold the whole function, whose program then computes only its results.
    """
    if (trace := context.trace) is None:
        restore = saved(roots)
        try:
            yield
        finally:
            restore()
        return
    with chained(in_loop=False):
        yield
    trace.assigned.clear()
    counter = trace.captured.get(draws.default._counter)
    for storage in trace.placeholders.keys() - {counter}:
        storage.node = trace.placeholders[storage]
