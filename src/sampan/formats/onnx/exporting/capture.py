"""A module's forward pass in evaluation mode, traced with some axes of its inputs left open."""

from __future__ import annotations

import builtins
import inspect
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any, NamedTuple, TypeAlias

from sampan.compiler.passes.simplify import simplify
from sampan.core.context import context
from sampan.core.jit.trace import Trace, dry_run
from sampan.core.storage import Storage
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import adopt_node, node_of
from sampan.core.trees import fields_of, flatten, unflatten
from sampan.ir import sizes
from sampan.ir.graph import Graph
from sampan.ir.node import mode
from sampan.ir.primitives.elementwise import RANDOM_BITS
from sampan.ir.primitives.sources import placeholder
from sampan.ir.sizes import Assumptions, Symbol
from sampan.nn import Module

# For each input, each axis's size, or its name if it is open
Shapes: TypeAlias = Sequence[Sequence[int | str]]

_PATCHING = threading.RLock()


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
