"""The scan primitive, and `Loop`, the form in which one is built and edited.

A scan node's inputs are the initial states, then the sequences, then the captured values; its
body takes one placeholder for each. The body returns the next states and then the values that are
stacked over time. `RESULT` picks the final states and the stacks from the node, in that order.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sampan.ir import dtypes
from sampan.ir.autodiff import differentiable_ancestors, differentiate
from sampan.ir.dtypes import DType
from sampan.ir.graph import Graph, ancestors, dependents, substitute
from sampan.ir.node import Array, Fusion, Node, Primitive, mode, per_input
from sampan.ir.primitives.custom import CUSTOM
from sampan.ir.primitives.external import Chain, chained, open_chain
from sampan.ir.primitives.sources import ARANGE, CONSTANT, placeholder
from sampan.ir.primitives.views import EXPAND, SLICE
from sampan.ir.rows import Rows, dense
from sampan.ir.sizes import Dim, Shape


class State(NamedTuple):
    """A value carried from step to step."""

    current: Node  # a placeholder
    initial: Node
    next: Node


class Loop:
    """A scan laid open: its body refers to captured values directly."""

    def __init__(self, length: Dim, reverse: bool) -> None:
        self.length = length
        self.reverse = reverse
        self.states: list[State] = []
        self.sequences: dict[Node, Node] = {}  # placeholder for one step -> the whole sequence

    @staticmethod
    def open(scan: Node) -> tuple[Loop, list[Node]]:
        """The loop of a scan node, and the values that it stacks."""
        states, sequences, captured = operands(scan)
        outputs = substitute(scan.attrs["body"].outputs, captured)
        loop = Loop(scan.attrs["length"], scan.attrs["reverse"])
        loop.states = [
            State(*pair, new) for pair, new in zip(states.items(), outputs, strict=False)
        ]
        loop.sequences = sequences
        return loop, outputs[len(states) :]

    def element_of(self, sequence: Node) -> Node:
        """A placeholder for the current step of `sequence`."""
        element = placeholder(
            sequence.shape[1:], sequence.dtype, sequence.requires_grad, sequence.place
        )
        self.sequences[element] = sequence
        return element

    def close_with_calls(
        self, stacked: Sequence[Node], calls: Chain
    ) -> tuple[list[Node], list[Node]]:
        """`close`, for a body that is being traced: its external `calls` follow all before it."""
        if calls.is_empty:
            return self.close(stacked)
        self.states.append(State(calls.first, open_chain().last, calls.last))
        (*finals, token), stacks = self.close(stacked)
        open_chain().append(token)
        return finals, stacks

    def varying(self, outputs: Sequence[Node]) -> set[Node]:
        """The placeholders, and the ancestors of `outputs` that differ from step to step."""
        placeholders = [*(state.current for state in self.states), *self.sequences]
        return dependents(ancestors(outputs), placeholders)

    def close(self, stacked: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        """Build the scan node. Returns the final states and a stack for each of `stacked`."""
        outputs = [*(state.next for state in self.states), *stacked]
        inside = self.varying(outputs)
        captured: dict[Node, Node] = {}
        sequences = {}
        pending = outputs[::-1]
        seen = set()
        while pending:
            node = pending.pop()
            if node in seen:
                continue
            seen.add(node)
            if node in self.sequences:
                sequences[node] = self.sequences[node]
            elif node in inside or node.op in (CONSTANT, ARANGE, EXPAND):  # these need no memory
                pending += node.inputs
            else:
                captured[node] = placeholder(node.shape, node.dtype, node.requires_grad, node.place)
        body = Graph(
            [*(state.current for state in self.states), *sequences, *captured.values()],
            substitute(outputs, captured),
        )
        scan = SCAN(
            *(state.initial for state in self.states),
            *sequences.values(),
            *captured,
            body=body,
            states=len(self.states),
            sequences=len(sequences),
            length=self.length,
            reverse=self.reverse,
        )
        results = [RESULT(scan, position=position) for position in range(len(outputs))]
        return results[: len(self.states)], results[len(self.states) :]


def operands(scan: Node) -> tuple[dict[Node, Node], dict[Node, Node], dict[Node, Node]]:
    """A scan's initial states, sequences and captured values, each by its placeholder."""
    pairs = list(zip(scan.attrs["body"].inputs, scan.inputs, strict=True))
    first = scan.attrs["states"]
    second = first + scan.attrs["sequences"]
    return dict(pairs[:first]), dict(pairs[first:second]), dict(pairs[second:])


def _evaluate(
    *arrays: Array, body: Graph, states: int, sequences: int, length: int, reverse: bool
) -> tuple[Array, ...]:
    carried = list(arrays[:states])
    stacks = [np.empty((length, *y.shape), y.dtype.numpy) for y in body.outputs[states:]]
    for time in reversed(range(length)) if reverse else range(length):
        elements = [sequence[time, ...] for sequence in arrays[states : states + sequences]]
        outputs = body.evaluate([*carried, *elements, *arrays[states + sequences :]])
        carried = outputs[:states]
        for stack, output in zip(stacks, outputs[states:], strict=True):
            stack[time] = output
    return (*carried, *stacks)


def _infer_result(scan: Node, position: int) -> tuple[Shape, DType]:
    output = scan.attrs["body"].outputs[position]
    is_state = position < scan.attrs["states"]
    return output.shape if is_state else (scan.attrs["length"], *output.shape), output.dtype


