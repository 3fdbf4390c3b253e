"""Operators that cut tensors, join them and pad them."""

from __future__ import annotations

import itertools
from typing import Literal

from sampan.core.functions import cat
from sampan.core.tensor import Tensor, creation
from sampan.formats.onnx.operators.axes import axes_of, resized
from sampan.formats.onnx.refusals import MAX_ELEMENTS, require_room
from sampan.formats.onnx.registry import operator
from sampan.ir.sizes import describe, example, same


@operator("Concat", since=4)
def concat(*inputs: Tensor, axis: int) -> Tensor:
    require_room([sum(x.numel() for x in inputs)])
    return cat(inputs, axis)


@operator("Split", since=2)
def split(
    input: Tensor,
    split: list[int] | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    output_count: int,
) -> list[Tensor]:
    [axis] = axes_of([axis], input.ndim)
    total = input.shape[axis]
    if not split:
        width = (total + output_count - 1) // output_count
        split = [width] * (output_count - 1) + [total - width * (output_count - 1)]
        if num_outputs is None and width * output_count != total:
            raise ValueError(f"{example(total)} elements do not make {output_count} equal parts")
    if len(split) != output_count or num_outputs not in (None, output_count):
        raise ValueError(f"it has {output_count} outputs for {num_outputs or len(split)} parts")
    if sum(split) != total:
        raise ValueError(f"the sizes {describe(split)} do not add up to {example(total)}")
    starts = itertools.accumulate(split, initial=0)
    return [input.narrow(axis, start, size) for size, start in zip(split, starts, strict=False)]


@operator("Slice")
def cut(
    data: Tensor,
    starts: list[int],
    ends: list[int],
    axes: list[int] | None = None,
    steps: list[int] | None = None,
) -> Tensor:
    axes = axes_of(axes or range(len(starts)), data.ndim)
    steps = steps or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise ValueError("its starts, ends, axes and steps must be equally many")
    key = [slice(None)] * data.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if step < 0 and start < -data.shape[axis]:  # Python would take nothing
            start = 0
        key[axis] = slice(start, end, max(-MAX_ELEMENTS, min(step, MAX_ELEMENTS)))
    return data[tuple(key)]


@operator("Pad", since=2, buffers=["constant_value"])
def pad(
    data: Tensor,
    pads: list[int],
    constant_value: Tensor | None = None,
    axes: list[int] | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
    value: float = 0.0,  # until opset 11
) -> Tensor:
    axes = axes_of(range(data.ndim) if axes is None else axes, data.ndim)
    if len(pads) != 2 * len(axes):
        raise ValueError(f"{len(axes)} axes need {2 * len(axes)} pads, not {len(pads)}")
    if constant_value is None:
        constant_value = creation.full((), value, dtype=data.dtype)
    filler = constant_value.reshape(()).to(data.dtype)
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        if not (same(before, 0) and same(after, 0)):
            data = _padded(data, axis, before, after, mode, filler)
    return data


def _padded(data: Tensor, axis: int, before: int, after: int, mode: str, filler: Tensor) -> Tensor:
    """A negative pad crops, and whatever is copied comes from what is left."""
    size = data.shape[axis]
    total = before + size + after
    require_room(resized(data, axis, total))
    start = min(-before, size) if before < 0 else 0
    stop = max(size + after, start) if after < 0 else size
    kept = data.narrow(axis, start, stop - start)
    ahead = 0 if before < 0 else min(before, total) if after < 0 else before

    def border(first: int, width: int) -> list[Tensor]:
        if same(width, 0):
            return []
        if mode == "constant":
            return [filler.expand(resized(data, axis, width))]
        return [_copies(kept, axis, creation.arange(width) + first, mode)]

    behind = total - ahead - kept.shape[axis]
    return cat([*border(-ahead, ahead), kept, *border(kept.shape[axis], behind)], axis)


def _copies(data: Tensor, axis: int, positions: Tensor, mode: str) -> Tensor:
    """The elements that stand for `positions` outside an axis."""
    size = data.shape[axis]
    if size == 0:
        raise ValueError(f"an empty axis cannot be padded in {mode} mode")
    if mode == "edge" or size == 1:
        sources = positions.clamp(0, size - 1)
    elif mode == "wrap":
        sources = positions % size
    else:
        sources = ((positions + size - 1) % (2 * size - 2) - (size - 1)).abs()
    return data[(slice(None),) * axis + (sources,)]
