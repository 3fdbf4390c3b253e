"""A model's state beside its weights: modes, attributes, frozen parameters and random draws.

A checkpoint keeps it. A trial, or a step that fails, puts it back as it was.
"""

from __future__ import annotations

import copy
import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from inspect import ismethod
from typing import Any

import numpy as np

from sampan.core import draws
from sampan.core.autograd import no_grad
from sampan.core.context import eager
from sampan.core.random import get_rng_state, set_rng_state
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import storage_of
from sampan.ir.primitives.elementwise import COPY
from sampan.nn import Embedding, EmbeddingBag, Module
from sampan.optim import Optimizer
from sampan.optim.optimizer import parameters_of

_CONTAINERS = (dict, list, set, deque)


class Trainables:
    """The modules and parameters of a run, by name.

    Its own state is what no other `state_dict` holds: the modules' modes, which parameters are
    frozen, and those that only the optimizer has.
    """

    def __init__(self, model: Module, loss: object, optimizer: Optimizer) -> None:
        self.roots = roots_of(model, loss)
        self._optimizer = optimizer

    def loose_parameters(self) -> dict[str, Tensor]:
        owned = set(self.owned_parameters().values())
        learnt = parameters_of(self._optimizer)
        return {f"optimizer.{number}": x for number, x in enumerate(learnt) if x not in owned}

    def state_dict(self) -> dict[str, Any]:
        return {
            "loose": self.loose_parameters(),
            "frozen": [name for name, x in self.parameters().items() if not x.requires_grad],
            "evaluating": [name for name, x in self.modules().items() if not x.training],
        }

    @no_grad()
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, parameter in self.loose_parameters().items():
            parameter.copy_(state["loose"][name])
        for name, parameter in self.parameters().items():
            parameter.requires_grad_(name not in state["frozen"])
        for name, module in self.modules().items():
            module.training = name not in state["evaluating"]

    def parameters(self) -> dict[str, Tensor]:
        return self.owned_parameters() | self.loose_parameters()

    def owned_parameters(self) -> dict[str, Tensor]:
        roots = self.roots.items()
        return {f"{key}.{name}": x for key, root in roots for name, x in root.named_parameters()}

    def modules(self) -> dict[str, Module]:
        roots = self.roots.items()
        return {f"{key}.{name}": x for key, root in roots for name, x in root.named_modules()}


def roots_of(model: Module, loss: object) -> dict[str, Module]:
    """The model, and the loss if that is a module too."""
    return {"model": model} | ({"loss": loss} if isinstance(loss, Module) else {})


def random_state() -> dict[str, Any]:
    """Of the three global generators that a model or its data may draw from."""
    return {
        "sampan": get_rng_state(),
        "numpy": np.random.get_state(legacy=False),
        "python": random.getstate(),
    }


def set_random_state(state: Mapping[str, Any]) -> None:
    set_rng_state(state["sampan"])
    np.random.set_state(state["numpy"])
    random.setstate(state["python"])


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
    with undone([model]), no_grad(), mode(model, training=False):
        yield


def saved_attributes(roots: Sequence[object]) -> Callable[[], None]:
    """A function that gives a model or a loss, and its modules, back their present attributes.

    Containers among those get back their contents.
    """
    attributes = list(map(_attributes, _owners(roots)))
    values = [x for each in attributes for x in each.values()]
    containers = [(x, copy.copy(x)) for x in (*attributes, *values) if isinstance(x, _CONTAINERS)]

    def restore() -> None:
        for container, contents in containers:
            container.clear()
            fill = container.extend if isinstance(container, list | deque) else container.update
            fill(contents)

    return restore


def saved(roots: Sequence[object]) -> Callable[[], None]:
    """`saved_attributes`, with the contents of tensors and generators too, for eager code.

    Left out are those that ranks share, and sparse tables, whose copies cost more than a step.
    """
    owners, restore_attributes = _owners(roots), saved_attributes(roots)
    values = [x for owner in owners for x in _attributes(owner).values()]
    tables = {x.weight for x in owners if isinstance(x, Embedding | EmbeddingBag) and x.sparse}
    held = (x for x in values if isinstance(x, Tensor) and x not in tables)
    tensors = [(x, x.detach()) for x in held if not storage_of(x).is_pinned]
    storages = [storage_of(x) for x, _ in tensors]
    versions = [(x, x.read(), COPY(x.read())) for x in storages]
    generators = [x for x in values if isinstance(x, draws.Generator) and x is not draws.default]
    states = [(x, draws.state_of(x)) for x in generators]

    def restore() -> None:
        restore_attributes()
        for tensor, data in tensors:
            if storage_of(tensor) is not storage_of(data):
                tensor.data = data
        for storage, version, before in versions:
            if storage.read() is not version:
                storage.write((), before)
        for generator, state in states:
            draws.restore(generator, state)

    return restore


@contextmanager
def undone(roots: Sequence[object]) -> Iterator[None]:
    """Run eagerly, and take back all that happens to a model, a loss and the global generators."""
    with eager():
        restore, generators = saved(roots), random_state()
        try:
            yield
        finally:
            restore()
            set_random_state(generators)


def _owners(roots: Sequence[object]) -> list[object]:
    owners: list[object] = []
    for root in (x.__self__ if ismethod(x) else x for x in roots):
        owners += root.modules() if isinstance(root, Module) else [root]
    return owners


def _attributes(owner: object) -> dict[str, Any]:
    own = getattr(owner, "__dict__", None)
    return own if isinstance(own, dict) else {}
