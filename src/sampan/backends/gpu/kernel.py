"""Kernels, and the limits of the device that they are made for.

All are OpenCL C 1.2. Those outside `backends/opencl` keep to the part of it that a small header
turns into CUDA: scalar types, the names in `kernels/common.cl`, and local arrays declared in the
kernel itself.
"""

from __future__ import annotations

import functools
from importlib import resources
from typing import NamedTuple

from sampan.compiler.render import NUMBER_TYPES
from sampan.ir import dtypes
from sampan.ir.dtypes import DType

TYPE_NAMES = {dtypes.bool_: "u8", **NUMBER_TYPES}
GROUPS_PER_UNIT = 4  # which fill a device: a compute unit has other work while it waits for memory


class Hardware(NamedTuple):
    group_size: int  # the most work items that a group may have: a power of two, from 1 to 256
    compute_units: int
    local_bytes: int
    has_float64: bool
    is_cpu: bool  # it runs the items of a group as a loop, and its local memory is plain memory

    def stored(self, dtype: DType) -> DType:
        """The type in the device's memory. Without float64, `f64` is another name for `f32`."""
        return dtypes.float32 if dtype is dtypes.float64 and not self.has_float64 else dtype


class Kernel(NamedTuple):
    """Kernels that have one `library` can be built together."""

    name: str
    group: tuple[int, int]  # work items along each dimension of a group
    library: str  # a written file; `common.cl` comes before it
    text: str = ""  # a generated kernel, which comes after it


@functools.cache
def read_source(file: str) -> str:
    """A file of kernels, by its path under `backends`."""
    return resources.files("sampan.backends").joinpath(file).read_text(encoding="utf-8")


@functools.cache
def written_kernel(file: str, name: str, group: tuple[int, int], **macros: int | str) -> Kernel:
    """A kernel from `file`, with `macros`, `GROUP_X` and `GROUP_Y` defined."""
    defined = {"GROUP_X": group[0], "GROUP_Y": group[1], **macros}
    lines = [f"#define {macro} {value}\n" for macro, value in defined.items()]
    return Kernel(name, group, "".join(lines) + read_source(file))
