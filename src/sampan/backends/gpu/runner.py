"""Runs a program on arrays that are on its device."""

from __future__ import annotations

import functools
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from sampan.backends.gpu.array import GpuArray
from sampan.backends.gpu.driver import Handle
from sampan.backends.gpu.kernel import Kernel
from sampan.backends.gpu.plan import STATUS, Check, Plan
from sampan.backends.gpu.schedule import Command, Loop, Schedule, unrolled
from sampan.backends.interface import DeviceError, Timing
from sampan.compiler.listing import list_program, summarise
from sampan.compiler.memory import lifetimes
from sampan.compiler.program import Program, Repeat, Step, count_unsafe, walk
from sampan.ir.dtypes import DType
from sampan.ir.layout import Layout
from sampan.ir.node import allows_tf32
from sampan.ir.sizes import Bindings, Dim, Symbol, evaluate, example

if TYPE_CHECKING:
    from sampan.backends.gpu.backend import GpuBackend

_REMEMBERED_SIZES = 1024


class _Result(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType
    layout: Layout
    size: int  # in bytes


class Prepared(NamedTuple):
    schedule: Schedule
    unsafe: list[Command | Loop]  # up to the last that can fail
    safe: list[Command | Loop]
    checks: list[Check]
    results: list[_Result]


class Runner:
    def __init__(
        self,
        backend: GpuBackend,
        program: Program,
        fixed: Sequence[GpuArray] = (),
        is_general: bool = False,
    ) -> None:
        """The `fixed` arrays are the last inputs of every run, which is given only the others."""
        self._backend = backend
        self._program = program
        self._lifetimes = lifetimes(program.steps)
        self._unsafe = count_unsafe(program.steps)
        passed = len(program.inputs) - len(fixed)
        self._moving = [*program.inputs[:passed], *(result.buffer for result in program.results)]
        arrays = [*fixed, *backend.arrays.resident(list(program.literals.values()))]
        self._fixed = dict(zip([*program.inputs[passed:], *program.literals], arrays, strict=True))
        self._prepare = functools.lru_cache(_REMEMBERED_SIZES)(self._schedule)

        steps: list[Step] = [step for step in walk(program.steps) if not isinstance(step, Repeat)]
        self._labels = {step: f"k{number}" for number, step in enumerate(steps)}
        state = set(program.updates if self._unsafe else ())
        self._gated = {step for step in steps if any(x.root in state for x in step.writes)}
        self._hardware = dict.fromkeys(steps, backend.driver.hardware)
        self._planner_for = functools.cache(
            lambda step, hardware: backend.planner_for(step, hardware, is_general)
        )

    def build(self) -> dict[Step, Plan]:
        """Build the kernels for the sizes that were traced."""
        with self._backend.in_use():
            return self._plan(example, [])

    def run(
        self, inputs: Sequence[GpuArray], sizes: Bindings, timings: list[Timing] | None = None
    ) -> list[GpuArray]:
        """Start the program. Only one with checks waits, and only until it has passed them."""
        backend, driver = self._backend, self._backend.driver
        with backend.in_use():
            prepared = self._prepare(tuple(sizes.items()), allows_tf32())
            if self._unsafe:
                backend.status.clear()
            try:
                results = self._start(prepared, inputs, timings)
            except BaseException:
                backend.calls.abandon()
                raise
            finally:
                backend.pool.end_run()
            driver.flush()
            if self._unsafe:
                backend.status.raise_if_failed(prepared.checks)
        return results

    def describe(self, kernels: bool) -> str:
        users: dict[str, list[str]] = defaultdict(list)
        for step, plan in self.build().items() if kernels else ():
            for kernel in _kernels_of(plan):
                if kernel.text:
                    users[kernel.text].append(self._labels[step])
        sources = [f"// {', '.join(labels)}{text}" for text, labels in users.items()]
        return "\n\n".join([list_program(self._program, self._labels), *sources])

    def _start(
        self, prepared: Prepared, inputs: Sequence[GpuArray], timings: list[Timing] | None
    ) -> list[GpuArray]:
        results = [self._backend.arrays.empty(x.shape, x.dtype) for x in prepared.results]
        self._launch(prepared, [(x.block.handle, x.offset) for x in (*inputs, *results)], timings)
        return results

    def _launch(
        self, prepared: Prepared, places: list[tuple[Handle, int]], timings: list[Timing] | None
    ) -> None:
        """Start each command in turn. `places` are where the inputs and results are."""
        self._bind(prepared.schedule, places)
        start = _start_each if timings is None else self._timer(prepared.schedule, timings)
        if self._unsafe:
            start(prepared.unsafe)
            self._backend.status.fetch()
        start(prepared.safe)

    def _bind(self, schedule: Schedule, places: list[tuple[Handle, int]]) -> None:
        backend = self._backend
        for buffer, place in zip(self._moving, places, strict=True):
            schedule.bind(buffer, *place)
        for slot, size in schedule.scratch.items():
            schedule.bind(slot, backend.pool.scratch(slot, size).handle)
        if self._unsafe:
            schedule.bind(STATUS, backend.status.handle)

    def _plan(self, size: Callable[[Dim], int], checks: list[Check]) -> dict[Step, Plan]:
        """Plan and build every step, in smaller groups wherever the device asks for that."""
        plans = {}
        pending = list(self._labels)
        while pending:
            for step in pending:
                plans[step] = Plan(self._hardware[step], size, step in self._gated, checks)
                self._planner_for(step, self._hardware[step])(plans[step])
            kernels = [kernel for step in pending for kernel in _kernels_of(plans[step])]
            refused = self._backend.driver.build(dict.fromkeys(kernels))
            pending = [step for step in pending if not refused.isdisjoint(_kernels_of(plans[step]))]
            for step in pending:
                hardware = self._hardware[step]
                if hardware.group_size == 1:
                    raise DeviceError(f"{self._backend} cannot run {summarise(step)} in any group")
                self._hardware[step] = hardware._replace(group_size=hardware.group_size // 2)
        return plans

    def _schedule(self, bindings: tuple[tuple[Symbol, int], ...], _allows_tf32: bool) -> Prepared:
        """Plans follow the precision of the moment, so that is part of the key too."""
        sizes, steps = dict(bindings), self._program.steps
        checks: list[Check] = []
        plans = self._plan(lambda size: evaluate(size, sizes), checks)
        schedule = Schedule(self._backend.driver, plans, self._lifetimes, sizes)
        unsafe, safe = map(schedule.commands, (steps[: self._unsafe], steps[self._unsafe :]))
        for buffer, array in self._fixed.items():
            schedule.bind(buffer, array.block.handle, array.offset)
        results = []
        for buffer, layout in self._program.results:
            shape = tuple(evaluate(size, sizes) for size in layout.shape)
            size = math.prod(shape) * buffer.dtype.itemsize
            results.append(_Result(shape, buffer.dtype, Layout.contiguous(shape), size))
        return Prepared(schedule, unsafe, safe, checks, results)

    def _timer(
        self, schedule: Schedule, timings: list[Timing]
    ) -> Callable[[list[Command | Loop]], None]:
        """Like `_start_each`, but it waits for each command. A time includes its launch."""
        synchronize = self._backend.driver.synchronize

        def start(commands: list[Command | Loop]) -> None:
            seconds: dict[Step, float] = defaultdict(float)
            launches: Counter[Step] = Counter()
            synchronize()
            for step, function, arguments, _ in unrolled(commands, {}):
                began = time.perf_counter()
                function(*arguments)
                synchronize()
                seconds[step] += time.perf_counter() - began
                launches[step] += 1
            for step, count in launches.items():
                plan, label = schedule.plans[step], f"{self._labels[step]}: {summarise(step)}"
                flops = count // len(plan.launches) * plan.flops
                timings.append(Timing(label, count, seconds[step], flops))

        return start


def _start_each(commands: list[Command | Loop]) -> None:
    for command in unrolled(commands, {}):
        command.function(*command.arguments)


def _kernels_of(plan: Plan) -> list[Kernel]:
    return [launch.function for launch in plan.launches if isinstance(launch.function, Kernel)]
