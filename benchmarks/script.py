"""A plain loop as a whole script, from an empty kernel cache, on Sampan and on PyTorch.

    python -m benchmarks.script logged lengths

Each run is a fresh process, timed from its start to its exit, so imports, steps on NumPy and kernel
builds all count. Both sides take the same steps: as many as PyTorch takes in a minute.
"""

from __future__ import annotations

import argparse
import sys
import time

from benchmarks import machine
from benchmarks.contenders import CONTENDERS, REFERENCE, SUBJECT
from benchmarks.loops import LOOPS, Loop
from benchmarks.results import Ratio, in_turn
from benchmarks.target import CPU


def take_steps(contender: str, loop: Loop, steps: int | None, seconds: float) -> int:
    """That many, or else whole periods for `seconds`. Returns how many they were."""
    runner = CONTENDERS[contender].load(loop)(loop, CPU)
    runner.set_dropout(True)
    if contender == REFERENCE:
        runner.framework.set_flush_denormal(True)
    if steps:
        runner.time(steps)
        return steps
    taken, deadline = 0, time.perf_counter() + seconds
    while not taken or time.perf_counter() < deadline:
        runner.time(loop.period)
        taken += loop.period
    return taken


def compare(name: str, options: argparse.Namespace) -> str:
    def run(contender: str, extent: str) -> str:
        return machine.run_cold(__spec__.name, name, f"--only={contender}", extent)

    steps = options.steps or int(run(REFERENCE, f"--seconds={options.seconds}"))
    seconds: dict[str, list[float]] = {SUBJECT: [], REFERENCE: []}
    for number in range(options.rounds):
        for contender in in_turn(seconds, number):
            start = time.perf_counter()
            run(contender, f"--steps={steps}")
            seconds[contender].append(time.perf_counter() - start)
            print(f"{name}, {contender}: {seconds[contender][-1]:.1f} s", file=sys.stderr)
    return f"{name}: {steps} steps, speed-up {Ratio.of(seconds[REFERENCE], seconds[SUBJECT])}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("loops", nargs="+", choices=LOOPS, metavar="LOOP", help=", ".join(LOOPS))
    add("--rounds", type=int, default=2, metavar="N", help="runs of each side (default: 2)")
    add("--only", choices=[SUBJECT, REFERENCE], help="run it once, here, and print its steps")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--seconds", type=float, default=60, metavar="S", help="that PyTorch takes (default: 60)")
    add("--steps", type=int, metavar="N", help="to take, which saves the run that counts them")
    options = parser.parse_args()
    for name in ("rounds", "seconds", "steps"):
        if (value := getattr(options, name)) is not None and not value > 0:
            parser.error(f"--{name} must be positive, not {value}")
    if options.only != SUBJECT and not CONTENDERS[REFERENCE].is_installed():
        parser.error("PyTorch is not installed; install the peers extra")
    for name in options.loops:
        if options.only:
            print(take_steps(options.only, LOOPS[name], options.steps, options.seconds))
        else:
            print(compare(name, options), flush=True)


if __name__ == "__main__":
    main()
