"""Convolution, as products with a matrix of patches, and pooling."""

from __future__ import annotations

import functools
from typing import NamedTuple

from sampan.backends.gpu.kernel import TYPE_NAMES, Kernel, read_source, written_kernel
from sampan.backends.gpu.plan import Matrices, Multiplication, Multiply, Plan, divide_up
from sampan.compiler.expressions import Access
from sampan.compiler.program import Slide
from sampan.compiler.render import Pointer
from sampan.ir import dtypes
from sampan.ir.primitives.convolution import (
    CONVOLVE,
    CONVOLVE_BACK,
    CORRELATE,
    POOL,
    UNPOOL,
    Window,
)
from sampan.ir.sizes import example, numel

# The most elements of patches that exist at once, unless a single patch is larger. A GPU wants
# long launches, and a CPU wants a chunk to stay in its cache.
PATCH_ELEMENTS = 1 << 24
CPU_PATCH_ELEMENTS = 1 << 21


class _Images(NamedTuple):
    """Dense, with the channels last."""

    start: Pointer
    images: int
    channels: int
    height: int
    width: int

    @staticmethod
    def of(plan: Plan, access: Access) -> _Images:
        start = Pointer(access.buffer, access.layout.offset)
        return _Images(start, *map(plan.size, access.layout.shape))

    @property
    def pixels(self) -> int:
        return self.images * self.height * self.width

    def from_pixel(self, pixel: int, groups: int) -> Matrices:
        """(groups, pixels, channels of a group)"""
        start = self.start._replace(offset=self.start.offset + pixel * self.channels)
        return Matrices(start, self.channels // groups, self.channels, 1)


def plan_slide(plan: Plan, step: Slide, multiply: Multiply) -> None:
    if not plan.size(numel(step.out.layout.shape)):
        return
    if step.op in (POOL, UNPOOL):
        _plan_pooling(plan, step)
    else:
        _Convolution(plan, step, multiply).add_launches()


def _plan_pooling(plan: Plan, step: Slide) -> None:
    source, *guide = (_Images.of(plan, operand) for operand in step.operands)
    out = _Images.of(plan, step.out)
    x, y = (source, out) if step.op is POOL else (out, source)
    geometry = x.channels, *_axes(step, x, y)
    items, real = plan.hardware.group_size, TYPE_NAMES[step.out.buffer.dtype]

    def launch(name: str, source: Pointer, out: _Images, *choices: Pointer) -> None:
        kernel = _kernel("pooling.cl", name, items, real=real, IS_GUIDED=len(guide))
        count = out.pixels * out.channels
        plan.launch(kernel, divide_up(count, items), source, out.start, count, *geometry, *choices)

    choices = [plan.workspace(dtypes.int64, y.pixels * y.channels)] if guide else []
    if guide:
        launch("choose", guide[0].start, y._replace(start=choices[0]))
    launch(step.op.name, source.start, out, *choices)


class _Convolution:
    """For each group, `y = patches(x) @ weight.T`, or the adjoint for `x` or for `weight`."""

    def __init__(self, plan: Plan, step: Slide, multiply: Multiply) -> None:
        self._plan, self._step, self._multiply = plan, step, multiply
        first, second = step.operands
        x, y, weight = {
            CONVOLVE: (first, step.out, second),
            CONVOLVE_BACK: (step.out, first, second),
            CORRELATE: (first, second, step.out),
        }[step.op]
        self._x, self._y, filters = (_Images.of(plan, access) for access in (x, y, weight))
        self._groups: int = step.attrs["groups"]
        self._outputs = self._y.channels // self._groups
        self._depth = filters.channels * filters.height * filters.width
        self._weight = Matrices(filters.start, self._outputs * self._depth, self._depth, 1)
        self._example_windows = example(numel(y.layout.shape)) // max(self._y.channels, 1)
        self._folded = 0  # the pixels of `x` that some chunk has written

    def add_launches(self) -> None:
        plan, x, y = self._plan, self._x, self._y
        patch = self._groups * self._depth
        plan.flops += 2 * y.pixels * y.channels * self._depth
        is_pointwise = all(window == Window(taps=1) for window in self._step.attrs["windows"])
        if is_pointwise and (x.height, x.width) == (y.height, y.width):  # `x` is its own patches
            self._multiply_chunk(x.from_pixel(0, self._groups), 0, y.pixels)
            return
        limit = CPU_PATCH_ELEMENTS if plan.hardware.is_cpu else PATCH_ELEMENTS
        windows = max(y.pixels, 1)  # without any, one empty chunk writes the zeros
        chunk = divide_up(windows, divide_up(windows, max(limit // max(patch, 1), 1)))
        workspace = plan.workspace(x.start.buffer.dtype, chunk * patch)
        patches = Matrices(workspace, self._depth, patch, 1)
        for first in range(0, windows, chunk):
            count = min(chunk, y.pixels - first)
            if self._step.op is CONVOLVE_BACK:
                self._multiply_chunk(patches, first, count)
                self._fold(workspace, first, count)
            else:
                self._launch("unfold", count, workspace, first, count)
                self._multiply_chunk(patches, first, count)

    def _multiply_chunk(self, patches: Matrices, first: int, count: int) -> None:
        """`patches` are (groups, count, depth), for the windows from `first` on."""
        y, weight = self._y.from_pixel(first, self._groups), self._weight
        groups, outputs, depth = self._groups, self._outputs, self._depth
        if self._step.op is CORRELATE:
            product = Multiplication(groups, outputs, count, depth, _transposed(y), patches, weight)
            self._multiply(self._plan, product._replace(add=first > 0))
        elif count:
            product = (
                Multiplication(groups, count, depth, outputs, patches, _transposed(weight), y)
                if self._step.op is CONVOLVE
                else Multiplication(groups, count, outputs, depth, y, weight, patches)
            )
            shape = self._example_windows, product.columns
            self._multiply(self._plan, product._replace(example=shape))

    def _fold(self, patches: Pointer, first: int, count: int) -> None:
        """Sums a chunk into the rows of `x` that it reaches, and any that all chunks skip."""
        span = self._step.attrs["windows"][0].span
        fresh, is_last = self._folded, first + count == self._y.pixels
        start = min(self._row_start(first, 0), fresh) if first else 0
        self._folded = self._x.pixels if is_last else self._row_start(first + count - 1, span)
        end = self._folded
        self._launch("fold", end - start, patches, first, count, start, fresh, end)

    def _row_start(self, window: int, below: int) -> int:
        """The first pixel of the row that is so far `below` a window's top, kept to its image."""
        down: Window = self._step.attrs["windows"][0]
        image, row = divmod(window // self._y.width, self._y.height)
        reached = min(max(row * down.stride - down.padding + below, 0), self._x.height)
        return (image * self._x.height + reached) * self._x.width

    def _launch(
        self, name: str, pixels: int, patches: Pointer, first: int, count: int, *rest: int
    ) -> None:
        hardware, x = self._plan.hardware, self._x
        group_channels = x.channels // self._groups
        # A GPU joins the accesses of neighbouring items. A CPU needs one item to move a vector.
        run = 16 if hardware.is_cpu and group_channels % 16 == 0 else 1
        items, real = hardware.group_size, TYPE_NAMES[x.start.buffer.dtype]
        kernel = _kernel("patches.cl", name, items, real=real, RUN=run)
        geometry = x.channels, group_channels, *_axes(self._step, x, self._y)
        groups = divide_up(pixels * x.channels // run, items)
        self._plan.launch(kernel, groups, x.start, patches, first, count, *geometry, *rest)


@functools.cache
def _kernel(file: str, name: str, items: int, **macros: int | str) -> Kernel:
    shared = written_kernel("gpu/kernels/sliding.cl", name, (items, 1), **macros)
    return shared._replace(library=shared.library + read_source(f"gpu/kernels/{file}"))


def _axes(step: Slide, x: _Images, y: _Images) -> tuple[int, ...]:
    """The arguments of `AXIS(down), AXIS(across)`."""
    down, across = step.attrs["windows"]
    return x.height, y.height, *down, x.width, y.width, *across


def _transposed(matrices: Matrices) -> Matrices:
    return matrices._replace(row_stride=matrices.column_stride, column_stride=matrices.row_stride)
