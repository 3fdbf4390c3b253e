"""The order of a nest's loops."""

from __future__ import annotations

from dataclasses import replace

from sampan.compiler.program import Nest
from sampan.ir.layout import Layout
from sampan.ir.sizes import Dim, example, numel, same


def in_memory_order(nest: Nest) -> Nest:
    """The same work in as few loops as can be, of which the last suits vectors and coalescing."""
    return _merge_axes(_innermost_last(nest))


def _innermost_last(nest: Nest) -> Nest:
    """Loop in memory order, and last along the axis on which most accesses are contiguous."""
    layouts = [store.layout for store in nest.stores if not store.reduction] + nest.layouts
    leading = next((x for x in layouts if not x.is_broadcast), Layout.contiguous(nest.shape))
    axes = [axis for axis in leading.order if not same(nest.shape[axis], 1)]

    def contiguity(axis: int) -> tuple[bool, int, int]:
        strides = [layout.strides[axis] for layout in layouts]
        fills_vectors = example(nest.shape[axis]) >= 16 and any(same(x, 1) for x in strides)
        score = sum(1 if same(x, 1) else 0 if same(x, 0) else -1 for x in strides)
        return fills_vectors, score, axes.index(axis)

    if axes:
        axes.append(axes.pop(axes.index(max(axes, key=contiguity))))
    return _regrouped(nest, [[axis] for axis in axes])


def _merge_axes(nest: Nest) -> Nest:
    """Merge neighbouring axes that every access steps through as one."""
    groups: list[list[int]] = [[0]]
    for axis in range(1, len(nest.shape)):
        continues = (axis in nest.reduced) == (axis - 1 in nest.reduced) and all(
            same(layout.strides[axis - 1], layout.strides[axis] * nest.shape[axis])
            for layout in nest.layouts
        )
        if continues:
            groups[-1].append(axis)
        else:
            groups.append([axis])
    return _regrouped(nest, groups)


def _regrouped(nest: Nest, groups: list[list[int]]) -> Nest:
    """The nest with one axis for each group of its axes, and at least one in all."""
    if groups and groups == [[axis] for axis in range(len(nest.shape))]:
        return nest
    shape: tuple[Dim, ...] = tuple(numel(nest.shape[axis] for axis in group) for group in groups)

    def regroup(layout: Layout) -> Layout:
        strides = tuple(layout.strides[group[-1]] for group in groups)
        return Layout(shape or (1,), strides or (0,), layout.offset)

    regrouped = nest.with_layouts(regroup)
    assert regrouped is not None
    reduced = tuple(n for n, group in enumerate(groups) if group[0] in nest.reduced)
    return replace(regrouped, reduced=reduced)
