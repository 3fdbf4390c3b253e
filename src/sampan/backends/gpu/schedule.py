"""A program's launches at one choice of its sizes, prepared so that a run just starts them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from sampan.backends.gpu.driver import Driver, Handle
from sampan.backends.gpu.kernel import Kernel
from sampan.backends.gpu.plan import Launch, Plan
from sampan.compiler.expressions import Buffer
from sampan.compiler.memory import Lifetime, plan_arena
from sampan.compiler.program import Repeat, Step
from sampan.compiler.render import Pointer
from sampan.ir.sizes import Bindings, Symbol, evaluate, symbols_in

# Memory that a run supplies: an external buffer, a piece of the arena by number, or the workspace
Slot: TypeAlias = Buffer | int | str
_WORKSPACE = "workspace"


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
