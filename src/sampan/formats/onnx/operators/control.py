"""Operators that run nested graphs."""

from __future__ import annotations

import itertools
from typing import Any

from sampan.core.functions import stack
from sampan.core.scan import scan
from sampan.core.tensor import Tensor, creation
from sampan.formats.onnx.folding import Known, Value, as_known, as_tensor
from sampan.formats.onnx.limits import MAX_ITERATIONS, UnsupportedError, require_room
from sampan.formats.onnx.operators.shapes import axes_of
from sampan.formats.onnx.registry import Body, operator
from sampan.ir import dtypes
from sampan.nn.net.interface import Port
from sampan.untrusted import quoted


@operator("If")
def choose(cond: bool, *, then_branch: Body, else_branch: Body) -> list[Value]:
    return (then_branch if cond else else_branch).run([])


@operator("Scan", since=9)
def scan_body(
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: list[int] | None = None,
    scan_input_directions: list[int] | None = None,
    scan_output_axes: list[int] | None = None,
    scan_output_directions: list[int] | None = None,
) -> list[Tensor]:
    states = len(inputs) - num_scan_inputs
    stacks = len(body.graph.outputs) - states
    if num_scan_inputs < 1 or states < 0 or stacks < 0:
        raise ValueError(f"num_scan_inputs = {num_scan_inputs} does not fit its inputs and outputs")
    reading = _layouts(scan_input_axes, scan_input_directions, num_scan_inputs)
    writing = _layouts(scan_output_axes, scan_output_directions, stacks)
    reverse = reading[0][1]  # so that a scan that runs wholly backwards copies nothing

    def cell(state: list[Tensor], xs: list[Tensor]) -> tuple[Any, Any]:
        results = list(map(as_tensor, body.run([*state, *xs])))
        return results[:states], results[states:]

    xs = []
    for x, (axis, is_backwards) in zip(inputs[states:], reading, strict=True):
        x = _moved(x, axis, 0)
        xs.append(x if is_backwards == reverse else x.flip(0))
    finals, ys = scan(cell, list(inputs[:states]), xs, reverse=reverse)
    return [
        *finals,
        *(
            _moved(y if is_backwards == reverse else y.flip(0), 0, axis)
            for y, (axis, is_backwards) in zip(ys, writing, strict=True)
        ),
    ]


@operator("Loop", is_eager=True)
def loop(
    trip_count: int | None = None, cond: bool | None = None, *initial: Tensor, body: Body
) -> list[Value]:
    """Its states may change shape, so it is no scan."""
    if cond is None and (trip_count is None or trip_count > MAX_ITERATIONS):
        raise ValueError(f"it would run for more than {MAX_ITERATIONS:,} iterations")
    ports = body.graph.outputs[1 + len(initial) :]
    if len(body.graph.outputs) <= len(initial):
        raise ValueError(f"its graph must give a condition and {len(initial)} states")
    states: list[Value] = list(initial)
    steps: list[list[Tensor]] = [[] for _ in ports]
    going: Value = Known((cond is not False,), (), dtypes.bool_)
    for number in itertools.count() if trip_count is None else range(trip_count):
        if cond is not None and not all(as_known(going).elements):
            break
        going, *results = body.run([Known((number,), (), dtypes.int64), going, *states])
        states = results[: len(initial)]
        for earlier, result in zip(steps, results[len(initial) :], strict=True):
            require_room([number + 1, *result.shape])
            earlier.append(as_tensor(result))
    stacks = [stack(x) if x else _no_steps(port) for x, port in zip(steps, ports, strict=True)]
    return [*states, *stacks]


def _layouts(
    axes: list[int] | None, directions: list[int] | None, count: int
) -> list[tuple[int, bool]]:
    """The time axis of each sequence, and whether it runs backwards."""
    axes, directions = axes or [0] * count, directions or [0] * count
    if len(axes) != count or len(directions) != count or not set(directions) <= {0, 1}:
        raise ValueError(f"{count} sequences need as many axes, and directions of 0 or 1")
    return [(axis, direction == 1) for axis, direction in zip(axes, directions, strict=True)]


def _moved(x: Tensor, source: int, destination: int) -> Tensor:
    order = list(range(x.ndim))
    [source], [destination] = axes_of([source], x.ndim), axes_of([destination], x.ndim)
    order.insert(destination, order.pop(source))
    return x if source == destination else x.permute(order)


def _no_steps(port: Port) -> Tensor:
    sizes = [size for size in port.shape or () if isinstance(size, int)]
    if port.dtype is None or port.shape is None or len(sizes) < len(port.shape):
        raise UnsupportedError(
            f"a loop of no iterations is not supported where {quoted(port.name)} has no fixed shape"
        )
    require_room(sizes)
    return creation.zeros(0, *sizes, dtype=dtypes.from_numpy(port.dtype))
