"""Draw the speed-ups of one or more runs, with their ranges, for a light or a dark page.

    python -m benchmarks.chart standard.json awkward.json --out docs/speedups.svg

Each file of `python -m benchmarks --json` is a group of rows. The same files give the same bytes.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import TypeAlias

from benchmarks.results import Speedup

Group: TypeAlias = dict[str, Speedup]  # by workload

# Mid tones, each with a contrast of about 4 against both white and near-black.
INK, WIN, LOSS = "#757d87", "#2f81d6", "#d1591c"
STYLE = {
    "font.size": 10,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],  # equally wide, so the layout holds with either
    "svg.fonttype": "none",  # text stays text
    "svg.hashsalt": "sampan",  # or the names of elements would be random
    "lines.solid_capstyle": "butt",  # or a range would look wider than it is
    "figure.constrained_layout.w_pad": 0.12,
    "text.color": INK,
    "axes.labelcolor": INK,
    "xtick.color": INK,
    "ytick.color": INK,
}
TICKS = (0.1, 0.2, 0.3, 0.5, 0.7, 1, 1.5, 2, 3, 5, 7, 10, 20, 50, 100)
GROUP_GAP = 0.7  # in rows
ROW_INCHES = 0.25


def read(file: Path) -> Group:
    results = json.loads(file.read_text())["results"]
    if missing := [name for name, result in results.items() if not result["speedup"]]:
        raise ValueError(f"it has no speed-up for {', '.join(missing)}")
    return {name: Speedup(**result["speedup"]) for name, result in results.items()}


def draw(groups: list[Group], file: Path) -> None:
    import matplotlib.style
    from matplotlib.figure import Figure

    rows: list[tuple[float, str, Speedup]] = []
    for number, group in enumerate(groups):
        rows += [(y + number * GROUP_GAP, *row) for y, row in enumerate(group.items(), len(rows))]
    places, names, speedups = zip(*rows, strict=True)
    left = min(1, *(speedup.lowest for speedup in speedups))
    right = max(1, *(speedup.highest for speedup in speedups))
    margin = 1.03 * (right / left) ** 0.04

    with matplotlib.style.context(STYLE, after_reset=True):
        figure = Figure((7.5, 0.8 + ROW_INCHES * (places[-1] + 1)), layout="constrained")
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
        axes.minorticks_off()
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
        figure.savefig(file, transparent=True, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="+", type=Path, help="from `python -m benchmarks --json`")
    parser.add_argument("--out", type=Path, required=True, help="an .svg or .png file")
    options = parser.parse_args()
    groups = []
    for file in options.files:
        try:
            groups.append(read(file))
        except (OSError, ValueError) as error:
            parser.error(f"{file}: {error}")
        except (KeyError, TypeError):
            parser.error(f"{file} was not written by `python -m benchmarks --json`")
    try:
        draw(groups, options.out)
    except ModuleNotFoundError:
        parser.error('drawing needs matplotlib: pip install ".[plot]"')


if __name__ == "__main__":
    main()
