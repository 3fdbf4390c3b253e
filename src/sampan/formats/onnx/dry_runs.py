"""Runs that compute nothing: to refuse a faulty or monstrous graph, and to learn its shapes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress

from sampan.core.context import TraceError
from sampan.core.jit.trace import dry_run, symbolic_tensor
from sampan.formats.onnx.graph import OperatorGraph
from sampan.formats.onnx.refusals import TooLargeError, UnsupportedError, require_room
from sampan.ir import dtypes
from sampan.nn.net.interface import GraphNet, Port, Shape, TrialSizes, named_axes

# The first of these outlasts an image network's pooling, and the second fits short sequences.
_TRIAL_UNITS = (32, 1)


def check_by_tracing(call: Callable[..., object], ports: Sequence[Port]) -> None:
    """Trace `call` as far as it goes, on inputs whose open axes have size one.

    A graph need not work at that size, so a misfit counts only if every axis is fixed.
    """
    forms, is_exact = [], True
    for port in ports:
        if port.shape is None or port.dtype is None:
            return
        shape = tuple(size if isinstance(size, int) else 1 for size in port.shape)
        require_room(shape)
        is_exact &= shape == port.shape
        forms.append((shape, dtypes.from_numpy(port.dtype)))
    try:
        with dry_run():
            call(*(symbolic_tensor(*form) for form in forms))
    except TraceError:  # the rest depends on the data
        pass
    except ValueError as error:
        if is_exact or isinstance(error, TooLargeError | UnsupportedError):
            raise


def traced_shapes(net: GraphNet, graph: OperatorGraph) -> dict[str, Shape | None]:
    """Those of all values, or only the declared ones if the graph cannot be traced."""
    declared = {port.name: port.shape for port in (*graph.outputs, *graph.inputs)}
    if any(port.shape is None for port in graph.inputs):
        return declared
    names = [name for operation in graph.operations for name in operation.outputs if name]
    for is_by_position, unit in itertools.product((False, True), _TRIAL_UNITS):
        sizes = _trial_sizes(graph.inputs, unit, is_by_position)
        with suppress(ValueError, TypeError, TraceError):
            first, second = (_trial(net, graph.inputs, names, sizes, number) for number in (0, 1))
            pairs = zip(names, first, second, strict=True)
            inputs = {port.name: _axes(port) for port in graph.inputs}
            return declared | inputs | {name: named_axes(a, b, sizes) for name, a, b in pairs}
    return declared


def _axes(port: Port) -> tuple[int | str, ...]:
    shape = enumerate(port.shape or ())
    return tuple(f"{port.name}_{n}" if axis is None else axis for n, axis in shape)


def _trial_sizes(ports: Sequence[Port], unit: int, is_by_position: bool) -> TrialSizes:
    """An axis that comes first is taken for the batch, and stays small.

    Files often give different names, or none, to axes that must be equal: hence `is_by_position`.
    """
    sizes: dict[str, tuple[int, int]] = {}
    for port in ports:
        for position, axis in enumerate(_axes(port)):
            if isinstance(axis, str) and axis not in sizes:
                size = 6 + (position if is_by_position else len(sizes))
                step = unit if position else 1
                sizes[axis] = size * step, (size + 5) * step
    return sizes


def _trial(
    net: GraphNet, ports: Sequence[Port], names: list[str], sizes: TrialSizes, number: int
) -> list[Shape]:
    with dry_run():
        inputs = [
            symbolic_tensor(
                [sizes[axis][number] if isinstance(axis, str) else axis for axis in _axes(port)],
                dtypes.float32 if port.dtype is None else dtypes.from_numpy(port.dtype),
            )
            for port in ports
        ]
        return [value.shape for value in net.eval()(*inputs, outputs=names)]
