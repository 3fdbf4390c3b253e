"""The launches of a nest: one, or two where a long reduction is split among many groups."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from sampan.backends.gpu.codegen import Generated, Options, generate, total_dtype
from sampan.backends.gpu.kernel import Hardware
from sampan.backends.gpu.plan import Plan
from sampan.backends.gpu.tiling import choose_tiling, count_parts
from sampan.compiler.axes import in_memory_order
from sampan.compiler.expressions import Access, Buffer, Expression, load, transform
from sampan.compiler.program import Nest, Store
from sampan.compiler.render import Pointer
from sampan.ir.layout import Layout
from sampan.ir.sizes import Dim, Symbol, bind, example, numel

_LARGE = 2**30  # which leaves an i32 room to step past the end
# A general kernel is tiled for axes of the last length. Only where there is much work does a short
# axis get a kernel of its own, since most items would be idle.
_TYPICAL = (4, 32, 1024)
_MUCH_WORK = 1 << 16


class NestPlanner:
    """With `is_general`, sizes and strides are parameters, so one kernel serves them all."""

    def __init__(self, nest: Nest, hardware: Hardware, is_general: bool) -> None:
        nest = in_memory_order(nest)
        parts = count_parts(choose_tiling(nest, hardware), hardware)
        self._workspaces: list[Buffer] = []
        stages = [nest]
        if parts > 1:
            partial, final = _split(nest, parts)
            self._workspaces = [store.buffer for store in partial.stores if store.reduction]
            stages = [partial, in_memory_order(final)]
        self._stages = [
            _Stage(stage, hardware, is_general, is_split=stage is not stages[-1])
            for stage in stages
        ]

    def __call__(self, plan: Plan) -> None:
        plan.workspaces += self._workspaces
        for stage in self._stages:
            stage.add_to(plan)


class _Stage:
    def __init__(self, nest: Nest, hardware: Hardware, is_general: bool, is_split: bool) -> None:
        self._values: dict[Symbol, Dim] = {}  # of the sizes that have become parameters
        self._nest = self._generalised(nest) if is_general else nest
        self._tiling = choose_tiling(self._nest, hardware)
        self._is_split = is_split
        self._generated: dict[Options, Generated] = {}
        self._extents = [numel(nest.shape), *(x.size for x in (*nest.reads, *nest.writes))]
        self._extents += [n * s for x in nest.layouts for n, s in zip(*x[:2], strict=True)]
        self._extents = list(dict.fromkeys(self._extents))

    def add_to(self, plan: Plan) -> None:
        def size(dim: Dim) -> int:
            return plan.size(bind(dim, self._values) if self._values else dim)

        is_large = any(abs(plan.size(extent)) >= _LARGE for extent in self._extents)
        options = Options(plan.is_gated, self._is_split, is_large)
        if options not in self._generated:
            self._generated[options] = generate(self._nest, self._tiling, options)
        kernel, arguments = self._generated[options]
        groups = self._tiling.count_groups(size(self._tiling.rows), size(self._tiling.columns))
        plan.launch(kernel, groups, *(_evaluated(x, size, plan) for x in arguments))

    def _generalised(self, nest: Nest) -> Nest:
        def parameter(size: Dim, typical: int = _TYPICAL[-1]) -> Dim:
            symbol = Symbol(f"s{len(self._values):03}", typical)
            self._values[symbol] = size
            return symbol.size

        def general_attrs(part: Expression) -> Expression:
            sizes = {
                x: parameter(part.attrs[x]) for x in ("bound", "row_stride") if x in part.attrs
            }
            return replace(part, attrs={**part.attrs, **sizes})

        lengths = _TYPICAL if example(numel(nest.shape)) >= _MUCH_WORK else ()
        shape = tuple(
            parameter(size, next((x for x in lengths if example(size) < 4 * x), _TYPICAL[-1]))
            for size in nest.shape
        )
        moved = nest.with_layouts(
            lambda x: Layout(
                shape, tuple(n if n in (0, 1) else parameter(n) for n in x.strides), x.offset
            )
        )
        assert moved is not None
        values = transform([store.value for store in moved.stores], general_attrs)
        assert values is not None
        return moved.with_values(values)


def _evaluated(
    argument: Pointer | Dim | Expression, size: Callable[[Dim], int], plan: Plan
) -> object:
    if isinstance(argument, Expression):
        return plan.check(argument.attrs["failure"], size(argument.attrs["bound"]))
    return argument if isinstance(argument, Pointer) else size(argument)


def _split(nest: Nest, parts: int) -> tuple[Nest, Nest]:
    """A nest with a new first axis, which writes each part's totals, and one that joins them."""
    shape = (parts, *nest.shape)
    kept = (parts, *(1 if n in nest.reduced else size for n, size in enumerate(nest.shape)))
    widened = nest.with_layouts(lambda layout: Layout(shape, (0, *layout.strides), layout.offset))
    assert widened is not None
    by_part, partial_stores, final_stores = Layout.contiguous(kept), [], []
    for store in widened.stores:
        if not store.reduction:
            partial_stores.append(store)
            continue
        totals = Buffer(total_dtype(store), numel(kept))
        partial_stores.append(store._replace(buffer=totals, layout=by_part._replace(shape=shape)))
        layout = store.layout._replace(shape=kept)
        final_stores.append(
            Store(store.buffer, layout, load(Access(totals, by_part)), store.reduction)
        )
    partial = Nest(shape, tuple(partial_stores), tuple(axis + 1 for axis in nest.reduced))
    return partial, Nest(kept, tuple(final_stores), (0,))
