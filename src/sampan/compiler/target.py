"""What a backend tells the compiler about its kernels."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple, TypeAlias

from sampan.ir.dtypes import DType
from sampan.ir.node import Primitive

HalfProducts: TypeAlias = Collection[tuple[Primitive, DType]]


class Target(NamedTuple):
    # How much of each row of a packed matrix lies together; 0 if products read no packed matrices
    panel_bytes: int
    has_epilogues: bool  # whether a product can run generated code on its result
    max_parameters: int  # of one generated kernel, where a pointer counts as two
    # The channels in a vector, if its convolutions follow the plans of `convolutions.py`
    convolution_lanes: int = 0
    splits_loops: bool = False  # whether its threads can each take some rows through a loop
    splits_reductions: bool = True  # whether a long one should come to it in two stages
    # Those that take 16-bit operands and sum in float32. With epilogues, they write the sums.
    half_products: HalfProducts = ()
