"""A module's forward pass in evaluation mode, traced with some axes of its inputs left open.

Further traces at other sizes find which axes can stay open, and for which sizes the module would
take another branch than the one that was traced.
"""

from __future__ import annotations

import builtins
import inspect
import itertools
import operator
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from sampan.compiler.passes.simplify import simplify
from sampan.core.context import context
from sampan.core.jit.trace import Trace, dry_run
from sampan.core.storage import Storage
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import adopt_node, node_of
from sampan.core.trees import fields_of, flatten, unflatten
from sampan.ir import dtypes, sizes
from sampan.ir.graph import Graph
from sampan.ir.node import Array, Node, mode
from sampan.ir.primitives import elementwise as ew
from sampan.ir.primitives.elementwise import RANDOM_BITS
from sampan.ir.primitives.indexed import GATHER
from sampan.ir.primitives.sources import constant, placeholder
from sampan.ir.primitives.views import reshape
from sampan.ir.sizes import Assumptions, Fact, Symbol
from sampan.nn import Module

# For each input, each axis's size, or its name if it is open
Shapes: TypeAlias = Sequence[Sequence[int | str]]

# By the name of an input: its open axes, each with a name if it is a mapping
DynamicAxes: TypeAlias = Mapping[str, Mapping[int, str] | Sequence[int]]
Trial: TypeAlias = dict[str, int]  # the size of each open axis
# With whether the module was seen to compute something else without it, rather than to fail
Conditions: TypeAlias = dict[Fact, bool]
Comparison: TypeAlias = tuple[str, Any]  # whatever its outcome, and alike in every trace

_PATCHING = threading.RLock()
_ALWAYS_TRIED = 64  # sizes up to this; beyond it, only those near where a comparison turns
# Two branches often agree where they meet, as x[:8] and x do at 8, so one trial proves little.
_TRIALS = 3
_MOST_EVALUATED = 1 << 24  # elements of the inputs
_MOST_FURTHER = 64  # comparisons behind others that are followed up; beyond them, it is a branch


class Capture(NamedTuple):
    """The graph takes the call's tensors, and then the `weights`."""

    graph: Graph
    weights: list[Storage]
    output_names: list[str]
    symbols: dict[str, Symbol]
    assumptions: Assumptions


class Call:
    """A module with example arguments, which may be nested and may include Python values."""

    def __init__(self, module: Module, args: Any) -> None:
        if not isinstance(module, Module):
            raise TypeError(f"expected an nn.Module, not a {type(module).__name__}")
        self.module = module
        self._args = args if type(args) is tuple else (args,)
        self.tensors, self._structure = flatten(self._args)
        if not self.tensors:
            raise TypeError("the example arguments hold no tensor; convert arrays with tensor()")

    def input_names(self) -> list[str]:
        """After the parameters of `forward`."""
        parameters = inspect.signature(self.module.forward).parameters.values()
        named = [x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD]
        named += [f"input_{n}" for n in range(len(named), len(self._args))]
        return [x for pair in zip(named, self._args, strict=False) for x in _names(*pair)]

    def capture(self, shapes: Shapes, trial: Mapping[str, int]) -> Capture:
        """Trace with the open axes at their `trial` sizes. Nothing is computed or changed."""
        return self._capture(shapes, trial, Assumptions())

    def attempt(self, shapes: Shapes, trial: Mapping[str, int]) -> Capture | Assumptions:
        """The capture; or if the module refuses these sizes, the comparisons that led to that."""
        assumptions = Assumptions()
        try:
            return self._capture(shapes, trial, assumptions)
        except Exception:  # in whatever way it likes
            return assumptions

    def _capture(
        self, shapes: Shapes, trial: Mapping[str, int], assumptions: Assumptions
    ) -> Capture:
        # Where the module relates several sizes, the symbols that are made first stay open.
        labels = (x for axis in zip_longest(*shapes) for x in axis if isinstance(x, str))
        symbols = {x: Symbol(x, trial[x], assumptions) for x in dict.fromkeys(labels)}
        inputs = [
            placeholder(tuple(n if isinstance(n, int) else symbols[n].size for n in shape), x.dtype)
            for shape, x in zip(shapes, self.tensors, strict=True)
        ]
        with dry_run(assumptions) as trace:
            self.module.eval()  # undone with the trace
            with _symbolic_len(trace):
                result = self.module(*unflatten(self._structure, map(adopt_node, inputs)))
            outputs = [node_of(tensor) for tensor in flatten(result)[0]]
            changed = [x.read() for x in trace.captured.values()]
        weights = [trace.placeholders[x] for x in trace.captured.values()]
        graph = Graph([*inputs, *weights], outputs).with_sizes(sizes.resolve)
        if not outputs:
            raise ValueError(f"{type(self.module).__name__} returns no tensor")
        if any(node.op is RANDOM_BITS for node in graph.nodes):
            raise ValueError("the module draws random numbers in eval mode; pass them as an input")
        if trace.carried or any(new is not old for new, old in zip(changed, weights, strict=True)):
            raise ValueError("the module changes its own tensors; take and return them instead")
        with mode.using(symbolic=True, grad_enabled=False):
            graph = simplify(graph, splits_reductions=False)
        fields = result._asdict() if hasattr(result, "_asdict") else result
        is_named = isinstance(fields, Mapping)
        parts = fields.items() if is_named else [("output", result)]
        names = [x for name, part in parts for x in _names(str(name), part)]
        return Capture(graph, list(trace.captured), names, symbols, assumptions)


