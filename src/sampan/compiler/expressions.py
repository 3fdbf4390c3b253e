"""Buffers, and the expressions that a kernel evaluates at each point of its loops."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from sampan.ir.dtypes import DType
from sampan.ir.layout import Layout
from sampan.ir.node import Primitive
from sampan.ir.primitives.indexed import GATHER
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


@dataclass(frozen=True, eq=False)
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

    @property
    def access(self) -> Access | None:
        """Where a plain load reads."""
        if self.buffer is None or self.layout is None or self.op is GATHER:
            return None
        return Access(self.buffer, self.layout)


def load(access: Access) -> Expression:
    return Expression(INPUT, access.buffer.dtype, buffer=access.buffer, layout=access.layout)


def parts_of(roots: Iterable[Expression]) -> list[Expression]:
    """Each distinct subexpression, after its arguments."""
    found: dict[Expression, None] = {}
    pending = [(root, False) for root in roots][::-1]
    while pending:
        expression, is_ready = pending.pop()
        if is_ready:
            found[expression] = None
        elif expression not in found:
            pending.append((expression, True))
            pending += [(argument, False) for argument in reversed(expression.arguments)]
    return list(found)


def transform(
    roots: list[Expression], function: Callable[[Expression], Expression | None]
) -> list[Expression] | None:
    """`roots` with `function` applied from the leaves up, or None if it ever returns None."""
    copies: dict[Expression, Expression] = {}
    for part in parts_of(roots):
        arguments = tuple(copies[argument] for argument in part.arguments)
        copy = function(part if arguments == part.arguments else replace(part, arguments=arguments))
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
        return None if layout is None else replace(part, layout=layout)

    return transform(roots, move)
