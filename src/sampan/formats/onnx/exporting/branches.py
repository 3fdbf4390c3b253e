"""The sizes for which a module takes another branch than the one that was traced.

A trace records each comparison of sizes, and most are harmless checks. So the module is traced
again at sizes that break them, and those are kept that lead to another graph.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from sampan.compiler.simplify import simplify
from sampan.formats.onnx.exporting.capture import Call, Capture, Shapes
from sampan.ir import dtypes, sizes
from sampan.ir.assumptions import Fact
from sampan.ir.graph import Graph
from sampan.ir.node import Node
from sampan.ir.primitives import elementwise as ew
from sampan.ir.primitives.indexed import GATHER
from sampan.ir.primitives.sources import constant
from sampan.ir.primitives.views import reshape

_ALWAYS_TRIED = 64  # sizes up to this; beyond it, only those near where a comparison turns
# Two branches often agree where they meet, as x[:8] and x do at 8, so one trial proves little.
_TRIALS = 3

Trial: TypeAlias = dict[str, int]  # the size of each open axis


def conditions_of(call: Call, shapes: Shapes, capture: Capture) -> list[Fact]:
    """What must hold of the sizes for the captured graph to be the module's."""
    facts = _facts(capture)
    conditions: list[Fact] = []
    harmless: set[Fact] = set()
    neighbours: dict[tuple[Fact, ...], Capture] = {}  # the same graph, reached by another way

    def traced(trials: Iterable[Trial]) -> Iterator[tuple[Capture, bool]]:
        """With whether it differs, for each trial that neither the module nor the graph refuses."""
        for trial in trials:
            if not all(fact.holds_for(_bindings(capture, trial)) for fact in conditions):
                continue
            try:
                other = call.capture(shapes, trial)
            except Exception:  # the module refuses these sizes, in whatever way it likes
                continue
            known: dict[Any, int] = {}
            yield other, _fingerprint(other, trial, known) != _fingerprint(capture, trial, known)

    for broken, trials in sorted(_trials(capture, facts).items(), key=lambda pair: len(pair[0])):
        if harmless.issuperset(broken):
            continue
        for other, differs in traced(trials):
            if differs:
                conditions += [fact for fact in broken if fact not in harmless]
                break
            neighbours[broken] = other
        if broken in neighbours and set(conditions).isdisjoint(broken):
            harmless.update(broken)

    # In `a > 5 and b > 8`, the second comparison is made only once the first has turned.
    seen = set(map(str, facts))
    for broken, other in neighbours.items():
        further = _trials(other, [fact for fact in _facts(other) if str(fact) not in seen])
        trials = [
            trial
            for trial in itertools.chain(*further.values())
            if not any(fact.holds_for(_bindings(capture, trial)) for fact in broken)
        ]
        if any(differs for _, differs in traced(trials)):
            conditions += broken
    return conditions


def guarded(graph: Graph, conditions: Sequence[Fact]) -> Graph:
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


def _facts(capture: Capture) -> list[Fact]:
    return [fact._replace(size=sizes.resolve(fact.size)) for fact in capture.assumptions.facts]


def _bindings(capture: Capture, trial: Trial) -> dict[sizes.Symbol, int]:
    return {symbol: trial[name] for name, symbol in capture.symbols.items()}


def _trials(capture: Capture, facts: Sequence[Fact]) -> dict[tuple[Fact, ...], list[Trial]]:
    """For each set of facts that one axis can break, the sizes nearest the example that do."""
    free = {x: x.example for x in capture.symbols.values() if x.replacement is None}
    trials: dict[tuple[Fact, ...], list[Trial]] = {}
    for symbol in free:
        relevant = [fact for fact in facts if symbol in sizes.symbols_in(fact.size)]
        candidates = {*range(1, _ALWAYS_TRIED + 1), *_turning_points(relevant, symbol, free)}
        for size in sorted(candidates, key=lambda size: abs(size - free[symbol])):
            bindings = free | {symbol: size}
            broken = tuple(fact for fact in relevant if not fact.holds_for(bindings))
            trial = {
                name: sizes.evaluate(sizes.resolve(x.size), bindings)
                for name, x in capture.symbols.items()
            }
            if broken and min(trial.values()) > 0:
                trials.setdefault(broken, []).append(trial)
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
