"""Leaves in each loop only what is truly sequential.

Products that do not depend on the state, such as an input projection, move before the loop.
Products that the state does not depend on move after it, and so do sums over time, such as a
weight's gradient. Each then runs once, on all steps together.
"""

from __future__ import annotations

import functools
import operator
from collections import Counter, defaultdict
from collections.abc import Sequence

from sampan.compiler.batching import Batcher, can_batch, is_shared_product
from sampan.ir.graph import Graph, ancestors, rewrite, substitute
from sampan.ir.node import Node
from sampan.ir.primitives import views
from sampan.ir.primitives.elementwise import ADD
from sampan.ir.primitives.indexed import SCATTER, scatter
from sampan.ir.primitives.reductions import MATMUL, SUM
from sampan.ir.primitives.sources import is_constant, placeholder
from sampan.ir.scan import RESULT, SCAN, Loop, State

_REARRANGEMENTS = (views.RESHAPE, views.PERMUTE)


def hoist(graph: Graph) -> Graph:
    used: dict[Node, set[int]] = defaultdict(set)
    for node in graph.nodes:
        if node.op is RESULT:
            used[node.inputs[0]].add(node.attrs["position"])
    results: dict[Node, dict[int, Node]] = {}

    def rule(node: Node, inputs: Sequence[Node]) -> Node | None:
        if node.op is SCAN:
            scan = SCAN(*inputs, **{**node.attrs, "body": hoist(node.attrs["body"])})
            results[node] = _restructure(scan, used[node])
        return results[node.inputs[0]][node.attrs["position"]] if node.op is RESULT else None

    return rewrite(graph, rule)


def _restructure(scan: Node, used: set[int]) -> dict[int, Node]:
    """New nodes for the results of `scan` at the positions in `used`."""
    loop, all_stacked = Loop.open(scan)
    positions = {state.current: position for position, state in enumerate(loop.states)}
    stacked = {p: y for p, y in enumerate(all_stacked, len(positions)) if p in used}
    _drop_unused_states(loop, [x for x, p in positions.items() if p in used], [*stacked.values()])
    moved = _move_products_before(loop, list(stacked.values()))
    finals, stacks = _LateWork(loop, moved).close()
    results = {positions[current]: final for current, final in finals.items()}
    return results | dict(zip(stacked, stacks, strict=True))


def _drop_unused_states(loop: Loop, used: list[Node], stacked: list[Node]) -> None:
    needed = {*used, *ancestors(stacked)}
    kept: list[State] = []
    while found := [x for x in loop.states if x.current in needed and x not in kept]:
        kept += found
        needed.update(ancestors(state.next for state in found))
    loop.states = [state for state in loop.states if state in kept]


def _move_products_before(loop: Loop, stacked: list[Node]) -> list[Node]:
    """Edit `loop`, and return what `stacked` has become."""
    outputs = loop.outputs(stacked)
    varying = loop.varying(outputs)
    batcher = Batcher(loop.length, varying, loop.sequences)
    early = set(loop.sequences)
    replacements = {}
    for node in ancestors(outputs):
        waits = any(source in varying and source not in early for source in node.inputs)
        if node in varying and not waits and can_batch(node, varying):
            early.add(node)
            if is_shared_product(node, varying):
                replacements[node] = loop.element_of(batcher.stack(node))
    return loop.set_outputs(substitute(outputs, replacements))


