"""`compile`: turn a Python function into programs, one for each kind of call."""

from __future__ import annotations

import functools
import gc
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar, overload

from sampan.core.check_mode import run_checked
from sampan.core.context import TraceError, context
from sampan.core.profile import Profile
from sampan.core.specialization import Call, Specialization
from sampan.core.trace import Lessons, signature_of
from sampan.core.trees import flatten
from sampan.ir.dtypes import bfloat16
from sampan.ir.node import mode

if TYPE_CHECKING:
    from sampan.backends.interface import Timing

P = ParamSpec("P")
R = TypeVar("R")

PRECISIONS = {"fp32": None, "bf16": bfloat16}  # with the type of mixed products

_TRACES_BEFORE_WARNING = 10
MAX_SPECIALIZATIONS = 32  # for one function; the one that has gone unused longest makes room


class _Tracing:
    """One thread traces at a time, because a trace swaps attributes that guards would read."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._has_paused_collector = False
        if hasattr(os, "register_at_fork"):  # the thread that was tracing is not in the child
            os.register_at_fork(after_in_child=self._after_fork)

    @contextmanager
    def collector_paused(self) -> Iterator[None]:
        """Graphs have no cycles, and searching them for some took a third of a compilation."""
        if not gc.isenabled():
            yield
            return
        try:
            self._has_paused_collector = True
            gc.disable()
            yield
        finally:
            self._resume_collector()

    def _resume_collector(self) -> None:
        if self._has_paused_collector:
            gc.enable()
            self._has_paused_collector = False

    def _after_fork(self) -> None:
        self.lock = threading.RLock()
        self._resume_collector()


_tracing = _Tracing()


class Compiled(Generic[P, R]):
    """A compiled function. `traces` counts how often it has been traced."""

    def __init__(self, function: Callable[P, R], check: bool, precision: str) -> None:
        if precision not in PRECISIONS:
            raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")
        if check and PRECISIONS[precision]:
            raise ValueError("compile: eager code has no mixed precision to check against")
        functools.update_wrapper(self, function, updated=())
        self.traces = 0
        self._function = function
        self._check = check
        self._mixed = PRECISIONS[precision]
        self._known: list[tuple[Any, Specialization]] = []  # the latest to be used comes first
        self._lessons = Lessons()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            """PyTorch programs use a compiled module as the module."""
            is_modules = hasattr(vars(self).get("_function"), "named_parameters")
            advice = "; keep the module, and compile the training step that calls it" * is_modules
            raise AttributeError(f"a compiled function has no attribute {name!r}{advice}")

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if context.trace:
            return self._function(*args, **kwargs)
        specialization, call = self._prepare(args, kwargs)
        if self._check:
            eager = functools.partial(self._function, *args, **kwargs)
            return run_checked(specialization, call, eager)  # type: ignore[no-any-return]
        return specialization.run(call)  # type: ignore[no-any-return]

    def _forget(self) -> None:
        """Start again, and let go of the programs and of the tensors that they hold."""
        self._known, self.traces = [], 0

    def program(self, *args: P.args, **kwargs: P.kwargs) -> str:
        """The program that these arguments would run, as text. Nothing is run."""
        return self._prepare(args, kwargs)[0].executable.describe(kernels=False)

    def kernels(self, *args: P.args, **kwargs: P.kwargs) -> str:
        """The program, followed by the source of its generated kernels."""
        return self._prepare(args, kwargs)[0].executable.describe(kernels=True)

    def profile(self, *args: P.args, **kwargs: P.kwargs) -> Profile:
        """Make a real call, with all of its effects, and time each kernel."""
        specialization, call = self._prepare(args, kwargs)
        timings: list[Timing] = []
        specialization.run(call, timings)
        return Profile(timings)

    def _prepare(self, args: Any, kwargs: Any) -> tuple[Specialization, Call]:
        arguments, structure = flatten((*args, *kwargs.values()))
        key: list[Any] = [structure, mode.grad_enabled, mode.batch_invariant, *kwargs]
        distinct: dict[int, int] = {}  # numbers the tensors, to tell which are passed twice
        for tensor in arguments:
            key += signature_of(tensor), distinct.setdefault(id(tensor), len(distinct))
        with _tracing.lock:
            cause = None
            for position, (known_key, specialization) in enumerate(self._known):
                if known_key == key:
                    call = specialization.match(arguments)
                    if isinstance(call, Call):
                        if position:
                            self._known.insert(0, self._known.pop(position))
                        return specialization, call
                    cause = cause or call

            _require_hashable(structure)
            with _tracing.collector_paused():
                specialization = Specialization(
                    self._function, structure, list(kwargs), arguments, self._lessons, self._mixed
                )
            self._known = [(key, specialization), *self._known][:MAX_SPECIALIZATIONS]
            self.traces += 1
        if self.traces == _TRACES_BEFORE_WARNING:
            cause = (
                cause
                or "a Python argument, dtype or device changed; pass changing values as tensors"
            )
            name = getattr(self._function, "__name__", type(self._function).__name__)
            message = f"{name} has been traced {self.traces} times, most recently because {cause}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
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
            f"a compiled function takes tensors and immutable values, but got an {error}; "
            "convert arrays with sampan.tensor()"
        ) from None


@overload
def compile(
    function: Callable[P, R], *, check: bool = False, precision: str = "fp32"
) -> Compiled[P, R]: ...
@overload
def compile(
    *, check: bool = False, precision: str = "fp32"
) -> Callable[[Callable[P, R]], Compiled[P, R]]: ...
def compile(
    function: Callable[P, R] | None = None, *, check: bool = False, precision: str = "fp32"
) -> Any:
    """Compile `function`, with any backward pass and optimizer step in it, into one program.

    The first call traces it on symbolic tensors and finds the state that it reads and writes.
    Later calls run the program alone, so Python side effects such as `print` happen only when it
    is traced. It is traced again when something that it relied on changes: a dtype, a Python
    argument, an attribute of a module or optimizer, or a variable that it names. Results are
    fresh tensors that do not require gradients.

    With `check`, each call also runs eagerly, and the first difference raises an AssertionError.
    With `precision="bf16"`, float32 products and convolutions take their operands in bfloat16;
    all else, weights included, stays float32. Of nested compiled functions, the outermost decides.
    """
    decorator = functools.partial(Compiled, check=check, precision=precision)
    return decorator if function is None else decorator(function)