class Opened(NamedTuple):
    capture: Capture
    conditions: Conditions


def open_requested(call: Call, names: list[str], axes: DynamicAxes) -> Opened:
    shapes: list[list[int | str]] = [list(x.shape) for x in call.tensors]
    examples: Trial = {}
    for name, example, shape in zip(names, call.tensors, shapes, strict=True):
        chosen = axes.get(name, ())
        labels = chosen if isinstance(chosen, Mapping) else {n: f"{name}_{n}" for n in chosen}
        for axis, label in labels.items():
            if not -len(shape) <= axis < len(shape):
                raise ValueError(f"dynamic_axes: {name} is {example.shape}, and has no axis {axis}")
            shape[axis] = label
            if examples.setdefault(label, example.shape[axis]) != example.shape[axis]:
                raise ValueError(
                    f"dynamic_axes: the axes called {label} have the sizes {examples[label]} "
                    f"and {example.shape[axis]}; give them different names"
                )
    # A size of 1 broadcasts against any other, so a trace at it would take the axis for fixed.
    trial = {label: max(size, 2) for label, size in examples.items()}
    opened = _most_open(call, shapes, call.capture(shapes, trial), examples)
    for name, symbol in opened.capture.symbols.items():
        if isinstance(size := sizes.resolve(symbol.size), int):
            raise ValueError(f"the axis {name} cannot be dynamic: {why_fixed(size)}")
    return opened


def open_all_free(call: Call, names: list[str]) -> Opened:
    """Opens each axis that is longer than 1, and if possible a batch of 1."""
    shapes: list[list[int | str]] = []
    examples: Trial = {}
    for name, example in zip(names, call.tensors, strict=True):
        labels = [f"{name}_{axis}" for axis in range(example.ndim)]
        examples |= {label: n for label, n in zip(labels, example.shape, strict=True) if n > 1}
        pairs = zip(labels, example.shape, strict=True)
        shapes.append([label if label in examples else n for label, n in pairs])
    for label, batched in _with_batch(shapes, names):
        capture = call.attempt(batched, examples | {label: _unlike(examples, 2)})
        if isinstance(capture, Capture) and capture.symbols[label].replacement is None:
            opened = _most_open(call, batched, capture, examples | {label: 1})
            if _serves(opened, examples | {label: 1}):
                return opened
    return _most_open(call, shapes, call.capture(shapes, examples), examples)


