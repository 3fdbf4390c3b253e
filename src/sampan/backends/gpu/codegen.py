"""A GPU kernel for a nest: the work items and accumulators around the renderer's statements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from sampan.backends.gpu.kernel import TYPE_NAMES, Kernel, read_source
from sampan.backends.gpu.plan import STATUS
from sampan.backends.gpu.tiling import Tiling
from sampan.compiler.listing import kernel_name
from sampan.compiler.program import Nest, Store, can_fail
from sampan.compiler.render import COMBINERS, OPERATORS, Argument, Dialect, Pointer, Renderer, block
from sampan.ir import dtypes
from sampan.ir.dtypes import DType
from sampan.ir.primitives.reductions import SUM, identity
from sampan.ir.sizes import Dim, numel, same

_BUILT_IN = ("floor", "sqrt", "exp", "expm1", "log", "log1p", "erf", "sin", "cos")
# Signed overflow is undefined, and a GPU's compiler has no switch to make it wrap.
_WRAPPING = {
    f"{name}_i{bits}": f"(i{bits})({OPERATORS[name].replace('{', f'(u{bits}){{')})"
    for name in ("negate", "add", "subtract", "multiply")
    for bits in (32, 64)
}

SCALAR_C = Dialect(
    element_types=TYPE_NAMES,
    value_types=TYPE_NAMES | {dtypes.bool_: "bool"},
    templates={
        **OPERATORS,
        **_WRAPPING,
        **{name: name + "({0})" for name in _BUILT_IN},
        "constant": "{0}",
        "scalar": "{0}",
        "copy": "{0}",
        "arange": "{0}",
        "load": "*({0})",
        "load_one": "*({0})",
        "store": "*({0}) = {2}",
        "gather": "*({0} + {2} * {3})",
        "check_index": "check_index({0}, {1}, {2}, {3}, status + status_offset)",
        "check_one_index": "check_index({0}, {1}, {2}, {3}, status + status_offset)",
        "cast": "({T}){0}",
        "cast_u8": "(u8)(i32){0}",  # a negative float then wraps, as on a CPU; a GPU would clamp it
        "from_bool": "({T}){0}",
        "to_bool": "{0} != 0",
        "where": "{0} ? {1} : {2}",
        "relu": "{0} <= 0 ? 0 : {0}",
        "sigmoid": "1 / (1 + exp(-{0}))",
        "less": "{0} < {1}",
        "less_equal": "{0} <= {1}",
        "equal": "{0} == {1}",
    },
)


class Options(NamedTuple):
    is_gated: bool  # it writes state, so it does nothing once a check has failed
    is_split: bool  # axis 0 numbers the parts of a reduction, and each part takes its own stripes
    is_large: bool  # its indices need 64 bits, in which division is slow


class Generated(NamedTuple):
    kernel: Kernel
    arguments: list[Argument]


def generate(nest: Nest, tiling: Tiling, options: Options) -> Generated:
    writer = _Writer(nest, tiling, options)
    body = writer.body()
    parameters, arguments, pointers = [], [], []
    for kind, name, argument in writer.render.parameters:
        arguments.append(argument)
        if isinstance(argument, Pointer):
            role = "IN" if kind.startswith("const") else "OUT"
            parameters.append(f"{role}({TYPE_NAMES[argument.buffer.dtype]}, {name})")
            pointers.append(f"{name} += {name}_offset;")
        else:
            parameters.append(f"const {kind} {name}")
    if options.is_gated or can_fail(nest):
        parameters.append("STATUS")
        arguments.append(Pointer(STATUS, 0))

    text = "\n".join(block(f"({', '.join(parameters)})", [*pointers, *body]))
    name = kernel_name(nest, f"{tiling.x} {tiling.y} {text}")
    source = f"\nKERNEL({tiling.x}, {tiling.y}) {name}{text}\n"
    library = read_source("gpu/kernels/functions.cl")
    return Generated(Kernel(name, (tiling.x, tiling.y), library, source), arguments)


def total_dtype(store: Store) -> DType:
    """The type in which a reduction accumulates."""
    return dtypes.float64 if store.buffer.dtype is dtypes.float64 else store.value.dtype


class _Writer:
    def __init__(self, nest: Nest, tiling: Tiling, options: Options) -> None:
        self.nest = nest
        self.tiling = tiling
        self.options = options
        self.render = Renderer(nest, SCALAR_C)
        self.index = "i64" if options.is_large else "i32"

    def body(self) -> list[str]:
        lines, conditions = self._coordinates()
        if self.options.is_gated:
            conditions.append("!HAS_FAILED")
        stores = [store for store in self.nest.stores if not store.reduction]
        point = [line for statements in self.render.statements for line in statements]
        point += [self.render.store(store, self.render.value(store.value)) for store in stores]
        totals = [
            _Total(number, store, self.render)
            for number, store in enumerate(self.nest.stores)
            if store.reduction
        ]
        if not totals:
            return [*lines, *_when(conditions, point)]
        # No item leaves early, because all of a group must meet at the tree's barriers.
        lines += [line for total in totals for line in total.start()]
        point += [line for total in totals for line in total.accumulate()]
        lines += _when(conditions, self._stripe(point))
        lines += [total.corrected() for total in totals if total.lost]
        if self.tiling.lanes > 1:
            lines += self._tree(totals)
            conditions.append("lane == 0")
        return [*lines, *_when(conditions, [total.finish() for total in totals])]

    def _coordinates(self) -> tuple[list[str], list[str]]:
        """The declarations of an item's row and column, and when those lie inside the nest."""
        tiling, last = self.tiling, len(self.nest.shape) - 1
        width, height = tiling.columns_a_group, tiling.rows_a_group
        across = (tiling.columns + width - 1) // width
        lines = [self._declare("group", "get_group_id(0)")]
        conditions = []
        if last not in self.nest.reduced:
            start = f"group % {self._size(across)}" if tiling.row_axes else "group"
            lines.append(self._declare(f"i{last}", f"{start} * {width} + get_local_id(0)"))
            if not same(tiling.columns % width, 0):
                conditions.append(f"i{last} < {self._size(tiling.columns)}")
        if tiling.row_axes:
            row = "group" if same(across, 1) else f"group / {self._size(across)}"
            lines.append(
                self._declare("row", row + f" * {height} + get_local_id(1)" * (height > 1))
            )
            lines += self._unravel("row", tiling.row_axes)
            if not same(tiling.rows % height, 0):
                conditions.append(f"row < {self._size(tiling.rows)}")
        if tiling.lanes > 1:
            lines.append(self._declare("lane", f"get_local_id({tiling.lane_axis})"))
        return lines, conditions

    def _stripe(self, point: list[str]) -> list[str]:
        """The loop over the points of one output that fall to this item."""
        lanes = self.tiling.lanes
        first, step = "lane" if lanes > 1 else "0", str(lanes)
        if self.options.is_split:
            first, step = f"i0 * {lanes} + {first}", self._size(self.nest.shape[0] * lanes)
        depth = self._size(self.tiling.depth)
        header = f"for ({self.index} point = {first}; point < {depth}; point += {step})"
        return block(header, [*self._unravel("point", self.nest.reduced), *point])

    def _tree(self, totals: list[_Total]) -> list[str]:
        tiling = self.tiling
        other = "item + span" if tiling.lane_axis == 0 else f"item + span * {tiling.x}"
        lines = [f"const i32 item = get_local_id(1) * {tiling.x} + get_local_id(0);"]
        for total in totals:
            lines.append(f"__local {total.element} {total.shared}[{tiling.x * tiling.y}];")
            lines.append(f"{total.shared}[item] = {total.name};")
        joins = [
            f"{x.shared}[item] = {x.combined(f'{x.shared}[item]', f'{x.shared}[{other}]')};"
            for x in totals
        ]
        halving = f"for (i32 span = {tiling.lanes // 2}; span > 0; span /= 2)"
        lines += block(halving, ["barrier(CLK_LOCAL_MEM_FENCE);", *_when(["lane < span"], joins)])
        return lines + [f"{total.name} = {total.shared}[item];" for total in totals]

    def _unravel(self, flat: str, axes: Sequence[int]) -> list[str]:
        lines = []
        for position, axis in enumerate(axes):
            inner = numel(self.nest.shape[later] for later in axes[position + 1 :])
            index = flat if same(inner, 1) else f"{flat} / {self._size(inner)}"
            index += f" % {self._size(self.nest.shape[axis])}" if position else ""
            lines.append(self._declare(f"i{axis}", index))
        return lines

    def _declare(self, name: str, value: str) -> str:
        return f"const {self.index} {name} = {value};"

    def _size(self, size: Dim) -> str:
        text = self.render.size(size)
        return text if isinstance(size, int) else f"({self.index})({text})"


