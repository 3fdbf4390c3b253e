"""Multiplies a small table itself, rather than the many copies of its rows that a lookup makes.

An embedding of characters or tags followed by a linear layer is the usual case. Its three products
over all the tokens become products over the table's rows:

    table[i] @ w                 is  (table @ w)[i]
    g.T @ table[i]               is  totals(g).T @ table
    totals(g @ w)                is  totals(g) @ w

where `totals` adds up, for each row of the table, the rows of its argument that looked it up.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from sampan.ir.graph import Graph, rewrite, substitute
from sampan.ir.layout import Layout
from sampan.ir.node import Node
from sampan.ir.primitives import views
from sampan.ir.primitives.elementwise import where
from sampan.ir.primitives.indexed import GATHER, SCATTER, scatter
from sampan.ir.primitives.reductions import MATMUL
from sampan.ir.primitives.sources import constant, placeholder
from sampan.ir.scan import SCAN
from sampan.ir.sizes import Dim, example, numel, same

# The last two rules change the order of a sum. They go by the table alone, so that a step rounds
# the same way whatever batch size it was first traced with.
_SMALL_TABLE = 256  # rows


class _Lookup(NamedTuple):
    table: Node
    indices: Node


def multiply_tables(graph: Graph) -> Graph:
    applies = any(_rule(node, node.inputs) for node in graph.nodes)
    return rewrite(graph, _rule) if applies else graph


def _rule(node: Node, inputs: Sequence[Node]) -> Node | None:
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
