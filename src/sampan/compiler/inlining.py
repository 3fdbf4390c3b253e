"""Replaces a scan of one step by its cell, which needs no packed weights and no frames."""

from __future__ import annotations

from collections.abc import Sequence

from sampan.ir.graph import Graph, rewrite, substitute
from sampan.ir.node import Node
from sampan.ir.primitives.views import reshape
from sampan.ir.scan import RESULT, SCAN, scan_operands
from sampan.ir.sizes import same


def inline_single_steps(graph: Graph) -> Graph:
    results: dict[Node, list[Node]] = {}  # of each scan that goes

    def rule(node: Node, inputs: Sequence[Node]) -> Node | None:
        if node.op is SCAN:
            scan = SCAN(*inputs, **{**node.attrs, "body": inline_single_steps(node.attrs["body"])})
            if same(scan.attrs["length"], 1):
                results[scan] = _only_step(scan)
            return scan
        if node.op is RESULT and inputs[0] in results:
            position: int = node.attrs["position"]
            return results[inputs[0]][position]
        return None

    return rewrite(graph, rule) if any(node.op is SCAN for node in graph.nodes) else graph


def _only_step(scan: Node) -> list[Node]:
    """The final states and the stacks."""
    states, sequences, captured = scan_operands(scan)
    elements = {x: reshape(sequence, x.shape) for x, sequence in sequences.items()}
    outputs = substitute(scan.attrs["body"].outputs, states | elements | captured)
    return [*outputs[: len(states)], *(reshape(y, (1, *y.shape)) for y in outputs[len(states) :])]