class _LateWork:
    """Decides what a loop must stack so that products and sums can be made after it."""

    def __init__(self, loop: Loop, stacked: list[Node]) -> None:
        self._loop = loop
        self._stacked = stacked
        self._to_stack: dict[Node, None] = {}
        outputs = loop.outputs(stacked)
        self._varying = loop.varying(outputs)
        nodes = [node for node in ancestors(outputs) if node in self._varying]
        readers = Counter([*outputs, *(source for node in nodes for source in node.inputs)])
        self._totals = {state: _terms(state, readers, self._varying) for state in loop.states}

        sequential = set(ancestors(x.next for x in loop.states if not self._totals[x]))
        self._late: set[Node] = set()  # products that the state does not need, and their users
        for node in nodes:
            if node not in sequential and can_batch(node, self._varying):
                follows = not self._late.isdisjoint(node.inputs)
                if follows or is_shared_product(node, self._varying):
                    self._late.add(node)

    def close(self) -> tuple[dict[Node, Node], list[Node]]:
        """The final states, by placeholder, and the stacks."""
        loop = self._loop
        for value in self._stacked:
            self._want(value)
        moved = self._move_terms()
        terms = [term for each in self._totals.values() for term in each if term not in moved]
        by_row = {term: state for term in terms if (state := _totals_by_row(_beneath(term)))}
        moved |= by_row.keys()
        results = {state.current: state.initial for state in loop.states}
        loop.states = list(by_row.values())
        for state, terms in self._totals.items():
            if moved.isdisjoint(terms):
                loop.states.append(state)
            elif staying := [term for term in terms if term not in moved]:
                loop.states.append(state._replace(next=_total(state.current, staying)))

        finals, stacks = loop.close(list(self._to_stack))
        results.update(zip((state.current for state in loop.states), finals, strict=True))
        known = loop.sequences | dict(zip(self._to_stack, stacks, strict=True))
        batcher = Batcher(loop.length, self._varying, known)
        row_totals = {term: results.pop(state.current) for term, state in by_row.items()}

        def finish(term: Node) -> Node:
            if term in row_totals:
                return _rearranged(term, SUM(row_totals[term], axes=(0,)))
            return _rearranged(term, _sum_over_time(_beneath(term), batcher))

        for state, terms in self._totals.items():
            sums = [finish(term) for term in terms if term in moved]
            results[state.current] = _total(results[state.current], sums)
        return results, [batcher.stack(value) for value in self._stacked]

    def _move_terms(self) -> set[Node]:
        """Arrange to add up after the loop the terms for which that is better, and return them."""
        terms = {term: _beneath(term) for each in self._totals.values() for term in each}
        moved = set()
        for term, node in terms.items():
            if node.op is MATMUL and node.ndim == 2 and self._varying.issuperset(node.inputs):
                operands = node.inputs
            elif node.op is SCATTER and node.attrs["add"] and is_constant(node.inputs[0], 0):
                operands = node.inputs[1:]
            else:
                continue
            moved.add(term)
            for operand in operands:
                self._want(operand)
        # A sum moves only if what it adds up is being stacked anyway.
        at_hand = {*self._to_stack, *self._loop.sequences}
        return moved | {term for term, x in terms.items() if x.op is SUM and x.inputs[0] in at_hand}

    def _want(self, value: Node) -> None:
        """Arrange for the stack of `value` to be at hand after the loop."""
        pending, seen = [value], set()
        while pending:
            node = pending.pop()
            if node in seen or node not in self._varying or node in self._loop.sequences:
                continue
            seen.add(node)
            if node in self._late or (node.op.is_view and node.op is not views.SLICE):
                pending += node.inputs
            else:
                self._to_stack[node] = None


def _terms(state: State, readers: Counter[Node], varying: set[Node]) -> list[Node]:
    """What a state adds to itself each step, if it is a running total that nothing else reads."""
    if readers[state.current] != 1:
        return []
    terms, pending = [], [state.next]
    while pending:
        node = pending.pop()
        is_partial = node in varying and readers[node] == 1
        if is_partial and node.op is ADD:
            pending += node.inputs
        elif is_partial and node.op is SCATTER and node.attrs["add"]:
            base, indices, rows = node.inputs
            pending.append(base)
            terms.append(scatter(base.like(0), indices, rows, add=True))
        else:
            terms.append(node)
    if state.current not in terms:
        return []
    return [term for term in terms if term is not state.current and not is_constant(term, 0)]


def _total(first: Node, others: list[Node]) -> Node:
    return functools.reduce(operator.add, others, first)


def _beneath(node: Node) -> Node:
    while node.op in _REARRANGEMENTS:
        node = node.inputs[0]
    return node


def _rearranged(term: Node, value: Node) -> Node:
    """`term` with `value` in place of what lies beneath it."""
    if term.op not in _REARRANGEMENTS:
        return value
    return term.with_inputs([_rearranged(term.inputs[0], value)])


def _totals_by_row(term: Node) -> State | None:
    """For a sum over the batch, a running total for each row, which leaves the rows independent."""
    if term.op is not SUM or term.attrs["axes"][0] != 0:
        return None
    (x,), (_, *others) = term.inputs, term.attrs["axes"]
    rows = SUM(x, axes=tuple(others)) if others else x
    total = placeholder(rows.shape, rows.dtype, place=rows.place)
    return State(total, rows.like(0), total + rows)


def _sum_over_time(term: Node, batcher: Batcher) -> Node:
    if term.op is SCATTER:
        zeros, indices, rows = term.inputs
        return scatter(zeros, batcher.stack(indices), batcher.stack(rows), add=True)
    if term.op is SUM:
        axes = (0, *(axis + 1 for axis in term.attrs["axes"]))
        return views.reshape(SUM(batcher.stack(term.inputs[0]), axes=axes), term.shape)
    left, right = map(batcher.stack, term.inputs)  # (T, M, K) and (T, K, N): time joins the depth
    depth = left.shape[0] * left.shape[2]
    left = views.reshape(views.permute(left, (1, 0, 2)), (term.shape[0], depth))
    return left @ views.reshape(right, (depth, term.shape[1]))
