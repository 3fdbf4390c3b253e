"""Winograd's method, which convolves a tile of pixels with fewer multiplications.

Along one axis, a tile of results is `result.T @ ((source @ pixels) * (filter @ taps))`. Only the
product in the middle is summed over channels, so with many channels the three transforms cost
little. Four results of three taps take six multiplications for twelve, and so in two dimensions
36 for 144.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from sampan.ir.node import Array
from sampan.ir.primitives.convolution import Window

# Where the polynomials are evaluated, beside infinity. These round a third as much as 1 and 2 do,
# and opposite points share most of their arithmetic.
_POINTS = {
    1: (),
    2: (0,),
    3: (1, -1),
    4: (0, 1, -1),
    5: (0.625, -0.625, 1.5, -1.5),
    6: (0, 0.625, -0.625, 1.5, -1.5),
    7: (0.5, -0.5, 1, -1, 2, -2),
    8: (0, 0.5, -0.5, 1, -1, 2, -2),
}


class Axis(NamedTuple):
    """Each matrix has a row for each multiplication."""

    source: Array  # by the pixels that a tile reads
    filter: Array  # by the taps
    result: Array  # by the pixels that a tile gives
    first: int  # tile n reads from pixel `first + n * step` on
    step: int

    def reads(self) -> Array:
        """The source pixel that each result reads at each tap, or -1 where it has no such tap."""
        weights = np.einsum("pr,pt,ps->rts", self.result, self.filter, self.source)
        return np.asarray(np.where(weights.max(2) > 0.5, weights.argmax(2), -1))

    def anchors(self) -> list[int]:
        """Few source pixels, of which every result reads one. They avoid the tile's far edge."""
        chosen: list[int] = []
        windows = sorted((set(taps.tolist()) - {-1} for taps in self.reads()), key=max)
        last_start = max(map(min, windows))
        for window in windows:
            if window.isdisjoint(chosen):
                chosen.append(min(max(window), last_start))
        return chosen


class _Phase(NamedTuple):
    """A convolution of stride 1: `results[i]` is the sum of `taps[j]` times `sources[i + j]`."""

    sources: range
    taps: range
    results: range


def forward_axis(window: Window, size: int) -> Axis:
    """For `size` windows. With a stride, each residue of the taps reads pixels of its own."""
    stride, span = window.stride, (size - 1) * window.stride + window.taps
    phases = [
        _Phase(range(residue, span, stride), range(residue, window.taps, stride), range(size))
        for residue in range(stride)
    ]
    return Axis(*_combine(phases, 0), -window.padding, size * stride)


def backward_axis(window: Window, size: int) -> Axis:
    """For the gradient of `size` strides of the input, in which each residue has its own taps."""
    stride, phases = window.stride, []
    for pixel in range(stride):
        last, residue = divmod(pixel + window.padding, stride)  # the last window over this pixel
        taps = range(residue, window.taps, stride)[::-1]
        sources = range(last - len(taps) + 1, last + size)
        phases.append(_Phase(sources, taps, range(pixel, size * stride, stride)))
    first = min(phase.sources.start for phase in phases)
    return Axis(*_combine(phases, first), first, size)


def _combine(phases: list[_Phase], first: int) -> tuple[Array, Array, Array]:
    """The phases' matrices one above another, with each column at its pixel or tap."""
    blocks = [_cook_toom(len(phase.results), len(phase.taps)) for phase in phases]
    places = [[np.array(sources) - first, taps, results] for sources, taps, results in phases]

    def stack(role: int) -> Array:
        identity = np.eye(1 + max(max(place[role]) for place in places))
        pairs = zip(blocks, places, strict=True)
        return np.vstack([block[role] @ identity[place[role]] for block, place in pairs])

    return stack(0), stack(1), stack(2)


def _cook_toom(results: int, taps: int) -> tuple[Array, Array, Array]:
    """The transposed form of multiplying two polynomials by evaluating and interpolating them."""
    if taps == 1:
        return np.eye(results), np.ones((results, 1)), np.eye(results)
    count = results + taps - 1
    points = np.array(_POINTS[count])
    others = [np.delete(points, n) for n in range(count - 1)]
    source = np.zeros((count, count))
    for row, roots in zip(source, [*others, points], strict=True):
        row[: len(roots) + 1] = np.polynomial.polynomial.polyfromroots(roots)
    scales = [np.prod(point - rest) for point, rest in zip(points, others, strict=True)]

    def powers(length: int) -> Array:  # at infinity, only the highest counts
        return np.vstack([np.vander(points, length, increasing=True), np.eye(length)[-1]])

    return source, powers(taps) / np.array([*scales, 1])[:, None], powers(results)
