"""The sizes for which a module takes another branch than the one that was traced.

A trace records each comparison of sizes, and most are harmless checks. So the module is traced
again at sizes that break them, and those are kept that lead to another graph, or may.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from sampan.compiler.passes.simplify import simplify
from sampan.formats.onnx.exporting.capture import Call, Capture, Shapes
from sampan.ir import dtypes, sizes
from sampan.ir.graph import Graph
from sampan.ir.node import Array, Node
from sampan.ir.primitives import elementwise as ew
from sampan.ir.primitives.indexed import GATHER
from sampan.ir.primitives.sources import constant
from sampan.ir.primitives.views import reshape
from sampan.ir.sizes import Assumptions, Fact

_ALWAYS_TRIED = 64  # sizes up to this; beyond it, only those near where a comparison turns
# Two branches often agree where they meet, as x[:8] and x do at 8, so one trial proves little.
_TRIALS = 3
_MOST_EVALUATED = 1 << 24  # elements of the inputs
_MOST_FURTHER = 64  # comparisons behind others that are followed up; beyond them, it is a branch

Trial: TypeAlias = dict[str, int]  # the size of each open axis
# With whether the module was seen to compute something else without it, rather than to fail
Conditions: TypeAlias = dict[Fact, bool]
Comparison: TypeAlias = tuple[str, Any]  # whatever its outcome, and alike in every trace


def conditions_of(call: Call, shapes: Shapes, capture: Capture) -> Conditions:
    """What must hold of the sizes for the captured graph to be the module's."""
    conditions: Conditions = {}
    differing: set[Fact] = set()
    settled: set[Fact] = set()  # broken, these lead to the same graph or straight to an error

    def is_open(trial: Trial) -> bool:
        return all(fact.holds_for(_bindings(capture, trial)) for fact in conditions)

    def is_safe(trials: Iterable[Trial], broken: Sequence[Fact], seen: set[Comparison]) -> bool:
        """Whether the module does nothing else where the facts are broken as by these `trials`."""
        outcomes = [(trial, call.attempt(shapes, trial)) for trial in filter(is_open, trials)]
        others = [(trial, x) for trial, x in outcomes if isinstance(x, Capture)]
        if not others:  # after any new comparison, sizes that were not tried might get further
            refusals = (x for _, x in outcomes if isinstance(x, Assumptions))
            return all(seen.issuperset(map(_comparison, x.facts)) for x in refusals)
        if not all(_agree(capture, other, trial) for trial, other in others):
            differing.update(broken)
            return False
        # In `a > 5 and b > 8`, the second comparison is made only once the first has turned.
        other = others[-1][1]
        new = [fact for fact in other.assumptions.facts if _comparison(fact) not in seen]
        seen = seen | set(map(_comparison, new))

        def stays_broken(trial: Trial) -> bool:
            return not any(fact.holds_for(_bindings(capture, trial)) for fact in broken)

        further = (filter(stays_broken, each) for each in _trials(other, new).values())
        return len(seen) <= limit and all(is_safe(each, broken, seen) for each in further)

    facts = list(capture.assumptions.facts)
    limit = 4 * len(facts) + _MOST_FURTHER
    for broken, trials in sorted(_trials(capture, facts).items(), key=lambda pair: len(pair[0])):
        if not settled.issuperset(broken) and any(map(is_open, trials)):
            if is_safe(trials, broken, set(map(_comparison, facts))):
                settled.update(broken)
            else:
                conditions |= {fact: fact in differing for fact in broken if fact not in settled}
    return conditions


def guarded(graph: Graph, conditions: Iterable[Fact]) -> Graph:
    """ONNX cannot assert, so a broken condition makes the outputs an index out of range."""
    outputs = list(graph.outputs)
    for fact in conditions:
        size = constant(fact.size, (), dtypes.int64)
        holds = size >= 0 if fact.relation is operator.ge else ew.equal(size, 0)
        index = ew.cast(ew.NOT(holds) if fact.outcome else holds, dtypes.int64)
        failure = ew.Failure(ValueError, f"the graph needs {fact}")
        index = ew.CHECK_INDEX(index, bound=1, wrap=True, failure=failure)
        outputs = [GATHER(reshape(x, (1, *x.shape)), index) for x in outputs]
    return Graph(graph.inputs, outputs)


def _comparison(fact: Fact) -> Comparison:
    return str(fact.size), fact.relation


def _bindings(capture: Capture, trial: Trial) -> dict[sizes.Symbol, int]:
    return {symbol: trial[name] for name, symbol in capture.symbols.items()}


