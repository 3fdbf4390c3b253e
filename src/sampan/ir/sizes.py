"""Sizes: plain integers, or integer polynomials over the axes of a function's arguments.

While a trace is open, comparing a symbolic size, or reading it as an `int`, answers for the sizes
at hand and records the answer as an assumption that later calls must meet. Code that must not
narrow a trace in that way uses `same`, which compares the expressions themselves.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

Dim: TypeAlias = "int | Size"
Shape: TypeAlias = "tuple[Dim, ...]"
Bindings: TypeAlias = "Mapping[Symbol, int]"
Monomial: TypeAlias = "tuple[Symbol | Quotient, ...]"


class Symbol:
    """An unknown non-negative integer, with the value it had when it was traced."""

    _numbers = itertools.count()

    def __init__(self, name: str, example: int, assumptions: Assumptions | None = None) -> None:
        self.number = next(self._numbers)  # an argument's later axes have higher ones
        self.name = name
        self.example = example
        self.assumptions = assumptions
        self.replacement: Dim | None = None  # set once the symbol is assumed to equal something

    @property
    def size(self) -> Size:
        return Size({(self,): 1})


class Quotient(NamedTuple):
    """A floor division that does not come out as a polynomial."""

    numerator: Dim
    denominator: Dim

    @property
    def name(self) -> str:
        return f"(({self.numerator}) // ({self.denominator}))"


def _arithmetic(
    operation: Callable[[Any, Any], Any], exact: Callable[[Dim, Dim], Dim] | None
) -> Any:
    """The two methods of an operator, which stays symbolic on integers if `exact` is given."""

    def apply(left: Any, right: Any) -> Any:
        if exact and isinstance(left, int | Size) and isinstance(right, int | Size):
            return exact(left, right)
        if isinstance(left, int | float | Size) and isinstance(right, int | float | Size):
            return operation(*(int(x) if isinstance(x, Size) else x for x in (left, right)))
        return NotImplemented

    return apply, lambda right, left: apply(left, right)


def _add(left: Dim, right: Dim) -> Dim:
    return polynomial([*terms_of(left).items(), *terms_of(right).items()])


def _multiply(left: Dim, right: Dim) -> Dim:
    return polynomial(
        (tuple(sorted(first + second, key=lambda atom: atom.name)), a * b)
        for first, a in terms_of(left).items()
        for second, b in terms_of(right).items()
    )


def _floor_divide(numerator: Dim, denominator: Dim) -> Dim:
    """Long division where it leaves no remainder, and an opaque `Quotient` otherwise."""
    divisor, divisor_coefficient = _leading_term(denominator)
    quotient: Dim = 0
    remainder = numerator
    while not same(remainder, 0):
        monomial, coefficient = _leading_term(remainder)
        atoms = list(monomial)
        if coefficient % divisor_coefficient or any(
            atoms.count(atom) < divisor.count(atom) for atom in divisor
        ):
            return Size({(Quotient(numerator, denominator),): 1})
        for atom in divisor:
            atoms.remove(atom)
        term = polynomial([(tuple(atoms), coefficient // divisor_coefficient)])
        quotient += term
        remainder -= term * denominator
    return quotient


class Size:
    """A polynomial with at least one symbol in it. It stands in for an `int` in shapes."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    __add__, __radd__ = _arithmetic(operator.add, _add)
    __sub__, __rsub__ = _arithmetic(operator.sub, lambda left, right: _add(left, -right))
    __mul__, __rmul__ = _arithmetic(operator.mul, _multiply)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv, _floor_divide)
    __mod__, __rmod__ = _arithmetic(operator.mod, lambda left, right: left - left // right * right)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv, None)
    __pow__, __rpow__ = _arithmetic(operator.pow, None)

    def __neg__(self) -> Dim:
        return _multiply(self, -1)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if isinstance(other, float):
            return int(self) == other
        if not isinstance(other, int | Size):
            return NotImplemented
        return same(self, other) or _decide(self - other, operator.eq)

    def __ge__(self, other: Dim | float) -> bool:
        return _decide(self - other, operator.ge)

    def __le__(self, other: Dim | float) -> bool:
        return _decide(other - self, operator.ge)

    def __gt__(self, other: Dim | float) -> bool:
        return not self <= other

    def __lt__(self, other: Dim | float) -> bool:
        return not self >= other

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        value = example(self)
        if self != value:
            raise TypeError(f"the size {self} has no fixed value outside its trace")
        return value

    def __repr__(self) -> str:
        return render(self, lambda atom: atom.name)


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
    """What a trace takes for granted about its symbolic sizes, and later calls must meet."""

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


def same(left: Dim, right: Dim) -> bool:
    """Whether two sizes are one expression. This records no assumption."""
    if isinstance(left, Size):
        return isinstance(right, Size) and left.terms == right.terms
    return not isinstance(right, Size) and left == right


def same_shape(left: Sequence[Dim], right: Sequence[Dim]) -> bool:
    return left is right or (len(left) == len(right) and all(map(same, left, right)))


def numel(shape: Iterable[Dim]) -> Dim:
    return math.prod(shape)


def evaluate(size: Dim, bindings: Bindings) -> int:
    return _substitute(size, bindings.__getitem__)  # type: ignore[return-value]


def example(size: Dim) -> int:
    """The size at the time of tracing: for messages, and for choices that only affect speed."""
    return _substitute(size, lambda symbol: symbol.example)  # type: ignore[return-value]


def bind(size: Dim, bindings: Mapping[Symbol, Dim]) -> Dim:
    """`size` with some of its symbols replaced."""
    return _substitute(size, lambda symbol: bindings.get(symbol, symbol.size))


def resolve(size: Dim) -> Dim:
    """`size` without the symbols that equalities have eliminated."""
    return _substitute(size, lambda s: s.size if s.replacement is None else resolve(s.replacement))


def map_sizes(value: Any, function: Callable[[Size], Dim]) -> Any:
    """Apply `function` to `value` if it is symbolic, or to the symbolic sizes of a tuple."""
    if isinstance(value, Size):
        return function(value)
    if isinstance(value, tuple) and not hasattr(value, "_fields"):
        return tuple(map_sizes(item, function) for item in value)
    return value


def symbols_in(size: Dim) -> list[Symbol]:
    found: dict[Symbol, int] = {}
    _substitute(size, lambda symbol: found.setdefault(symbol, 1))
    return list(found)


def render(size: Dim, name_of: Callable[[Symbol | Quotient], str]) -> str:
    """`size` as a sum of products, in the syntax that Python and C share."""
    products = []
    for monomial, coefficient in sorted(terms_of(size).items(), key=_term_order, reverse=True):
        factors = [str(coefficient)] if coefficient != 1 or not monomial else []
        products.append(" * ".join([*factors, *map(name_of, monomial)]))
    return " + ".join(products).replace("+ -", "- ") or "0"


def describe(shape: Sequence[Dim]) -> str:
    """A shape as the user knows it, for error messages."""
    return str(tuple(example(size) for size in shape))


def never_negative(size: Dim) -> bool:
    """Whether that shows from the terms alone. This records no assumption."""
    return all(
        coefficient >= 0 and all(isinstance(atom, Symbol) for atom in monomial)
        for monomial, coefficient in terms_of(size).items()
    )


def terms_of(size: Dim) -> dict[Monomial, int]:
    return size.terms if isinstance(size, Size) else {(): size}


def polynomial(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    collected: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        collected[monomial] = collected.get(monomial, 0) + coefficient
    collected = {monomial: factor for monomial, factor in collected.items() if factor}
    return Size(collected) if any(collected) else collected.get((), 0)


def _decide(difference: Dim | float, relation: Callable[[Any, int], bool]) -> bool:
    if not isinstance(difference, Size):
        return relation(difference, 0)
    if relation is operator.ge and never_negative(difference):
        return True
    assumptions = symbols_in(difference)[0].assumptions
    if assumptions is None or not assumptions.recording:
        if relation is operator.eq:
            return False
        raise TypeError(f"the sign of {difference} is unknown outside its trace")
    outcome = relation(example(difference), 0)
    assumptions.record(difference, relation, outcome)
    return outcome


def _substitute(size: Dim, value_of: Callable[[Symbol], Dim]) -> Dim:
    if not isinstance(size, Size):
        return size
    total: Dim = 0
    for monomial, coefficient in size.terms.items():
        product: Dim = coefficient
        for atom in monomial:
            if isinstance(atom, Symbol):
                product *= value_of(atom)
            else:
                denominator = _substitute(atom.denominator, value_of)
                numerator = _substitute(atom.numerator, value_of)
                product *= 0 if same(denominator, 0) else numerator // denominator
        total += product
    return total


def _term_order(term: tuple[Monomial, int]) -> tuple[int, list[str]]:
    return len(term[0]), [atom.name for atom in term[0]]


def _leading_term(size: Dim) -> tuple[Monomial, int]:
    return max(terms_of(size).items(), key=_term_order)
