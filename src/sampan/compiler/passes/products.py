"""The passes that make matrix products fewer or smaller: those of Python loops, and of lookups."""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from sampan.compiler.program import MANY_STEPS
from sampan.ir.graph import Graph, rewrite, substitute
from sampan.ir.layout import Layout
from sampan.ir.node import Node
from sampan.ir.primitives import views
from sampan.ir.primitives.elementwise import ADD, where
from sampan.ir.primitives.indexed import GATHER, SCATTER, scatter
from sampan.ir.primitives.reductions import MATMUL
from sampan.ir.primitives.sources import constant, placeholder
from sampan.ir.primitives.views import concat, transpose
from sampan.ir.scan import SCAN
from sampan.ir.sizes import Dim, example, numel, same

# Two rules of `multiply_tables` change the order of a sum. They go by the table alone, so that a
# step rounds the same way whatever batch size it was first traced with.
_SMALL_TABLE = 256  # rows


def join_summed_products(graph: Graph) -> Graph:
    """Gives a Python loop's weight gradients the form that `hoist` gives those of a scan.

    A weight that many steps use has a gradient `g1.T @ x1 + g2.T @ x2 + ...`. Each of these
    products is shallow and as large as the weight. One deep product of the joined operands writes
    that only once.
    """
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


def multiply_tables(graph: Graph) -> Graph:
    """Multiplies a small table itself, and not the many copies of its rows that a lookup makes.

    An embedding of characters or tags followed by a linear layer is the usual case. Its three
    products over all the tokens become products over the table's rows:

        table[i] @ w                 is  (table @ w)[i]
        g.T @ table[i]               is  totals(g).T @ table
        totals(g @ w)                is  totals(g) @ w

    where `totals` adds up, for each row of the table, the rows of its argument that looked it up.
    """
    applies = any(_multiply_table(node, node.inputs) for node in graph.nodes)
    return rewrite(graph, _multiply_table) if applies else graph


def _multiply_table(node: Node, inputs: Sequence[Node]) -> Node | None:
    if node.op is SCATTER and node.attrs["add"]:
        base, indices, rows = inputs
        if rows.op is MATMUL and rows.ndim == 2 and _is_small(base):
            return base + _totals(base.shape[0], indices, rows.inputs[0]) @ rows.inputs[1]
    if node.op is not MATMUL or node.ndim != 2:
        return None
    left, right = inputs
    if (lookup := _lookup(left)) and 2 * example(lookup.table.shape[0]) <= example(left.shape[0]):
        return views.reshape(GATHER(lookup.table @ right, lookup.indices), node.shape)
    if (lookup := _lookup(right)) and _is_small(lookup.table):
        return _over_table(lookup, views.transpose(left))
    return None


def look_up_in_loops(graph: Graph) -> Graph:
    """A loop that is the only reader of a lookup takes each step's rows from the table itself."""
    readers = graph.count_readers()

    def is_private_lookup(sequence: Node) -> bool:
        while sequence.op is views.RESHAPE and readers[sequence] == 1:
            sequence = sequence.inputs[0]
        return sequence.op is GATHER and readers[sequence] == 1

    def rule(node: Node, inputs: Sequence[Node]) -> Node | None:
        if node.op is not SCAN:
            return None
        body, first = node.attrs["body"], node.attrs["states"]
        operands, placeholders, rows = list(inputs), list(body.inputs), {}
        for position in range(first, first + node.attrs["sequences"]):
            whole, element = inputs[position], placeholders[position]
            lookup = _lookup(whole) if is_private_lookup(node.inputs[position]) else None
            if lookup and element.ndim:
                table, indices = lookup
                operands[position] = views.reshape(indices, whole.shape[:-1])
                placeholders[position] = placeholder(
                    element.shape[:-1], indices.dtype, place=whole.place
                )
                operands.append(table)
                placeholders.append(placeholder(table.shape, table.dtype, place=table.place))
                rows[element] = GATHER(placeholders[-1], placeholders[position])
        body = Graph(placeholders, substitute(body.outputs, rows))
        return SCAN(*operands, **{**node.attrs, "body": body})

    return rewrite(graph, rule)


class _Lookup(NamedTuple):
    table: Node
    indices: Node


def _lookup(matrix: Node) -> _Lookup | None:
    """The table and the indices, if each row of `matrix` is a row of a table."""
    source, steps = matrix, []
    while source.op.is_view:
        steps.append(source)
        source = source.inputs[0]
    if source.op is not GATHER or source.inputs[0].ndim != 2:
        return None
    layout: Layout | None = Layout.contiguous(source.shape)
    for step in reversed(steps):
        layout = layout and layout.viewed(step.op, step.attrs)
    has_whole_rows = same(matrix.shape[-1], source.shape[-1])
    is_plain = layout == Layout.contiguous(matrix.shape) and same(
        numel(matrix.shape), numel(source.shape)
    )
    return _Lookup(*source.inputs) if has_whole_rows and is_plain else None


def _is_small(table: Node) -> bool:
    return isinstance(table.shape[0], int) and table.shape[0] <= _SMALL_TABLE


def _over_table(lookup: _Lookup, rows: Node) -> Node:
    """`rows.T @ table[indices]`. A row that nothing looks up may hold anything, so it is masked."""
    table, indices = lookup
    ones = constant(1, (numel(indices.shape), 1), table.dtype)
    is_used = views.broadcast(_totals(table.shape[0], indices, ones) > 0, table.shape)
    return views.transpose(_totals(table.shape[0], indices, rows)) @ where(is_used, table, 0)


def _totals(count: Dim, indices: Node, rows: Node) -> Node:
    return scatter(constant(0, (count, rows.shape[1]), rows.dtype), indices, rows, add=True)