def _trials(capture: Capture, facts: Sequence[Fact]) -> dict[tuple[Fact, ...], list[Trial]]:
    """For each set of facts that other sizes break, those nearest the example that do."""
    free = {x: x.example for x in capture.symbols.values() if x.replacement is None}
    facts = [fact._replace(size=sizes.resolve(fact.size)) for fact in facts]
    trials: dict[tuple[Fact, ...], list[Trial]] = {}

    def add(bindings: dict[sizes.Symbol, int], relevant: Sequence[Fact]) -> None:
        broken = tuple(fact for fact in relevant if not fact.holds_for(bindings))
        trial = {
            name: sizes.evaluate(sizes.resolve(x.size), bindings)
            for name, x in capture.symbols.items()
        }
        if broken and min(trial.values()) > 0:
            trials.setdefault(broken, []).append(trial)

    for symbol in free:
        relevant = [fact for fact in facts if symbol in sizes.symbols_in(fact.size)]
        candidates = {*range(1, _ALWAYS_TRIED + 1), *_turning_points(relevant, symbol, free)}
        for size in sorted(candidates, key=lambda size: abs(size - free[symbol])):
            add(free | {symbol: size}, relevant)
    for size in range(1, _TRIALS + 1):  # for a limit on a sum or a product
        add(dict.fromkeys(free, size), facts)
    return {broken: each[:_TRIALS] for broken, each in trials.items()}


def _turning_points(
    facts: Sequence[Fact], symbol: sizes.Symbol, bindings: dict[sizes.Symbol, int]
) -> Iterator[int]:
    """Where each size changes its sign as `symbol` grows, by bisection; and the 100 in n % 100."""
    for fact in facts:
        if isinstance(fact.size, sizes.Size):
            yield from map(abs, fact.size.terms.values())
        low, high = 1, 1 << 31

        def sign(size: int, fact: Fact = fact) -> Any:
            return np.sign(float(sizes.evaluate(fact.size, bindings | {symbol: size})))

        if (first := sign(low)) != sign(high):
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (middle, high) if sign(middle) == first else (low, middle)
            yield from range(max(high - _TRIALS, 1), high + _TRIALS + 1)


def _agree(capture: Capture, other: Capture, trial: Trial) -> bool:
    known: dict[Any, int] = {}
    if _fingerprint(other, trial, known) == _fingerprint(capture, trial, known):
        return True
    return 1 in trial.values() and _agree_but_for_squeezing(capture, other, trial)


def _agree_but_for_squeezing(capture: Capture, other: Capture, trial: Trial) -> bool:
    """`squeeze()` drops a batch of 1, and mostly the same arithmetic follows, on fewer axes."""
    graphs = [x.graph.bound(_bindings(x, trial)) for x in (capture, other)]
    own, theirs = ({x.op for x in graph.nodes if x.op.is_elementwise} for graph in graphs)
    passed = graphs[0].inputs[: len(graphs[0].inputs) - len(capture.weights)]
    is_large = sum(sizes.numel(x.shape) for x in passed) > _MOST_EVALUATED
    if capture.weights != other.weights or own != theirs or is_large:
        return False
    rng = np.random.default_rng(0)

    def drawn(x: Node) -> Array:
        numbers = (
            rng.normal(0, 4, x.shape)
            if x.dtype.is_floating_point
            else rng.integers(2, size=x.shape)
        )
        return np.asarray(numbers, x.dtype.numpy)

    def shaken(weight: Array) -> Array:  # a layer that starts at zero would hide a difference
        noise = 0 if weight.dtype.kind in "biu" else rng.uniform(0, 1 / 64, weight.shape)
        return np.asarray(weight + noise, weight.dtype)

    inputs = [*map(drawn, passed), *(shaken(np.asarray(x.array)) for x in capture.weights)]
    try:
        with np.errstate(all="ignore"):
            first, second = ([x.squeeze() for x in graph.evaluate(inputs)] for graph in graphs)
    except (IndexError, ValueError):
        return False
    return len(first) == len(second) and all(
        a.shape == b.shape and np.allclose(a.astype(float), b.astype(float), 1e-5, 1e-7)
        for a, b in zip(first, second, strict=True)
    )


def _fingerprint(capture: Capture, trial: Trial, known: dict[Any, int]) -> Any:
    """Equal for two captures that compute the same at the `trial` sizes."""
    graph = capture.graph.bound(_bindings(capture, trial))
    passed = len(graph.inputs) - len(capture.weights)
    labels = [*range(passed), *capture.weights]
    return _numbered(simplify(graph, splits_reductions=False), labels, known)


def _numbered(graph: Graph, labels: Sequence[Any], known: dict[Any, int]) -> tuple[int, ...]:
    """A number for each output, which `known` keeps for its expression."""

    def key_of(value: Any) -> Any:
        if isinstance(value, Graph):
            return _numbered(value, range(len(value.inputs)), known)
        return (value.shape, value.tobytes()) if isinstance(value, np.ndarray) else repr(value)

    numbers: dict[Node, int] = {
        node: known.setdefault(label, len(known))
        for node, label in zip(graph.inputs, labels, strict=True)
    }
    for node in graph.nodes:
        if node not in numbers:
            attrs = [(name, key_of(value)) for name, value in sorted(node.attrs.items())]
            key = node.op, *map(numbers.__getitem__, node.inputs), *attrs
            numbers[node] = known.setdefault(key, len(known))
    return tuple(numbers[node] for node in graph.outputs)
