"""What a trace takes for granted about its symbolic sizes, and later calls must meet."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from sampan.ir.sizes import (
    Bindings,
    Dim,
    Size,
    evaluate,
    polynomial,
    resolve,
    symbols_in,
    terms_of,
)


class Fact(NamedTuple):
    """The outcome of comparing a size with zero, by `operator.eq` or `operator.ge`."""

    size: Dim
    relation: Callable[[int, int], bool]
    outcome: bool

    def holds_for(self, bindings: Bindings) -> bool:
        return self.relation(evaluate(self.size, bindings), 0) == self.outcome

    def __str__(self) -> str:
        signs = ("!=", "==") if self.relation is operator.eq else ("<", ">=")
        left = polynomial(term for term in terms_of(self.size).items() if term[1] > 0)
        return f"{left} {signs[self.outcome]} {left - self.size}"


class Assumptions:
    def __init__(self) -> None:
        self.recording = True
        self.facts: dict[Fact, None] = {}  # an ordered set

    def hold_for(self, bindings: Bindings) -> bool:
        return all(fact.holds_for(bindings) for fact in self.facts)

    def record(self, size: Size, relation: Callable[[int, int], bool], outcome: bool) -> None:
        self.facts[Fact(size, relation, outcome)] = None
        if relation is operator.eq and outcome:
            self._eliminate(resolve(size))

    def _eliminate(self, zero: Dim) -> None:
        """Replace symbols so that `zero` resolves to 0, and equal sizes are equal expressions."""
        if isinstance(zero, int):
            return
        zero //= math.gcd(*zero.terms.values())
        for symbol in symbols_in(zero):
            sign = terms_of(zero).get((symbol,), 0)
            rest = zero - sign * symbol.size
            if abs(sign) == 1 and symbol not in symbols_in(rest):
                symbol.replacement = -sign * rest
                return
        # One at a time, from the last axis: after view(-1, 6), the batch is still open.
        fixed = max(symbols_in(zero), key=lambda symbol: symbol.number)
        self.facts[Fact(fixed.size - fixed.example, operator.eq, True)] = None
        fixed.replacement = fixed.example
        self._eliminate(resolve(zero))
