"""A run's position in its data, and finding that position again."""

from __future__ import annotations

import random
from collections.abc import Generator, Iterable, Iterator, Mapping
from copy import deepcopy
from itertools import islice
from typing import Any

import numpy as np

from sampan.core.creation import get_rng_state, set_rng_state, tensor
from sampan.distributed.waiting import note_progress
from sampan.training.batches import Batch, as_tensors, digest, no_batches
from sampan.training.division import Division


class Feed:
    """Reads passes over any iterable.

    An iterator cannot be saved. What can is the random state that its pass began with, and the
    number of batches taken, which is enough to read the pass again up to the same place. The
    model draws from Sampan's generator between batches, so wherever the batches drew from it too,
    its state is noted. Batches that have `iter_from(start)`, as a Loader does, are not read again.
    """

    def __init__(self, batches: Iterable[Batch]) -> None:
        self._batches: Any = batches
        self._iterator: Iterator[Batch] = iter(())
        self._beginning: dict[str, Any] = {}
        self._taken = 0
        self._exhausted = False
        self._is_empty = True  # the pass, so far
        self.latest: Batch = ()
        self.division: Division | None = None  # once the rank knows its role
        self._draws: dict[int, list[int]] = {}  # the generator's state, by the batches taken

    def begin_pass(self, skipped: int = 0) -> None:
        self._is_empty = not skipped
        if isinstance(self._batches, Iterator) and self._taken and not self._exhausted:
            return  # a stream that was cut short goes on, and is found again from its start
        self.close()
        own = self._batches.state_dict() if hasattr(self._batches, "state_dict") else None
        self._beginning = {"random": random_state(), "own": deepcopy(own)}
        self._iterator = open_pass(self._batches, self.division, skipped)
        self._taken, self._exhausted, self._draws = skipped, False, {}

    def close(self) -> None:
        """End a pass that was cut short, and its workers. The caller's own iterator may go on."""
        if isinstance(self._iterator, Generator) and self._iterator is not self._batches:
            self._iterator.close()

    def take(self, count: int) -> list[Batch]:
        """The next `count` batches, or as many as the pass has left."""
        note_progress()
        if self._exhausted:
            return []
        before = get_rng_state().tolist()
        group = [as_tensors(batch) for batch in islice(self._iterator, count)]
        if get_rng_state().tolist() != before:
            self._draws[self._taken] = before
        self._taken += len(group)
        self._exhausted = len(group) < count
        if group:
            self.latest, self._is_empty = group[-1], False
        elif self._is_empty:
            raise no_batches("training")
        return group

    def digest(self, batch: Batch) -> str:
        """Of all that is the same on any rank. Inputs are not, if each rank makes only its rows."""
        return digest(batch[-1:] if hasattr(self._batches, "_only_rows") else batch)

    def state_dict(self) -> dict[str, Any]:
        return {
            "beginning": self._beginning,
            "taken": self._taken,
            "exhausted": self._exhausted,
            "latest": self.digest(self.latest),
            "draws": tensor(np.array([[n, *x] for n, x in self._draws.items()], np.int64)),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        set_random_state(state["beginning"]["random"])
        if state["beginning"]["own"] is not None and hasattr(self._batches, "load_state_dict"):
            self._batches.load_state_dict(state["beginning"]["own"])
        draws = {taken: generator for taken, *generator in state["draws"].tolist()}
        can_skip = hasattr(self._batches, "iter_from") and not draws
        self.begin_pass(max(state["taken"] - 1, 0) if can_skip else 0)  # the last is compared

        def take_again() -> list[Batch]:
            if self._taken in draws:
                set_rng_state(tensor(draws[self._taken]))
            return self.take(1)

        while self._taken < state["taken"] and take_again():
            pass
        if (self._taken, self.digest(self.latest)) != (state["taken"], state["latest"]):
            raise ValueError(
                f"the data differ: batch {state['taken']} of the epoch is not the one that was "
                "trained on; if one pass depends on the last, as with a list shuffled in place or "
                "a generator of the batches' own, give them state_dict and load_state_dict "
                "methods; if they draw for each batch, do so from Sampan's generator or their own"
            )
        if state["exhausted"]:
            take_again()  # a generator may have work to do after its last batch


def open_pass(batches: Any, division: Division | None, skipped: int = 0) -> Iterator[Batch]:
    """An ImageLoader makes only this rank's rows in this pass.

    Any other pass, such as a callback's, stays whole.
    """
    only_rows = getattr(batches, "_only_rows", lambda rows: None)
    only_rows(None if division is None or division.is_whole else division.rows)
    try:
        iterator: Iterator[Batch] = batches.iter_from(skipped) if skipped else iter(batches)
    finally:
        only_rows(None)
    return iterator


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
