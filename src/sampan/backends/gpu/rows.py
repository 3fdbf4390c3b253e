"""Sorting, and scattering, which sorts its indices so that it needs no atomics."""

from __future__ import annotations

from sampan.backends.gpu.kernel import TYPE_NAMES, written_kernel
from sampan.backends.gpu.plan import STATUS, Plan, divide_up
from sampan.compiler.expressions import Access
from sampan.compiler.program import Scatter, Sort
from sampan.compiler.render import Pointer
from sampan.ir import dtypes

# How many runs a pass merges into one. More ways cost more searches, and save launches.
_FIRST_WAYS = 32
_WAYS = 4
_STRETCH = 64  # rows; with it, a run of 15,000 equal indices takes under 400 steps in turn


def plan_sort(plan: Plan, step: Sort) -> None:
    rows, length = map(plan.size, step.values.layout.shape)
    if rows * length:
        _sort(plan, rows, length, _strided(plan, step.values), Pointer(step.out, 0))


def plan_scatter(plan: Plan, step: Scatter) -> None:
    count, width = map(plan.size, step.rows.layout.shape)
    if not count * width:
        return
    start, stride = _strided(plan, step.indices)[:2]
    order = plan.workspace(dtypes.int64, count)
    indices = _sort(plan, 1, count, (start, 0, stride), order)
    items, dtype = plan.hardware.group_size, step.out.dtype
    join, scatter = (
        written_kernel(
            "gpu/kernels/scatter.cl",
            name,
            (items, 1),
            element=TYPE_NAMES[dtype],
            PLUS="|" if dtype is dtypes.bool_ else "+",
            IS_GATED=int(plan.is_gated),
            STRETCH=_STRETCH,
        )
        for name in ("join_stretches", "scatter")
    )
    stretches = max(count // _STRETCH, 1) * width  # so that a short input builds the kernel too
    joined = plan.workspace(dtype, stretches)
    operands = count, width, indices, order, *_strided(plan, step.rows), joined, int(step.add)
    gate = [Pointer(STATUS, 0)] if plan.is_gated else []
    plan.launch(join, divide_up(stretches, items), *operands)
    plan.launch(scatter, divide_up(count * width, items), *operands, Pointer(step.out, 0), *gate)


def _sort(
    plan: Plan, rows: int, length: int, keys: tuple[Pointer, int, int], order: Pointer
) -> Pointer:
    """Writes the sorted `order` of strided keys, and returns where the sorted keys will be."""
    passes = [(1, _FIRST_WAYS)]  # the length of the runs, and the ways
    while (run := passes[-1][0] * passes[-1][1]) < length:
        passes.append((run, _WAYS))
    count, dtype, items = rows * length, keys[0].buffer.dtype, plan.hardware.group_size
    kernel = written_kernel(
        "gpu/kernels/sort.cl",
        "merge",
        (items, 1),
        element=TYPE_NAMES[dtype],
        IS_FLOATING_POINT=int(dtype.is_floating_point),
    )
    # Passes write to two places by turns, and the last to the first of them.
    places = [(plan.workspace(dtype, count), order)]
    if len(passes) > 1:
        places.append((plan.workspace(dtype, count), plan.workspace(dtypes.int64, count)))
    for passes_left, (run, ways) in zip(reversed(range(len(passes))), passes, strict=True):
        merged = places[passes_left % 2]
        groups = divide_up(count, items)
        plan.launch(kernel, groups, count, length, run, ways, *keys, order, *merged)
        keys, order = (merged[0], length, 1), merged[1]
    return keys[0]


def _strided(plan: Plan, access: Access) -> tuple[Pointer, int, int]:
    """Its start and its strides. A vector's second stride is zero."""
    first, second = (*map(plan.size, access.layout.strides), 0)[:2]
    return Pointer(access.buffer, access.layout.offset), first, second
