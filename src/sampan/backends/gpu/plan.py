"""The launches that carry out one step of a program, at one choice of its sizes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from sampan.backends.gpu.kernel import Hardware, Kernel
from sampan.compiler.expressions import Buffer
from sampan.compiler.render import Pointer
from sampan.ir import dtypes
from sampan.ir.dtypes import DType
from sampan.ir.primitives.elementwise import Failure
from sampan.ir.sizes import Dim

# Two int64 words that all programs on a device share: a failed check's number, and its index
STATUS = Buffer(dtypes.int64, 2, external="status")

# A pointer arrives as two parameters, the memory and an `i64` offset in elements. A kernel takes
# its integers as `i64`. A library function takes whatever else it was given, unchanged.
Argument: TypeAlias = Pointer | Any


class Launch(NamedTuple):
    function: Kernel | Callable[..., object]  # or a library's, which adds work to the same queue
    groups: tuple[int, int, int]  # along each dimension; only the first may pass 65,535
    arguments: tuple[Argument, ...]


class Matrices(NamedTuple):
    """A batch of strided matrices. Along an axis of size one, the stride may be anything."""

    start: Pointer
    batch_stride: int
    row_stride: int
    column_stride: int


class Multiplication(NamedTuple):
    """`out = left @ right`, or `+=`: (batch, rows, depth) by (batch, depth, columns).

    The columns of `out` are contiguous. Of the sizes, only `depth` may be zero.
    """

    batch: int
    rows: int
    depth: int
    columns: int
    left: Matrices
    right: Matrices
    out: Matrices
    add: bool = False
    example: tuple[int, int] | None = None  # the rows and columns as traced, to choose a kernel by


class Check(NamedTuple):
    failure: Failure
    bound: int


class Plan:
    """Launches run in the order in which they are added, each after the last has finished.

    The choice of kernels should rest on `example` sizes, so that a new length builds nothing.
    Pointers' offsets stay symbolic, because they move with the steps of a loop.
    """

    def __init__(
        self, hardware: Hardware, size: Callable[[Dim], int], is_gated: bool, checks: list[Check]
    ) -> None:
        self.hardware = hardware
        self.size = size
        self.is_gated = is_gated  # the step writes state, so it must do nothing after a failure
        self.launches: list[Launch] = []
        self.workspaces: list[Buffer] = []
        self.flops = 0  # of matrix products
        self._by_purpose: dict[str, Buffer] = {}
        self._checks = checks  # of the whole program

    def launch(self, kernel: Kernel, groups: int | tuple[int, ...], *arguments: Argument) -> None:
        """Nothing is launched if there are no groups."""
        x, y, z = (*(groups if isinstance(groups, tuple) else (groups,)), 1, 1)[:3]
        if x * y * z:
            self.launches.append(Launch(kernel, (x, y, z), arguments))

    def call(self, function: Callable[..., object], *arguments: Argument) -> None:
        self.launches.append(Launch(function, (1, 1, 1), arguments))

    def check(self, failure: Failure, bound: int) -> int:
        """The number under which a kernel reports that an index has failed."""
        self._checks.append(Check(failure, bound))
        return len(self._checks)

    def workspace(self, dtype: DType, count: int, purpose: str | None = None) -> Pointer:
        """Uninitialised memory that lasts until the end of this step.

        Requests for one `purpose` take turns, and so get the same memory.
        """
        if purpose and (earlier := self._by_purpose.get(purpose)):
            earlier.size = max(self.size(earlier.size), count)
            return Pointer(earlier, 0)
        self.workspaces.append(Buffer(dtype, count))
        if purpose:
            self._by_purpose[purpose] = self.workspaces[-1]
        return Pointer(self.workspaces[-1], 0)


Multiply: TypeAlias = Callable[[Plan, Multiplication], None]


def divide_up(count: int, size: int) -> int:
    return -(-count // size)
