"""The vector instructions that kernels are built for, and the tile that suits them."""

from __future__ import annotations

from typing import NamedTuple

from sampan.compiler.target import Target
from sampan.ir import dtypes
from sampan.ir.primitives.reductions import MATMUL


class CpuTarget(NamedTuple):
    instructions: str
    vector_bytes: int
    # The block of a matrix product that is held in registers: rows by vectors
    tile_rows: int
    tile_vectors: int
    has_pairs: bool = False  # whether one instruction multiplies and adds pairs of bfloat16
    uses_dots: bool = True  # whether products of few rows take `dots.h`, which rounds differently

    @property
    def prefetches(self) -> bool:
        """Whether kernels ask for their operands early, which is cheap if a vector is a line."""
        return self.vector_bytes == 64

    def for_compiler(self) -> Target:
        return Target(
            self.tile_vectors * self.vector_bytes,
            has_epilogues=True,
            max_parameters=512,
            splits_loops=True,
            convolution_lanes=self.vector_bytes // 4,
            half_products=[(MATMUL, dtypes.bfloat16)] if self.has_pairs else [],
        )
