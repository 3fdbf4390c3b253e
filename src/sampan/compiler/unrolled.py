"""Gives a Python loop's weight gradients the form that `hoisting` gives those of a scan.

A weight that many steps use has a gradient `g1.T @ x1 + g2.T @ x2 + ...`. Each of these products is
shallow and as large as the weight. One deep product of the joined operands writes that only once.
"""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Sequence

from sampan.compiler.storing import MANY_STEPS
from sampan.ir.graph import Graph, rewrite
from sampan.ir.node import Node
from sampan.ir.primitives.elementwise import ADD
from sampan.ir.primitives.reductions import MATMUL
from sampan.ir.primitives.views import concat, transpose


def join_summed_products(graph: Graph) -> Graph:
    readers = graph.count_readers()

    def is_product(term: Node) -> bool:
        return term.op is MATMUL and term.ndim == 2 and readers[term] == 1

    sums = {
        total: terms
        for total, terms in _sums(graph, readers).items()
        if sum(map(is_product, terms)) >= MANY_STEPS
    }
    copies: dict[Node, Node] = {}

    def rule(node: Node, inputs: Sequence[Node]) -> Node | None:
        copies.update(zip(node.inputs, inputs, strict=True))
        if node not in sums:
            return None
        products = [copies[term].inputs for term in sums[node] if is_product(term)]
        others = [copies[term] for term in sums[node] if not is_product(term)]
        lefts = concat([transpose(left) for left, _ in products], 0)
        rights = concat([right for _, right in products], 0)
        return functools.reduce(operator.add, others, transpose(lefts) @ rights)

    return rewrite(graph, rule) if sums else graph


def _sums(graph: Graph, readers: Counter[Node]) -> dict[Node, list[Node]]:
    """The terms of each chain of additions that no product interrupts.

    A total that grows as its terms come, as one over several batches does, holds little memory.
    Joining those terms would hold the operands of them all.
    """
    sums: dict[Node, list[Node]] = {}
    last_product = -1
    for node in graph.nodes:
        if node.op is MATMUL:
            last_product = node.serial
        elif node.op is ADD:
            first, second = (
                sums.pop(x) if x in sums and readers[x] == 1 and x.serial > last_product else [x]
                for x in node.inputs
            )
            first += second
            sums[node] = first
    return sums
