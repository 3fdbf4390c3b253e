"""Moves casts to 16 bits up to the values that they read, where they fuse with what makes them.

Fusion cannot cross a concatenation, the end of a loop, or the gap between two of its steps, so a
cast that followed one of those would be a pass over memory by itself.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import TypeAlias

from sampan.ir.dtypes import DType
from sampan.ir.graph import Graph, ancestors, rewrite, substitute
from sampan.ir.node import Node
from sampan.ir.primitives.elementwise import CAST, cast
from sampan.ir.primitives.sources import placeholder
from sampan.ir.primitives.views import CONCAT
from sampan.ir.scan import RESULT, SCAN, Loop, State

_Use: TypeAlias = tuple[int, DType]  # the position of a scan's result, and the type it is read in


def narrow_early(graph: Graph) -> Graph:
    reads = [
        (x, (node if _narrows(node) else x).dtype) for node in graph.nodes for x in node.inputs
    ]
    uses: dict[Node, list[_Use]] = defaultdict(list)
    for x, dtype in dict.fromkeys([*reads, *((x, x.dtype) for x in graph.outputs)]):
        if x.op is RESULT:
            uses[x.inputs[0]].append((x.attrs["position"], dtype))
    results: dict[Node, dict[_Use, Node]] = {}

    def rule(node: Node, inputs: Sequence[Node]) -> Node | None:
        source = node.inputs[0] if _narrows(node) else node
        if node.op is SCAN:
            results[node] = _results_for(node.with_inputs(inputs), uses[node])
        elif source.op is RESULT:
            return results[source.inputs[0]].get((source.attrs["position"], node.dtype))
        elif source.op is CONCAT and source is not node:
            return CONCAT(*(cast(part, node.dtype) for part in inputs[0].inputs), **source.attrs)
        return None

    return rewrite(graph, rule)


def _narrows(node: Node) -> bool:
    return node.op is CAST and node.dtype.is_half


def _results_for(scan: Node, uses: list[_Use]) -> dict[_Use, Node]:
    """A scan like `scan` that stacks each value in just the types in which it is read."""
    body, count = scan.attrs["body"], scan.attrs["states"]
    stacks = [(position, dtype) for position, dtype in uses if position >= count]
    outputs = [*body.outputs[:count], *(cast(body.outputs[p], dtype) for p, dtype in stacks)]
    body = narrow_early(Graph(body.inputs, outputs))
    loop, stacked = Loop.open(SCAN(*scan.inputs, **{**scan.attrs, "body": body}))
    finals, results = loop.close(_carry_narrowed_states(loop, stacked))
    found = {(p, dtype): cast(finals[p], dtype) for p, dtype in uses if p < count}
    return found | dict(zip(stacks, results, strict=True))


def _carry_narrowed_states(loop: Loop, stacked: list[Node]) -> list[Node]:
    """Each step casts a state for the next. Edits `loop`, and returns what `stacked` has become."""
    states = {state.current: state for state in loop.states}
    added: dict[tuple[Node, DType], State] = {}
    replacements = {}
    for node in ancestors(loop.outputs(stacked)):
        if _narrows(node) and (wide := states.get(node.inputs[0])):
            current = placeholder(node.shape, node.dtype, place=node.place)
            narrow = State(current, cast(wide.initial, node.dtype), cast(wide.next, node.dtype))
            replacements[node] = added.setdefault((wide.current, node.dtype), narrow).current
    loop.states += added.values()
    return loop.set_outputs(substitute(loop.outputs(stacked), replacements))
