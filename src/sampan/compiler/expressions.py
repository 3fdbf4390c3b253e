"""Buffers, and the expressions that a kernel evaluates at each point of its loops."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sampan.ir.dtypes import DType
from sampan.ir.layout import Layout
from sampan.ir.node import Primitive
from sampan.ir.primitives.sources import INPUT
from sampan.ir.sizes import Dim


@dataclass(eq=False)
class Buffer:
    """The memory of one value. Unless it is external or lies inside another, it is in the arena."""

    dtype: DType
    size: Dim  # in elements
    external: str | None = None  # the name of an input, a result or a literal
    parent: Buffer | None = None
    offset: Dim = 0  # within the parent
    escapes: bool = False  # it is needed even if no step beside its writer reads it

    @property
    def root(self) -> Buffer:
        buffer = self
        while buffer.parent:
            buffer = buffer.parent
        return buffer

    @property
    def offset_in_root(self) -> Dim:
        buffer, total = self, self.offset
        while buffer.parent:
            buffer = buffer.parent
            total += buffer.offset
        return total


class Access(NamedTuple):
    buffer: Buffer
    layout: Layout


@dataclass(eq=False, slots=True)  # never changed, but a frozen one takes much longer to make
class Expression:
    """One of four things, by `op`:

    - `INPUT`: a load from `buffer` at `layout`.
    - `GATHER`: the same, `attrs["row_stride"]` elements further on for each unit of its argument.
    - `ARANGE`: the position that `layout` gives, itself.
    - `CONSTANT`, or an elementwise primitive on `arguments`.
    """

    op: Primitive
    dtype: DType
    arguments: tuple[Expression, ...] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    buffer: Buffer | None = None
    layout: Layout | None = None
    access: Access | None = field(init=False)  # where a plain load reads
    weight: int = field(init=False)  # its parts, with those that repeat counted each time

    def __post_init__(self) -> None:
        buffer, layout = self.buffer, self.layout
        self.access = Access(buffer, layout) if buffer and layout and self.op is INPUT else None
        self.weight = 1
        for argument in self.arguments:
            self.weight += argument.weight

    def with_arguments(self, arguments: tuple[Expression, ...]) -> Expression:
        return Expression(self.op, self.dtype, arguments, self.attrs, self.buffer, self.layout)

    def at(self, layout: Layout) -> Expression:
        return Expression(self.op, self.dtype, self.arguments, self.attrs, self.buffer, layout)


def load(access: Access) -> Expression:
    return Expression(INPUT, access.buffer.dtype, buffer=access.buffer, layout=access.layout)


def parts_of(roots: Iterable[Expression]) -> list[Expression]:
    """Each distinct subexpression, after its arguments."""
    found: dict[Expression, None] = {}
    pending = list(roots)[::-1]
    opened = set()
    while pending:
        expression = pending.pop()
        if expression in opened or not expression.arguments:
            found[expression] = None
        else:
            opened.add(expression)
            pending.append(expression)
            pending += expression.arguments[::-1]
    return list(found)


def transform(
    roots: list[Expression], function: Callable[[Expression], Expression | None]
) -> list[Expression] | None:
    """`roots` with `function` applied from the leaves up, or None if it ever returns None."""
    copies: dict[Expression, Expression] = {}
    for part in parts_of(roots):
        arguments = tuple(map(copies.__getitem__, part.arguments))
        copy = function(part if arguments == part.arguments else part.with_arguments(arguments))
        if copy is None:
            return None
        copies[part] = copy
    return [copies[root] for root in roots]


def with_layouts(
    roots: list[Expression], function: Callable[[Layout], Layout | None]
) -> list[Expression] | None:
    def move(part: Expression) -> Expression | None:
        if part.layout is None:
            return part
        layout = function(part.layout)
        return None if layout is None else part.at(layout)

    return transform(roots, move)
