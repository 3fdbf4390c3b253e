"""Symbolic sizes against plain integers."""

import operator

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from sampan.ir import sizes
from sampan.ir.sizes import Assumptions, Symbol

NAMES = ("a", "b", "c")
ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)
RELATIONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)

expressions = st.recursive(
    st.sampled_from(NAMES) | st.integers(-3, 6),
    lambda inner: st.tuples(st.sampled_from(ARITHMETIC), inner, inner),
    max_leaves=6,
)
points = st.fixed_dictionaries({name: st.integers(0, 4) for name in NAMES})


def compute(expression, values):
    if not isinstance(expression, tuple):
        return values.get(expression, expression)
    operation, left, right = expression
    return operation(compute(left, values), compute(right, values))


def plainly(expression, point):
    try:
        return compute(expression, point)
    except ZeroDivisionError:
        assume(False)


class Traced:
    """Symbols as a trace at `point` would have them."""

    def __init__(self, point):
        self.assumptions = Assumptions()
        self.symbols = {name: Symbol(name, point[name], self.assumptions) for name in NAMES}

    def size(self, expression):
        return compute(expression, {name: symbol.size for name, symbol in self.symbols.items()})

    def at(self, point):
        return {symbol: point[name] for name, symbol in self.symbols.items()}


@given(expressions, points, points)
def test_arithmetic_matches_integers(expression, first, later):
    expected = plainly(expression, first), plainly(expression, later)
    trace = Traced(first)
    size = trace.size(expression)
    assert (sizes.example(size), sizes.evaluate(size, trace.at(later))) == expected
    assert eval(str(size), {}, later) == expected[1]
    assert trace.assumptions.hold_for(trace.at(later))


@given(
    st.lists(st.tuples(st.sampled_from(RELATIONS), expressions, expressions), max_size=3),
    points,
    st.lists(points, max_size=10),
)
def test_assumptions_hold_only_where_each_comparison_comes_out_the_same(tests, first, others):
    expected = [plainly(test, first) for test in tests]
    trace = Traced(first)
    assert [trace.size(test) for test in tests] == expected
    trace.assumptions.recording = False
    assert trace.assumptions.hold_for(trace.at(first))
    for point in [first, *others]:
        if trace.assumptions.hold_for(trace.at(point)):
            assert [plainly(test, point) for test in tests] == expected
            for name in NAMES:
                resolved = sizes.resolve(trace.size(name))
                assert sizes.evaluate(resolved, trace.at(point)) == point[name]


def test_equal_polynomials_are_one_expression():
    a, b, c = map(Traced({"a": 2, "b": 3, "c": 4}).size, NAMES)
    assert sizes.same((a + b) * (a - b), a * a - b * b)
    assert sizes.same((a * b * c + 6 * c) // c, a * b + 6)
    assert sizes.same(4 * a % 2, 0)
    assert not sizes.same(a, 2)


def test_an_assumed_equality_makes_two_sizes_one():
    a, b, _ = map(Traced({"a": 3, "b": 4, "c": 0}).size, NAMES)
    assert a + 1 == b
    assert sizes.same(sizes.resolve(a + 1), sizes.resolve(b))


def test_reading_a_size_as_an_int_fixes_it():
    trace = Traced({"a": 3, "b": 4, "c": 0})
    assert range(trace.size("a")) == range(3)
    assert trace.assumptions.hold_for(trace.at({"a": 3, "b": 9, "c": 9}))
    assert not trace.assumptions.hold_for(trace.at({"a": 4, "b": 4, "c": 0}))


def test_a_size_has_no_value_after_its_trace():
    trace = Traced({"a": 3, "b": 4, "c": 0})
    trace.assumptions.recording = False
    with pytest.raises(TypeError, match="outside its trace"):
        int(trace.size("a"))
    with pytest.raises(TypeError, match="outside its trace"):
        max(trace.size("a"), trace.size("b"))
