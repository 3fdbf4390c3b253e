"""Putting a model in a mode for a while, and taking back what its calls have changed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from sampan.core import draws
from sampan.core.autograd import no_grad
from sampan.core.context import context
from sampan.core.creation import get_rng_state, set_rng_state
from sampan.ir.primitives.external import chained
from sampan.nn import Module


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


def modules_of(*candidates: object) -> list[Module]:
    return [x for x in candidates if isinstance(x, Module)]


def saved(roots: Sequence[Module]) -> Callable[[], None]:
    """A function that gives the modules back the attributes and buffers that they have now."""
    attributes = [(vars(x), dict(vars(x))) for root in roots for x in root.modules()]
    buffers = [(x, x.detach().clone()) for root in roots for x in root.buffers()]
    versions = [x._storage.read() for x, _ in buffers]

    @no_grad()
    def restore() -> None:
        for current, before in attributes:
            current.clear()
            current.update(before)
        for (buffer, values), version in zip(buffers, versions, strict=True):
            if buffer._storage.read() is not version:
                buffer.copy_(values)

    return restore


@contextmanager
def undone(roots: Sequence[Module]) -> Iterator[None]:
    """Take back all that happens within to the modules, but not the random draws.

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
        storage._node = trace.placeholders[storage]
