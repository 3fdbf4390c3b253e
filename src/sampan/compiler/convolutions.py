"""How a CPU computes each convolution: in what tiles, and in how many partial sums."""

from __future__ import annotations

import itertools
import math

from sampan.ir import dtypes
from sampan.ir.node import Node
from sampan.ir.primitives.convolution import CONVOLVE, CONVOLVE_BACK, CORRELATE, Window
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


def choose_tile(node: Node, lanes: int) -> tuple[int, int] | None:
    """The windows down and across Winograd's best tile, or None if the direct method is better."""
    if node.op not in (CONVOLVE, CONVOLVE_BACK, CORRELATE) or node.dtype is not dtypes.float32:
        return None
    first, second = node.inputs
    y = {CONVOLVE: node, CONVOLVE_BACK: first, CORRELATE: second}[node.op]
    images, *counts = _typical_size(y)
    outputs, inputs = map(example, (node if node.op is CORRELATE else second).shape[:2])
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
