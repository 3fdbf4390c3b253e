"""The time that each kernel of a compiled call took."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sampan.backends.interface import Timing

_BAR_WIDTH = 20


class Profile:
    """`timings` holds `(kernel, launches, seconds, flops)` in program order; `str` ranks them."""

    def __init__(self, timings: list[Timing]) -> None:
        self.timings = timings
        self.seconds = sum(timing.seconds for timing in timings)

    def __str__(self) -> str:
        lines = [f"{'ms':>8} {'share':<{_BAR_WIDTH + 5}} {'launches':>8} {'GFLOP/s':>7}  kernel"]
        for kernel, launches, seconds, flops in sorted(self.timings, key=lambda t: -t.seconds):
            share = seconds / self.seconds if seconds else 0.0
            bar = "#" * round(share * _BAR_WIDTH)
            rate = f"{flops / seconds / 1e9:.0f}" if flops and seconds else ""
            time = f"{seconds * 1e3:8.3f} {share:4.0%} {bar:<{_BAR_WIDTH}}"
            lines.append(f"{time} {launches:8} {rate:>7}  {kernel}")
        return "\n".join([*lines, f"{self.seconds * 1e3:8.3f} in all"])
