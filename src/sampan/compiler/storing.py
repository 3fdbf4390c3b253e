"""Which values are written to memory, rather than computed wherever they are read, and how."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from sampan.compiler.expressions import Expression, parts_of
from sampan.ir.graph import Graph
from sampan.ir.layout import Layout
from sampan.ir.node import Fusion, Node
from sampan.ir.primitives.convolution import WINDOWED
from sampan.ir.primitives.elementwise import CHECK_INDEX
from sampan.ir.primitives.indexed import ARGSORT, GATHER
from sampan.ir.primitives.reductions import MATMUL
from sampan.ir.primitives.views import EXPAND, SLICE
from sampan.ir.scan import SCAN
from sampan.ir.sizes import Shape, same

C_ORDER, CHANNELS_LAST = (0, 1, 2, 3), (0, 2, 3, 1)  # in memory, of the axes of (N, C, H, W)
# A value with so many readers or parts is taken to belong to a Python loop. It goes by the graph
# and not the sizes, so that a step rounds the same way whatever batch it was first traced with.
MANY_STEPS = 8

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
            for source in sources:
                self._readers[source] += readers
            self._needed_in_memory.update(self._memory_operands(node))

    def stores(self, node: Node, value: Expression) -> bool:
        if not value.arguments:
            return False
        if node in self._needed_in_memory or value.op is CHECK_INDEX:
            return True
        is_shared = self._readers[node] > 1
        most = _MOST_REPEATED_PARTS if is_shared else _MOST_PARTS
        if not is_shared and value.weight <= most:
            return False
        parts = parts_of([value])
        if len(parts) > most or not is_shared:
            return len(parts) > most
        streams = {x.access for x in parts if x.access and not x.access.layout.is_broadcast}
        return len(streams) > 1 or any(
            x.op.fusion is Fusion.COSTLY or x.op is GATHER for x in parts
        )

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
    streams = dict.fromkeys(x.access.layout for x in parts_of(values) if x.access)
    last = max((axis for axis, size in enumerate(shape) if not same(size, 1)), default=0)
    for layout in streams:
        stride = layout.strides[last] if shape else 0
        if not (same(stride, 0) or layout.is_broadcast) and layout.order[-1] != last:
            return Layout.dense(shape, layout.order)
    return Layout.contiguous(shape)
