"""The processor's peak rate of fused multiply-adds."""

from __future__ import annotations

import subprocess
from pathlib import Path

from benchmarks import machine


class Peak:
    """Builds `peak.c` in `directory`."""

    def __init__(self, directory: Path) -> None:
        self._program = directory / "peak"
        flags = ["-O3", machine.NATIVE, "-ffp-contract=fast", "-pthread"]
        source = Path(__file__).with_suffix(".c")
        subprocess.run(["cc", *flags, source, "-o", self._program], check=True)

    def measure(self, seconds: float, threads: int) -> float:
        """Operations a second, with a multiply-add counted as two."""
        return float(subprocess.check_output([self._program, str(threads), str(seconds)]))
