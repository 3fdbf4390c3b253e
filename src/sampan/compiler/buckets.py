"""Where the value that is handed to an external call is put together.

Each start has a buffer of its own, so nothing else is held up or harmed while it is in flight. A
part that only the start reads is computed straight into its place there.
"""

from __future__ import annotations

from collections import Counter

from sampan.compiler.expressions import Access, Buffer
from sampan.compiler.program import Start
from sampan.ir.layout import Layout
from sampan.ir.node import Node
from sampan.ir.primitives.views import CONCAT, RESHAPE
from sampan.ir.sizes import Dim, numel


class Bucket:
    def __init__(self, start: Node, readers: Counter[Node]) -> None:
        source, call = start.inputs[0], start.attrs["call"]
        is_joined = source.op is CONCAT and source.attrs["axis"] == 0 and readers[source] == 1
        self.joined = source if is_joined else None  # a node that the bucket stands in for
        self.parts: list[tuple[Node, Buffer]] = []
        self.homes: dict[Node, Buffer] = {}

        whole = Buffer(source.dtype, numel(source.shape))
        offset: Dim = 0
        for part in source.inputs if is_joined else [source]:
            place = Buffer(part.dtype, numel(part.shape), parent=whole, offset=offset, escapes=True)
            offset += place.size
            self.parts.append((part, place))
            while part.op is RESHAPE and readers[part] == 1:
                part = part.inputs[0]
            if readers[part] == 1:
                self.homes[part] = place

        out = whole if call.works_in_place else Buffer(start.dtype, numel(start.shape))
        self.start = Start(
            call,
            Access(whole, Layout.contiguous(source.shape)),
            Access(out, Layout.contiguous(start.shape)),
            tuple(place for _, place in self.parts),
        )
