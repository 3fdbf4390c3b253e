"""The steps of a program or of a loop's body so far, and where they have left each value."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from sampan.compiler.buckets import Bucket
from sampan.compiler.expressions import Access, Buffer, Expression, load
from sampan.compiler.program import Nest, Pack, Step, Store
from sampan.compiler.storing import layout_like
from sampan.compiler.target import Target
from sampan.ir.layout import Layout
from sampan.ir.node import Array, Node
from sampan.ir.sizes import Shape, Symbol, numel, same, same_shape, symbols_in


class Block:
    def __init__(
        self, target: Target, outer: Block | None = None, counters: tuple[Symbol, ...] = ()
    ) -> None:
        """The body of a loop has an `outer` block, and the loop's `counters`."""
        self.target = target
        self.steps: list[Step] = []
        self.values: dict[Node, Expression] = {}
        self.homes: dict[Node, Buffer] = {}  # where a node should be written, to save a copy
        self.results: dict[Node, list[Access]] = {}  # of scans
        self.buckets: dict[Node, Bucket] = {}  # of starts
        self.uses_as_weight: Counter[Node] = Counter()  # as the right operand of a product
        self.concatenations: dict[Node, Access] = {}  # that have some of their parts
        self.literals: dict[Buffer, Array] = outer.literals if outer else {}
        self.loop_numbers: Iterator[int] = outer.loop_numbers if outer else itertools.count()
        self._outer = outer
        self._counters = counters
        self._packed: dict[Access, Buffer] = {}
        self._packed_outside: dict[Access, Buffer | None] = {}

    def place_for(self, node: Node, like: Sequence[Expression] = ()) -> Access:
        """Memory for `node`: its home, or else a buffer laid out as the values in `like` are."""
        if node in self.homes:
            return whole(self.homes.pop(node), node)
        return Access(buffer_for(node), layout_like(like, node.shape))

    def write(self, node: Node, destination: Access, overwrites: bool = False) -> None:
        if not same(numel(node.shape), 0):
            store = Store(*destination, self.values[node], overwrites=overwrites)
            self.steps.append(Nest(node.shape, (store,)))

    def store(self, node: Node, like: Sequence[Expression] = ()) -> Access:
        """Write `node` to memory, by default in C order. Its later readers will load it there."""
        access = self.place_for(node, like)
        self.write(node, access)
        self.values[node] = load(access)
        return access

    def deliver(self, destinations: list[tuple[Node, Buffer]]) -> None:
        """Copy each value to its buffer, unless it was computed there."""
        for node, buffer in destinations:
            access = self.values[node].access
            if access is None or access.buffer is not buffer:
                self.write(node, whole(buffer, node))

    def strided(self, node: Node, shape: Shape | None = None) -> Access:
        """`node` as a view of memory, in another shape if one is given."""
        shape = node.shape if shape is None else shape
        access = self.values[node].access
        layout = access and access.layout.reshaped(shape)
        if access and layout:
            return Access(access.buffer, layout)
        return Access(self.store(node).buffer, Layout.contiguous(shape))

    def dense(self, node: Node, order: tuple[int, ...]) -> Access:
        """`node` in memory without gaps, with its axes nested in `order`."""
        access, wanted = self.values[node].access, Layout.dense(node.shape, order)
        if access and same_shape(access.layout.strides, wanted.strides):
            return access
        copy = Access(buffer_for(node), wanted)
        self.write(node, copy)
        if not access:
            self.values[node] = load(copy)
        return copy

    def pack_outside(self, matrix: Access) -> Buffer | None:
        """Pack a matrix before the outermost loop in which it stays the same, if there is one."""
        if self._outer and matrix not in self._packed_outside:
            moves = not set(self._counters).isdisjoint(symbols_in(matrix.layout.offset))
            if moves or any(matrix.buffer in step.writes for step in self.steps):
                packed = None
            else:
                packed = self._outer.pack_outside(matrix) or self._outer.pack(matrix)
            self._packed_outside[matrix] = packed
        return self._packed_outside.get(matrix)

    def pack(self, matrix: Access) -> Buffer:
        if matrix not in self._packed:
            _, depth, columns = matrix.layout.shape
            together = 2 if matrix.buffer.dtype.is_half else 1  # rows that a panel holds as one
            depth = (depth + together - 1) // together * together
            width = self.target.panel_bytes // (together * matrix.buffer.dtype.itemsize)
            size = (columns + width - 1) // width * width * depth
            self._packed[matrix] = Buffer(matrix.buffer.dtype, size)
            self.steps.append(Pack(matrix, self._packed[matrix]))
        return self._packed[matrix]


def buffer_for(node: Node, external: str | None = None) -> Buffer:
    return Buffer(node.dtype, numel(node.shape), external)


def whole(buffer: Buffer, node: Node) -> Access:
    return Access(buffer, Layout.contiguous(node.shape))
