"""The memory behind tensors, and writing to it through a view."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from sampan.core.context import TraceError, context
from sampan.ir.layout import Layout
from sampan.ir.node import Array, Fusion, Memory, Node, Primitive, mode
from sampan.ir.placement import Contents, is_dense, may_share_memory, place_of
from sampan.ir.primitives import views
from sampan.ir.primitives.elementwise import COPY, moved
from sampan.ir.primitives.indexed import GATHER, scatter
from sampan.ir.primitives.sources import LITERAL, literal
from sampan.ir.sizes import Shape, example, same


class View(NamedTuple):
    """One step on the way from a storage to a tensor.

    Strides need not be able to express it: a reshape may follow any other step, and in a trace
    a gather selects the row whose `index` is not yet known.
    """

    op: Primitive
    attrs: dict[str, Any]

    def of(self, node: Node) -> Node:
        op, attrs = self
        return op(node, attrs["index"]) if op is GATHER else op(node, **attrs)

    def after(self, layout: Layout) -> Layout:
        op, attrs = self
        if op is GATHER:
            return layout.sliced(0, 0, 1)
        return layout.viewed(op, attrs) or Layout.contiguous(attrs["shape"])


def viewed(node: Node, steps: Sequence[View]) -> Node:
    for step in steps:
        node = step.of(node)
    return node


def overwritten(base: Node, steps: Sequence[View], value: Node) -> Node:
    """`base` with `value` in the place that `steps` select."""
    sources = [base]
    for step in steps[:-1]:
        sources.append(step.of(sources[-1]))
    for (op, attrs), source in reversed(list(zip(steps, sources, strict=False))):
        if op is views.SLICE:
            where = {name: attrs[name] for name in ("axis", "start", "step")}
            value = views.UPDATE(source, value, **where)
        elif op is views.PERMUTE:
            value = views.permute(value, views.inverse_order(attrs["order"]))
        elif op is GATHER:
            value = scatter(source, attrs["index"], value, add=False)
        else:
            value = views.reshape(value, source.shape)
    return value


def inherited_layout(shape: Shape, operands: Sequence[Shape]) -> Layout | None:
    """How PyTorch lays out an elementwise result, from its operands' strides. None is C order.

    Of two axes, the first operand that moves along both says which is the inner one.
    """
    all_strides = [
        [0] * (len(shape) - len(strides)) + [abs(example(stride)) for stride in strides]
        for strides in operands
    ]
    axes = [axis for axis in reversed(range(len(shape))) if not same(shape[axis], 1)]
    for moving in range(1, len(axes)):  # an insertion sort, innermost first
        for other in reversed(range(moving)):
            pairs = ((strides[axes[other]], strides[axes[moving]]) for strides in all_strides)
            excess = next((a - b for a, b in pairs if a and b), 0)
            if excess < 0:
                break
            if excess > 0:
                axes[other], axes[moving], moving = axes[moving], axes[other], other
    if axes == sorted(axes, reverse=True):
        return None
    return Layout.dense(shape, (*(n for n in range(len(shape)) if n not in axes), *axes[::-1]))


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

    `layout` has the strides that PyTorch would have given the value, unless those are C order's.
    They decide whether `reshape` and `contiguous` copy. Only a borrowed array really has them.
    """

    __slots__ = ("_node", "array", "is_borrowed", "is_pinned", "layout", "place", "scope")

    def __init__(self, node: Node | None, array: Contents | None) -> None:
        self.array = array
        self.place = node.place if node else None if array is None else place_of(array)
        self.is_borrowed = False  # from NumPy or DLPack, so another storage may overlap it
        self.is_pinned = False  # ranks share it, so its tensors cannot be given other memory
        self.layout: Layout | None = None
        self.scope = context.scope
        self._node = node
        if node is not None:
            node.memory.owned = True

    @property
    def is_traced(self) -> bool:
        return self.array is None

    def read(self) -> Node:
        node = self._node
        if self.array is None:
            if not (self.scope and self.scope.is_open and context.trace):
                raise TraceError(
                    "this tensor was made while tracing and has no value here; return it from "
                    "the compiled function or the cell, or copy_() it into a lasting tensor"
                )
        elif context.trace:
            return context.trace.shadow_of(self).read()
        elif node is None:
            node = self._node = literal(self.array)
            node.memory.owned = True
        assert node is not None
        return node

    def write(self, steps: Sequence[View], value: Node) -> None:
        if self.array is None:
            current = self.read()
            with mode.using(grad_enabled=False):
                self._node = COPY(moved(overwritten(current, steps, value), self.place))
            self._node.memory.owned = True
            current.memory.overwritten = True
        elif context.trace:
            context.trace.shadow_of(self).write(steps, value)
        elif mode.recorded and self._node in mode.recorded:  # its graph needs the old value too
            current = self.read()
            with mode.using(grad_enabled=False):
                self._node = COPY(moved(overwritten(current, steps, value), self.place))
            self.array = self._node.value
            self._node.memory.owned = current.memory.overwritten = True
        else:
            self._store(steps, ..., value.value)

    def write_rows(self, steps: Sequence[View], indices: Array, rows: Array) -> None:
        """Write to some rows of a view of an eager storage on the host."""
        self._store(steps, indices, rows)

    def mark_overwritten(self) -> None:
        """Start a new version of an eager storage whose array has changed."""
        if (node := self._node) is not None:
            node.memory.overwritten = True
            self._node = None

    def invalidate(self) -> None:
        """Start a new version with the same value, so that a backward pass refuses the last."""
        if self.array is None:
            current = self.read()
            self._node = views.DETACH(current)
            self._node.memory = Memory()
            self._node.memory.owned = current.memory.overwritten = True
        elif context.trace:
            context.trace.shadow_of(self).invalidate()
        else:
            self.mark_overwritten()

    def _store(self, steps: Sequence[View], where: Any, values: Contents) -> None:
        whole: Any = self.array
        target = whole
        for op, attrs in steps:
            target = target.viewed(op, attrs) if self.place else op.evaluate(target, **attrs)
        target[where] = values
        if steps and not may_share_memory(target, whole):  # a reshape had to copy
            whole[...] = overwritten(self.read(), steps, literal(target)).value
        self.mark_overwritten()
