"""The walk that graph passes share."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from sampan.ir.graph import Graph
from sampan.ir.node import Node
from sampan.ir.primitives.sources import INPUT


def rewrite(graph: Graph, rule: Callable[[Node, Sequence[Node]], Node | None]) -> Graph:
    """Rebuild `graph` with `rule(old node, new inputs)`, which returns None to keep a node as is.

    Every node is made anew, so the order in which the user computed things survives each pass. It
    is a good order for memory, and execution keeps as close to it as it can.
    """
    copies = {node: node for node in graph.inputs}
    for node in graph.nodes:
        if node.op is INPUT or node in copies:
            copies[node] = node
        else:
            inputs = [copies[source] for source in node.inputs]
            copies[node] = rule(node, inputs) or node.with_inputs(inputs)
    return Graph(graph.inputs, [copies[node] for node in graph.outputs])
