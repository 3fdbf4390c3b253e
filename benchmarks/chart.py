"""Draw the speed-ups of one or more runs, with their ranges, for a light or a dark page.

    python -m benchmarks.chart standard.json awkward.json --out docs/speedups.svg

Each file of `python -m benchmarks --json` is a group of rows. The same files give the same bytes.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import TypeAlias

from benchmarks.drawing import INK, LOSS, WIN, figure_in, reading
from benchmarks.results import Speedup

Group: TypeAlias = dict[str, Speedup]  # by workload

TICKS = (0.1, 0.2, 0.3, 0.5, 0.7, 1, 1.5, 2, 3, 5, 7, 10, 20, 50, 100)
GROUP_GAP = 0.7  # in rows
ROW_INCHES = 0.25


def read(file: Path) -> Group:
    results = json.loads(file.read_text())["results"]
    if missing := [name for name, result in results.items() if not result["speedup"]]:
        raise ValueError(f"it has no speed-up for {', '.join(missing)}")
    return {name: Speedup(**result["speedup"]) for name, result in results.items()}


def draw(groups: list[Group], file: Path) -> None:
    rows: list[tuple[float, str, Speedup]] = []
    for number, group in enumerate(groups):
        rows += [(y + number * GROUP_GAP, *row) for y, row in enumerate(group.items(), len(rows))]
    places, names, speedups = zip(*rows, strict=True)
    left = min(1, *(speedup.lowest for speedup in speedups))
    right = max(1, *(speedup.highest for speedup in speedups))
    margin = 1.03 * (right / left) ** 0.04

    with figure_in(file, (7.5, 0.8 + ROW_INCHES * (places[-1] + 1))) as figure:
        axes = figure.subplots()
        beside = axes.get_yaxis_transform()
        for y, _, (peer, median, lowest, highest) in rows:
            color = WIN if median >= 1 else LOSS
            axes.plot([lowest, highest], [y, y], color=color, alpha=0.5, linewidth=3)
            axes.plot(median, y, "o", color=color)
            axes.text(1.02, y, f"{median:.2f}", color=color, transform=beside, va="center")
            axes.text(1.13, y, peer, transform=beside, va="center")
        axes.axvline(1, color=INK, linewidth=1)
        axes.set_xscale("log")  # so that a loss looks as large as the same gain
        axes.set_xticks(TICKS, [f"{tick:g}" for tick in TICKS])
        axes.set_yticks(places, names)
        axes.set(xlim=(left / margin, right * margin), ylim=(places[-1] + 0.7, -0.7))
        axes.set_xlabel("Speed-up over the fastest peer: median and range of the rounds")
        axes.grid(axis="x", color=INK, alpha=0.25, linewidth=0.6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="+", type=Path, help="from `python -m benchmarks --json`")
    parser.add_argument("--out", type=Path, required=True, help="an .svg or .png file")
    options = parser.parse_args()
    groups = []
    for file in options.files:
        with reading(file, "benchmarks", parser):
            groups.append(read(file))
    try:
        draw(groups, options.out)
    except (ImportError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
