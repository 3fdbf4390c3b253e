"""Putting a model in training or evaluation mode for a while."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from sampan.core.autograd import no_grad
from sampan.core.creation import get_rng_state, set_rng_state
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
