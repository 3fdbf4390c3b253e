"""Reverse-mode differentiation. Gradients are nodes like any other, so they differentiate too."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Collection, Container, Iterable
from typing import Any

from sampan.ir.graph import dependents
from sampan.ir.node import Node, mode
from sampan.ir.primitives.sources import constant
from sampan.ir.primitives.views import UPDATE, Part, concat, with_size
from sampan.ir.rows import Rows, dense, joined
from sampan.ir.sizes import Dim, example, same

USED_UP = (
    "backward has already used up this part of the graph; pass retain_graph=True "
    "to the first call, or detach() what is carried over from an earlier step"
)


def differentiable_ancestors(outputs: Iterable[Node], stop: Container[Node] = ()) -> list[Node]:
    """The nodes that a gradient of `outputs` can reach without passing `stop`, oldest first."""
    found = {node for node in outputs if node.requires_grad}
    pending = list(found)
    while pending:
        node = pending.pop()
        if node.released:
            raise RuntimeError(USED_UP)
        for source in node.inputs if node.op.gradient and node not in stop else ():
            if source.requires_grad and source not in found:
                found.add(source)
                pending.append(source)
    return sorted(found, key=lambda node: node.serial)


def differentiate(
    seeds: Iterable[tuple[Node, Node]],
    targets: Collection[Node],
    release: bool = False,
    stop: Container[Node] = (),
) -> dict[Node, Node | Rows]:
    """The gradient of each target that is reached, from pairs of an output and its gradient.
    It is `Rows` for a target that only sparse gathers read.

    With `release`, a second pass is refused. No gradient flows on from the nodes in `stop`.
    """
    pending: dict[Node, list[Any]] = defaultdict(list)
    for output, grad in seeds:
        pending[output].append(grad)
    nodes = differentiable_ancestors(pending, stop)
    targets = set(targets)
    relevant = dependents(nodes, targets)
    grads = {}
    with mode.using(in_backward=True):
        while nodes:
            node = nodes.pop()
            if node not in pending or node not in relevant:
                continue
            relevant.remove(node)
            grad = total(node, pending.pop(node))
            if node in targets:
                grads[node] = grad
            wanted = [source.requires_grad and source in relevant for source in node.inputs]
            if node not in stop and pass_back(node, grad, wanted, pending):
                node.released = release and not node.op.is_view
    return grads


def pass_back(node: Node, grad: Any, wanted: list[bool], pending: dict[Node, list[Any]]) -> bool:
    """Add the shares of a node's gradient to those `pending` for its inputs, if any wants one."""
    if node.op.gradient is None or not any(wanted):
        return False
    shares = node.op.gradient(node, dense(grad, node), wanted)
    for source, share in zip(node.inputs, shares, strict=True):
        if share is not None:
            pending[source].append(share)
    return True


def total(node: Node, shares: list[Any]) -> Any:
    """Add up a node's gradients. Those of a node with several results are dicts by position."""
    if isinstance(shares[0], dict):
        by_position = defaultdict(list)
        for share in shares:
            for position, grad in share.items():
                by_position[position].append(grad)
        return {key: functools.reduce(operator.add, grads) for key, grads in by_position.items()}
    rows = [share for share in shares if isinstance(share, Rows)]
    if len(rows) == len(shares):
        return joined(rows)
    whole = [share for share in shares if isinstance(share, Node)]
    whole += [dense(share, node) for share in rows]
    parts = [share for share in shares if isinstance(share, Part)]
    for axis in sorted({part.axis for part in parts}):
        whole += _assemble(node, axis, [part for part in parts if part.axis == axis])
    return functools.reduce(operator.add, whole)


def _assemble(node: Node, axis: int, parts: list[Part]) -> list[Node]:
    """Full-size gradients from parts along one axis, joining as many as lie end to end."""

    def padded(part: Part) -> Node:
        return UPDATE(node.like(0), part.node, axis=axis, start=part.start, step=part.step)

    whole = []
    run: list[Part] = []
    end: Dim = 0
    for part in sorted(parts, key=lambda part: example(part.start)):
        if part.step == 1 and (not run or same(part.start, end)):
            run.append(part)
            end = part.start + part.node.shape[axis]
        else:
            whole.append(padded(part))
    if run:
        pieces = [part.node for part in run]
        before, after = run[0].start, node.shape[axis] - end
        pieces = [*_zeros(node, axis, before), *pieces, *_zeros(node, axis, after)]
        whole.append(concat(pieces, axis) if len(pieces) > 1 else pieces[0])
    return whole


def _zeros(node: Node, axis: int, length: Dim) -> list[Node]:
    return [] if same(length, 0) else [constant(0, with_size(node.shape, axis, length), node.dtype)]
