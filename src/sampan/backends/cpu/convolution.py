"""How the CPU computes each convolution: directly or by Winograd's method, and in how many sums.

Winograd's method convolves a tile of pixels with fewer multiplications. Along one axis, a tile of
results is `result.T @ ((source @ pixels) * (filter @ taps))`. Only the product in the middle is
summed over channels, so with many channels the three transforms cost little. Four results of three
taps take six multiplications for twelve, and so in two dimensions 36 for 144.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from sampan.compiler.render import block
from sampan.ir import dtypes
from sampan.ir.node import Array, Node, Primitive
from sampan.ir.primitives.convolution import (
    CONVOLVE,
    CONVOLVE_BACK,
    CORRELATE,
    Window,
    Windows,
    by_role,
)
from sampan.ir.sizes import example, numel

# Rounding grows quickly with the points of an axis, and the two axes multiply theirs.
_MOST_POINTS, _MOST_POINTS_OF_ONE_AXIS = 6, 8
_MOST_PRODUCTS = 81  # of a tile, for four blocks of each to fit a thread's scratch memory
# With 16 lanes, larger tiles (those of strides) waited for memory and took a third longer.
_MOST_PRODUCTS_OF_WIDE_VECTORS = 36
_TRANSFORM_COST = 14  # of one value, in multiply-adds; 11 to 19 were measured
_WORTH_BUILDING = 1 << 20  # multiply-adds saved; less would not repay the build of a kernel
# Each partial sum costs a pass over the weight, so it has many pixels and the parts fit a cache.
_PIXELS_OF_A_PART, _ELEMENTS_OF_ALL_PARTS, _MOST_PARTS = 1024, 1 << 19, 32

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


def choose_tile(node: Node, lanes: int) -> tuple[int, int] | None:
    """The windows down and across Winograd's best tile, or None if the direct method is better."""
    if node.op not in (CONVOLVE, CONVOLVE_BACK, CORRELATE) or node.dtype is not dtypes.float32:
        return None
    _, y, weight = by_role(node.op, node.inputs, node)
    images, *counts = _typical_size(y)
    outputs, inputs = map(example, weight.shape[:2])
    windows = node.attrs["windows"]
    if node.attrs["groups"] > 1 or min(inputs, outputs) < lanes:
        return None
    if any(window.dilation > 1 or window.stride > window.taps for window in windows):
        return None

    most_products = _MOST_PRODUCTS if lanes < 16 else _MOST_PRODUCTS_OF_WIDE_VECTORS

    def cost(tile: tuple[int, int]) -> float:
        products = math.prod(map(_count_products, windows, tile))
        tiles = images * math.prod(-(-n // size) for n, size in zip(counts, tile, strict=True))
        transformed = tiles * (inputs + outputs) + inputs * outputs
        total = products * (tiles * inputs * outputs + _TRANSFORM_COST * transformed)
        return total if products <= most_products else math.inf

    is_flat = any(window.taps == 1 for window in windows)
    points = _MOST_POINTS_OF_ONE_AXIS if is_flat else _MOST_POINTS
    down, across = (_tile_sizes(window, points) for window in windows)
    best = min(itertools.product(down, across), key=cost, default=None)
    direct = images * math.prod([*counts, inputs, outputs, *(window.taps for window in windows)])
    return best if best and cost(best) + _WORTH_BUILDING < direct else None


def count_parts(node: Node) -> int:
    """Into how many sums the pixels of a weight's gradient are split, for threads to share.

    It is a power of two that does not depend on the threads, so that neither does the result.
    """
    by_pixels = math.prod(_typical_size(node.inputs[1])) // _PIXELS_OF_A_PART
    most = min(by_pixels, _ELEMENTS_OF_ALL_PARTS // example(numel(node.shape)), _MOST_PARTS)
    return 1 if node.attrs["groups"] > 1 or not most else 1 << most.bit_length() - 1


def _typical_size(images: Node) -> tuple[int, int, int]:
    """The batch, height and width to plan for. The real batch and the length of a sequence play no
    part, so that results are the same to the last bit whichever of those happened to be traced.
    """
    height, width = map(example, images.shape[2:])
    return 32, height, 64 if height == 1 else width


def _tile_sizes(window: Window, most_points: int) -> range:
    taps = -(-window.taps // window.stride)  # of the longest phase
    return range(1, 2 if taps == 1 else most_points - taps + 2)


def _count_products(window: Window, size: int) -> int:
    return window.stride * (size - 1) + window.taps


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


@functools.cache
def define_transforms(op: Primitive, windows: Windows, tile: tuple[int, int]) -> str:
    """C for the transforms, which winograd.h applies down and across a tile: those of the `source`
    and of the `factor` that it meets, and the one that gives the `result`.
    """
    make_axis = backward_axis if op is CONVOLVE_BACK else forward_axis
    lines = [f"enum {{ IS_BACKWARD = {int(op is CONVOLVE_BACK)} }};"]
    for way, window, size in zip(("down", "across"), windows, tile, strict=True):
        axis = make_axis(window, size)
        factor, result = axis.filter, axis.result
        if op is CORRELATE:  # the windows' gradients go in, and the taps' come out
            factor, result = result, factor
        constants = {
            "points": len(axis.source),
            "source": axis.source.shape[1],
            "factor": factor.shape[1],
            "result": result.shape[1],
            "first": axis.first,
            "step": axis.step,
            "outputs": axis.result.shape[1],
            "taps": axis.filter.shape[1],
            "anchors": len(axis.anchors()),
        }
        listed = ", ".join(f"{name}_{way} = {value}" for name, value in constants.items())
        lines.append(f"enum {{ {listed.upper()} }};")
        lines.append(_table(f"reads_{way}", axis.reads()))
        lines.append(_table(f"anchor_{way}", np.array(axis.anchors())))
        for role, matrix in (("source", axis.source), ("factor", factor), ("result", result.T)):
            header = f"INLINE void {role}_{way}(vector *out, const vector *in)"
            lines += block(header, _multiply(matrix))
    return "\n".join(lines)


def _table(name: str, values: Array) -> str:
    sizes = "".join(f"[{size}]" for size in values.shape)
    braced = str(values.tolist()).replace("[", "{").replace("]", "}")
    return f"static const int {name.upper()}{sizes} = {braced};"


def _multiply(matrix: Array) -> list[str]:
    """Statements for `out = matrix @ in`. Two rows or columns that differ only in their signs are
    worked out together, from half their sum and half their difference.
    """
    lines, matrix = [], matrix.copy()
    names = [f"in[{n}]" for n in range(matrix.shape[1])]
    for n in _mirrored(matrix.T):
        a, b = names[n : n + 2]
        lines.append(f"const vector sum{n} = {a} + {b}, difference{n} = {a} - {b};")
        names[n : n + 2] = f"sum{n}", f"difference{n}"
        matrix[:, n], matrix[:, n + 1] = _halves(*matrix.T[n : n + 2])
    results = [_combination(row, names) for row in matrix]
    for n in _mirrored(matrix):
        even, odd = (_combination(half, names) for half in _halves(*matrix[n : n + 2]))
        lines.append(f"const vector even{n} = {even}, odd{n} = {odd};")
        results[n : n + 2] = f"even{n} + odd{n}", f"even{n} - odd{n}"
    return lines + [f"out[{n}] = {result};" for n, result in enumerate(results)]


def _mirrored(rows: Array) -> list[int]:
    """The first of each pair of neighbours that agree in some signs and in all magnitudes."""
    found: list[int] = []
    for n in range(len(rows) - 1):
        is_pair = np.array_equal(abs(rows[n]), abs(rows[n + 1]))
        if is_pair and n - 1 not in found and all(x.any() for x in _halves(*rows[n : n + 2])):
            found.append(n)
    return found


def _halves(first: Array, second: Array) -> tuple[Array, Array]:
    return (first + second) / 2, (first - second) / 2


def _combination(factors: Array, names: list[str]) -> str:
    """A term that needs no multiplication comes first, so that each other is one multiply-add."""
    terms = sorted(zip(factors, names, strict=True), key=lambda term: term[0] != 1)
    return " ".join(_term(*term) for term in terms if term[0]).removeprefix("+ ")


def _term(factor: float, name: str) -> str:
    product = name if abs(factor) == 1 else f"{abs(factor):#.9g}f * {name}"
    return f"{'+' if factor > 0 else '-'} {product}"
