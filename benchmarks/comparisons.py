"""The ratios that a run gives besides the speed-up: memory, first steps, bf16, threads, growth."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from benchmarks.contenders import DECORATED, REFERENCE, SUBJECT
from benchmarks.entrants import GROWTH, Variant
from benchmarks.results import Ratio, Result

Figure: TypeAlias = Ratio | float
Column: TypeAlias = Callable[[Result], Figure | None]  # None where it was not measured


class Comparison(NamedTuple):
    caption: str
    columns: dict[str, Column]

    def figures(self, result: Result) -> dict[str, Figure]:
        """Those that were measured."""
        figures = {name: column(result) for name, column in self.columns.items()}
        return {name: figure for name, figure in figures.items() if figure is not None}


def _quotient(measure: str, top: str, bottom: str, factor: int = 1) -> Column:
    """Of a field of two entries that is measured once, with the second multiplied by `factor`."""

    def column(result: Result) -> float | None:
        ours, theirs = (getattr(result.sound(name), measure) for name in (top, bottom))
        return ours / (factor * theirs) if ours is not None and theirs else None

    return column


def _time_ratio(top: str, bottom: str, factor: int = 1) -> Column:
    def column(result: Result) -> Ratio | None:
        ratio = result.time_ratio(top, bottom)
        return ratio and Ratio(*(figure / factor for figure in ratio))

    return column


def _decorated(column: Callable[[str], Column]) -> Column:
    """A column for whichever of Sampan's entries is under `sp.compile`: in inference, its only."""
    return lambda result: column(DECORATED if DECORATED in result.entries else SUBJECT)(result)


def _first_step(measure: str, peer: str) -> Column:
    return _decorated(lambda ours: _quotient(measure, ours, peer))


def _over_bf16(peer: str | None = None) -> Column:
    """The time of a peer, or else Sampan's own in float32, over Sampan's in bfloat16."""
    return _decorated(lambda ours: _time_ratio(peer or ours, Variant.BF16.of(ours)))


def _peak_gain(result: Result) -> Ratio | None:
    return Ratio.of(result.peak_rates, result.one_thread_peak_rates)


def _share_of_peak_gain(result: Result) -> Ratio | None:
    def capacity(name: str, rates: list[float]) -> list[float]:
        """The operations that the processor could have done during a step."""
        seconds = result.sound(name).step_seconds
        return [time * rate for time, rate in zip(seconds, rates, strict=True)] if seconds else []

    alone = capacity(Variant.ONE_THREAD.of(SUBJECT), result.one_thread_peak_rates)
    return Ratio.of(alone, capacity(SUBJECT, result.peak_rates)) if alone else None


def _growth(variant: Variant) -> dict[str, Column]:
    grown = variant.of(SUBJECT)
    return {
        f"time, {variant}": _time_ratio(grown, SUBJECT, GROWTH),
        f"memory, {variant}": _quotient("bytes_above_import", grown, SUBJECT, GROWTH),
    }


COMPARISONS = [
    Comparison(
        f"Sampan's peak memory over {REFERENCE}'s, and its decorated first step over a peer's:",
        {
            "memory in total": _quotient("peak_bytes", SUBJECT, REFERENCE),
            "memory above import": _quotient("bytes_above_import", SUBJECT, REFERENCE),
            "cold, over torch.compile": _first_step("cold_seconds", "torch.compile"),
            "warm, over jax": _first_step("warm_seconds", "jax"),
        },
    ),
    Comparison(
        f"Speed-ups with bfloat16 products, which for {REFERENCE} means autocast:",
        {
            "sampan bf16 over fp32": _over_bf16(),
            "autocast over fp32": _time_ratio(REFERENCE, Variant.BF16.of(REFERENCE)),
            "sampan bf16 over autocast": _over_bf16(Variant.BF16.of(REFERENCE)),
        },
    ),
    Comparison(
        "The gain from one thread to all of them:",
        {
            "sampan's gain": _time_ratio(Variant.ONE_THREAD.of(SUBJECT), SUBJECT),
            "the peak's gain": _peak_gain,
            "share of the peak's gain": _share_of_peak_gain,
        },
    ),
    Comparison(
        f"Sampan's time and memory above import, over {GROWTH} times the usual; 1 is linear:",
        _growth(Variant.LARGER_BATCH) | _growth(Variant.LONGER),
    ),
]
