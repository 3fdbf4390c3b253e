"""A program: steps that read and write buffers, some of them inside loops."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from sampan.compiler.expressions import Access, Buffer, Expression, parts_of, with_layouts
from sampan.ir import dtypes
from sampan.ir.external import ExternalCall
from sampan.ir.layout import Layout
from sampan.ir.node import Array, Primitive
from sampan.ir.primitives.elementwise import CHECK_INDEX
from sampan.ir.sizes import Dim, Shape, Symbol, numel, same, same_shape

# Every start and wait reads and writes this, and so does a loop with any, which keeps their order.
CALLS = Buffer(dtypes.uint8, 0, external="calls", escapes=True)


class Store(NamedTuple):
    buffer: Buffer
    layout: Layout  # over the nest's whole shape: a reduced axis has stride zero
    value: Expression
    reduction: Primitive | None = None
    overwrites: bool = False  # it replaces part of what an earlier step wrote


@dataclass(frozen=True, eq=False)
class Nest:
    """Loops over `shape` that become one generated kernel. At each point, loads precede stores."""

    shape: Shape
    stores: tuple[Store, ...]
    reduced: tuple[int, ...] = ()  # the axes over which every reducing store accumulates

    @cached_property
    def parts(self) -> list[Expression]:
        return parts_of(store.value for store in self.stores)

    @cached_property
    def reads(self) -> list[Buffer]:
        loaded = [part.buffer for part in self.parts if part.buffer]
        return loaded + [store.buffer for store in self.stores if store.overwrites]

    @property
    def writes(self) -> list[Buffer]:
        return [store.buffer for store in self.stores]

    @property
    def layouts(self) -> list[Layout]:
        loaded = [part.layout for part in self.parts if part.layout]
        return loaded + [store.layout for store in self.stores]

    @cached_property
    def is_transposing(self) -> bool:
        """Whether it is a plain copy that reads along one axis and writes along another."""
        if self.reduced or not all(store.value.access for store in self.stores):
            return False
        return len({x.order[-1] for x in self.layouts if x.shape and not x.is_broadcast}) > 1

    def with_values(self, values: list[Expression]) -> Nest:
        pairs = zip(self.stores, values, strict=True)
        return replace(self, stores=tuple(store._replace(value=value) for store, value in pairs))

    def with_layouts(self, function: Callable[[Layout], Layout | None]) -> Nest | None:
        """The same work over other loops, or None if some layout cannot follow."""
        values = with_layouts([store.value for store in self.stores], function)
        layouts = [layout for store in self.stores if (layout := function(store.layout))]
        if values is None or len(layouts) < len(values):
            return None
        changes = zip(self.stores, layouts, values, strict=True)
        stores = tuple(store._replace(layout=x, value=value) for store, x, value in changes)
        return replace(self, shape=layouts[0].shape, stores=stores)

    def reshaped(self, shape: Shape) -> Nest | None:
        if same_shape(shape, self.shape):
            return self
        if self.reduced or not same(numel(shape), numel(self.shape)):
            return None
        return self.with_layouts(lambda layout: layout.reshaped(shape))


@dataclass(frozen=True, eq=False)
class Pack:
    """Copies a (K, N) matrix into panels of whole tile columns, for many products to read."""

    matrix: Access
    out: Buffer

    @property
    def reads(self) -> list[Buffer]:
        return [self.matrix.buffer]

    @property
    def writes(self) -> list[Buffer]:
        return [self.out]


@dataclass(frozen=True, eq=False)
class Product:
    """(batch, M, K) @ (batch, K, N). The epilogue runs on each block of `out` still in cache."""

    left: Access
    right: Access
    out: Buffer
    is_packed: bool = False  # `right` holds a `Pack`'s panels, and only its shape has meaning
    epilogue: Nest | None = None  # over (M, N)

    @property
    def shape(self) -> Shape:
        return (*self.left.layout.shape[:2], self.right.layout.shape[2])

    @property
    def reads(self) -> list[Buffer]:
        later = self.epilogue.reads if self.epilogue else []
        return [self.left.buffer, self.right.buffer, *(x for x in later if x is not self.out)]

    @property
    def writes(self) -> list[Buffer]:
        return [self.out, *(self.epilogue.writes if self.epilogue else [])]


@dataclass(frozen=True, eq=False)
class Scatter:
    """Adds or writes (K, width) rows into the rows of `out` that (K,) indices name, in order."""

    indices: Access
    rows: Access
    out: Buffer
    out_rows: Dim
    add: bool

    @property
    def reads(self) -> list[Buffer]:
        return [self.indices.buffer, self.rows.buffer, self.out]

    @property
    def writes(self) -> list[Buffer]:
        return [self.out]


@dataclass(frozen=True, eq=False)
class Sort:
    """Writes the sorted order of each of (rows, length) values."""

    values: Access
    out: Buffer

    @property
    def reads(self) -> list[Buffer]:
        return [self.values.buffer]

    @property
    def writes(self) -> list[Buffer]:
        return [self.out]


@dataclass(frozen=True, eq=False)
class Slide:
    """A convolution or pooling primitive, on dense operands that have their channels last.

    With a `tile`, it takes Winograd's method, whose weights are in C order.
    """

    op: Primitive
    attrs: Mapping[str, Any]
    operands: tuple[Access, ...]
    out: Access
    tile: tuple[int, int] | None = None  # in windows, down and across
    parts: int = 1  # a weight's gradient is this many partial sums, each laid out as `out` is

    @property
    def reads(self) -> list[Buffer]:
        return [operand.buffer for operand in self.operands]

    @property
    def writes(self) -> list[Buffer]:
        return [self.out.buffer]


@dataclass(frozen=True, eq=False)
class Start:
    """Begins an external call. Both accesses are the whole of a buffer of the arena, in C order."""

    call: ExternalCall
    source: Access
    out: Access
    parts: tuple[Buffer, ...]  # which earlier steps write, and which make up the source

    @property
    def reads(self) -> list[Buffer]:
        return [self.source.buffer, *self.parts, CALLS]

    @property
    def writes(self) -> list[Buffer]:
        return [self.out.buffer, CALLS]


@dataclass(frozen=True, eq=False)
class Wait:
    """Ends an external call, which has had the use of its buffers until now."""

    start: Start

    @property
    def reads(self) -> list[Buffer]:
        return self.start.reads

    @property
    def writes(self) -> list[Buffer]:
        return self.start.writes


class Rows(NamedTuple):
    """A loop's body covers the `taken` of its `total` independent rows, from the `first` on."""

    total: Dim
    first: Symbol
    taken: Symbol


