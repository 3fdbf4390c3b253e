"""Turns one step's computation into that of all steps at once, with time as a new first axis."""

from __future__ import annotations

from collections.abc import Container, Mapping

from sampan.ir.graph import ancestors
from sampan.ir.node import Fusion, Node
from sampan.ir.primitives import views
from sampan.ir.primitives.indexed import GATHER
from sampan.ir.primitives.reductions import MATMUL
from sampan.ir.sizes import Dim


def can_batch(node: Node, varying: Container[Node]) -> bool:
    if node.op is GATHER:
        return node.inputs[0] not in varying
    if node.op is MATMUL:  # a batch of matrices that stays the same would be copied for each step
        return node.ndim == 2 or all(x in varying for x in node.inputs)
    if node.op.fusion is Fusion.OTHER:
        return node.op in (views.CONCAT, views.UPDATE)
    return node.op.fusion is not Fusion.SOURCE


def is_shared_product(node: Node, varying: Container[Node]) -> bool:
    """Whether `node` multiplies by the same matrix at every step: one large product is faster."""
    return node.op is MATMUL and node.ndim == 2 and sum(x in varying for x in node.inputs) == 1


class Batcher:
    def __init__(self, length: Dim, varying: Container[Node], known: Mapping[Node, Node]) -> None:
        """`known` gives the stack over time of some values, from which others can be worked out."""
        self._length = length
        self._varying = varying
        self._stacks = dict(known)

    def stack(self, value: Node) -> Node:
        if value not in self._varying:
            return views.broadcast(value, (self._length, *value.shape))
        for node in ancestors([value], stop=self._stacks):
            if node in self._varying and node not in self._stacks:
                self._stacks[node] = self._batch(node)
        return self._stacks[value]

    def _input(self, value: Node) -> Node:
        return self._stacks[value] if value in self._varying else self.stack(value)

    def _batch(self, node: Node) -> Node:
        if node.op is GATHER:
            return GATHER(node.inputs[0], self._input(node.inputs[1]))
        if is_shared_product(node, self._varying):
            left, right = node.inputs
            if left in self._varying:
                return self._times(self._input(left), right)
            flipped = self._times(views.transpose(self._input(right)), views.transpose(left))
            return views.transpose(flipped)
        attrs = dict(node.attrs)
        if "shape" in attrs:
            attrs["shape"] = (self._length, *attrs["shape"])
        if "order" in attrs:
            attrs["order"] = (0, *(axis + 1 for axis in attrs["order"]))
        if "axes" in attrs:
            attrs["axes"] = tuple(axis + 1 for axis in attrs["axes"])
        if "axis" in attrs:
            attrs["axis"] += 1
        return node.op(*map(self._input, node.inputs), **attrs)

    def _times(self, stack: Node, matrix: Node) -> Node:
        """(T, M, K) @ (K, N), as one product of T * M rows."""
        length, rows, depth = stack.shape
        product = views.reshape(stack, (length * rows, depth)) @ matrix
        return views.reshape(product, (length, rows, matrix.shape[1]))
