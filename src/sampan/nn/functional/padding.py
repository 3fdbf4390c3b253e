"""Padding."""

from __future__ import annotations

from collections.abc import Sequence

from sampan.core.creation import full
from sampan.core.deferred.calls import recorded
from sampan.core.functions import cat, keeps_channels_last
from sampan.core.tensor import Tensor
from sampan.core.tensor.halves import in_float32
from sampan.ir.sizes import describe, example

_MODES = ("constant", "reflect", "replicate", "circular")


@recorded
@keeps_channels_last
def pad(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    """Extend the last dimensions. `pad` is (before, after) for the last, then the one before it...

    In constant mode, the new elements are `value` or zero, and a negative amount crops.
    """
    if mode not in _MODES:
        raise ValueError(f"pad: mode must be one of {', '.join(_MODES)}, not {mode!r}")
    if mode != "constant" and value:
        raise ValueError(f"pad: {mode} mode takes no value")
    if len(pad) % 2 or len(pad) > 2 * input.ndim:
        raise ValueError(
            f"pad: {describe(pad)} must hold pairs, at most one for each dimension "
            f"of input {describe(input.shape)}"
        )
    # (axis, before, after)
    sides = [(input.ndim - 1 - n // 2, pad[n], pad[n + 1]) for n in range(0, len(pad), 2)]
    if not sides:
        return input.clone()
    if mode != "constant":
        return _extended(input, sides, mode)
    for axis, before, after in sides:
        input = _with_constant(input, axis, before, after, value or 0)
    return input


@in_float32  # the gradients of an element's copies are added up
def _extended(x: Tensor, sides: Sequence[tuple[int, int, int]], mode: str) -> Tensor:
    for axis, before, after in sides:
        x = _with_copies(x, axis, before, after, mode)
    return x


def _with_constant(x: Tensor, axis: int, before: int, after: int, value: float) -> Tensor:
    cropped_before, cropped_after = max(-before, 0), max(-after, 0)
    kept = x.shape[axis] - cropped_before - cropped_after
    if kept < 0:
        raise ValueError(
            f"pad: {describe([before, after])} crops more than the {example(x.shape[axis])} "
            f"elements of dimension {axis}"
        )

    def border(width: int) -> list[Tensor]:
        return [full(_resized(x, axis, width), value, dtype=x.dtype)] if width > 0 else []

    return cat([*border(before), x.narrow(axis, cropped_before, kept), *border(after)], axis)


def _with_copies(x: Tensor, axis: int, before: int, after: int, mode: str) -> Tensor:
    size = x.shape[axis]
    widest = max(before, after)
    needed = {"reflect": widest + 1, "replicate": 1, "circular": widest}[mode]
    if min(before, after) < 0:
        raise ValueError(f"pad: only constant mode can crop, but {mode} mode got a negative amount")
    if size < needed:
        raise ValueError(
            f"pad: {describe([before, after])} in {mode} mode needs {example(needed)} elements "
            f"in dimension {axis}, which has {example(size)}"
        )
    if mode == "reflect":
        head = x.narrow(axis, 1, before).flip(axis)
        tail = x.narrow(axis, size - 1 - after, after).flip(axis)
    elif mode == "replicate":
        head = x.narrow(axis, 0, 1).expand(_resized(x, axis, before))
        tail = x.narrow(axis, size - 1, 1).expand(_resized(x, axis, after))
    else:
        head, tail = x.narrow(axis, size - before, before), x.narrow(axis, 0, after)
    return cat([head, x, tail], axis)


def _resized(x: Tensor, axis: int, size: int) -> tuple[int, ...]:
    return (*x.shape[:axis], size, *x.shape[axis + 1 :])
