"""Static functions: traced once for each kind of call, after which their Python is skipped."""

from __future__ import annotations

import functools
import os
import threading
import warnings
from collections.abc import Callable
from typing import Any, TypeAlias

from sampan import interrupts
from sampan.core.check_mode import run_checked
from sampan.core.context import TraceError
from sampan.core.deferred.flush import Cause
from sampan.core.deferred.listing import MAX_SPECIALIZATIONS
from sampan.core.deferred.programs import collector_paused
from sampan.core.deferred.tape import current
from sampan.core.specialization import Call, Specialization
from sampan.core.trace import Lessons, signature_of
from sampan.core.trees import flatten
from sampan.ir.dtypes import DType
from sampan.ir.node import mode

Prepared: TypeAlias = tuple[Specialization, Call]

_TRACES_BEFORE_WARNING = 10


class _Tracing:
    """One thread traces at a time, because a trace swaps attributes that guards would read."""

    def __init__(self) -> None:
        self.reset()
        if hasattr(os, "register_at_fork"):  # the thread that was tracing is not in the child
            os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self.lock = threading.RLock()


tracing = _Tracing()


class Static:
    def __init__(
        self, function: Callable[..., Any], name: str, check: bool, mixed: DType | None
    ) -> None:
        self.traces = 0
        self._function = function
        self._name = name
        self._check = check
        self._mixed = mixed
        self._known: list[tuple[Any, Specialization]] = []  # the latest to be used comes first
        self._lessons = Lessons()

    def forget(self) -> None:
        """Start again, and let go of the programs and of the tensors that they hold."""
        self._known, self.traces = [], 0

    def run(self, prepared: Prepared, args: Any, kwargs: Any) -> Any:
        specialization, call = prepared
        if self._check:
            return run_checked(
                specialization, call, functools.partial(self._function, *args, **kwargs)
            )
        with interrupts.held():
            return specialization.run(call)

    def prepare(self, args: Any, kwargs: Any) -> Prepared | None:
        """None if the call is part of another, or if gradients must flow through its results."""
        tape = current.tape
        if tape.depth:
            return None
        arguments, structure = flatten((*args, *kwargs.values()))
        key: list[Any] = [structure, mode.grad_enabled, mode.batch_invariant, *kwargs]
        distinct: dict[int, int] = {}  # numbers the tensors, to tell which are passed twice
        for tensor in arguments:
            key += signature_of(tensor), distinct.setdefault(id(tensor), len(distinct))
        with tracing.lock:
            prepared = self._find(key, arguments)
            if not isinstance(prepared, tuple):
                prepared = self._trace(key, list(kwargs), arguments, cause=prepared)
        if prepared[0].has_history:
            return None
        if tape.length or tape.storages:
            tape.flush(Cause.CALL)
        return prepared

    def _find(self, key: list[Any], arguments: list[Any]) -> Prepared | str | None:
        """Or else what has changed, if that is known."""
        cause = None
        for position, (known_key, specialization) in enumerate(self._known):
            if known_key == key:
                call = specialization.match(arguments)
                if isinstance(call, Call):
                    if position:
                        self._known.insert(0, self._known.pop(position))
                    return specialization, call
                cause = cause or call
        return cause

    def _trace(
        self, key: list[Any], keywords: list[str], arguments: list[Any], cause: str | None
    ) -> Prepared:
        _require_hashable(key[0])
        with collector_paused():
            specialization = Specialization(
                self._function, key[0], keywords, arguments, self._lessons, self._mixed
            )
        self._known = [(key, specialization), *self._known][:MAX_SPECIALIZATIONS]
        self.traces += not specialization.has_history
        if self.traces == _TRACES_BEFORE_WARNING and not specialization.has_history:
            cause = (
                cause
                or "a Python argument, dtype or device changed; pass changing values as tensors"
            )
            message = f"{self._name} has been traced {self.traces} times, most recently because"
            warnings.warn(f"{message} {cause}", RuntimeWarning, stacklevel=4)
        call = specialization.match(arguments)
        if isinstance(call, str):
            raise TraceError(
                f"while the function was being compiled, {call} in a way that cannot be replayed; "
                "assign a new value to an attribute rather than change its container in place"
            )
        return specialization, call


def _require_hashable(structure: Any) -> None:
    try:
        hash(structure)
    except TypeError as error:
        raise TypeError(
            f"a static function takes tensors and immutable values, but got an {error}; "
            "convert arrays with sampan.tensor()"
        ) from None
