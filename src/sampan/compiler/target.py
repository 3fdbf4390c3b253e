"""What a backend tells the compiler about its kernels."""

from __future__ import annotations

from typing import NamedTuple


class Target(NamedTuple):
    # How much of each row of a packed matrix lies together; 0 if products read no packed matrices
    panel_bytes: int
    has_epilogues: bool  # whether a product can run generated code on its result
    max_parameters: int  # of one generated kernel, where a pointer counts as two
    has_half_products: bool = False  # whether products take 16-bit operands, and sum in float32
    winograd_lanes: int = 0  # the fewest channels for which it has Winograd's method, if it has
