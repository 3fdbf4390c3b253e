"""From a graph to steps on buffers.

Elementwise nodes and views do not become steps of their own. Each is kept as an expression over
the values that are in memory, and is stored only when something needs it there or when computing
it again would cost more. Fusion later joins the loops of the stores that remain.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from sampan.compiler.buckets import Bucket
from sampan.compiler.convolutions import choose_tile, count_parts
from sampan.compiler.expressions import Access, Buffer, Expression, load, with_layouts
from sampan.compiler.frames import Frame
from sampan.compiler.program import (
    CALLS,
    Nest,
    Pack,
    Product,
    Program,
    Repeat,
    Scatter,
    Slide,
    Sort,
    Step,
    Store,
    Wait,
)
from sampan.compiler.storing import C_ORDER, CHANNELS_LAST, StoragePolicy, layout_like
from sampan.compiler.target import Target
from sampan.ir import dtypes, loop
from sampan.ir.graph import Graph
from sampan.ir.layout import Layout
from sampan.ir.node import Array, Fusion, Node
from sampan.ir.primitives import views
from sampan.ir.primitives.elementwise import CAST
from sampan.ir.primitives.external import START, WAIT
from sampan.ir.primitives.indexed import ARGSORT, GATHER, SCATTER
from sampan.ir.primitives.reductions import MATMUL, SUM, accumulator_dtype
from sampan.ir.primitives.sources import ARANGE, CONSTANT, INPUT, LITERAL
from sampan.ir.primitives.windows import CORRELATE, WINDOWED
from sampan.ir.sizes import Dim, Shape, Symbol, numel, same, same_shape, symbols_in


def lower(
    graph: Graph, written: Sequence[int], target: Target, layouts: Sequence[Layout] = ()
) -> Program:
    """`graph`'s last outputs are the new values of the inputs at `written`.

    The inputs are in C order, unless `layouts` has one for each.
    """
    layouts = layouts or [Layout.contiguous(node.shape) for node in graph.inputs]
    inputs = [_buffer_for(node, f"in{n}") for n, node in enumerate(graph.inputs)]
    count = len(graph.outputs) - len(written)
    outputs = [
        replace(_buffer_for(node, f"out{n}" if n < count else None), escapes=True)
        for n, node in enumerate(graph.outputs)
    ]
    block = _Block(target, {}, itertools.count())
    block.lower(
        graph,
        list(map(Access, inputs, layouts)),
        list(zip(graph.outputs, outputs, strict=True)),
    )
    results = list(map(_whole, outputs[:count], graph.outputs))
    updates = {
        inputs[position]: new for position, new in zip(written, outputs[count:], strict=True)
    }
    return Program(block.steps, inputs, results, updates, block.literals)


class _Block:
    """Lowers a graph, or the body of a loop, into a list of steps."""

    def __init__(
        self,
        target: Target,
        literals: dict[Buffer, Array],
        loop_numbers: Iterator[int],
        outer: _Block | None = None,
    ) -> None:
        self.steps: list[Step] = []
        self.literals = literals
        self._target = target
        self._loop_numbers = loop_numbers
        self._outer = outer
        self._counters: tuple[Symbol, ...] = ()  # of the loop that this is the body of
        self._values: dict[Node, Expression] = {}
        self._homes: dict[Node, Buffer] = {}  # where a node should be written, to save a copy
        self._results: dict[Node, list[Access]] = {}  # of scans
        self._packed: dict[Access, Buffer] = {}
        self._buckets: dict[Node, Bucket] = {}  # of starts

    def lower(self, graph: Graph, inputs: list[Access], outputs: list[tuple[Node, Buffer]]) -> None:
        self._values = dict(zip(graph.inputs, map(load, inputs), strict=True))
        for node, buffer in outputs:
            while node.op is views.RESHAPE:
                node = node.inputs[0]
            self._homes.setdefault(node, buffer)
        readers = graph.count_readers()
        self._buckets = {node: Bucket(node, readers) for node in graph.nodes if node.op is START}
        joined = {bucket.joined for bucket in self._buckets.values()}
        for bucket in self._buckets.values():
            self._homes |= bucket.homes
        policy = StoragePolicy(graph)
        for node in graph.nodes:
            if node.op is INPUT or node in joined:
                continue
            value = self._values[node] = self._lower(node)
            if node.op.is_view or value.access or node.op is loop.SCAN:
                continue
            if node in self._homes or policy.stores(node, value):
                self._store(node, like=[value])
        self._deliver(outputs)

    def _deliver(self, destinations: list[tuple[Node, Buffer]]) -> None:
        """Copy each value to its buffer, unless it was computed there."""
        for node, buffer in destinations:
            access = self._values[node].access
            if access is None or access.buffer is not buffer:
                self._write(node, _whole(buffer, node))

    def _lower(self, node: Node) -> Expression:
        op = node.op
        if op is CONSTANT:
            return Expression(CONSTANT, node.dtype, attrs={"value": node.attrs["value"]})
        if op in (START, WAIT):
            return self._call(node)
        if same(numel(node.shape), 0):
            return Expression(CONSTANT, node.dtype, attrs={"value": 0})
        if op is ARANGE:
            return Expression(ARANGE, node.dtype, layout=Layout.contiguous(node.shape))
        if op.is_elementwise:
            return Expression(
                op, node.dtype, tuple(self._values[x] for x in node.inputs), node.attrs
            )
        if op.is_view:
            return self._view(node)
        if op is GATHER:
            return self._gather(node)
        if op is loop.SCAN:
            self._results[node] = self._scan(node)
            return Expression(CONSTANT, node.dtype)  # never read: its results are
        if op is loop.RESULT:
            return load(self._results[node.inputs[0]][node.attrs["position"]])
        if op is LITERAL:
            buffer = _buffer_for(node, f"literal{len(self.literals)}")
            self.literals[buffer] = node.attrs["array"]
            return load(_whole(buffer, node))
        if op in WINDOWED:
            return load(self._slide(node))
        if op is MATMUL and node.dtype.is_half and self._target.has_epilogues:
            sums = _whole(Buffer(dtypes.float32, numel(node.shape)), node)
            self._matmul(node, sums)
            return Expression(CAST, node.dtype, (load(sums),), {"dtype": node.dtype})
        joined = node.inputs if op in (views.CONCAT, views.UPDATE) else ()
        out = self._place_for(node, like=[self._values[x] for x in joined])
        writers = {
            MATMUL: self._matmul,
            SCATTER: self._scatter,
            ARGSORT: self._argsort,
            views.CONCAT: self._concat,
            views.UPDATE: self._update,
        }
        (self._reduce if op.fusion is Fusion.REDUCE else writers[op])(node, out)
        return load(out)

    def _place_for(self, node: Node, like: Sequence[Expression] = ()) -> Access:
        """Memory for `node`: its home, or else a buffer laid out as the values in `like` are."""
        if node in self._homes:
            return _whole(self._homes.pop(node), node)
        return Access(_buffer_for(node), layout_like(like, node.shape))

    def _write(self, node: Node, destination: Access, overwrites: bool = False) -> None:
        if not same(numel(node.shape), 0):
            store = Store(*destination, self._values[node], overwrites=overwrites)
            self.steps.append(Nest(node.shape, (store,)))

    def _store(self, node: Node, like: Sequence[Expression] = ()) -> Access:
        """Write `node` to memory, by default in C order. Its later readers will load it there."""
        access = self._place_for(node, like)
        self._write(node, access)
        self._values[node] = load(access)
        return access

    def _access(self, node: Node, shape: Shape | None = None) -> Access:
        """`node` as a strided view of memory, in another shape if one is given."""
        shape = node.shape if shape is None else shape
        access = self._values[node].access
        layout = access and access.layout.reshaped(shape)
        if access and layout:
            return Access(access.buffer, layout)
        return Access(self._store(node).buffer, Layout.contiguous(shape))

    def _view(self, node: Node) -> Expression:
        (x,) = node.inputs
        moved = with_layouts([self._values[x]], lambda layout: layout.viewed(node.op, node.attrs))
        return moved[0] if moved else load(self._access(x, node.shape))

    def _gather(self, node: Node) -> Expression:
        table, indices = node.inputs
        buffer, layout = self._access(table)
        row_axes = (0,) * (table.ndim - 1)
        spread = with_layouts(
            [self._values[indices]], lambda x: Layout(node.shape, x.strides + row_axes, x.offset)
        )
        assert spread is not None
        row = Layout(node.shape, (0,) * indices.ndim + layout.strides[1:], layout.offset)
        attrs = {"row_stride": layout.strides[0]}
        return Expression(GATHER, node.dtype, tuple(spread), attrs, buffer, row)

    def _reduce(self, node: Node, out: Access) -> None:
        (x,) = node.inputs
        value = self._values[x]
        if value.op is CAST and accumulator_dtype(node.op, value.arguments[0].dtype) is value.dtype:
            value = value.arguments[0]  # the accumulator widens it anyway
        store = Store(out.buffer, out.layout._replace(shape=x.shape), value, node.op)
        self.steps.append(Nest(x.shape, (store,), node.attrs["axes"]))

    def _concat(self, node: Node, out: Access) -> None:
        axis = node.attrs["axis"]
        start: Dim = 0
        for part in node.inputs:
            self._write(part, Access(out.buffer, out.layout.sliced(axis, start, part.shape[axis])))
            start += part.shape[axis]

    def _update(self, node: Node, out: Access) -> None:
        base, part = node.inputs
        layout = out.layout.sliced(length=part.shape[node.attrs["axis"]], **node.attrs)
        self._write(base, out)
        self._write(part, Access(out.buffer, layout), overwrites=True)

    def _scatter(self, node: Node, out: Access) -> None:
        base, indices, rows = node.inputs
        flat_rows = self._access(rows, (rows.shape[0], numel(rows.shape[1:])))
        step = Scatter(
            self._access(indices), flat_rows, out.buffer, base.shape[0], node.attrs["add"]
        )
        self._write(base, out)
        self.steps.append(step)

    def _argsort(self, node: Node, out: Access) -> None:
        rows = self._access(node.inputs[0], (numel(node.shape[:-1]), node.shape[-1]))
        self.steps.append(Sort(rows, out.buffer))

    def _call(self, node: Node) -> Expression:
        """It is made even if it has no elements, since other processes may count on it."""
        if node.op is START:
            bucket = self._buckets[node]
            self._deliver(bucket.parts)
            self.steps.append(bucket.start)
        else:
            bucket = self._buckets[node.inputs[0]]
            self.steps.append(Wait(bucket.start))
        return load(bucket.start.out)

    def _slide(self, node: Node) -> Access:
        lanes = self._target.convolution_lanes
        tile = choose_tile(node, lanes) if lanes else None
        weight_order = C_ORDER if tile else CHANNELS_LAST
        if node.op is CORRELATE:
            return self._correlate(node, tile, weight_order)
        orders = zip(node.inputs, (CHANNELS_LAST, weight_order), strict=False)
        operands = tuple(self._dense(x, order) for x, order in orders)
        out = Access(_buffer_for(node), Layout.dense(node.shape, CHANNELS_LAST))
        self.steps.append(Slide(node.op, node.attrs, operands, out, tile))
        return out

    def _correlate(
        self, node: Node, tile: tuple[int, int] | None, order: tuple[int, ...]
    ) -> Access:
        """A weight's gradient ends in C order, since it goes on to meet the weight."""
        operands = tuple(self._dense(x, CHANNELS_LAST) for x in node.inputs)
        parts, size = count_parts(node) if self._target.convolution_lanes else 1, numel(node.shape)
        out = Access(Buffer(node.dtype, parts * size), Layout.dense(node.shape, order))
        self.steps.append(Slide(node.op, node.attrs, operands, out, tile, parts))
        if parts > 1:
            shape, total = (parts, *node.shape), _buffer_for(node)
            each = load(Access(out.buffer, Layout(shape, (size, *out.layout.strides), 0)))
            store = Store(total, Layout(shape, (0, *out.layout.strides), 0), each, SUM)
            self.steps.append(Nest(shape, (store,), (0,)))
            out = Access(total, out.layout)
        self._values[node] = load(out)
        return out if order == C_ORDER else self._store(node)

    def _dense(self, node: Node, order: tuple[int, ...]) -> Access:
        access, wanted = self._values[node].access, Layout.dense(node.shape, order)
        if access and same_shape(access.layout.strides, wanted.strides):
            return access
        copy = Access(_buffer_for(node), wanted)
        self._write(node, copy)
        if not access:
            self._values[node] = load(copy)
        return copy

    def _matmul(self, node: Node, out: Access) -> None:
        batch = numel(node.shape[:-2])
        left, right = (self._access(x, (batch, *x.shape[-2:])) for x in node.inputs)
        packed = self._pack_outside(right) if same(batch, 1) and self._target.panel_bytes else None
        if packed:
            right = Access(packed, right.layout._replace(offset=0))
        self.steps.append(Product(left, right, out.buffer, is_packed=bool(packed)))

    def _pack_outside(self, matrix: Access) -> Buffer | None:
        """Pack a matrix before the outermost loop in which it stays the same, if there is one."""
        moves = not set(self._counters).isdisjoint(symbols_in(matrix.layout.offset))
        if not self._outer or moves or any(matrix.buffer in step.writes for step in self.steps):
            return None
        return self._outer._pack_outside(matrix) or self._outer._pack(matrix)

    def _pack(self, matrix: Access) -> Buffer:
        if matrix not in self._packed:
            _, depth, columns = matrix.layout.shape
            together = 2 if matrix.buffer.dtype.is_half else 1  # rows that a panel holds as one
            depth = (depth + together - 1) // together * together
            width = self._target.panel_bytes // (together * matrix.buffer.dtype.itemsize)
            size = (columns + width - 1) // width * width * depth
            self._packed[matrix] = Buffer(matrix.buffer.dtype, size)
            self.steps.append(Pack(matrix, self._packed[matrix]))
        return self._packed[matrix]

    def _scan(self, node: Node) -> list[Access]:
        states, sequences, captured = loop.operands(node)
        frame = Frame(node, next(self._loop_numbers))
        for initial, place in zip(states.values(), frame.initial, strict=True):
            self._write(initial, place)
        wholes = map(self._access, sequences.values())
        elements = [Access(buffer, layout.at(frame.time)) for buffer, layout in wholes]
        inputs = [*frame.current, *elements, *map(self._access, captured.values())]

        inner = _Block(self._target, self.literals, self._loop_numbers, outer=self)
        inner._counters = frame.step, frame.parity
        inner.lower(node.attrs["body"], inputs, frame.slots)
        length = node.attrs["length"]
        makes_calls = any(CALLS in step.writes for step in inner.steps)
        writes = [*frame.buffers, CALLS] if makes_calls else frame.buffers
        self.steps.append(Repeat(length, frame.step, frame.parity, inner.steps, writes))
        return frame.results


def _buffer_for(node: Node, external: str | None = None) -> Buffer:
    return Buffer(node.dtype, numel(node.shape), external)


def _whole(buffer: Buffer, node: Node) -> Access:
    return Access(buffer, Layout.contiguous(node.shape))
