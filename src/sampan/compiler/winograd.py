"""Winograd's method, which convolves a tile of pixels with fewer multiplications.

Along one axis, a tile of results is `result.T @ ((source @ pixels) * (filter @ taps))`. Only the
product in the middle is summed over channels, so with many channels the three transforms cost
little. Four results of three taps take six multiplications for twelve, and so in two dimensions
36 for 144.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import numpy as np

from sampan.ir import dtypes
from sampan.ir.node import Array, Node
from sampan.ir.primitives.windows import CONVOLVE, CONVOLVE_BACK, CORRELATE, Window
from sampan.ir.sizes import example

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
# Rounding grows quickly with the points of an axis, and the two axes multiply theirs.
_MOST_POINTS, _MOST_POINTS_OF_ONE_AXIS = 6, 8
_MOST_PRODUCTS = 81  # of a tile, for three blocks of each to fit a thread's scratch memory
_TRANSFORM_COST = 14  # of one value, in multiply-adds; 11 to 19 were measured
_WORTH_BUILDING = 1 << 20  # multiply-adds saved; less would not repay the build of a kernel


class Axis(NamedTuple):
    """Each matrix has a row for each multiplication."""

    source: Array  # by the pixels that a tile reads
    filter: Array  # by the taps
    result: Array  # by the pixels that a tile gives
    first: int  # tile n reads from pixel `first + n * step` on
    step: int


class _Phase(NamedTuple):
    """A convolution of stride 1: `results[i]` is the sum of `taps[j]` times `sources[i + j]`."""

    sources: range
    taps: range
    results: range


def choose_tile(node: Node, lanes: int) -> tuple[int, int] | None:
    """The windows down and across the cheapest tile, or None if the direct method is better."""
    if node.op not in (CONVOLVE, CONVOLVE_BACK, CORRELATE) or node.dtype is not dtypes.float32:
        return None
    first, second = node.inputs
    y = {CONVOLVE: node, CONVOLVE_BACK: first, CORRELATE: second}[node.op]
    images, *counts = typical_size(y)
    outputs, inputs = map(example, (node if node.op is CORRELATE else second).shape[:2])
    windows = node.attrs["windows"]
    if node.attrs["groups"] > 1 or min(inputs, outputs) < lanes:
        return None
    if any(window.dilation > 1 or window.stride > window.taps for window in windows):
        return None

    def cost(tile: tuple[int, int]) -> float:
        products = math.prod(map(_count_products, windows, tile))
        tiles = images * math.prod(-(-n // size) for n, size in zip(counts, tile, strict=True))
        transformed = tiles * (inputs + outputs) + inputs * outputs
        total = products * (tiles * inputs * outputs + _TRANSFORM_COST * transformed)
        return total if products <= _MOST_PRODUCTS else math.inf

    is_flat = any(window.taps == 1 for window in windows)
    points = _MOST_POINTS_OF_ONE_AXIS if is_flat else _MOST_POINTS
    down, across = (_tile_sizes(window, points) for window in windows)
    best = min(itertools.product(down, across), key=cost, default=None)
    direct = images * math.prod([*counts, inputs, outputs, *(window.taps for window in windows)])
    return best if best and cost(best) + _WORTH_BUILDING < direct else None


def typical_size(images: Node) -> tuple[int, int, int]:
    """The batch, height and width to plan for. The real batch and the length of a sequence play no
    part, so that results are the same to the last bit whichever sizes happened to be traced.
    """
    height, width = map(example, images.shape[2:])
    return 32, height, 64 if height == 1 else width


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


def _tile_sizes(window: Window, most_points: int) -> range:
    taps = -(-window.taps // window.stride)  # of the longest phase
    return range(1, 2 if taps == 1 else most_points - taps + 2)


def _count_products(window: Window, size: int) -> int:
    return window.stride * (size - 1) + window.taps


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
