"""The device and precision at which a workload runs, in no framework's terms."""

from __future__ import annotations

from typing import NamedTuple


class Target(NamedTuple):
    name: str  # Sampan's, such as "cpu" or "opencl:1"
    hardware: str = ""  # what an accelerator's driver calls it
    precision: str = "fp32"  # or "bf16", for the operands of products

    @property
    def type(self) -> str:
        return self.name.partition(":")[0]

    @property
    def number(self) -> int:
        return int(self.name.partition(":")[2] or 0)


CPU = Target("cpu")
