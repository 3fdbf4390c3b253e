"""Which axes of the inputs stay open, and what they are called."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from sampan.formats.onnx.exporting.capture import Call, Capture, Shapes
from sampan.ir import sizes

# By the name of an input: its open axes, each with a name if it is a mapping
DynamicAxes: TypeAlias = Mapping[str, Mapping[int, str] | Sequence[int]]

# A size of 1 broadcasts against any other, so a trace at that size would take the axis for fixed.
_LEAST_TRIAL = 2


def capture_requested(call: Call, names: list[str], axes: DynamicAxes) -> tuple[Capture, Shapes]:
    shapes: list[list[int | str]] = [list(x.shape) for x in call.tensors]
    examples: dict[str, int] = {}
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
    capture = call.capture(shapes, {name: max(n, _LEAST_TRIAL) for name, n in examples.items()})
    for name, symbol in capture.symbols.items():
        if isinstance(size := sizes.resolve(symbol.size), int):
            raise ValueError(
                f"the axis {name} cannot be dynamic: the module needs it to be {size}, or reads it "
                "as a Python int, as len() and range() do; use .shape, and scan for a loop"
            )
    return capture, shapes


def capture_all_free(call: Call, names: list[str]) -> tuple[Capture, Shapes]:
    """Opens each axis that is longer than 1, and if possible a batch of 1 in front."""
    shapes: list[list[int | str]] = []
    trial: dict[str, int] = {}
    for name, example in zip(names, call.tensors, strict=True):
        labels = [f"{name}_{axis}" for axis in range(example.ndim)]
        trial |= {label: n for label, n in zip(labels, example.shape, strict=True) if n > 1}
        shapes.append([x if x in trial else n for x, n in zip(labels, example.shape, strict=True)])
    batched: Shapes = [["batch", *shape[1:]] if shape[:1] == [1] else shape for shape in shapes]
    if batched != shapes:
        with contextlib.suppress(ValueError, IndexError, RuntimeError, AssertionError):
            capture = call.capture(batched, trial | {"batch": _LEAST_TRIAL})
            if capture.symbols["batch"].replacement is None:
                return capture, batched
    return call.capture(shapes, trial), shapes