def _gradient(scan: Node, grads: dict[int, Node], wanted: Sequence[bool]) -> list[Any]:
    """A scan in the other direction, which carries the gradients of states and captured values."""
    body: Graph = scan.attrs["body"]
    states, _, captured = operands(scan)
    backward = Loop(scan.attrs["length"], not scan.attrs["reverse"])

    carried = {
        position: placeholder(current.shape, current.dtype, requires_grad=True)
        for position, current in _reached_states(body, list(states), grads).items()
    }
    elements = {p: backward.element_of(grad) for p, grad in grads.items() if p >= len(states)}
    seeds = [(body.outputs[position], grad) for position, grad in (carried | elements).items()]
    targets = [x for p, x in enumerate(body.inputs) if p in carried or wanted[p]]
    with chained(in_loop=True) as calls:
        step_grads = differentiate(seeds, targets)

    looped: dict[int, State] = {}
    stacked: dict[int, Node] = {}
    sparse: dict[int, Rows] = {}  # a captured table's rows are stacked too, rather than summed
    for position, x in enumerate(body.inputs):
        grad = step_grads.get(x)
        if position in carried:
            initial = grads[position] if position in grads else x.like(0)
            looped[position] = State(carried[position], initial, dense(grad or x.like(0), x))
        elif isinstance(grad, Rows) and x in captured:
            sparse[position] = grad
        elif isinstance(grad, Node) and x in captured:
            total = placeholder(x.shape, x.dtype, requires_grad=True)
            looped[position] = State(total, x.like(0), total + grad)
        elif grad is not None:
            stacked[position] = dense(grad, x)

    outputs = [*(state.next for state in looped.values()), *stacked.values()]
    outputs += [part for rows in sparse.values() for part in rows]
    # Saved values are copies made in the loop, so a later write to an operand does not harm them.
    with mode.using(in_backward=False):
        *outputs, calls.last = _read_saved_values(
            scan, backward, [*outputs, calls.last], [grad for _, grad in seeds]
        )
        backward.states = [
            state._replace(next=new) for state, new in zip(looped.values(), outputs, strict=False)
        ]
        finals, stacks = backward.close_with_calls(outputs[len(looped) :], calls)
    values = iter([*finals, *stacks])
    results: dict[int, Any] = {position: next(values) for position in [*looped, *stacked]}
    results |= {position: Rows.of(next(values), next(values)) for position in sparse}
    return [results.get(p) if is_wanted else None for p, is_wanted in enumerate(wanted)]


def _reached_states(body: Graph, states: list[Node], results: Iterable[int]) -> dict[int, Node]:
    """The states that the gradients of `results` reach. Zeros for the others could become NaN."""
    positions: set[int] = set()
    found = set(results)
    while not found <= positions:
        positions |= found
        reached = set(differentiable_ancestors(body.outputs[position] for position in positions))
        found = {position for position, state in enumerate(states) if state in reached}
    return {p: state for p, state in enumerate(states) if p in positions and state.requires_grad}


def _read_saved_values(
    scan: Node, backward: Loop, outputs: list[Node], seeds: list[Node]
) -> list[Node]:
    """Rewrite a backward body to take forward values from stacks.

    The stacks come from a second forward scan with more outputs; the compiler merges the two.
    """
    body: Graph = scan.attrs["body"]
    _, sequences, captured = operands(scan)
    saved = _choose_saved(body, outputs, seeds, given={*sequences, *captured})
    again = SCAN(
        *scan.inputs, **{**scan.attrs, "body": Graph(body.inputs, [*body.outputs, *saved])}
    )
    stacks = {x: RESULT(again, position=p) for p, x in enumerate(saved, len(body.outputs))}
    elements = {x: backward.element_of(whole) for x, whole in (sequences | stacks).items()}
    return substitute(outputs, elements | captured)


def _choose_saved(
    body: Graph, outputs: list[Node], seeds: list[Node], given: set[Node]
) -> list[Node]:
    """The forward values to keep: those that `outputs` need and cannot cheaply get again."""
    nodes = ancestors(outputs)
    seeded = dependents(nodes, seeds)
    forward = {*body.inputs, *body.nodes}
    forward |= {node for node in nodes if node.op is RESULT and node not in seeded}  # nested scans
    needed = set()
    for node in forward.intersection(ancestors(outputs, stop=forward)):
        while node.op.is_view and node.op not in (SLICE, CUSTOM):
            node = node.inputs[0]
        needed.add(node)

    saved = []
    at_hand = set(given)
    for node in nodes:
        is_cheap = node.op.fusion in (Fusion.VIEW, Fusion.CHEAP) or node.op in (CONSTANT, ARANGE)
        needs = node.inputs[:1] if node.op.is_view and node.op is not CUSTOM else node.inputs
        if is_cheap and at_hand.issuperset(needs):
            at_hand.add(node)
        elif node in needed and node not in at_hand:
            saved.append(node)
            at_hand.add(node)
    return saved


def _several_results(*inputs: Node, **attrs: Any) -> tuple[Shape, DType]:
    return (), dtypes.float32  # never read, but it lets gradients flow


SCAN = Primitive("scan", Fusion.OTHER, _several_results, _evaluate, _gradient, only_moves=True)
RESULT = Primitive(
    "result",
    Fusion.OTHER,
    _infer_result,
    lambda results, position: results[position],
    per_input(lambda grad, result, scan, position: {position: grad}),
)
