"""Why a loop is slow: what has become of each tape."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from sampan.core.context import shared_state
from sampan.core.deferred.entries import Site
from sampan.core.deferred.programs import Programs, Usage

_LISTED = 12


def explain() -> str:
    """A report on the work that has been deferred so far, the most frequent first.

    For each tape of calls it says how often it ran, where it was cut, and why it was traced again.
    """
    with shared_state:
        tapes = [
            (family.usage, owner.name, family.reasons)
            for owner in Programs.everyone
            for family in owner.tracer.families.values()
            if family.usage is not None
        ]
        tapes.sort(key=lambda x: -x[0].entries * (x[0].on_numpy + x[0].compiled))
        recurring = [x for x in tapes if x[0].on_numpy + x[0].compiled > 1 or x[0].compiled]
        lines = [line for tape in recurring[:_LISTED] for line in _described(*tape)]
        if len(recurring) > _LISTED:
            lines.append(f"{_counted(len(recurring) - _LISTED, 'more tape')} recurred.")
        once = [x[0] for x in tapes if x[0].on_numpy == 1 and not x[0].compiled]
        if once:
            lines.append(f"{_counted(len(once), 'tape')} ran only once, and so on NumPy")
            lines += _cuts(sum((usage.cuts for usage in once), Counter()))
    return "\n".join(lines) or "Nothing has been deferred."


def _described(usage: Usage, name: str | None, reasons: list[str]) -> Iterator[str]:
    yield (
        f"A tape of {_counted(usage.entries, 'call')}{f' in {name}' if name else ''} ran "
        f"{_counted(usage.compiled, 'time')} compiled and {_counted(usage.on_numpy, 'time')} on "
        f"NumPy, and was built {_counted(usage.builds, 'time')}"
    )
    yield from _cuts(usage.cuts)
    for reason, count in Counter(reasons).most_common():
        yield f"  traced again {_counted(count, 'time')}: {reason}"
    if usage.repeated:
        yield (
            f"  repeated a forward pass {_counted(usage.repeated, 'time')}, because its tape was "
            "cut before backward()"
        )


def _cuts(cuts: Counter[tuple[str, Site]]) -> Iterator[str]:
    for (cause, site), count in cuts.most_common(3):
        yield f"  cut {_counted(count, 'time')} by {cause} at {site}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
