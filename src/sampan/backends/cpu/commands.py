"""A program as the 64-bit words that runtime.c interprets, for one choice of its sizes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from sampan.backends.cpu.launches import Function, Launch
from sampan.compiler.expressions import Buffer, Expression
from sampan.compiler.memory import ArenaPlan
from sampan.compiler.program import Product, Repeat, Start, Step, Wait, walk
from sampan.compiler.render import Argument, Pointer
from sampan.ir.sizes import Bindings, Dim, Symbol, evaluate, symbols_in

_LAUNCH, _REPEAT, STOP_IF_FAILED = range(3)
_FIRST_ROW, _ROWS_LACKED = range(2)
_MOST_ARGUMENTS, MAX_SCAN_DEPTH = 1024, 32  # as in runtime.c
MAX_POSITIONS = 2**32 - 1  # in a row; kernels keep them in 32 bits
_PARALLEL_FROM = 50_000  # units of work: about two microseconds, several times a barrier's cost
# A thread that is alone reads all of a loop's weights at every step. By their bytes, which decide
# the cache that they come from, it takes so many rows for the arithmetic to hide that.
_LEAST_ROWS = ((1 << 17, 1), (1 << 19, 4), (1 << 23, 8), (math.inf, 24))


class Linkage(NamedTuple):
    """The numbers that stand for things in commands. None of them depends on the sizes."""

    launches: Mapping[Step, Launch]
    timers: Mapping[Step, int]
    functions: Mapping[Function, int]  # addresses
    externals: Mapping[Buffer, int]  # positions among a run's addresses; the arena's comes last
    checks: Mapping[Expression, int]
    callback: int  # the address of the kernel that makes external calls


class Encoder:
    def __init__(self, linkage: Linkage, sizes: Bindings, arena: ArenaPlan) -> None:
        self.is_parallel = False
        self.counts: dict[Step, tuple[int, int]] = {}  # each step's launches, and their flops
        self._linkage = linkage
        self._sizes = dict(sizes)
        self._arena = arena
        # The runtime's counter for each symbol that changes during a run, and its direction
        self._counters: dict[Symbol, tuple[int, int]] = {}

    def encode(self, steps: list[Step], depth: int = 0, times: int = 1) -> list[int]:
        words = []
        for step in steps:
            if isinstance(step, Repeat):
                words += self._repeat(step, depth, times)
            elif isinstance(step, Start | Wait):
                words += self._call(step, times)
            else:
                words += self._launch(step, times)
        return words

    def _repeat(self, loop: Repeat, depth: int, times: int) -> list[int]:
        if depth >= MAX_SCAN_DEPTH:
            raise ValueError(f"scans can be nested at most {MAX_SCAN_DEPTH} deep")
        length, counter = evaluate(loop.length, self._sizes), 2 + 2 * depth
        self._counters |= {loop.step: (counter, 1), loop.parity: (counter + 1, 1)}
        self._sizes |= {loop.step: 0, loop.parity: 0}
        if loop.rows:
            total, first, taken = loop.rows
            self._counters |= {first: (_FIRST_ROW, 1), taken: (_ROWS_LACKED, -1)}
            self._sizes |= {first: 0, taken: evaluate(total, self._sizes)}
        body = self.encode(loop.body, depth + 1, times * length)
        return [_REPEAT, length, counter, len(body), *self._division(loop, length), *body]

    def _division(self, loop: Repeat, length: int) -> tuple[int, int]:
        """The rows for threads to divide, if any, and the fewest with which one is better alone."""
        if not loop.rows:
            return 0, 0
        steps = [step for step in walk(loop.body) if not isinstance(step, Repeat)]
        works = [evaluate(self._linkage.launches[step].work, self._sizes) for step in steps]
        if length * sum(works) < _PARALLEL_FROM:
            return 0, 0
        self.is_parallel = True
        packed = {x.right.buffer for x in steps if isinstance(x, Product) and x.is_packed}
        weights = sum(evaluate(x.size, self._sizes) * x.dtype.itemsize for x in packed)
        least = next(rows for size, rows in _LEAST_ROWS if weights <= size)
        return self._sizes[loop.rows.taken], least if max(works) >= _PARALLEL_FROM else 0

    def _call(self, step: Start | Wait, times: int) -> list[int]:
        """A serial launch, whose one argument is the step's number."""
        number = self._linkage.timers[step]
        self.counts[step] = times, 0
        return [_LAUNCH, self._linkage.callback, False, number, 1, 0, number]

    def _launch(self, step: Step, times: int) -> list[int]:
        linkage, launch = self._linkage, self._linkage.launches[step]
        if not evaluate(launch.outputs, self._sizes):
            return []
        if (positions := evaluate(launch.positions, self._sizes)) > MAX_POSITIONS:
            raise ValueError(
                f"{launch.function.name}: a row has {positions} elements, but compiled code "
                f"takes at most {MAX_POSITIONS:,}; do this outside sp.compile"
            )
        assert len(launch.arguments) <= _MOST_ARGUMENTS, "fusion keeps kernels far smaller"
        constants: list[int] = []
        terms: list[int] = []
        for position, argument in enumerate(launch.arguments):
            constant, factors = self._argument(argument)
            constants.append(constant)
            terms += [word for factor in factors for word in (position, *factor)]
        is_parallel = evaluate(launch.work, self._sizes) >= _PARALLEL_FROM
        self.is_parallel |= is_parallel
        self.counts[step] = times, times * evaluate(launch.flops, self._sizes)
        header = [_LAUNCH, linkage.functions[launch.function], is_parallel, linkage.timers[step]]
        return [*header, len(constants), len(terms) // 3, *constants, *terms]

    def _argument(self, argument: Argument | Function) -> tuple[int, list[tuple[int, int]]]:
        """A constant, and the (source, factor) of each term that the runtime adds to it."""
        if isinstance(argument, Function):
            return self._linkage.functions[argument], []
        if isinstance(argument, Expression):
            return self._linkage.checks[argument], []
        if not isinstance(argument, Pointer):
            return self._size(argument)
        buffer, externals = argument.buffer, self._linkage.externals
        start, terms = self._size((buffer.offset_in_root + argument.offset) * buffer.dtype.itemsize)
        terms.append((externals.get(buffer.root, len(externals)), 1))
        return start + (0 if buffer.root.external else self._arena.offsets[buffer.root]), terms

    def _size(self, size: Dim) -> tuple[int, list[tuple[int, int]]]:
        """Sizes are linear in the counters."""
        start, terms = evaluate(size, self._sizes), []
        for symbol in symbols_in(size):
            if symbol in self._counters:
                counter, direction = self._counters[symbol]
                moved = self._sizes | {symbol: self._sizes[symbol] + direction}
                terms.append((~counter, evaluate(size, moved) - start))
        return start, terms
