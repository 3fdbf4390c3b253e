"""A run's position in its data, and finding that position again."""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from itertools import islice
from typing import Any

import numpy as np

from sampan.core.creation import get_rng_state, set_rng_state
from sampan.training.batches import Batch, as_tensors, digest, no_batches


class Feed:
    """Reads passes over any iterable.

    An iterator cannot be saved. What can is the random state that its pass began with, and the
    number of batches taken, which is enough to read the pass again up to the same place.
    """

    def __init__(self, batches: Iterable[Batch]) -> None:
        self._batches: Any = batches
        self._iterator: Iterator[Batch] = iter(())
        self._beginning: dict[str, Any] = {}
        self._taken = 0
        self._exhausted = False
        self._latest: Batch = ()

    def begin_pass(self) -> None:
        own = self._batches.state_dict() if hasattr(self._batches, "state_dict") else None
        self._beginning = {"random": random_state(), "own": deepcopy(own)}
        self._iterator = iter(self._batches)
        self._taken = 0

    def take(self, count: int) -> list[Batch]:
        """The next `count` batches, or as many as the pass has left."""
        group = [as_tensors(batch) for batch in islice(self._iterator, count)]
        self._taken += len(group)
        self._exhausted = len(group) < count
        if group:
            self._latest = group[-1]
        elif not self._taken:
            raise no_batches("training")
        return group

    def state_dict(self) -> dict[str, Any]:
        return {
            "beginning": self._beginning,
            "taken": self._taken,
            "exhausted": self._exhausted,
            "latest": digest(self._latest),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        set_random_state(state["beginning"]["random"])
        if state["beginning"]["own"] is not None and hasattr(self._batches, "load_state_dict"):
            self._batches.load_state_dict(state["beginning"]["own"])
        self.begin_pass()
        while self._taken < state["taken"] and self.take(1):
            pass
        if (self._taken, digest(self._latest)) != (state["taken"], state["latest"]):
            raise ValueError(
                f"the data differ: batch {state['taken']} of the epoch is not the one that was "
                "trained on; if the batches shuffle with a generator of their own, give them "
                "state_dict and load_state_dict methods"
            )
        if state["exhausted"]:
            self.take(1)  # a generator may have work to do after its last batch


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
