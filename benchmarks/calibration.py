"""Measure the cost model's inputs on real ranks, and set its predictions beside their steps.

    mpiexec -n 2 python -m benchmarks.calibration --json measured.json

Every rank trains by itself and then all train together, in turns, with the same rows a rank. Only
the steps alone and some bare all-reduces go into a prediction.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import sampan as sp
from benchmarks import workloads
from benchmarks.contenders.sampan import LanguageModel
from benchmarks.cost_model import Network, Step, all_reduce_seconds, fitted_network, step_seconds
from sampan.distributed import AllReduce, Group, world
from sampan.distributed.polling import Pending
from sampan.distributed.strategies.base import Strategy
from sampan.nn import functional as F
from sampan.training import Callback, Run
from sampan.zoo.recurrent import AttentionTranslator

SIZES = (8, 2**16, 2**18, 2**20, 2**22)  # bytes
SETTLING_STEPS = 2  # at the start of a turn, which are not timed


class Job(NamedTuple):
    model: sp.nn.Module
    batch: tuple[workloads.Array, ...]
    batch_dim: int


def char_lstm(ranks: int) -> Job:
    spec = workloads.STANDARD["char-lstm"]
    assert isinstance(spec, workloads.LanguageModel)
    shape = 2, spec.steps, spec.batch * ranks
    tokens, targets = np.random.default_rng(0).integers(spec.vocabulary, size=shape)
    return Job(LanguageModel(spec), (tokens, targets), batch_dim=1)


def translator(ranks: int) -> Job:
    """The `translate` task's default network and batch, with sizes like those of Multi30k."""
    sources, targets, length, rows = 8000, 6000, 14, 64 * ranks
    source, previous, target = np.random.default_rng(0).integers(targets, size=(3, rows, length))
    model = AttentionTranslator(sources, targets, width=256, dropout=0.2)
    return Job(model, (source, np.full(rows, length), previous, target), batch_dim=0)


JOBS: dict[str, Callable[[int], Job]] = {"char-lstm": char_lstm, "translator": translator}


class Weighed(Group):
    """Notes the bytes of each bucket of gradients that is summed."""

    def __init__(self, group: Group) -> None:
        super().__init__(group.communicator)
        self.buckets: list[int] = []

    def _start_sum(self, source: workloads.Array, destination: workloads.Array) -> Pending:
        if source.dtype == np.float32 and source.size > 1:  # one number is the count of targets
            self.buckets.append(source.nbytes)
        return super()._start_sum(source, destination)


class TimedTraining(Callback):
    def __init__(self, job: Job, strategy: Strategy) -> None:
        self.seconds: list[float] = []  # of each step
        self._batch = tuple(map(sp.tensor, job.batch))
        self._ends: list[float] = []
        self._trainer = sp.Trainer(
            job.model,
            sp.optim.Adam(job.model.parameters(), workloads.LEARNING_RATE),
            lambda logits, target: F.cross_entropy(logits.flatten(0, -2), target.flatten()),
            callbacks=[self],
            progress=False,
            strategy=strategy,
            batch_dim=job.batch_dim,
        )

    def on_step(self, run: Run, loss: float) -> None:
        self._ends.append(time.perf_counter())

    def take_turn(self, steps: int) -> None:
        self._ends.clear()
        self._trainer.fit([self._batch] * (SETTLING_STEPS + steps))
        self.seconds += np.diff(self._ends)[SETTLING_STEPS - 1 :].tolist()


def median_seconds(work: Callable[[], object], group: Group, repeats: int) -> float:
    """On the slowest rank, with all of them at work."""
    seconds = []
    for _ in range(repeats):
        group.barrier()
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return float(np.median(np.max(group.gather_values(seconds), axis=0)))


