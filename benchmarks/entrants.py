"""Who takes turns on a workload: the contenders, and variants of them with one thing changed."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from enum import StrEnum

from benchmarks.contenders import REFERENCE, SUBJECT, decorated
from benchmarks.target import Target
from benchmarks.workloads import Workload

GROWTH = 10


class Variant(StrEnum):
    BF16 = "bf16"
    ONE_THREAD = "1 thread"
    LARGER_BATCH = f"{GROWTH}x batch"
    LONGER = f"{GROWTH}x length"

    def of(self, contender: str) -> str:
        """The name of a contender under this variant."""
        return f"{contender} {self}"


@dataclass(frozen=True)
class Entrant:
    contender: str
    workload: Workload
    target: Target
    variant: Variant | None = None
    threads: int | None = None  # by default, one for each core

    @property
    def name(self) -> str:
        return self.variant.of(self.contender) if self.variant else self.contender


def line_up(
    workload: Workload, target: Target, contenders: list[str], variants: Collection[Variant]
) -> list[Entrant]:
    """Each contender, followed by those of the variants that apply to it and to the workload."""
    plain = [Entrant(contender, workload, target) for contender in contenders]
    return [x for each in plain for x in (each, *_vary(each)) if x.variant in (None, *variants)]


def _vary(plain: Entrant) -> Iterator[Entrant]:
    if (ours := decorated(plain.workload)) and plain.contender in (ours, REFERENCE):
        yield replace(plain, variant=Variant.BF16, target=plain.target._replace(precision="bf16"))
    if plain.contender == SUBJECT:
        yield replace(plain, variant=Variant.ONE_THREAD, threads=1)
        for variant, axis in ((Variant.LARGER_BATCH, "batch"), (Variant.LONGER, "steps")):
            if size := getattr(plain.workload, axis, None):
                grown = replace(plain.workload, **{axis: GROWTH * size})
                yield replace(plain, variant=variant, workload=grown)
