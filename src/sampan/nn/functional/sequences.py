"""Pooling over the real steps of padded sequences."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from sampan.core.creation import arange, full, tensor
from sampan.core.deferred.calls import recorded
from sampan.core.functions import where
from sampan.core.tensor import Tensor
from sampan.core.tensor.base import node_of, wrap
from sampan.core.tensor.halves import in_float32
from sampan.ir.dtypes import bounds
from sampan.ir.primitives.indexed import check_index
from sampan.ir.sizes import describe

Lengths: TypeAlias = Tensor | Sequence[Any]  # integers, in lists as deep as the batch's axes

_MODES = ("max", "mean", "sum", "first", "last")


@recorded
@in_float32
def sequence_pool(
    input: Tensor, lengths: Lengths | None = None, mode: str = "max", batch_first: bool = False
) -> Tensor:
    """Remove the time axis by taking the max, mean, sum, first or last of each row's real steps.

    `input` is (time, *batch, ...), or (*batch, time, ...) with `batch_first`, and `lengths` has the
    shape `batch`. With two batch axes, one call pools words into sentences, and the next pools
    those into documents. The padding may hold anything, and an empty row gives zeros.
    """
    check_pooling_mode("sequence_pool", mode)
    if lengths is None:
        if node_of(input).ndim < 2:
            raise ValueError(
                f"sequence_pool: input {describe(input.shape)} needs a time and a batch dimension"
            )
        batch, time = input.shape[:2] if batch_first else input.shape[1::-1]
        lengths = full((batch,), time)
    axis, steps, ends = steps_and_ends("sequence_pool", input, lengths, batch_first)
    chosen = steps < ends
    if mode == "max" and input.shape[axis] != 0:
        peak = where(chosen, input, bounds(input.dtype)[0]).amax(axis)
        return peak.masked_fill(ends.squeeze(axis) == 0, 0)
    if mode in ("first", "last"):
        chosen = chosen & (steps == (0 if mode == "first" else ends - 1))
    total = where(chosen, input, 0).sum(axis)
    return total / ends.squeeze(axis).clamp(min=1) if mode == "mean" else total


def check_pooling_mode(name: str, mode: str) -> None:
    if mode not in _MODES:
        raise ValueError(f"{name}: mode must be one of {', '.join(_MODES)}, not {mode!r}")


def steps_and_ends(
    name: str, sequences: Tensor, lengths: Lengths, batch_first: bool
) -> tuple[int, Tensor, Tensor]:
    """The time axis, and the step numbers and checked lengths, which broadcast to `sequences`."""
    lengths = lengths if isinstance(lengths, Tensor) else tensor(lengths)
    axis = lengths.ndim if batch_first else 0
    leading = node_of(sequences).shape[: lengths.ndim + 1]
    if sequences.ndim <= lengths.ndim or leading[:axis] + leading[axis + 1 :] != lengths.shape:
        raise ValueError(
            f"{name}: lengths {describe(lengths.shape)} must have the shape of the batch in "
            f"{describe(sequences.shape)}, which is "
            f"({'batch, time' if batch_first else 'time, batch'}, ...)"
        )
    time = sequences.shape[axis]
    ends = wrap(check_index(node_of(lengths), time + 1, f"{name}: length")).unsqueeze(axis)
    return (
        axis,
        arange(time).reshape(time, *[1] * (sequences.ndim - axis - 1)),
        ends.reshape(*ends.shape, *[1] * (sequences.ndim - ends.ndim)),
    )
