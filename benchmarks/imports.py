"""How long each library takes to import."""

from __future__ import annotations

import statistics
import subprocess
import sys

from benchmarks import machine

_PROGRAM = "from time import perf_counter as now; start = now(); import {}; print(now() - start)"


def import_seconds(libraries: list[str], rounds: int) -> dict[str, float | None]:
    """The median for each, in fresh interpreters that take turns; None where the import fails."""
    times: dict[str, list[float]] = {name: [] for name in libraries}
    for _ in range(rounds):
        for name, seconds in times.items():
            command = [sys.executable, "-c", _PROGRAM.format(name)]
            run = subprocess.run(command, env=machine.environment(), capture_output=True)
            if run.returncode == 0:
                seconds.append(float(run.stdout.splitlines()[-1]))
    return {name: statistics.median(each) if each else None for name, each in times.items()}
