"""Which values are written to memory, rather than computed wherever they are read, and how."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from sampan.compiler.expressions import Expression, parts_of
from sampan.ir.graph import Graph
from sampan.ir.layout import Layout
from sampan.ir.loop import SCAN
from sampan.ir.node import Fusion, Node
from sampan.ir.primitives.elementwise import CHECK_INDEX
from sampan.ir.primitives.indexed import ARGSORT, GATHER
from sampan.ir.primitives.reductions import MATMUL
from sampan.ir.primitives.views import EXPAND, SLICE
from sampan.ir.primitives.windows import WINDOWED
from sampan.ir.sizes import Shape, same

C_ORDER, CHANNELS_LAST = (0, 1, 2, 3), (0, 2, 3, 1)  # in memory, of the axes of (N, C, H, W)

_MOST_PARTS = 48  # of one expression; fusion can join a few of these
_MOST_REPEATED_PARTS = 8  # of an expression that each of its readers computes for itself
# An expansion could read an expression, but would compute it many times over.
_READERS_OF_MEMORY = (MATMUL, ARGSORT, *WINDOWED, EXPAND)


class StoragePolicy:
    """Uses reach through views: to store a value and view it beats storing each of its views."""

    def __init__(self, graph: Graph) -> None:
        self._needed_in_memory: set[Node] = set()
        self._readers = Counter(graph.outputs)
        sliced = set()  # slices are taken not to overlap, so together they count as one reader
        for node in reversed(graph.nodes):
            sources = list(dict.fromkeys(node.inputs))
            readers = self._readers[node] if node.op.is_view else 1
            if node.op is SLICE and readers == 1:
                readers = int(sources[0] not in sliced)
                sliced.add(sources[0])
            self._readers.update(dict.fromkeys(sources, readers))
            self._needed_in_memory.update(self._memory_operands(node))

    def stores(self, node: Node, value: Expression) -> bool:
        if not value.arguments:
            return False
        parts = parts_of([value])
        if node in self._needed_in_memory or value.op is CHECK_INDEX or len(parts) > _MOST_PARTS:
            return True
        streams = {x.access for x in parts if x.access and not x.access.layout.is_broadcast}
        is_costly = any(part.op.fusion is Fusion.COSTLY or part.op is GATHER for part in parts)
        is_trivial = not is_costly and len(streams) <= 1 and len(parts) <= _MOST_REPEATED_PARTS
        return self._readers[node] > 1 and not is_trivial

    def _memory_operands(self, node: Node) -> tuple[Node, ...]:
        if node.op is SCAN:  # initial states are written straight to their slots
            return node.inputs[node.attrs["states"] :]
        if node.op in _READERS_OF_MEMORY:
            return node.inputs
        if node.op is GATHER or (node.op.is_view and node in self._needed_in_memory):
            return node.inputs[:1]
        return ()


def layout_like(values: Sequence[Expression], shape: Shape) -> Layout:
    """C order, unless `values` are read along another axis than the last: then their own order.

    This is how channels-last spreads from a convolution through the work that follows it.
    """
    streams = [x.access.layout for x in parts_of(values) if x.access]
    streams = [layout for layout in streams if not layout.is_broadcast]
    last = max((axis for axis, size in enumerate(shape) if not same(size, 1)), default=0)
    for layout in streams:
        if shape and layout.order[-1] != last and not same(layout.strides[last], 0):
            return Layout.dense(shape, layout.order)
    return Layout.contiguous(shape)
