"""Where a loop keeps its states and stacks.

Each step writes straight into its own slot of a buffer, so nothing is copied between steps. A state
whose values are stacked lives in a history one step longer than the loop, of which both stacks,
before and after each step, are views. Any other state alternates between two slots.
"""

from __future__ import annotations

from sampan.compiler.expressions import Access, Buffer
from sampan.ir.layout import Layout
from sampan.ir.node import Node
from sampan.ir.sizes import Dim, Symbol, numel


class Frame:
    def __init__(self, scan: Node, number: int) -> None:
        body, count = scan.attrs["body"], scan.attrs["states"]
        length: Dim = scan.attrs["length"]
        self.step, self.parity = Symbol(f"step{number}", 0), Symbol(f"parity{number}", 0)
        self.time = length - 1 - self.step.size if scan.attrs["reverse"] else self.step.size
        self.buffers: list[Buffer] = []
        self.slots: list[tuple[Node, Buffer]] = []  # what each step writes, and where
        # Where each state lies before the loop, at the start of a step, and after the loop
        self.initial: list[Access] = []
        self.current: list[Access] = []
        final: list[Access] = []

        stacked = body.outputs[count:]
        stacks: dict[Node, Access] = {}
        before, after = (1, 0) if scan.attrs["reverse"] else (0, 1)  # as offsets into a history
        for current, following in zip(body.inputs[:count], body.outputs, strict=False):
            if current in stacked or following in stacked:
                buffer, layout = self._allocate(following, length + 1, self.time + after)
                positions = length * before, self.time + before, length * after
                stacks[current] = Access(buffer, layout.sliced(0, before, length))
                stacks[following] = Access(buffer, layout.sliced(0, after, length))
            else:
                buffer, layout = self._allocate(following, 2, 1 - self.parity.size)
                positions = 0, self.parity.size, length % 2
            for places, at in zip((self.initial, self.current, final), positions, strict=True):
                places.append(Access(buffer, layout.at(at)))
        for value in stacked:
            if value not in stacks:
                stacks[value] = self._allocate(value, length, self.time)
        self.results = final + [stacks[value] for value in stacked]

    def _allocate(self, value: Node, slots: Dim, written: Dim) -> Access:
        size = numel(value.shape)
        buffer = Buffer(value.dtype, slots * size)
        self.buffers.append(buffer)
        slot = Buffer(value.dtype, size, parent=buffer, offset=written * size, escapes=True)
        self.slots.append((value, slot))
        return Access(buffer, Layout.contiguous((slots, *value.shape)))
