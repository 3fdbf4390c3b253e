"""Which axes of the inputs stay open, and what they are called."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from sampan.formats.onnx.exporting.branches import Conditions, Trial, conditions_of
from sampan.formats.onnx.exporting.capture import Call, Capture, Shapes
from sampan.ir import sizes

# By the name of an input: its open axes, each with a name if it is a mapping
DynamicAxes: TypeAlias = Mapping[str, Mapping[int, str] | Sequence[int]]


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
    best = Opened(capture, conditions_of(call, shapes, capture))
    for group in _groups(shapes, examples):
        symbols = best.capture.symbols
        if all(symbols[label].replacement is None for label in group):
            continue
        trial = {label: symbol.example for label, symbol in symbols.items()}
        other = call.attempt(shapes, trial | dict.fromkeys(group, _unlike(trial, trial[group[0]])))
        if isinstance(other, Capture) and _count_open(other) > _count_open(best.capture):
            opened = Opened(other, conditions_of(call, shapes, other))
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
