"""The memory behind tensors, and writing to it through a view."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from sampan.core.context import TraceError, context
from sampan.ir.node import Array, Fusion, Node, Primitive, mode
from sampan.ir.placement import Contents, is_dense, place_of
from sampan.ir.primitives import views
from sampan.ir.primitives.elementwise import COPY, moved
from sampan.ir.primitives.sources import LITERAL, literal


class View(NamedTuple):
    """One step on the way from a storage to a tensor."""

    op: Primitive
    attrs: dict[str, Any]


def viewed(node: Node, steps: Sequence[View]) -> Node:
    for op, attrs in steps:
        node = op(node, **attrs)
    return node


def overwritten(base: Node, steps: Sequence[View], value: Node) -> Node:
    """`base` with `value` in the place that `steps` select."""
    sources = [base]
    for step in steps[:-1]:
        sources.append(viewed(sources[-1], [step]))
    for (op, attrs), source in reversed(list(zip(steps, sources, strict=False))):
        if op is views.SLICE:
            where = {name: attrs[name] for name in ("axis", "start", "step")}
            value = views.UPDATE(source, value, **where)
        elif op is views.PERMUTE:
            value = views.permute(value, views.inverse_order(attrs["order"]))
        else:
            value = views.reshape(value, source.shape)
    return value


def exclusive(node: Node) -> Node:
    """`node` if a new storage can take over its memory, and otherwise a copy."""
    is_formula = node.op.fusion is Fusion.SOURCE and node.op is not LITERAL
    if node.memory.owned or is_formula or not (node.value is None or is_dense(node.value)):
        return COPY(node)
    return node


class Storage:
    """A value that can be overwritten. It knows nothing of gradients.

    An eager storage keeps one array, at one address, for life. A traced one has no array, and a
    write replaces its node. Either way each version has its own node, and a write marks the last.
    """

    __slots__ = ("_node", "array", "is_borrowed", "place", "scope")

    def __init__(self, node: Node | None, array: Contents | None) -> None:
        self.array = array
        self.place = node.place if node else None if array is None else place_of(array)
        self.is_borrowed = False  # from NumPy or DLPack, so another storage may overlap it
        self.scope = context.scope
        self._node = node
        if node is not None:
            node.memory.owned = True

    @property
    def is_traced(self) -> bool:
        return self.array is None

    def read(self) -> Node:
        if self.array is None:
            if not (self.scope and self.scope.is_open and context.trace):
                raise TraceError(
                    "this tensor was made while tracing and has no value here; return it from "
                    "the compiled function or the cell, or copy_() it into a lasting tensor"
                )
        elif context.trace:
            return context.trace.shadow_of(self).read()
        elif self._node is None:
            self._node = literal(self.array)
            self._node.memory.owned = True
        assert self._node is not None
        return self._node

    def write(self, steps: Sequence[View], value: Node) -> None:
        if self.array is None:
            current = self.read()
            with mode.using(grad_enabled=False):
                self._node = COPY(moved(overwritten(current, steps, value), self.place))
            self._node.memory.owned = True
            current.memory.overwritten = True
        elif context.trace:
            context.trace.shadow_of(self).write(steps, value)
        else:
            self._selected(steps)[...] = value.value
            self.mark_overwritten()

    def write_rows(self, steps: Sequence[View], indices: Array, rows: Array) -> None:
        """Write to some rows of a view of an eager storage on the host."""
        self._selected(steps)[indices] = rows
        self.mark_overwritten()

    def mark_overwritten(self) -> None:
        """Start a new version of an eager storage whose array has changed."""
        if self._node is not None:
            self._node.memory.overwritten = True
            self._node = None

    def _selected(self, steps: Sequence[View]) -> Any:
        target: Any = self.array
        for op, attrs in steps:
            target = target.viewed(op, attrs) if self.place else op.evaluate(target, **attrs)
        return target
