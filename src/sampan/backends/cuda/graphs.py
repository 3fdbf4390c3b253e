"""Replays a program as one CUDA graph. The first run at each size launches it directly.

A graph holds addresses. State keeps its own, and what comes from the host always lands in one
place. An argument that has once moved is from then on copied to a *home*. Each result is written
in a home and lent to the caller, who has usually dropped it by the next run, as with a gradient.
One that has once been kept, such as a loss, is from then on copied out of its home instead.

External calls stay outside, and cut the program into several graphs. NCCL's could be captured, but
only by all ranks at once, and each rank captures whenever its own sizes or addresses are new.
"""

from __future__ import annotations

import functools
import itertools
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from cuda.bindings import driver as cu

from sampan.backends.cuda.bindings import check
from sampan.backends.cuda.driver import CudaDriver
from sampan.backends.gpu.context import Context, GpuArray
from sampan.backends.gpu.memory import Block, BorrowedBlock
from sampan.backends.gpu.runner import Command, Loop, Prepared, Runner, Schedule, unrolled
from sampan.backends.interface import Timing
from sampan.compiler.program import Program, Start, Wait

REMEMBERED_LAUNCHES = 1 << 20  # in all the graphs of one program, whose memory grows with them

_Action: TypeAlias = Callable[[], object]


class _Graph:
    """What `launches` would put in the stream."""

    _executable = None

    def __init__(self, driver: CudaDriver, launches: list[_Action]) -> None:
        self._driver = driver
        self._executable = driver.capture(launches)

    def launch(self) -> None:
        check(cu.cuGraphLaunch(self._executable, self._driver.stream))

    def __del__(self, destroy: Callable[[object], object] = cu.cuGraphExecDestroy) -> None:
        if self._executable is not None and not self._driver.is_forked:
            destroy(self._executable)  # a launch that is under way still ends


class _Replay:
    """The last run at one size: where its inputs, results and scratch memory were."""

    __slots__ = ("addresses", "launches", "pieces", "runs")

    def __init__(self, addresses: list[int], launches: int) -> None:
        self.addresses = addresses
        self.launches = launches
        self.runs = 1
        self.pieces: list[_Action] | None = None  # graphs, and the calls between them


