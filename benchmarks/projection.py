"""Project the efficiency of data-parallel training to hundreds of nodes, from measured steps.

    python -m benchmarks.projection measured.json --out docs/projection.svg

The file comes from `benchmarks.calibration`, and the networks are assumed. `cost_model` has the
formulas.
"""

from __future__ import annotations

import argparse
import itertools
import json
from pathlib import Path
from typing import NamedTuple

from benchmarks.cost_model import ALGORITHMS, Network, Step, efficiency
from benchmarks.drawing import INK, LOSS, WIN, figure_in, reading

NODES = (2, 8, 32, 128, 512, 800)
# Gigabits a second, and microseconds of latency between MPI ranks
NETWORKS = {"10 Gb/s Ethernet": (10.0, 30.0), "100 Gb/s InfiniBand": (100.0, 2.0)}


class Projection(NamedTuple):
    steps: dict[str, Step]  # by workload
    networks: dict[str, Network]
    algorithm: str | None

    def efficiency(self, workload: str, network: str, nodes: int, overlap: bool) -> float:
        step = self.steps[workload]
        return efficiency(step, nodes, self.networks[network], self.algorithm, overlap)


def read(file: Path, networks: dict[str, tuple[float, float]], algorithm: str | None) -> Projection:
    measured = json.loads(file.read_text())
    summing = measured["network"]["summing"]
    return Projection(
        {name: Step(**step) for name, step in measured["steps"].items()},
        {
            name: Network(microseconds * 1e-6, gigabits * 1e9 / 8, summing)
            for name, (gigabits, microseconds) in networks.items()
        },
        algorithm,
    )


def table(projection: Projection) -> str:
    rows = [["Workload", "Network", "Overlap", *(f"{nodes} nodes" for nodes in NODES)]]
    rows.append(["---"] * 3 + ["--:"] * len(NODES))
    for workload, network in itertools.product(projection.steps, projection.networks):
        for overlap in (True, False):
            shares = (projection.efficiency(workload, network, n, overlap) for n in NODES)
            labels = f"`{workload}`", network, "yes" if overlap else "no"
            rows.append([*labels, *(f"{share:.0%}" for share in shares)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def draw(projection: Projection, file: Path) -> None:
    counts = [*(2**n for n in range(NODES[-1].bit_length())), NODES[-1]]
    with figure_in(file, (7.5, 3.0)) as figure:
        [panels] = figure.subplots(1, len(projection.steps), sharey=True, squeeze=False)
        for axes, workload in zip(panels, projection.steps, strict=True):
            for network, color in zip(projection.networks, itertools.cycle((LOSS, WIN, INK))):
                for overlap, line, label in ((True, "-", network), (False, ":", None)):
                    shares = [projection.efficiency(workload, network, n, overlap) for n in counts]
                    axes.plot(counts, shares, line, color=color, label=label)
            axes.set_xscale("log")
            axes.set_xticks(NODES[:-2] + NODES[-1:], map(str, NODES[:-2] + NODES[-1:]))
            axes.set(title=workload, xlabel="Nodes", ylim=(0, 1.03))
            axes.yaxis.set_major_formatter("{x:.0%}")
            axes.grid(color=INK, alpha=0.25, linewidth=0.6)
        panels[0].set_ylabel("Projected efficiency")
        panels[0].legend(frameon=False, loc="lower left", title="Dotted: without overlap")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path, help="from `python -m benchmarks.calibration --json`")
    parser.add_argument("--out", type=Path, help="an .svg or .png file for the chart")
    parser.add_argument("--algorithm", choices=ALGORITHMS, help="by default, the faster")
    parser.add_argument(
        "--network",
        nargs=2,
        type=float,
        action="append",
        metavar=("GIGABITS", "MICROSECONDS"),
        help="a bandwidth and a latency, in place of the usual networks; it may be repeated",
    )
    options = parser.parse_args()
    given = {f"{rate:g} Gb/s, {delay:g} µs": (rate, delay) for rate, delay in options.network or ()}
    if not all(rate > 0 and delay >= 0 for rate, delay in given.values()):
        parser.error("a network needs a positive bandwidth, and a latency that is not negative")
    with reading(options.file, "benchmarks.calibration", parser):
        projection = read(options.file, given or NETWORKS, options.algorithm)
    print(f"Projected, not measured:\n\n{table(projection)}")
    if options.out:
        try:
            draw(projection, options.out)
        except (ImportError, OSError) as error:
            parser.error(str(error))


if __name__ == "__main__":
    main()
