"""A program with its kernels built, ready to run at any of its sizes."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from sampan.backends.cpu.allocator import Order
from sampan.backends.cpu.commands import Encoder, Linkage
from sampan.backends.cpu.launches import Function, Launch
from sampan.backends.cpu.runtime import Runtime, Words, to_words
from sampan.backends.cpu.toolchain import GENERATED_FLAGS, Unit
from sampan.backends.interface import Timing
from sampan.compiler.expressions import Access, Expression
from sampan.compiler.listing import list_program, summarise
from sampan.compiler.memory import ArenaPlanner
from sampan.compiler.program import Program, Repeat, Start, Step, Wait, walk
from sampan.interrupts import interruptible
from sampan.ir.dtypes import DType
from sampan.ir.external import PendingCall
from sampan.ir.node import Array
from sampan.ir.sizes import Bindings, Symbol, evaluate

_REMEMBERED_SIZES = 256


class _Prepared(NamedTuple):
    commands: Words
    arena_size: int
    results: Order
    is_parallel: bool
    # The offset in the arena, shape and dtype of each start's source and destination
    operands: dict[Start, list[tuple[int, tuple[int, ...], DType]]]


def functions_of(launch: Launch) -> list[Function]:
    return [launch.function, *(x for x in launch.arguments if isinstance(x, Function))]


def _address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


class CpuExecutable:
    def __init__(
        self,
        program: Program,
        captured: Sequence[Array],
        launches: dict[Step, Launch],
        libraries: Mapping[Unit, ctypes.CDLL],
        runtime: Runtime,
        count_threads: Callable[[], int],
    ) -> None:
        self._program = program
        self._runtime = runtime
        self._count_threads = count_threads
        self._planner = ArenaPlanner(program.steps)
        self._prepare = functools.lru_cache(_REMEMBERED_SIZES)(self._encode)
        arguments = [argument for launch in launches.values() for argument in launch.arguments]
        self._checks = [argument for argument in arguments if isinstance(argument, Expression)]
        # A run's arrays are its inputs, its results, these and the arena.
        passed = len(program.inputs) - len(captured)
        fixed = dict(zip(program.inputs[passed:], captured, strict=True)) | program.literals
        self._fixed = tuple(fixed.values())
        externals = [*program.inputs[:passed], *(x.buffer for x in program.results), *fixed]
        self._passed = passed
        self._steps = [step for step in walk(program.steps) if not isinstance(step, Repeat)]
        self._starts = [step for step in self._steps if isinstance(step, Start)]
        functions = {x for launch in launches.values() for x in functions_of(launch)}
        self._linkage = Linkage(
            launches,
            timers={step: number for number, step in enumerate(self._steps)},
            functions={x: _address(libraries[x.unit], x.name) for x in functions},
            externals={buffer: position for position, buffer in enumerate(externals)},
            checks={check: number for number, check in enumerate(self._checks, 1)},
        )
        self._encoder = Encoder(program, self._linkage)

    def run(
        self, inputs: Sequence[Array], sizes: Bindings, timings: list[Timing] | None = None
    ) -> list[Array]:
        assert len(inputs) == self._passed
        runtime = self._runtime
        prepared = self._prepare(tuple(sizes.items()))
        timers = None if timings is None else to_words([0] * len(self._linkage.timers))
        threads = self._count_threads() if prepared.is_parallel else 1
        with runtime.lock:
            if runtime.is_in_use:
                runtime = runtime.nested()
            try:
                runtime.is_in_use = True
                results = runtime.allocator.results(prepared.results, id(self))
                arena = runtime.allocator.arena(prepared.arena_size)
                arrays = (*inputs, *results, *self._fixed, arena)
                call = functools.partial(self._call, prepared, arena, {}) if self._starts else None
                failed, index = runtime.run(prepared.commands, arrays, threads, timers, call)
            except BaseException:
                if self._starts:  # a call may still be under way
                    runtime.allocator.leave_arena()
                raise
            finally:
                runtime.is_in_use = False
        if failed:
            attrs = self._checks[failed - 1].attrs
            raise attrs["failure"].error(index, evaluate(attrs["bound"], sizes))
        if timings is not None and timers is not None:
            for step, (count, flops) in self._encoder.counts(sizes).items():
                number = self._linkage.timers[step]
                label = f"k{number}: {summarise(step)}"
                timings.append(Timing(label, count, timers[number] / 1e9, flops))
        return results

    def describe(self, kernels: bool) -> str:
        labels = {step: f"k{number}" for step, number in self._linkage.timers.items()}
        users: dict[str, list[str]] = {}
        for step, launch in self._linkage.launches.items() if kernels else ():
            for unit, _ in functions_of(launch):
                if unit.flags == GENERATED_FLAGS:
                    users.setdefault(unit.source, []).append(labels[step])
        sources = [f"// {', '.join(names)}\n{source}" for source, names in users.items()]
        return "\n\n".join([list_program(self._program, labels), *sources])

    @interruptible()
    def _call(
        self, prepared: _Prepared, arena: Array, pending: dict[Start, PendingCall], number: int
    ) -> None:
        step = self._steps[number]
        if isinstance(step, Wait):
            pending.pop(step.start).wait()
        elif isinstance(step, Start):
            places = prepared.operands[step]
            arrays = (np.ndarray(shape, dtype.numpy, arena, at) for at, shape, dtype in places)
            pending[step] = PendingCall(step.call, *arrays)

    def _encode(self, bindings: tuple[tuple[Symbol, int], ...]) -> _Prepared:
        sizes = dict(bindings)
        arena = self._planner.plan(sizes)
        commands, is_parallel = self._encoder.encode(sizes, arena)

        def form(access: Access) -> tuple[tuple[int, ...], DType]:
            return tuple(evaluate(size, sizes) for size in access.layout.shape), access.buffer.dtype

        results = Order(map(form, self._program.results))
        operands = {
            step: [(arena.offsets[x.buffer], *form(x)) for x in (step.source, step.out)]
            for step in self._starts
        }
        return _Prepared(commands, arena.size, results, is_parallel, operands)