class GraphRunner(Runner):
    def __init__(
        self, context: Context, driver: CudaDriver, program: Program, fixed: Sequence[GpuArray]
    ) -> None:
        super().__init__(context, program, fixed)
        self._driver = driver
        self._pool = context.pool
        self._written = {n for n, buffer in enumerate(program.inputs) if buffer in program.updates}
        self._replays: weakref.WeakKeyDictionary[Schedule, _Replay] = weakref.WeakKeyDictionary()
        self._can_capture = True
        # These are by position among the inputs that a run is given, and then the results.
        self._homes: dict[int, Block] = {}
        self._borrowed: dict[int, weakref.ref[BorrowedBlock]] = {}
        self._moved: set[int] = set()
        self._kept: set[int] = set()

    def _start(
        self, prepared: Prepared, inputs: Sequence[GpuArray], timings: list[Timing] | None
    ) -> list[GpuArray]:
        if timings is not None or not self._can_capture:
            return super()._start(prepared, inputs, timings)
        replay = self._replays.get(prepared.schedule)
        given = [x.block.handle + x.offset * x.element.itemsize for x in inputs]
        addresses = self._place_inputs(inputs, given)
        if replay and addresses != replay.addresses[: len(inputs)]:
            self._moved.update(
                position
                for position, x in enumerate(inputs)
                if given[position] != replay.addresses[position]
                and not self._pool.is_scratch(x.block)
            )
            addresses = self._place_inputs(inputs, given)
        results = self._place_results(prepared, addresses)
        addresses += [self._pool.scratch(*x).handle for x in prepared.schedule.scratch.items()]

        copy = self._driver.copy
        for position in self._moved:
            copy(addresses[position], given[position], inputs[position].nbytes)
        self._replay(prepared, replay, addresses)
        for position in self._moved & self._written:
            copy(given[position], addresses[position], inputs[position].nbytes)
        for position in self._kept:
            result = results[position - len(inputs)]
            copy(result.block.handle, addresses[position], result.nbytes)
        return results

    def _place_inputs(self, inputs: Sequence[GpuArray], given: list[int]) -> list[int]:
        addresses = given.copy()
        for position in self._moved:
            addresses[position] = self._home(position, inputs[position].nbytes).handle
        return addresses

    def _place_results(self, prepared: Prepared, addresses: list[int]) -> list[GpuArray]:
        """Returns the caller's arrays, and adds where the program writes them to `addresses`."""
        results = []
        for position, (_, dtype, layout, size) in enumerate(prepared.results, len(addresses)):
            borrowed = self._borrowed.pop(position, None)
            if borrowed and borrowed():
                self._kept.add(position)
                self._homes.pop(position, None)
            home = self._home(position, size)
            if position in self._kept:
                block = self._pool.take(size)
            else:
                block = BorrowedBlock(home.handle, size, home)
                self._borrowed[position] = weakref.ref(block)
            addresses.append(home.handle)
            results.append(GpuArray(self._context, block, layout, dtype))
        return results

    def _home(self, position: int, size: int) -> Block:
        """All sizes share it, so it grows to the largest."""
        home = self._homes.get(position)
        if home is None or home.size < size:
            home = self._homes[position] = self._pool.take(size)
        return home

    def _replay(self, prepared: Prepared, replay: _Replay | None, addresses: list[int]) -> None:
        def places() -> list[tuple[int, int]]:
            return [(address, 0) for address in addresses[: len(self._moving)]]

        if replay is None:  # libraries set themselves up in this run, which a capture may forbid
            self._launch(prepared, places(), None)
            launches = _count([*prepared.unsafe, *prepared.safe])
            self._replays[prepared.schedule] = _Replay(addresses, launches)
            return
        replay.runs += 1
        if replay.pieces is None and not self._make_room(replay):
            self._launch(prepared, places(), None)
            return
        if replay.pieces is None or addresses != replay.addresses:
            self._bind(prepared.schedule, places())
            try:
                replay.pieces, replay.addresses = self._capture(prepared), addresses
            except (RuntimeError, MemoryError) as error:  # cuDNN raises nothing more exact
                self._can_capture = False
                warnings.warn(
                    f"{self._context} could not make a graph of a compiled function ({error}), "
                    "so its kernels will be launched one by one",
                    RuntimeWarning,
                    stacklevel=2,
                )
                self._launch(prepared, places(), None)
                return
        for piece in replay.pieces:
            piece()

    def _make_room(self, new: _Replay) -> bool:
        """Only for a size that is clearly more common, since a capture costs several launches."""
        captured = [x for x in self._replays.values() if x.pieces is not None]
        excess = sum(x.launches for x in (new, *captured)) - REMEMBERED_LAUNCHES
        dropped = []
        for old in sorted(captured, key=lambda x: x.runs):
            if excess > 0 and 2 * old.runs < new.runs:
                dropped.append(old)
                excess -= old.launches
        if excess > 0:
            return False
        for old in dropped:
            old.pieces = None
        return True

    def _capture(self, prepared: Prepared) -> list[_Action]:
        report = [(False, self._context.status.fetch)] if self._unsafe else []
        launches = [*_actions(prepared.unsafe), *report, *_actions(prepared.safe)]
        pieces: list[_Action] = []
        for are_calls, run in itertools.groupby(launches, key=lambda launch: launch[0]):
            actions = [action for _, action in run]
            pieces += actions if are_calls else [_Graph(self._driver, actions).launch]
        return pieces


def _count(commands: list[Command | Loop]) -> int:
    return sum(x.length * _count(x.body) if isinstance(x, Loop) else 1 for x in commands)


def _actions(commands: list[Command | Loop]) -> Iterator[tuple[bool, _Action]]:
    """Each launch, after whether it is part of an external call."""
    for step, function, arguments, _ in unrolled(commands, {}):
        yield isinstance(step, Start | Wait), functools.partial(function, *arguments)
