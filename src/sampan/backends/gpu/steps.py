"""Which launches carry out each kind of step."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeAlias

from sampan.backends.gpu.kernel import Hardware
from sampan.backends.gpu.nests import NestPlanner
from sampan.backends.gpu.plan import Matrices, Multiplication, Multiply, Plan
from sampan.backends.gpu.rows import plan_scatter, plan_sort
from sampan.backends.gpu.windows import plan_slide
from sampan.compiler.expressions import Access
from sampan.compiler.program import Nest, Product, Scatter, Slide, Sort, Step
from sampan.compiler.render import Pointer
from sampan.compiler.target import Target
from sampan.ir.layout import Layout
from sampan.ir.sizes import example

# Any device takes 128 parameters of 8 bytes. The status and the sizes of the loops need some.
GPU_TARGET = Target(panel_bytes=0, has_epilogues=False, max_parameters=112, splits_reductions=False)

Planner: TypeAlias = Callable[[Plan], None]


def planner_for(step: Step, multiply: Multiply, hardware: Hardware, is_general: bool) -> Planner:
    if isinstance(step, Nest):
        return NestPlanner(step, hardware, is_general)
    if isinstance(step, Product):
        return functools.partial(_plan_product, step=step, multiply=multiply)
    if isinstance(step, Slide):
        return functools.partial(plan_slide, step=step, multiply=multiply)
    if isinstance(step, Scatter):
        return functools.partial(plan_scatter, step=step)
    assert isinstance(step, Sort), "a GPU's target asks for no packing"
    return functools.partial(plan_sort, step=step)


def _plan_product(plan: Plan, step: Product, multiply: Multiply) -> None:
    batch, rows, columns = map(plan.size, step.shape)
    depth = plan.size(step.left.layout.shape[2])
    out = Access(step.out, Layout(step.shape, (rows * columns, columns, 1)))
    left, right, result = (
        Matrices(Pointer(buffer, layout.offset), *map(plan.size, layout.strides))
        for buffer, layout in (step.left, step.right, out)
    )
    plan.flops = 2 * batch * rows * depth * columns
    if batch * rows * columns:
        traced = example(step.shape[1]), example(step.shape[2])
        multiply(
            plan, Multiplication(batch, rows, depth, columns, left, right, result, example=traced)
        )
