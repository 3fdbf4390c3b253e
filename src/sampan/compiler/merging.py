"""Merges each scan with the copy that its gradient made to save more of the same steps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sampan.ir.graph import Graph, rewrite
from sampan.ir.node import Node
from sampan.ir.scan import RESULT, SCAN


def merge_scans(graph: Graph) -> Graph:
    stacked: dict[Any, list[Node]] = {}  # all that the copies of each scan stack
    for node in graph.nodes:
        if node.op is SCAN:
            known = stacked.setdefault(_origin(node), [])
            own = dict.fromkeys(node.attrs["body"].outputs[node.attrs["states"] :])
            known += [value for value in own if value not in known]
    merged: dict[Any, Node] = {}

    def rule(node: Node, inputs: Sequence[Node]) -> Node | None:
        if node.op is SCAN:
            origin, body = _origin(node), node.attrs["body"]
            if origin not in merged:
                outputs = [*body.outputs[: node.attrs["states"]], *stacked[origin]]
                body = merge_scans(Graph(body.inputs, outputs))
                merged[origin] = SCAN(*inputs, **{**node.attrs, "body": body})
            return merged[origin]
        if node.op is RESULT:
            (scan,), position = node.inputs, node.attrs["position"]
            if position >= scan.attrs["states"]:
                value = scan.attrs["body"].outputs[position]
                position = scan.attrs["states"] + stacked[_origin(scan)].index(value)
            return RESULT(*inputs, position=position)
        return None

    return rewrite(graph, rule)


def _origin(scan: Node) -> Any:
    body = scan.attrs["body"]
    return scan.inputs, body.inputs, body.outputs[: scan.attrs["states"]], scan.attrs["length"]
