"""`compile`: a function as one program, built at first sight, that happens whole or not at all."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import MethodType
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar, overload

from sampan.core.context import context, eager
from sampan.core.deferred.entries import is_released
from sampan.core.deferred.programs import Programs
from sampan.core.deferred.tape import Cause, Tape, current
from sampan.core.jit.static import StaticFunction
from sampan.core.tensor import Tensor
from sampan.core.trees import flatten, map_tensors
from sampan.ir.dtypes import bfloat16
from sampan.ir.node import mode, next_serial

if TYPE_CHECKING:
    from sampan.backends.interface import Timing


P = ParamSpec("P")
R = TypeVar("R")

PRECISIONS = {"fp32": None, "bf16": bfloat16}  # with the type of mixed products

_BAR_WIDTH = 20


@overload
def compile(
    function: Callable[P, R], *, check: bool = False, precision: str = "fp32", static: bool = False
) -> Compiled[P, R]: ...
@overload
def compile(
    *, check: bool = False, precision: str = "fp32", static: bool = False
) -> Callable[[Callable[P, R]], Compiled[P, R]]: ...
def compile(
    function: Callable[P, R] | None = None,
    *,
    check: bool = False,
    precision: str = "fp32",
    static: bool = False,
) -> Any:
    """Run `function`, with any backward pass and optimizer step in it, as one compiled step.

    Its Python runs on every call. Unlike plain code it is compiled at first sight, and if it fails
    it changes no tensor. Gradients flow through its results, unless it has run `backward` itself.
    A module gives a module, with the same parameters and the same names for them.

    With `static`, warm calls skip Python. The program then follows tensors and the attributes of
    modules and optimizers, all else stays as it was when traced, and no value can be read.

    With `check`, each call also runs on NumPy, and the first difference raises an AssertionError.
    With `precision="bf16"`, float32 products and convolutions take their operands in bfloat16;
    all else, weights included, stays float32. Of nested compiled functions, the outermost decides.
    """

    def decorator(function: Any) -> Any:
        return make_compiled(function, {"check": check, "precision": precision, "static": static})

    return decorator if function is None else decorator(function)


@functools.singledispatch
def make_compiled(function: Any, options: dict[str, Any]) -> Any:
    """What `compile` returns. Modules register a way of their own."""
    return Compiled(function, **options)


class Compiled(Generic[P, R]):
    """A compiled function."""

    def __init__(self, function: Callable[P, R], check: bool, precision: str, static: bool) -> None:
        if precision not in PRECISIONS:
            raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")
        if check and PRECISIONS[precision]:
            raise ValueError("compile: eager code has no mixed precision to check against")
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._name = getattr(function, "__name__", type(function).__name__)
        self._mixed = PRECISIONS[precision]
        self._programs = Programs(self._name, check)
        self._static = StaticFunction(function, self._name, check, self._mixed) if static else None

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    @property
    def traces(self) -> int:
        """How many programs have been made for it."""
        if current.tape.programs is self._programs:
            current.tape.flush(Cause.CALL)
        return self._programs.builds + (self._static.traces if self._static else 0)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if mode.symbolic or mode.eager:
            if mode.compiles_anyway and not mode.symbolic:
                with eager(False):
                    return self(*args, **kwargs)
            return self._function(*args, **kwargs)
        if self._static and (prepared := self._static.prepare(args, kwargs)):
            return self._static.run(prepared, args, kwargs)  # type: ignore[no-any-return]
        tape = current.tape
        if tape.length and not tape.depth:
            self._finish_earlier_work(tape, (args, kwargs))
        passes, start = tape.backward_passes, next_serial()
        result = self._record(tape, start, args, kwargs)
        if tape.depth:
            return result
        has_history = any(x.requires_grad for x in flatten(result)[0])
        if has_history and passes == tape.backward_passes and not tape.will_fail:
            return result  # it is part of a forward pass, which a cut would have to repeat
        tape.flush(Cause.CALL)
        return _without_used_graphs(result) if has_history else result

    def program(self, *args: P.args, **kwargs: P.kwargs) -> str:
        """The program that these arguments would run, as text. No tensor is changed."""
        return self._describe(args, kwargs, kernels=False)

    def kernels(self, *args: P.args, **kwargs: P.kwargs) -> str:
        """The program, followed by the source of its generated kernels."""
        return self._describe(args, kwargs, kernels=True)

    def profile(self, *args: P.args, **kwargs: P.kwargs) -> Profile:
        """Make a real call, with all of its effects, and time each kernel."""
        timings: list[Timing] = []
        with self._apart() as tape:
            if self._static and (prepared := self._static.prepare(args, kwargs)):
                prepared[0].run(prepared[1], timings)
                return Profile(timings)
            try:
                self._programs.timings = timings
                _result = self._record(tape, next_serial(), args, kwargs)
                tape.flush(Cause.CALL)
            finally:
                self._programs.timings = None
        return Profile(timings)

    def _finish_earlier_work(self, tape: Tape, arguments: Any) -> None:
        """It runs by itself, unless this call continues a forward pass."""
        if tape.has_backward or not any(x.node.requires_grad for x in tape.pending()):
            tape.flush(Cause.CALL)
        elif tape.programs is self._programs and not any(
            x.requires_grad and x._storage.tape for x in flatten(arguments)[0]
        ):
            tape.cut_unless_too_soon(Cause.CALL)

    def _record(self, tape: Tape, start: int, args: Any, kwargs: Any) -> R:
        """Of nested calls, the outermost decides how the program is made."""
        outer = mode.mixed, context.before_setting
        if not tape.steps_open:
            tape.programs, mode.mixed = self._programs, self._mixed
            context.before_setting = _before_setting
        tape.backed_up.clear()  # this call may be taken back by itself
        with tape:
            tape.steps_open += 1
            try:
                result = self._function(*args, **kwargs)
            except BaseException as error:
                tape.abandon(error, start)
                raise
            finally:
                tape.steps_open -= 1
                mode.mixed, context.before_setting = outer
            tape.steps.append(range(start, next_serial()))
        return result

    def _describe(self, args: Any, kwargs: Any, kernels: bool) -> str:
        with self._apart() as tape:
            if self._static and (prepared := self._static.prepare(args, kwargs)):
                return prepared[0].executable.describe(kernels)
            start = next_serial()
            with tape:
                _result = self._record(tape, start, args, kwargs)
                try:
                    return tape.describe(kernels)
                finally:
                    del _result  # or the next flush would run the program for its sake
                    tape.abandon(RuntimeError("this tensor was made only to show a program"), start)

    @contextmanager
    def _apart(self) -> Iterator[Tape]:
        """For a call that shares its program with no other work."""
        with mode.using(eager=False):
            current.tape.flush(Cause.CALL)
            yield current.tape
        current.tape.flush(Cause.CALL)


class Profile:
    """`timings` holds `(kernel, launches, seconds, flops)` in program order; `str` ranks them."""

    def __init__(self, timings: list[Timing]) -> None:
        self.timings = timings
        self.seconds = sum(timing.seconds for timing in timings)

    def __str__(self) -> str:
        lines = [f"{'ms':>8} {'share':<{_BAR_WIDTH + 5}} {'launches':>8} {'GFLOP/s':>7}  kernel"]
        for kernel, launches, seconds, flops in sorted(self.timings, key=lambda t: -t.seconds):
            share = seconds / self.seconds if seconds else 0.0
            bar = "#" * round(share * _BAR_WIDTH)
            rate = f"{flops / seconds / 1e9:.0f}" if flops and seconds else ""
            time = f"{seconds * 1e3:8.3f} {share:4.0%} {bar:<{_BAR_WIDTH}}"
            lines.append(f"{time} {launches:8} {rate:>7}  {kernel}")
        return "\n".join([*lines, f"{self.seconds * 1e3:8.3f} in all"])


@contextmanager
def repeatable() -> Iterator[None]:
    """Within this, no rounding depends on what the process has run before.

    Compiled functions are built at first sight as ever, and all else runs at once on NumPy.
    """
    is_plain = not (mode.eager or mode.symbolic or current.tape.steps_open)
    with mode.using(eager=True, compiles_anyway=True) if is_plain else nullcontext():
        yield


def _before_setting(owner: object, name: str, value: object) -> None:
    """A module's tensors stay as they were if the call fails, even those that it replaces."""
    if isinstance(value, Tensor) or isinstance(vars(owner).get(name), Tensor):
        current.tape.before_setting(owner, name)


def _without_used_graphs(result: Any) -> Any:
    def is_used_up(x: Tensor) -> bool:
        history = x._root()._history
        return history is not None and is_released(history)

    if not any(map(is_used_up, flatten(result)[0])):
        return result
    return map_tensors(lambda x: x.detach() if is_used_up(x) else x, result)