class _Total:
    """A reduction's accumulator.

    Most GPUs are slow at float64, so a float32 sum carries its rounding errors beside it instead
    (Neumaier's method) until an item has finished its stripe.
    """

    def __init__(self, number: int, store: Store, render: Renderer) -> None:
        assert store.reduction is not None
        self.store = store
        self.render = render
        self.reduction = store.reduction
        self.dtype = total_dtype(store)
        self.element = SCALAR_C.element_types[self.dtype]
        self.name = f"{self.reduction.name}{number}"
        self.shared = f"{self.name}_of_item"
        is_compensated = self.reduction is SUM and self.dtype is dtypes.float32
        self.lost = f"{self.name}_lost" if is_compensated else None

    def combined(self, left: str, right: str) -> str:
        return self.render.spell(COMBINERS[self.reduction], self.dtype, left, right)

    def start(self) -> list[str]:
        neutral = self.render.constant(identity(self.reduction, self.dtype), self.dtype)
        names = filter(None, [self.name, self.lost])
        return [f"{SCALAR_C.value_types[self.dtype]} {name} = {neutral};" for name in names]

    def accumulate(self) -> list[str]:
        value = self.render.value(self.store.value)
        error = [f"{self.lost} += lost_in_sum({self.name}, {value});"] if self.lost else []
        return [*error, f"{self.name} = {self.combined(self.name, value)};"]

    def corrected(self) -> str:
        return f"if (fabs({self.name}) < INFINITY) {self.name} += {self.lost};"

    def finish(self) -> str:
        return self.render.store(self.store, self.name)


def _when(conditions: list[str], body: list[str]) -> list[str]:
    return block(f"if ({' && '.join(conditions)})", body) if conditions else body
