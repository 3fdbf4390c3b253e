"""Checking all of a trace's guards at once.

From call to call, nearly every guarded object is the very one that was there before. A few tight
loops can tell that, and only otherwise are the guards asked one by one.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Collection, Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from sampan.core.guards import MAX_DEPTH, Guard, Probe
from sampan.core.trees import fields_of


class Watch:
    def __init__(self, guards: Sequence[Guard]) -> None:
        self._guards = guards
        self._sights = {guard: _Sight.of(guard) for guard in guards}
        self._gather()

    def first_change(self) -> Guard | None:
        is_same = self._steady.is_same()
        for guard in self._restless if is_same else self._guards:
            if not guard.holds():
                return guard
        if not is_same:  # some object was replaced by its equal, and probably will be again
            self._gather()
        return None

    def _gather(self) -> None:
        steady = {guard: x for guard, x in self._sights.items() if x and x.is_same()}
        self._restless = [guard for guard in self._guards if guard not in steady]
        self._steady = _Sight(
            [probe for sight in steady.values() for probe in sight.probes],
            [view for sight in steady.values() for view in sight.views],
        )


class _Sight:
    """The objects that some probes find and that some containers hold, by identity."""

    def __init__(self, probes: Iterable[Probe], views: list[Collection[Any]]) -> None:
        # Guards on one object, or on objects of one class, have probes in common.
        self.probes = list({tuple(map(id, probe)): probe for probe in probes}.values())
        self.views = views
        self._found = [(x[0], x[1:], operator.call(*x)) for x in self.probes]
        self._lengths = list(map(len, views))
        self._contents = list(itertools.chain(*views))

    @staticmethod
    def of(guard: Guard) -> _Sight | None:
        """None if the guard does not hold now, or if its value can change in some other way."""
        views: list[Collection[Any]] = []
        is_plain = guard.holds() and _add_views(guard.fetch(), views, MAX_DEPTH)
        return _Sight(guard.probes, views) if is_plain else None

    def is_same(self) -> bool:
        for function, arguments, found in self._found:
            if function(*arguments) is not found:
                return False
        return not self.views or (
            list(map(len, self.views)) == self._lengths
            and all(map(operator.is_, itertools.chain(*self.views), self._contents))
        )


def _add_views(value: Any, views: list[Collection[Any]], depth: int) -> bool:
    fields = fields_of(value) if depth else None
    if fields is None:
        return not isinstance(value, np.ndarray | set)
    if isinstance(value, dict | SimpleNamespace):
        views += [fields.keys(), fields.values()]
    elif isinstance(value, list):
        views.append(value)
    elif not isinstance(value, tuple):
        return False
    return all(_add_views(field, views, depth - 1) for field in fields.values())
