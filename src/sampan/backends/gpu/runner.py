"""Runs a program on arrays that are on its device."""

from __future__ import annotations

import functools
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from sampan.backends.gpu.context import Context, GpuArray
from sampan.backends.gpu.driver import STATUS, Check, Driver, Handle, Kernel, Launch, Plan
from sampan.backends.interface import DeviceError, Timing
from sampan.compiler.program import (
    Buffer,
    Pointer,
    Program,
    Repeat,
    Step,
    count_unsafe,
    leaves,
    list_program,
    summarise,
)
from sampan.compiler.schedule.memory import Lifetime, lifetimes, plan_arena
from sampan.ir.dtypes import DType
from sampan.ir.layout import Layout
from sampan.ir.node import allows_tf32
from sampan.ir.sizes import Bindings, Dim, Symbol, evaluate, example, symbols_in

_REMEMBERED_SIZES = 1024

# Memory that a run supplies: an external buffer, a piece of the arena by number, or the workspace
Slot: TypeAlias = Buffer | int | str
_WORKSPACE = "workspace"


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
        context: Context,
        program: Program,
        fixed: Sequence[GpuArray] = (),
        is_general: bool = False,
    ) -> None:
        """The `fixed` arrays are the last inputs of every run, which is given only the others."""
        self._context = context
        self._program = program
        self._lifetimes = lifetimes(program.steps)
        self._unsafe = count_unsafe(program.steps)
        passed = len(program.inputs) - len(fixed)
        self._moving = [*program.inputs[:passed], *(result.buffer for result in program.results)]
        arrays = [*fixed, *context.resident(list(program.literals.values()))]
        self._fixed = dict(zip([*program.inputs[passed:], *program.literals], arrays, strict=True))
        self._prepare = functools.lru_cache(_REMEMBERED_SIZES)(self._schedule)

        steps = leaves(program.steps)
        self._labels = {step: f"k{number}" for number, step in enumerate(steps)}
        state = set(program.updates if self._unsafe else ())
        self._gated = {step for step in steps if any(x.root in state for x in step.writes)}
        self._hardware = dict.fromkeys(steps, context.driver.hardware)
        self._planner_for = functools.cache(
            lambda step, hardware: context.planner_for(step, hardware, is_general)
        )

    def build(self) -> dict[Step, Plan]:
        """Build the kernels for the sizes that were traced."""
        with self._context.in_use():
            return self._plan(example, [])

    def run(
        self, inputs: Sequence[GpuArray], sizes: Bindings, timings: list[Timing] | None = None
    ) -> list[GpuArray]:
        """Start the program. Only one with checks waits, and only until it has passed them."""
        context, driver = self._context, self._context.driver
        with context.in_use():
            prepared = self._prepare(tuple(sizes.items()), allows_tf32())
            if self._unsafe:
                context.status.clear()
            try:
                results = self._start(prepared, inputs, timings)
            except BaseException:
                context.calls.abandon()
                raise
            finally:
                context.pool.end_run()
            driver.flush()
            if self._unsafe:
                context.status.raise_if_failed(prepared.checks)
        return results

    def describe(self, kernels: bool) -> str:
        sources = [
            (step, kernel.text.removeprefix("\n"))
            for step, plan in (self.build().items() if kernels else ())
            for kernel in _kernels_of(plan)
            if kernel.text
        ]
        return list_program(self._program, self._labels, sources)

    def _start(
        self, prepared: Prepared, inputs: Sequence[GpuArray], timings: list[Timing] | None
    ) -> list[GpuArray]:
        results = [self._context.empty(x.shape, x.dtype) for x in prepared.results]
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
            self._context.status.fetch()
        start(prepared.safe)

    def _bind(self, schedule: Schedule, places: list[tuple[Handle, int]]) -> None:
        context = self._context
        for buffer, place in zip(self._moving, places, strict=True):
            schedule.bind(buffer, *place)
        for slot, size in schedule.scratch.items():
            schedule.bind(slot, context.pool.scratch(slot, size).handle)
        if self._unsafe:
            schedule.bind(STATUS, context.status.handle)

    def _plan(self, size: Callable[[Dim], int], checks: list[Check]) -> dict[Step, Plan]:
        """Plan and build every step, in smaller groups wherever the device asks for that."""
        plans = {}
        pending = list(self._labels)
        while pending:
            for step in pending:
                plans[step] = Plan(self._hardware[step], size, step in self._gated, checks)
                self._planner_for(step, self._hardware[step])(plans[step])
            kernels = [kernel for step in pending for kernel in _kernels_of(plans[step])]
            refused = self._context.driver.build(dict.fromkeys(kernels))
            pending = [step for step in pending if not refused.isdisjoint(_kernels_of(plans[step]))]
            for step in pending:
                hardware = self._hardware[step]
                if hardware.group_size == 1:
                    raise DeviceError(f"{self._context} cannot run {summarise(step)} in any group")
                self._hardware[step] = hardware._replace(group_size=hardware.group_size // 2)
        return plans

    def _schedule(self, bindings: tuple[tuple[Symbol, int], ...], _allows_tf32: bool) -> Prepared:
        """Plans follow the precision of the moment, so that is part of the key too."""
        sizes, steps = dict(bindings), self._program.steps
        checks: list[Check] = []
        plans = self._plan(lambda size: evaluate(size, sizes), checks)
        schedule = Schedule(self._context.driver, plans, self._lifetimes, sizes)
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
        synchronize = self._context.driver.synchronize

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


class _Address:
    """A pointer among a command's arguments: its handle at `position`, and then its offset."""

    __slots__ = ("arguments", "base", "factors", "position", "start")

    def __init__(self, arguments: list[Any], start: int, factors: list[tuple[Symbol, int]]) -> None:
        self.arguments = arguments
        self.position = len(arguments)
        self.start = start  # within its slot
        self.base = start  # within its slot's allocation
        self.factors = factors  # what it moves by with each loop counter
        arguments += [None, 0]


class Command(NamedTuple):
    step: Step
    function: Callable[..., object]
    arguments: list[Any]
    moving: list[_Address]


class Loop(NamedTuple):
    step: Repeat
    length: int
    body: list[Command | Loop]


class Schedule:
    """A program's launches at one choice of its sizes, prepared so that a run just starts them."""

    def __init__(
        self,
        driver: Driver,
        plans: Mapping[Step, Plan],
        lifetimes: dict[Buffer, Lifetime],
        sizes: Bindings,
    ) -> None:
        self.plans = plans
        self.scratch: dict[Slot, int] = defaultdict(int)  # the bytes that each such slot needs
        self._driver = driver
        self._sizes = dict(sizes)
        self._counters: set[Symbol] = set()
        self._addresses: dict[Slot, list[_Address]] = defaultdict(list)
        self._bound: dict[Slot, tuple[Handle, int]] = {}
        self._places: dict[Buffer, tuple[Slot, int]] = {}  # with a byte offset

        piece = driver.allocation_bytes
        for buffer, offset in plan_arena(lifetimes, sizes, piece).offsets.items():
            self._place(buffer, *divmod(offset, piece))
        for plan in plans.values():
            together = dict.fromkeys(plan.workspaces, Lifetime(0, 0))
            for buffer, offset in plan_arena(together, sizes).offsets.items():
                self._place(buffer, _WORKSPACE, offset)

    def commands(self, steps: list[Step]) -> list[Command | Loop]:
        found: list[Command | Loop] = []
        for step in steps:
            if isinstance(step, Repeat):
                self._counters |= {step.step, step.parity}
                self._sizes |= {step.step: 0, step.parity: 0}
                found.append(
                    Loop(step, evaluate(step.length, self._sizes), self.commands(step.body))
                )
            else:
                found += [self._command(step, launch) for launch in self.plans[step].launches]
        return found

    def bind(self, slot: Slot, handle: Handle, offset: int = 0) -> None:
        """Point the commands at the memory of a slot. Most slots are where they were last time."""
        bound = self._bound.get(slot)
        if bound is None or bound[0] is not handle or bound[1] != offset:
            self._bound[slot] = handle, offset
            for address in self._addresses.get(slot, ()):
                address.base = offset + address.start
                address.arguments[address.position : address.position + 2] = handle, address.base

    def _place(self, buffer: Buffer, slot: Slot, offset: int) -> None:
        self._places[buffer] = slot, offset
        end = offset + evaluate(buffer.size, self._sizes) * buffer.dtype.itemsize
        self.scratch[slot] = max(self.scratch[slot], end)

    def _command(self, step: Step, launch: Launch) -> Command:
        arguments: list[Any] = []
        moving = []
        for argument in launch.arguments:
            if not isinstance(argument, Pointer):
                arguments.append(argument)
            elif (address := self._address(argument, arguments)).factors:
                moving.append(address)
        function = launch.function
        if isinstance(function, Kernel):
            function = self._driver.launcher(function, launch)
        return Command(step, function, arguments, moving)

    def _address(self, pointer: Pointer, arguments: list[Any]) -> _Address:
        root, offset = pointer.buffer.root, pointer.buffer.offset_in_root + pointer.offset
        slot, first_byte = (root, 0) if root.external else self._places[root]
        start = evaluate(offset, self._sizes)
        factors = [  # offsets are linear in the loop counters
            (symbol, evaluate(offset, self._sizes | {symbol: 1}) - start)
            for symbol in symbols_in(offset)
            if symbol in self._counters
        ]
        start += first_byte // self._driver.hardware.stored(root.dtype).itemsize
        self._addresses[slot].append(_Address(arguments, start, factors))
        return self._addresses[slot][-1]


def unrolled(commands: list[Command | Loop], counters: dict[Symbol, int]) -> Iterator[Command]:
    """Each command as often as it runs. Its arguments hold only until the next is taken."""
    for command in commands:
        if isinstance(command, Loop):
            for count in range(command.length):
                counters[command.step.step], counters[command.step.parity] = count, count % 2
                yield from unrolled(command.body, counters)
            continue
        for address in command.moving:
            offset = address.base
            for counter, factor in address.factors:
                offset += counters[counter] * factor
            command.arguments[address.position + 1] = offset
        yield command
