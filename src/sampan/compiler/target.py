"""What a backend tells the compiler about its hardware."""

from __future__ import annotations

from typing import NamedTuple

from sampan.ir.dtypes import DType


class Target(NamedTuple):
    instructions: str
    vector_bytes: int
    # The block of a matrix product that is held in registers: rows by vectors
    tile_rows: int
    tile_vectors: int

    def panel_width(self, dtype: DType) -> int:
        """How many columns of a packed matrix lie together."""
        return self.tile_vectors * self.vector_bytes // dtype.itemsize