def measure_network(group: Group, repeats: int) -> tuple[Network, dict[int, float]]:
    """Also gives the seconds of an all-reduce, by its bytes."""

    def timed(size: int, work: Callable[[Any, Any], object]) -> float:
        source, total = np.ones((2, size // 4), np.float32)
        return median_seconds(lambda: work(source, total), group, repeats)

    summing = SIZES[-1] / timed(SIZES[-1], lambda x, total: np.add(x, total, out=total))
    seconds = {n: timed(n, lambda x, total: group._start_sum(x, total).wait()) for n in SIZES}
    return fitted_network(seconds, group.size, summing), seconds


def measure_steps(
    make: Callable[[int], Job], group: Group, rounds: int, steps: int
) -> tuple[Step, float]:
    """A step alone, and the mean seconds of one together."""
    weighed = Weighed(group)
    alone = TimedTraining(make(1), Strategy())
    together = TimedTraining(make(group.size), AllReduce(group=weighed))
    for training in (alone, together):
        training.take_turn(0)  # compiles
    buckets = tuple(weighed.buckets[: len(weighed.buckets) // SETTLING_STEPS])
    for _ in range(rounds):
        for training in (alone, together):
            group.barrier()
            training.take_turn(steps)
    seconds = np.array(group.gather_values(alone.seconds))  # (ranks, steps)
    # What slows all ranks at once makes none of them wait, so only their differences count.
    deviation = np.sqrt(seconds.var(axis=0, ddof=1).mean())
    return Step(float(seconds.mean()), float(deviation), buckets), statistics.mean(together.seconds)


def report(
    ranks: int, network: Network, sums: dict[int, float], steps: dict[str, tuple[Step, float]]
) -> str:
    lines = [
        f"{ranks} ranks: latency {network.latency * 1e6:.1f} µs, bandwidth "
        f"{network.bandwidth / 1e9:.2f} GB/s, sums at {network.summing / 1e9:.2f} GB/s",
        "",
        "| All-reduce, bytes | Fitted, ms | Measured, ms |",
        "| --: | --: | --: |",
    ]
    for size, taken in sums.items():
        fitted = all_reduce_seconds(size, ranks, network, "halving")
        lines.append(f"| {size:,} | {fitted * 1e3:.3f} | {taken * 1e3:.3f} |")
    lines += [
        "",
        "| Workload | Gradient, MB | Buckets | Alone, ms | Deviation, ms "
        "| Predicted with overlap, ms | Without, ms | Measured, ms |",
        "| --- |" + " --: |" * 7,
    ]
    for name, (step, together) in steps.items():
        predicted = (step_seconds(step, ranks, network, "halving", x) for x in (True, False))
        times = (f"{x * 1e3:.1f}" for x in (step.seconds, step.deviation, *predicted, together))
        sizes = f"{sum(step.buckets) / 1e6:.1f}", str(len(step.buckets))
        lines.append(f"| `{name}` | {' | '.join([*sizes, *times])} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=JOBS, help="one workload")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--steps", type=int, default=10, help="in a turn")
    parser.add_argument("--json", type=Path, help="a file for `python -m benchmarks.projection`")
    options, group = parser.parse_args(), world()
    if group.size == 1:
        parser.error("start it on two ranks or more, as in: mpiexec -n 2 python -m ...")
    if min(options.rounds, options.steps) < 1:
        parser.error("--rounds and --steps must be at least 1")
    network, sums = measure_network(group, repeats=options.rounds * options.steps)
    steps = {
        name: measure_steps(JOBS[name], group, options.rounds, options.steps)
        for name in ([options.only] if options.only else JOBS)
    }
    if group.rank:
        return
    print(report(group.size, network, sums, steps))
    if options.json:
        measured = {
            "ranks": group.size,
            "network": dataclasses.asdict(network),
            "steps": {name: dataclasses.asdict(step) for name, (step, _) in steps.items()},
            "together": {name: seconds for name, (_, seconds) in steps.items()},
        }
        options.json.write_text(json.dumps(measured, indent=2) + "\n")


if __name__ == "__main__":
    main()
