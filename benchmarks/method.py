"""How a workload is measured.

1. Each contender takes its first step in a fresh process with an empty cache of compiled code, and
   again in a second process with the cache that the first left. The second process stays.
2. From equal weights, its first losses must match PyTorch's, or it is not timed. Dropout is off
   for these steps, and on for the timed ones. Where PyTorch cannot use the device, it gives its
   losses on the CPU and takes no further part.
3. Its peak memory is read after those steps, and only then is its allocator tuned for speed at the
   cost of memory, so that it is at its best in both figures.
4. The contenders take turns, round after round; on the CPU, its peak is measured in each round.
   A shared machine can drift by a factor of two, so only times from one round are compared.
"""

from __future__ import annotations

import contextlib
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.contenders import PEERS, REFERENCE, SUBJECT
from benchmarks.peak import Peak
from benchmarks.results import Entry, Result
from benchmarks.target import CPU, Target
from benchmarks.worker import Worker, WorkerError
from benchmarks.workloads import BATCHES, ResNet, Workload

CHECKED_STEPS = BATCHES + 1  # a batch's second loss shows most plainly what was learnt from it
LOSS_TOLERANCES = (1e-4,) * CHECKED_STEPS
# Adam's first updates follow the sign of each gradient, however small, and a ResNet magnifies the
# differences. With only its memory layout changed, PyTorch differs from itself on resnet18 by
# 2e-7, 9e-4, 7e-3, 5e-2 and 2e-2 in these steps, while the loss falls by 1.
RESNET_LOSS_TOLERANCES = (1e-4, 5e-3, 3e-2, 0.2, 0.2)
# On CUDA everyone multiplies in TF32. With operands rounded to its 10 bits on a CPU, PyTorch's
# losses moved by up to 7e-4 on mlp and 1e-3 on resnet20.
TF32_LOSS_TOLERANCE = 3e-3
PROFILED_STEPS = 21
PAUSE_SECONDS = 0.25  # idle threads spin before they sleep: Intel's OpenMP for 0.2 s


@dataclass(frozen=True)
class Settings:
    contenders: list[str]
    rounds: int
    turn_seconds: float  # how long a contender is timed in each round
    limit_seconds: float  # for any one request, of which the first step is the slowest
    cache: Path | None  # a lasting cache, with which first steps are neither cold nor surely warm
    target: Target = CPU


def measure(workload: Workload, settings: Settings) -> Result:
    target = settings.target
    result = Result(workload.flops, {name: Entry() for name in settings.contenders})
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        peak = Peak(scratch) if target == CPU else None
        if REFERENCE not in PEERS[target.type]:
            result.oracle = _consult_reference(workload, scratch / REFERENCE, settings)
        workers: dict[str, Worker] = {}
        for name, entry in result.entries.items():
            with _noting_failure(name, entry):
                cache = (settings.cache or scratch) / name
                if not settings.cache:
                    with Worker(name, cache, settings.limit_seconds) as worker:
                        entry.cold_seconds, _ = _start(worker, workload, target, f"{name}, cold")
                workers[name] = stack.enter_context(Worker(name, cache, settings.limit_seconds))
                seconds, loss = _start(workers[name], workload, target, name)
                entry.warm_seconds = None if settings.cache else seconds
                entry.losses = [loss, *workers[name].ask("losses", CHECKED_STEPS - 1)]
                memory = workers[name].ask("memory")
                entry.peak_bytes, entry.bytes_above_import, entry.device_bytes = memory
        result.check_losses(_tolerances(workload, target))
        _run_rounds(result, workers, peak, settings)
    return result


def profile(workload: Workload, settings: Settings) -> str:
    """The time of each of Sampan's kernels in a typical warm step."""
    with tempfile.TemporaryDirectory() as scratch:
        cache = (settings.cache or Path(scratch)) / SUBJECT
        with Worker(SUBJECT, cache, settings.limit_seconds) as worker:
            _start(worker, workload, settings.target, SUBJECT)
            return worker.ask("profile", PROFILED_STEPS)


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _tolerances(workload: Workload, target: Target) -> list[float]:
    limits = RESNET_LOSS_TOLERANCES if isinstance(workload, ResNet) else LOSS_TOLERANCES
    least = TF32_LOSS_TOLERANCE if target.type == "cuda" else 0
    return [max(limit, least) for limit in limits]


def _consult_reference(workload: Workload, cache: Path, settings: Settings) -> Entry:
    entry = Entry()
    with (
        _noting_failure(REFERENCE, entry),
        Worker(REFERENCE, cache, settings.limit_seconds) as worker,
    ):
        worker.ask("build", workload, CPU)
        entry.losses = worker.ask("losses", CHECKED_STEPS)
    return entry


def _start(worker: Worker, workload: Workload, target: Target, label: str) -> tuple[float, float]:
    time.sleep(PAUSE_SECONDS)
    worker.ask("build", workload, target)
    seconds, loss = worker.ask("first_step")
    progress(f"  {label}: first step in {seconds:.2f} s")
    return seconds, loss


def _run_rounds(
    result: Result, workers: dict[str, Worker], peak: Peak | None, settings: Settings
) -> None:
    steps: dict[str, int] = {}
    for name, entry in _competing(result):
        with _noting_failure(name, entry):
            time.sleep(PAUSE_SECONDS)
            seconds = workers[name].ask("warm_up", BATCHES)
            steps[name] = max(BATCHES, round(settings.turn_seconds / seconds))

    for number in range(1, settings.rounds + 1):
        if peak:
            time.sleep(PAUSE_SECONDS)
            result.peak_rates.append(peak.measure(settings.turn_seconds / 2))
        order = _competing(result)
        for name, entry in order if number % 2 else reversed(order):  # nobody always goes first
            with _noting_failure(name, entry):
                time.sleep(PAUSE_SECONDS)
                entry.step_seconds.append(workers[name].ask("time", steps[name]))
        times = [f"{name} {e.step_seconds[-1] * 1e3:.2f} ms" for name, e in _competing(result)]
        rates = [f"peak {rate / 1e9:.0f} GFLOP/s" for rate in result.peak_rates[-1:]]
        progress(f"  round {number} of {settings.rounds}: {', '.join(times + rates)}")


def _competing(result: Result) -> list[tuple[str, Entry]]:
    return [(name, entry) for name, entry in result.entries.items() if not entry.problem]


@contextlib.contextmanager
def _noting_failure(name: str, entry: Entry) -> Iterator[None]:
    """One contender's failure goes in the report, and the others carry on."""
    try:
        yield
    except WorkerError as error:
        entry.problem = str(error)
        progress(f"  {name}: {error}")