def why_fixed(size: int) -> str:
    return (
        f"the module needs it to be {size}, or reads it as a Python int, as range() does; "
        "use .shape or -1 for a size, and scan for a loop"
    )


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


def _conditions_of(call: Call, shapes: Shapes, capture: Capture) -> Conditions:
    """What must hold of the sizes for the captured graph to be the module's.

    A trace records each comparison of sizes, and most are harmless checks. So the module is traced
    again at sizes that break them, and those are kept that lead to another graph, or may.
    """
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


@contextmanager
def _symbolic_len(trace: Trace) -> Iterator[None]:
    """Within `trace`, `len(x)` is `x.shape[0]`. Python's own makes an int, which fixes it."""

    def length(value: Any, /) -> int:
        if isinstance(value, Tensor) and value.shape and context.trace is trace:
            return value.shape[0]
        return usual(value)

    with _PATCHING:
        usual, builtins.len = builtins.len, length
        try:
            yield
        finally:
            builtins.len = usual


def _names(name: str, value: Any) -> list[str]:
    """One for each tensor in `value`."""
    if isinstance(value, Tensor):
        return [name]
    fields = fields_of(value) or {}
    return [x for key, item in fields.items() for x in _names(f"{name}_{key}", item)]


def _with_batch(shapes: Shapes, names: list[str]) -> Iterator[tuple[str, Shapes]]:
    """With a batch of 1 opened: in front, or else after a sequence's time."""

    def labelled(label: str, axes: Sequence[int]) -> Iterator[Sequence[int | str]]:
        for shape in shapes:
            found = next((n for n in axes if list(shape[n : n + 1]) == [1]), None)
            yield [label if n == found else size for n, size in enumerate(shape)]

    if (batched := list(labelled("batch", [0]))) != shapes:
        yield "batch", batched
    if len(shapes[0]) in (2, 3) and shapes[0][1] == 1:
        yield f"{names[0]}_1", list(labelled(f"{names[0]}_1", [1, 0]))


def _most_open(call: Call, shapes: Shapes, capture: Capture, examples: Trial) -> Opened:
    """Sizes that are equal by chance, as a batch and a width may be, are traced again apart."""
    best = Opened(capture, _conditions_of(call, shapes, capture))
    for group in _groups(shapes, examples):
        symbols = best.capture.symbols
        if all(symbols[label].replacement is None for label in group):
            continue
        trial = {label: symbol.example for label, symbol in symbols.items()}
        other = call.attempt(shapes, trial | dict.fromkeys(group, _unlike(trial, trial[group[0]])))
        if isinstance(other, Capture) and _count_open(other) > _count_open(best.capture):
            opened = Opened(other, _conditions_of(call, shapes, other))
            best = opened if _serves(opened, examples) else best
    return best


def _groups(shapes: Shapes, examples: Trial) -> Iterator[list[str]]:
    """Axes that may vary together: the inputs' first ones of each size, and then each alone."""
    firsts = {x: examples[x] for shape in shapes for x in shape[:1] if isinstance(x, str)}
    for size in sorted(set(firsts.values())):
        if len(group := [label for label in firsts if firsts[label] == size]) > 1:
            yield group
    yield from ([label] for label in examples)


def _unlike(trial: Trial, least: int) -> int:
    return next(size for size in itertools.count(least) if size not in trial.values())


def _count_open(capture: Capture) -> int:
    return sum(symbol.replacement is None for symbol in capture.symbols.values())


def _serves(opened: Opened, examples: Trial) -> bool:
    """Whether a graph that was traced at other sizes takes the example's too."""
    bindings = {symbol: examples[label] for label, symbol in opened.capture.symbols.items()}
    return all(fact.holds_for(bindings) for fact in opened.conditions) and all(
        sizes.evaluate(sizes.resolve(symbol.size), bindings) == size
        for symbol, size in bindings.items()
    )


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
