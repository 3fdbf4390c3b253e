"""A program with its kernels built, ready to run at any of its sizes."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from sampan.backends.cpu.allocator import Order, address_of
from sampan.backends.cpu.commands import STOP_IF_FAILED, Encoder, Linkage
from sampan.backends.cpu.launches import Function, Launch
from sampan.backends.cpu.runtime import Runtime, Words, to_words
from sampan.backends.cpu.toolchain import GENERATED_FLAGS, Unit
from sampan.backends.interface import Timing
from sampan.compiler.expressions import Access, Expression
from sampan.compiler.listing import list_program, summarise
from sampan.compiler.memory import lifetimes, plan_arena
from sampan.compiler.program import Program, Repeat, Start, Step, Wait, count_unsafe, walk
from sampan.interrupts import interruptible
from sampan.ir.dtypes import DType
from sampan.ir.node import Array
from sampan.ir.primitives.external import Flight
from sampan.ir.sizes import Bindings, Symbol, evaluate

_REMEMBERED_SIZES = 256


class _Prepared(NamedTuple):
    commands: Words
    arena_size: int
    results: Order
    is_parallel: bool
    counts: dict[Step, tuple[int, int]]
    # The offset in the arena, shape and dtype of each start's source and destination
    operands: dict[Start, list[tuple[int, tuple[int, ...], DType]]]


def functions_of(launch: Launch) -> list[Function]:
    return [launch.function, *(x for x in launch.arguments if isinstance(x, Function))]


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
        self._lifetimes = lifetimes(program.steps)
        self._prepare = functools.lru_cache(_REMEMBERED_SIZES)(self._encode)
        arguments = [argument for launch in launches.values() for argument in launch.arguments]
        self._checks = [argument for argument in arguments if isinstance(argument, Expression)]
        # Each run sets the first addresses, its arguments' and results', and the last, the arena's.
        passed = len(program.inputs) - len(captured)
        moving = [*program.inputs[:passed], *(result.buffer for result in program.results)]
        self._fixed = dict(zip(program.inputs[passed:], captured, strict=True)) | program.literals
        self._addresses = to_words([*[0] * len(moving), *map(address_of, self._fixed.values()), 0])
        externals = [*moving, *self._fixed]
        self._steps = [step for step in walk(program.steps) if not isinstance(step, Repeat)]
        self._flights: dict[Start, Flight] = {}
        self._linkage = Linkage(
            launches,
            timers={step: number for number, step in enumerate(self._steps)},
            functions={
                function: ctypes.cast(
                    libraries[function.unit][function.name], ctypes.c_void_p
                ).value
                or 0
                for launch in launches.values()
                for function in functions_of(launch)
            },
            externals={buffer: position for position, buffer in enumerate(externals)},
            checks={check: number for number, check in enumerate(self._checks, 1)},
            callback=runtime.callback.address,
        )

    def run(
        self, inputs: Sequence[Array], sizes: Bindings, timings: list[Timing] | None = None
    ) -> list[Array]:
        runtime, addresses = self._runtime, self._addresses
        prepared = self._prepare(tuple(sizes.items()))
        timers = None if timings is None else to_words([0] * len(self._linkage.timers))
        threads = self._count_threads() if prepared.is_parallel else 1
        with runtime.lock:
            results = runtime.allocator.results(prepared.results)
            addresses[: len(inputs) + len(results)] = [*map(address_of, [*inputs, *results])]
            addresses[-1] = runtime.allocator.arena(prepared.arena_size)
            call = functools.partial(self._call, prepared) if prepared.operands else None
            try:
                failed, index = runtime.run(prepared.commands, addresses, threads, timers, call)
            except BaseException:
                if call:  # one may still be under way
                    runtime.allocator.leave_arena()
                raise
        if failed:
            attrs = self._checks[failed - 1].attrs
            raise attrs["failure"].error(index, evaluate(attrs["bound"], sizes))
        if timings is not None and timers is not None:
            for step, (count, flops) in prepared.counts.items():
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
    def _call(self, prepared: _Prepared, number: int) -> None:
        step = self._steps[number]
        if isinstance(step, Wait):
            self._flights.pop(step.start).wait()
        elif isinstance(step, Start):
            in_arena = self._runtime.allocator.in_arena
            arrays = (in_arena(*where) for where in prepared.operands[step])
            self._flights[step] = Flight(step.call, *arrays)

    def _encode(self, bindings: tuple[tuple[Symbol, int], ...]) -> _Prepared:
        sizes, steps = dict(bindings), self._program.steps
        arena = plan_arena(self._lifetimes, sizes)
        encoder = Encoder(self._linkage, sizes, arena)
        safe = count_unsafe(steps)
        words = [*encoder.encode(steps[:safe]), STOP_IF_FAILED, *encoder.encode(steps[safe:])]

        def form(access: Access) -> tuple[tuple[int, ...], DType]:
            return tuple(evaluate(size, sizes) for size in access.layout.shape), access.buffer.dtype

        results = Order(map(form, self._program.results))
        operands = {
            step: [(arena.offsets[x.buffer], *form(x)) for x in (step.source, step.out)]
            for step in self._steps
            if isinstance(step, Start)
        }
        return _Prepared(
            to_words(words), arena.size, results, encoder.is_parallel, encoder.counts, operands
        )
