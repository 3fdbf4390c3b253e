"""What is measured on a workload, and the figures that follow from it."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from benchmarks.contenders import REFERENCE, SUBJECT


@dataclass
class Entry:
    """One contender's measurements. None stands for what was not measured."""

    problem: str | None = None  # why it took no part in the comparison
    losses: list[float] = field(default_factory=list)
    loss_error: float | None = None  # the largest difference from the reference's losses
    step_seconds: list[float] = field(default_factory=list)  # one for each round
    cold_seconds: float | None = None
    warm_seconds: float | None = None
    peak_bytes: int | None = None
    bytes_above_import: int | None = None
    device_bytes: int | None = None  # the peak on an accelerator


class Speedup(NamedTuple):
    """A peer's time over Sampan's, taken round by round, so that the machine's drift cancels."""

    peer: str
    median: float
    lowest: float
    highest: float


@dataclass
class Result:
    flops: int  # in one step
    entries: dict[str, Entry]
    peak_rates: list[float] = field(default_factory=list)  # the CPU's operations a second, by round
    oracle: Entry | None = None  # the reference on the CPU, for a device on which it cannot run

    def check_losses(self, tolerances: Sequence[float]) -> None:
        """Disqualify any contender that does not compute what the reference does, step by step."""
        for entry in filter(None, [*self.entries.values(), self.oracle]):
            if not all(map(math.isfinite, entry.losses)):
                entry.problem, entry.losses = "failed: its loss is not finite", []
        expected = (self.oracle or self.entries.get(REFERENCE, Entry())).losses
        for name, entry in self.entries.items():
            if name != REFERENCE and entry.losses and expected:
                pairs = zip(entry.losses, expected, strict=True)
                errors = [abs(loss - other) for loss, other in pairs]
                entry.loss_error = max(errors)
                if any(error > limit for error, limit in zip(errors, tolerances, strict=True)):
                    entry.problem = f"failed: its losses differ from {REFERENCE}'s"

    def medians(self) -> dict[str, float]:
        """Seconds a step, for each contender that completed the rounds."""
        return {
            name: statistics.median(entry.step_seconds)
            for name, entry in self.entries.items()
            if entry.step_seconds and not entry.problem
        }

    def speedup(self) -> Speedup | None:
        """Against the peer with the lowest median time."""
        medians = self.medians()
        if medians.pop(SUBJECT, None) is None or not medians:
            return None
        peer = min(medians, key=medians.__getitem__)
        rounds = zip(
            self.entries[peer].step_seconds, self.entries[SUBJECT].step_seconds, strict=True
        )
        ratios = [theirs / ours for theirs, ours in rounds]
        return Speedup(peer, statistics.median(ratios), min(ratios), max(ratios))

    def share_of_peak(self, name: str) -> float | None:
        """The median over the rounds of a contender's rate over that round's peak."""
        if name not in self.medians() or not self.peak_rates:
            return None
        rounds = zip(self.entries[name].step_seconds, self.peak_rates, strict=True)
        return statistics.median(self.flops / seconds / peak for seconds, peak in rounds)


@dataclass
class Run:
    """All that one command measured."""

    machine: dict[str, str]
    results: dict[str, Result] = field(default_factory=dict)
    import_seconds: dict[str, float | None] = field(default_factory=dict)

    def mean_speedup(self) -> float | None:
        """The geometric mean over the workloads, if every one of them has a speedup."""
        speedups = [result.speedup() for result in self.results.values()]
        if not speedups or None in speedups:
            return None
        return statistics.geometric_mean(speedup.median for speedup in speedups if speedup)