@dataclass(frozen=True, eq=False)
class Repeat:
    """A loop. Offsets in its body depend on `step`, which counts from 0, and on its `parity`."""

    length: Dim
    step: Symbol
    parity: Symbol
    body: list[Step]
    writes: list[Buffer]  # the buffers outside the loop that the body's slots lie in
    rows: Rows | None = None

    @cached_property
    def reads(self) -> list[Buffer]:
        local = {buffer for step in self.body for buffer in step.writes}
        used = [buffer for step in self.body for buffer in step.reads if buffer not in local]
        return used + self.writes  # a state's first value is written before the loop


Step: TypeAlias = Nest | Pack | Product | Scatter | Sort | Slide | Start | Wait | Repeat


@dataclass
class Program:
    steps: list[Step]
    inputs: list[Buffer]
    results: list[Access]
    updates: dict[Buffer, Buffer]  # for each written input, the buffer of its new value
    literals: dict[Buffer, Array] = field(default_factory=dict)


def nest_of(step: Step) -> Nest | None:
    """The generated part of a step."""
    return step if isinstance(step, Nest) else step.epilogue if isinstance(step, Product) else None


def walk(steps: list[Step]) -> Iterator[Step]:
    """Every step, with each loop followed by its body."""
    for step in steps:
        yield step
        if isinstance(step, Repeat):
            yield from walk(step.body)


def in_order(needs: Sequence[Collection[int]]) -> list[int]:
    """Each position after those that it needs, lowest first. If none is ready, the lowest goes."""
    followers: list[list[int]] = [[] for _ in needs]
    for position, needed in enumerate(needs):
        for other in needed:
            followers[other].append(position)
    lacking = [len(needed) for needed in needs]
    ready = [position for position, count in enumerate(lacking) if not count]
    done: dict[int, None] = {}
    waiting = (position for position in range(len(needs)) if position not in done)
    while len(done) < len(needs):
        position = heapq.heappop(ready) if ready else next(waiting)
        done[position] = None
        for follower in followers[position]:
            lacking[follower] -= 1
            if not lacking[follower] and follower not in done:
                heapq.heappush(ready, follower)
    return list(done)


def can_fail(step: Step) -> bool:
    if CALLS in step.writes:
        return True
    nests = filter(None, map(nest_of, walk([step])))
    return any(part.op is CHECK_INDEX for nest in nests for part in nest.parts)


def count_unsafe(steps: list[Step]) -> int:
    """How many steps it takes to pass the last that can fail. None of them may write state."""
    return max((count for count, step in enumerate(steps, 1) if can_fail(step)), default=0)
