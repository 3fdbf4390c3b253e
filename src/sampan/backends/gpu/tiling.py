"""How the work items of a group share the points of a nest.

Neighbours along x take neighbouring elements of the innermost axis, so loads and stores coalesce.
The items that share one output of a reduction are its *lanes*. They lie along x if the innermost
axis is reduced, and otherwise along y; each sums a stripe, and a tree in local memory joins them.
"""

from __future__ import annotations

from typing import NamedTuple

from sampan.backends.gpu.kernel import GROUPS_PER_UNIT, Hardware
from sampan.backends.gpu.plan import divide_up
from sampan.compiler.program import Nest
from sampan.ir.sizes import Dim, example, numel

_COALESCED = 32  # items whose loads a GPU serves together
_POINTS_A_LANE = 8  # at least, to pay for the tree
_POINTS_A_PART = 32  # for each lane, at least, to pay for a second kernel
_MOST_PARTS = 256


class Tiling(NamedTuple):
    x: int
    y: int
    lane_axis: int | None  # 0 for x and 1 for y; None if each item has outputs of its own
    row_axes: tuple[int, ...]  # the axes that are neither reduced nor the columns
    rows: Dim
    columns: Dim  # the innermost axis, unless that is reduced
    depth: Dim  # how many points make one output

    @property
    def lanes(self) -> int:
        return 1 if self.lane_axis is None else (self.x, self.y)[self.lane_axis]

    @property
    def columns_a_group(self) -> int:
        return 1 if self.lane_axis == 0 else self.x

    @property
    def rows_a_group(self) -> int:
        return 1 if self.lane_axis == 1 else self.y

    def count_groups(self, rows: int, columns: int) -> int:
        return divide_up(rows, self.rows_a_group) * divide_up(columns, self.columns_a_group)


def choose_tiling(nest: Nest, hardware: Hardware) -> Tiling:
    """For a nest whose axes are in memory order."""
    last = len(nest.shape) - 1
    row_axes = tuple(axis for axis in range(last) if axis not in nest.reduced)
    rows = numel(nest.shape[axis] for axis in row_axes)
    columns = 1 if last in nest.reduced else nest.shape[last]
    depth = numel(nest.shape[axis] for axis in nest.reduced)

    items = hardware.group_size
    totals = sum(store.reduction is not None for store in nest.stores)
    while items > 1 and 8 * totals * items >= hardware.local_bytes:  # a driver may add to it
        items //= 2
    lanes = _power_of_two(example(depth) // _POINTS_A_LANE, items)
    if last in nest.reduced:
        x = max(lanes, _power_of_two(example(depth), min(items, _COALESCED)))
        return Tiling(x, _power_of_two(example(rows), items // x), 0, row_axes, rows, 1, depth)
    if lanes > 1:
        x = _width(example(columns), min(items, _COALESCED))
        return Tiling(x, min(lanes, items // x), 1, row_axes, rows, columns, depth)
    x = _width(example(columns), items)
    return Tiling(x, _power_of_two(example(rows), items // x), None, row_axes, rows, columns, depth)


def count_parts(tiling: Tiling, hardware: Hardware) -> int:
    """Into how many to split each output's reduction, when the outputs alone leave units idle."""
    groups = tiling.count_groups(example(tiling.rows), example(tiling.columns))
    wanted = divide_up(GROUPS_PER_UNIT * hardware.compute_units, max(groups, 1))
    return max(
        1, min(wanted, example(tiling.depth) // (tiling.lanes * _POINTS_A_PART), _MOST_PARTS)
    )


def _power_of_two(count: int, limit: int) -> int:
    """The least that holds `count`, up to `limit`."""
    return min(1 << max(count - 1, 0).bit_length(), limit)


def _width(columns: int, limit: int) -> int:
    """As wide as can be while no more than a fifth of the items lie past the last column."""
    width = _power_of_two(columns, limit)
    while width > _COALESCED and 4 * (-columns % width) > columns:
        width //= 2
    return width
