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
from sampan.compiler.rewriting import rewrite
from sampan.ir.graph import Graph, ancestors, substitute
from sampan.ir.loop import RESULT, SCAN, Loop, State
from sampan.ir.node import Node
from sampan.ir.primitives import views
from sampan.ir.primitives.elementwise import ADD
from sampan.ir.primitives.indexed import SCATTER, scatter
from sampan.ir.primitives.reductions import MATMUL, SUM
from sampan.ir.primitives.sources import is_constant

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
    outputs = [*(state.next for state in loop.states), *stacked]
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
    outputs = substitute(outputs, replacements)
    loop.states = [x._replace(next=new) for x, new in zip(loop.states, outputs, strict=False)]
    return outputs[len(loop.states) :]


class _LateWork:
    """Decides what a loop must stack so that products and sums can be made after it."""

    def __init__(self, loop: Loop, stacked: list[Node]) -> None:
        self._loop = loop
        self._stacked = stacked
        self._to_stack: dict[Node, None] = {}
        outputs = [*(state.next for state in loop.states), *stacked]
        nodes = ancestors(outputs)
        self._varying = loop.varying(outputs)

        readers = Counter([*outputs, *(source for node in nodes for source in node.inputs)])
        totals = {state: terms for state in loop.states if (terms := _terms(state, readers))}
        sequential = set(ancestors(state.next for state in loop.states if state not in totals))
        self._late: set[Node] = set()  # products that the state does not need, and their users
        for node in nodes:
            if node in self._varying and node not in sequential and can_batch(node, self._varying):
                follows = not self._late.isdisjoint(node.inputs)
                if follows or is_shared_product(node, self._varying):
                    self._late.add(node)

        for value in stacked:
            self._want(value)
        every_term = [term for terms in totals.values() for term in terms]
        # Sums come last: they move only if what they add up is being stacked anyway.
        every_term.sort(key=lambda term: _beneath(term).op is SUM)
        moved = {term for term in every_term if self._move(_beneath(term))}
        self._moved = {state: [x for x in terms if x in moved] for state, terms in totals.items()}
        self._staying = {s: [x for x in terms if x not in moved] for s, terms in totals.items()}

    def close(self) -> tuple[dict[Node, Node], list[Node]]:
        """The final states, by placeholder, and the stacks."""
        loop = self._loop
        results = {state.current: state.initial for state in loop.states}
        loop.states = [
            state._replace(next=_total(state.current, self._staying[state]))
            if state in self._staying
            else state
            for state in loop.states
            if self._staying.get(state, True)
        ]
        finals, stacks = loop.close(list(self._to_stack))
        results.update(zip((state.current for state in loop.states), finals, strict=True))
        known = loop.sequences | dict(zip(self._to_stack, stacks, strict=True))
        batcher = Batcher(loop.length, self._varying, known)
        for state, terms in self._moved.items():
            sums = [_sum_over_time(term, batcher) for term in terms]
            results[state.current] = _total(results[state.current], sums)
        return results, [batcher.stack(value) for value in self._stacked]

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

    def _move(self, term: Node) -> bool:
        """Arrange to add `term` up after the loop, if that is better."""
        if term.op is MATMUL and term.ndim == 2:
            operands = term.inputs
        elif term.op is SCATTER and term.attrs["add"] and is_constant(term.inputs[0], 0):
            operands = term.inputs[1:]
        else:
            return term.op is SUM and term.inputs[0] in self._to_stack | self._loop.sequences
        for operand in operands:
            self._want(operand)
        return True


def _terms(state: State, readers: Counter[Node]) -> list[Node]:
    """What a state adds to itself each step, if it is a running total that nothing else reads."""
    if readers[state.current] != 1:
        return []
    terms, pending = [], [state.next]
    while pending:
        node = pending.pop()
        if node.op is ADD and readers[node] == 1:
            pending += node.inputs
        elif node.op is SCATTER and node.attrs["add"] and readers[node] == 1:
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


def _sum_over_time(term: Node, batcher: Batcher) -> Node:
    if term.op in _REARRANGEMENTS:
        return term.with_inputs([_sum_over_time(term.inputs[0], batcher)])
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
