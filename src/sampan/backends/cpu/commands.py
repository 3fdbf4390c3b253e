"""A program as the 64-bit words that runtime.c interprets, for one choice of its sizes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from sampan.backends.cpu.launches import Function, Launch
from sampan.compiler.expressions import Buffer, Expression
from sampan.compiler.memory import ArenaPlan
from sampan.compiler.program import Repeat, Step
from sampan.compiler.render import Pointer
from sampan.ir.sizes import Bindings, Symbol, evaluate, symbols_in

_LAUNCH, _REPEAT, STOP_IF_FAILED = range(3)
_MAX_ARGUMENTS, _MAX_COUNTERS = 1024, 64  # as in runtime.c
_PARALLEL_FROM = 50_000  # units of work: about two microseconds, several times a barrier's cost


class Linkage(NamedTuple):
    """The numbers that stand for things in commands. None of them depends on the sizes."""

    launches: Mapping[Step, Launch]
    timers: Mapping[Step, int]
    functions: Mapping[Function, int]  # addresses
    externals: Mapping[Buffer, int]  # positions among a run's addresses; the arena's comes last
    checks: Mapping[Expression, int]


class Encoder:
    def __init__(self, linkage: Linkage, sizes: Bindings, arena: ArenaPlan) -> None:
        self.is_parallel = False
        self.counts: dict[Step, int] = {}  # how often each step is launched
        self._linkage = linkage
        self._sizes = dict(sizes)
        self._arena = arena
        self._counters: dict[Symbol, int] = {}

    def encode(self, steps: list[Step], depth: int = 0, times: int = 1) -> list[int]:
        words = []
        for step in steps:
            if not isinstance(step, Repeat):
                words += self._launch(step, times)
                continue
            if 2 * depth + 2 > _MAX_COUNTERS:
                raise ValueError(f"scans can be nested at most {_MAX_COUNTERS // 2} deep")
            length = evaluate(step.length, self._sizes)
            self._counters |= {step.step: 2 * depth, step.parity: 2 * depth + 1}
            self._sizes |= {step.step: 0, step.parity: 0}
            body = self.encode(step.body, depth + 1, times * length)
            words += [_REPEAT, length, 2 * depth, len(body), *body]
        return words

    def _launch(self, step: Step, times: int) -> list[int]:
        linkage, launch = self._linkage, self._linkage.launches[step]
        if not evaluate(launch.outputs, self._sizes):
            return []
        if (positions := evaluate(launch.positions, self._sizes)) >= 2**32:
            raise ValueError(
                f"{launch.function.name}: a row has {positions} elements, but compiled code "
                "takes fewer than 2**32; do this outside sp.compile"
            )
        assert len(launch.arguments) <= _MAX_ARGUMENTS, "fusion keeps kernels far smaller"
        constants: list[int] = []
        terms: list[int] = []
        for position, argument in enumerate(launch.arguments):
            if isinstance(argument, Pointer):
                constant, factors = self._address(argument)
                terms += [word for factor in factors for word in (position, *factor)]
            elif isinstance(argument, Function):
                constant = linkage.functions[argument]
            elif isinstance(argument, Expression):
                constant = linkage.checks[argument]
            else:
                constant = evaluate(argument, self._sizes)
            constants.append(constant)
        is_parallel = evaluate(launch.work, self._sizes) >= _PARALLEL_FROM
        self.is_parallel |= is_parallel
        self.counts[step] = times
        header = [_LAUNCH, linkage.functions[launch.function], is_parallel, linkage.timers[step]]
        return [*header, len(constants), len(terms) // 3, *constants, *terms]

    def _address(self, pointer: Pointer) -> tuple[int, list[tuple[int, int]]]:
        """A constant, and the (source, factor) of each term that the runtime adds to it."""
        root, itemsize = pointer.buffer.root, pointer.buffer.dtype.itemsize
        offset = (pointer.buffer.offset_in_root + pointer.offset) * itemsize
        start = evaluate(offset, self._sizes)
        externals = self._linkage.externals
        terms = [(externals.get(root, len(externals)), 1)]
        for symbol in symbols_in(offset):
            if symbol in self._counters:  # offsets are linear in the loop counters
                factor = evaluate(offset, self._sizes | {symbol: 1}) - start
                terms.append((~self._counters[symbol], factor))
        return start + (0 if root.external else self._arena.offsets[root]), terms
